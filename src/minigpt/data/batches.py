"""Batches, and the interface through which the training loop gets them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from minigpt.data.windows import Windows

IGNORE_INDEX = -100  # as in `model.ops`, which this package must not import
_TOKEN_FIELDS = ("input_ids", "labels", "position_ids", "attention_ends", "example_indices")


@dataclass(frozen=True)
class Batch[Array]:
    """One rank's part of a step: NumPy arrays from a `BatchSource`, and tensors inside the trainer."""

    input_ids: Array
    """(B, T)"""
    labels: Array
    """(B, T): the id to predict at each position, or IGNORE_INDEX where there is no loss."""
    position_ids: Array | None = None
    attention_ends: Array | None = None
    example_indices: Array | None = None
    micro_batch_ends: tuple[int, ...] = ()
    """With the three before it, only in a packed batch, where B is 1. See `conversations/packing.py`."""
    extras: Mapping[str, Array] = field(default_factory=dict)
    """Further inputs of the objective. Every micro-batch receives them whole."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """What the source measured in making the batch, for metrics.jsonl."""

    def list_arrays(self) -> list[Array]:
        return [*self._get_token_arrays().values(), *self.extras.values()]

    def map_arrays[Other](self, function: Callable[[Array], Other]) -> "Batch[Other]":
        arrays: dict[str, Any] = {name: function(array) for name, array in self._get_token_arrays().items()}
        extras = {name: function(array) for name, array in self.extras.items()}
        return Batch(**arrays, micro_batch_ends=self.micro_batch_ends, extras=extras)

    def split_micro_batches(self, row_count: int) -> list["Batch[Array]"]:
        """Micro-batches of `row_count` rows. A packed batch is split at `micro_batch_ends` instead."""
        arrays = self._get_token_arrays()
        parts: list[Any] = [np.s_[:, start:end] for start, end in pairwise((0, *self.micro_batch_ends))]
        parts = parts or [
            np.s_[start : start + row_count] for start in range(0, len(arrays["labels"]), row_count)
        ]
        return [
            Batch(**{name: array[part] for name, array in arrays.items()}, extras=self.extras)
            for part in parts
        ]

    def _get_token_arrays(self) -> dict[str, Any]:
        return {name: array for name in _TOKEN_FIELDS if (array := getattr(self, name)) is not None}


class BatchSource(Protocol):
    def get_batch(self, step: int, rank: int, world_size: int) -> Batch[np.ndarray]:
        """This rank's batch after `step` completed steps. Equal arguments must give an equal batch."""
        ...


@dataclass(frozen=True)
class WindowBatchSource:
    """Pretraining batches: `batch_size` consecutive windows a step, divided equally among the ranks."""

    windows: Windows
    batch_size: int

    def get_batch(self, step: int, rank: int, world_size: int) -> Batch[np.ndarray]:
        row_count = self.batch_size // world_size
        return build_next_token_batch(
            self.windows.batch(step * self.batch_size + rank * row_count, row_count)
        )


def build_next_token_batch(windows: np.ndarray) -> Batch[np.ndarray]:
    """From (B, T + 1) tokens, a batch whose label at each position is the next token."""
    return Batch(input_ids=windows[:, :-1], labels=windows[:, 1:])
