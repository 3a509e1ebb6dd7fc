"""The interface between a training method and the trainer."""

from abc import ABC, abstractmethod

import numpy as np
from torch import Tensor, nn

from minigpt.data.batches import Batch
from minigpt.model import GPT
from minigpt.model.lora import LoRAAdapter

type Metrics = dict[str, Tensor]
"""Scalars for metrics.jsonl, summed over the targets like the loss."""


class Objective(nn.Module, ABC):
    """Owns the trainable modules. DDP and FSDP2 wrap this module.

    The trainer divides the summed loss by the step's target count over all micro-batches and ranks, so the
    gradient does not depend on how a batch is divided.
    """

    update_count = 1
    """Optimizer updates on each batch."""

    def __init__(self, model: GPT, adapter: LoRAAdapter | None = None) -> None:
        super().__init__()
        self.model, self.adapter = model, adapter

    @abstractmethod
    def count_targets(self, batch: Batch[np.ndarray]) -> int:
        """The number of terms in the summed loss."""

    @abstractmethod
    def forward(self, batch: Batch[Tensor]) -> tuple[Tensor, Metrics]:
        """The summed loss of a micro-batch, and any further metrics."""

    def add_random_inputs(self, batch: Batch[np.ndarray], rng: np.random.Generator) -> Batch[np.ndarray]:
        """Draw what all micro-batches and ranks of a step share. `rng` depends on the seed and the step."""
        return batch

    def compile_loss(self) -> None:
        """Apply torch.compile to the computation that follows the model's blocks."""

    def enable_sparse_gradients(self) -> None:
        """The optimizer accepts sparse gradients for the embedding and the head."""
