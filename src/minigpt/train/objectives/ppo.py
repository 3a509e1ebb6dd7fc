"""Proximal policy optimization (PPO), with a value head on the policy's own hidden states."""

import numpy as np
import torch
from torch import Tensor

from minigpt.data.batches import Batch
from minigpt.evaluate.conversations import select_targets
from minigpt.model.score_head import compute_scores
from minigpt.train.objectives.grpo import CLIP_RANGE, PolicyObjective, compute_clipped_loss
from minigpt.train.objectives.objective import Metrics

GAE_LAMBDA = 0.95  # there is no discount: gamma is 1
VALUE_WEIGHT = 0.1


def compute_gae(rewards: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Generalized advantage estimation over (examples, positions). Both are zero after an example's end."""
    errors = rewards + np.pad(values[:, 1:], ((0, 0), (0, 1))) - values  # temporal-difference errors
    advantages = errors.copy()
    for position in reversed(range(errors.shape[1] - 1)):
        advantages[:, position] += GAE_LAMBDA * advantages[:, position + 1]
    return advantages


class PpoObjective(PolicyObjective):
    """Its further extras are `old_values` and `returns`. The KL penalty is part of the rewards."""

    def forward(self, batch: Batch[Tensor]) -> tuple[Tensor, Metrics]:
        targets = select_targets(self.model, batch)
        old_log_probs, advantages, old_values, returns = (
            batch.extras[name][targets.examples, targets.positions]
            for name in ("old_log_probs", "advantages", "old_values", "returns")
        )
        loss, metrics = compute_clipped_loss((targets.compute_log_probs() - old_log_probs).exp(), advantages)
        values = compute_scores(self.model, targets.states)
        clipped_values = values.clamp(old_values - CLIP_RANGE, old_values + CLIP_RANGE)
        value_loss = torch.maximum((values - returns) ** 2, (clipped_values - returns) ** 2).sum() / 2
        return loss + VALUE_WEIGHT * value_loss, metrics | {"value_loss": value_loss}
