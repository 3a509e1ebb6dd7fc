"""A reward model: a scalar at a conversation's last token, higher for the chosen reply than the rejected."""

import numpy as np
from torch import Tensor

from minigpt.data.batches import IGNORE_INDEX, Batch
from minigpt.evaluate.conversations import select_targets
from minigpt.model.score_head import compute_scores
from minigpt.train.objectives.dpo import compute_pair_loss
from minigpt.train.objectives.objective import Metrics, Objective


class RewardObjective(Objective):
    """Each example has one label. A packed row has whole pairs, each with its chosen reply first."""

    def count_targets(self, batch: Batch[np.ndarray]) -> int:
        return int(np.count_nonzero(batch.labels != IGNORE_INDEX)) // 2

    def forward(self, batch: Batch[Tensor]) -> tuple[Tensor, Metrics]:
        scores = compute_scores(self.model, select_targets(self.model, batch).states)
        return compute_pair_loss(scores[0::2] - scores[1::2])
