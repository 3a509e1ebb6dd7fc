"""Direct preference optimization (DPO): prefer the chosen reply more than the reference model does."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.data.batches import Batch
from minigpt.evaluate.conversations import select_targets
from minigpt.model import GPT
from minigpt.model.lora import LoRAAdapter
from minigpt.train.objectives.objective import Metrics, Objective


def compute_pair_loss(margins: Tensor) -> tuple[Tensor, Metrics]:
    """The summed Bradley-Terry loss of pairs whose chosen reply scores `margins` above the rejected one."""
    return -F.logsigmoid(margins).sum(), {"accuracy": (margins.sign() + 1).sum() / 2, "margin": margins.sum()}


class DpoObjective(Objective):
    """Examples 2i and 2i + 1 are a chosen and a rejected reply. A micro-batch has both or neither.

    `extras["reference_log_probs"]` has each example's summed log-probability under the reference.
    """

    def __init__(self, model: GPT, adapter: LoRAAdapter | None, beta: float) -> None:
        super().__init__(model, adapter)
        self.beta = beta

    def count_targets(self, batch: Batch[np.ndarray]) -> int:
        return len(batch.extras["reference_log_probs"]) // 2

    def forward(self, batch: Batch[Tensor]) -> tuple[Tensor, Metrics]:
        targets, reference = select_targets(self.model, batch), batch.extras["reference_log_probs"]
        log_probs = torch.zeros_like(reference).index_add(0, targets.examples, targets.compute_log_probs())
        rewards = self.beta * (log_probs - reference).view(-1, 2)[(targets.examples // 2).unique()]
        return compute_pair_loss(rewards[:, 0] - rewards[:, 1])
