"""The interface between a training method's data and the run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from minigpt.config import ResolvedConfig
from minigpt.data.batches import Batch
from minigpt.evaluate import LossTotals
from minigpt.evaluate.conversations import select_targets
from minigpt.model import GPT
from minigpt.model.lora import LoRAAdapter
from minigpt.run_directory import Row
from minigpt.tokenizer import Tokenizer
from minigpt.train.distributed.context import DistributedContext
from minigpt.train.monitoring.diagnose import diagnose_curves
from minigpt.train.objectives import Objective
from minigpt.train.planning.budget import TimeBudget

type Split = Literal["train", "val"]
type Scores = dict[str, float]
"""Means by name. `loss` is one of them, and its lowest validation value selects the best model."""


class Task(ABC):
    """A `BatchSource` with its objective and its validation. The constructor resolves the config."""

    config: ResolvedConfig
    budget: TimeBudget | None
    context: DistributedContext
    tokenizer: Tokenizer
    data_directory: Path
    data_fingerprint: str
    val_token_count: int
    get_current_model: Callable[[], GPT]
    """The run sets this to the trainer's `get_eval_model`."""
    init_seconds = 0.0
    """The time that `build_objective` spent learning from the data, which counts as training."""
    base_checksum = ""
    """Of the starting model, if training goes on depending on it."""
    evaluates_train_split = True
    stores_score_head = False

    @abstractmethod
    def build_objective(self, *, is_resuming: bool) -> Objective:
        """With `is_resuming`, a checkpoint will overwrite the trainable weights."""

    @abstractmethod
    def get_batch(self, step: int, rank: int, world_size: int) -> Batch[np.ndarray]: ...

    @abstractmethod
    def evaluate_split(self, model: GPT, split: Split, max_tokens: int | None) -> Scores:
        """On about `max_tokens` tokens of a split, or on all of it. Every rank calls this, under autocast."""

    @abstractmethod
    def generate_samples(self, model: GPT, step: int) -> Row:
        """The fields of metrics.jsonl that hold the model's text."""

    def evaluate_sources(self, model: GPT, max_tokens: int) -> dict[str, float]:
        """For a mixture, each source's validation loss."""
        return {}

    def diagnose_run(self, model: GPT, rows: Sequence[Row]) -> dict[str, str]:
        """A message for each finding, by name. Only rank 0 calls this."""
        return diagnose_curves(
            rows, model.config.vocab_size, lambda step: self._decode_worst_row(model, step)
        )

    def write_model_files(self, model_directory: Path) -> None:  # noqa: B027 (optional)
        """Store what the model directory needs besides the weights. Only rank 0 calls this."""

    def attach_adapter(self, model: GPT, token_ids: Sequence[int] = ()) -> LoRAAdapter | None:
        """Convert `model` for LoRA, if the config has a rank."""
        if not self.config.lora_rank:
            return None
        torch.manual_seed(self.config.seed)
        adapter = LoRAAdapter(model, self.config.lora_rank, self.context.dtype, token_ids)
        self.base_checksum = adapter.base_checksum
        return adapter

    def reduce_loss(self, local_totals: LossTotals) -> Scores:
        nats, token_count, byte_count = self.context.all_reduce_sum(astuple(local_totals))
        totals = LossTotals(nats, int(token_count), int(byte_count))
        return {"loss": totals.loss, "bits_per_byte": totals.bits_per_byte}

    @torch.no_grad()
    def _decode_worst_row(self, model: GPT, step: int) -> str:
        """The start of the row with the highest loss in the batch of `step`."""
        batch = self.get_batch(step - 1, rank=0, world_size=1)
        rows = batch.map_arrays(
            lambda array: torch.tensor(array, device=self.context.device)
        ).split_micro_batches(1)
        with self.context.autocast():
            worst_row = min(
                rows, key=lambda row: float(select_targets(model, row).compute_log_probs().mean())
            )
        return self.tokenizer.decode(worst_row.input_ids[0].tolist())[:200]
