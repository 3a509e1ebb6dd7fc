"""Group relative policy optimization (GRPO): favour the completions that beat the others of their prompt."""

import numpy as np
import torch
from torch import Tensor

from minigpt.data.batches import Batch
from minigpt.evaluate.conversations import select_targets
from minigpt.model import GPT
from minigpt.model.lora import LoRAAdapter
from minigpt.train.objectives.objective import Metrics, Objective

CLIP_RANGE = 0.2


def compute_group_advantages(rewards: np.ndarray) -> np.ndarray:
    """`rewards` (prompts, group size), standardized in each group. A tied group gets exactly zero."""
    centered = (rewards - rewards.mean(1, keepdims=True)) * (np.ptp(rewards, axis=1, keepdims=True) > 0)
    return centered / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)


def compute_clipped_loss(ratios: Tensor, advantages: Tensor) -> tuple[Tensor, Metrics]:
    """PPO's surrogate, summed. A token gains nothing from moving more than CLIP_RANGE in its direction."""
    unclipped, clipped = -advantages * ratios, -advantages * ratios.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE)
    return torch.maximum(unclipped, clipped).sum(), {"clip_fraction": (clipped > unclipped).sum().float()}


class PolicyObjective(Objective):
    """The extras `advantages` and `old_log_probs`, and any others, are indexed by example and position.

    The loss is a mean over all completion tokens of the step, so a long completion is not shielded.
    """

    def __init__(self, model: GPT, adapter: LoRAAdapter | None, beta: float, update_count: int) -> None:
        super().__init__(model, adapter)
        self.beta, self.update_count = beta, update_count

    def count_targets(self, batch: Batch[np.ndarray]) -> int:
        return int(batch.extras["token_count"][0])


class GrpoObjective(PolicyObjective):
    def forward(self, batch: Batch[Tensor]) -> tuple[Tensor, Metrics]:
        targets = select_targets(self.model, batch)
        log_probs, index = targets.compute_log_probs(), (targets.examples, targets.positions)
        ratios = (log_probs - batch.extras["old_log_probs"][index]).exp()
        loss, metrics = compute_clipped_loss(ratios, batch.extras["advantages"][index])
        if self.beta:  # a non-negative estimate of KL(policy, reference), weighted by the importance ratio
            log_ratios = batch.extras["reference_log_probs"][index] - log_probs
            loss = loss + self.beta * (ratios * (log_ratios.exp() - log_ratios - 1)).sum()
        return loss, metrics
