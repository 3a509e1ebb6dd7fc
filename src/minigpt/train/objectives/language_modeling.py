"""Next-token prediction, for pretraining and SFT: the cross-entropy of every position that has a label."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from minigpt.data.batches import Batch
from minigpt.errors import UserError
from minigpt.evaluate.conversations import compute_batch_states
from minigpt.model import GPT
from minigpt.model.custom import has_fusable_head
from minigpt.model.lora import LoRAAdapter
from minigpt.model.ops import IGNORE_INDEX, linear_cross_entropy, sampled_cross_entropy
from minigpt.train.objectives.negative_sampling import NegativeSampler
from minigpt.train.objectives.objective import Metrics, Objective


class LanguageModelingObjective(Objective):
    """With a `sampler`, the loss is a sampled softmax over its ids instead of the whole vocabulary.

    A user's model with its own `forward` or head computes its own loss.
    """

    def __init__(
        self, model: GPT, sampler: NegativeSampler | None = None, adapter: LoRAAdapter | None = None
    ) -> None:
        super().__init__(model, adapter)
        self.is_fused = has_fusable_head(model)
        self.sampler = sampler
        self.loss_function: Callable[..., Tensor] = sampled_cross_entropy if sampler else linear_cross_entropy
        if sampler:
            log_inclusion = torch.tensor(np.log(sampler.inclusion_probs), dtype=torch.float32)
            self.register_buffer("log_inclusion", log_inclusion, persistent=False)

    def count_targets(self, batch: Batch[np.ndarray]) -> int:
        return int(np.count_nonzero(batch.labels != IGNORE_INDEX))

    def forward(self, batch: Batch[Tensor]) -> tuple[Tensor, Metrics]:
        if not self.is_fused:
            _, mean_loss = self.model(batch.input_ids, batch.labels)
            if not isinstance(mean_loss, Tensor) or mean_loss.ndim:
                raise UserError(
                    f"{type(self.model).__name__}.forward(ids, targets) must return a scalar loss."
                )
            return mean_loss.float() * (batch.labels != IGNORE_INDEX).sum(), {}
        hidden_states = compute_batch_states(self.model, batch)
        sample = (batch.extras["sampled_ids"], self.log_inclusion) if self.sampler else ()
        return self.loss_function(hidden_states, self.model.head.weight, batch.labels.flatten(), *sample), {}

    def add_random_inputs(self, batch: Batch[np.ndarray], rng: np.random.Generator) -> Batch[np.ndarray]:
        return replace(batch, extras={"sampled_ids": self.sampler.sample_ids(rng)}) if self.sampler else batch

    def compile_loss(self) -> None:
        self.loss_function = torch.compile(self.loss_function, dynamic=False)

    def enable_sparse_gradients(self) -> None:
        if self.sampler:  # the overfit check and a model with its own loss have none
            self.model.token_embedding.sparse = True
            self.loss_function = functools.partial(sampled_cross_entropy, is_sparse=True)
