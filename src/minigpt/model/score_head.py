"""A scalar head on the final hidden states: a reward model's score, or PPO's value."""

import torch
from torch import Tensor, nn

from minigpt.model.gpt import GPT

SCORE_WEIGHT = "score_weight"


def attach_score_head(model: GPT, weight: Tensor | None = None) -> None:
    """Add the parameter SCORE_WEIGHT to `model`. By default it is zero."""
    model.register_parameter(
        SCORE_WEIGHT, nn.Parameter(torch.zeros(model.config.n_embd) if weight is None else weight)
    )


def compute_scores(model: GPT, states: Tensor) -> Tensor:
    """(N, C) to (N,), in fp32. Without the factor, one Adam update could move a score by several units."""
    return (states.float() * model.get_parameter(SCORE_WEIGHT)).sum(-1) * model.config.n_embd**-0.25
