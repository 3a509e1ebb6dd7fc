"""Sequence packing: examples side by side without padding, with a common prefix computed only once.

A packed row is a prefix tree in depth-first order. Token i attends to token j if j is its ancestor, which is
when j <= i < attention_ends[j]. Each example therefore has the loss that it would have alone.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from minigpt.data.batches import IGNORE_INDEX, Batch


class Example(NamedTuple):
    input_ids: np.ndarray
    labels: np.ndarray


class PackedRow:
    def __init__(self) -> None:
        self.input_ids: list[int] = []
        self.labels: list[int] = []
        self.position_ids: list[int] = []
        self.attention_ends: list[int] = []
        self.example_indices: list[int] = []
        self.group_count = 0
        self.path: list[int] = []  # the indices of the last example's tokens

    def count_shared_tokens(self, example: Example) -> int:
        """The length of the prefix that `example` shares with the last one. A token has only one label."""
        for count, (index, id, label) in enumerate(zip(self.path, *example, strict=False)):
            if self.input_ids[index] != id or not self.labels[index] == label == IGNORE_INDEX:
                return count
        return min(len(self.path), len(example.input_ids))

    def add_example(self, example: Example, example_index: int = 0) -> None:
        shared_count, start = self.count_shared_tokens(example), len(self.input_ids)
        self.input_ids += example.input_ids[shared_count:].tolist()
        self.labels += example.labels[shared_count:].tolist()
        self.position_ids += range(shared_count, len(example.input_ids))
        end = len(self.input_ids)
        self.attention_ends += [end] * (end - start)
        self.example_indices += [example_index] * (end - start)
        for index in self.path[:shared_count]:
            self.attention_ends[index] = end
        self.path[shared_count:] = range(start, end)


def pack_groups(
    groups: Sequence[Sequence[Example]], max_tokens: int, max_groups: int, min_rows: int = 0
) -> Batch[np.ndarray]:
    """One batch whose micro-batches are packed rows. A group longer than `max_tokens` gets its own.

    The examples of a group stay in one row, in order. All groups have one size, and `example_indices`
    numbers their examples consecutively.
    """
    rows: list[PackedRow] = []
    # In sorted order, common prefixes adjoin.
    for group_index, group in sorted(enumerate(groups), key=lambda item: item[1][0].input_ids.tolist()):
        alone = PackedRow()
        for example in group:
            alone.add_example(example)
        has_room = (
            row
            for row in reversed(rows[-8:])
            if row.group_count < max_groups
            and len(row.input_ids) + len(alone.input_ids) - row.count_shared_tokens(group[0]) <= max_tokens
        )
        if (row := next(has_room, None)) is None:
            rows.append(row := PackedRow())
        for index, example in enumerate(group, group_index * len(group)):
            row.add_example(example, index)
        row.group_count += 1
    while len(rows) < min_rows:  # one token without a label, which adds nothing to the loss
        rows.append(PackedRow())
        rows[-1].add_example(Example(np.zeros(1, int), np.full(1, IGNORE_INDEX)))
    names = ("input_ids", "labels", "position_ids", "attention_ends", "example_indices")
    arrays = {
        name: np.concatenate([getattr(row, name) for row in rows], dtype=np.int64)[None] for name in names
    }
    return Batch(**arrays, micro_batch_ends=tuple(accumulate(len(row.input_ids) for row in rows)))


def pack_rank_share(
    groups: Sequence[Sequence[Example]], rank: int, world_size: int, max_tokens: int, max_groups: int
) -> Batch[np.ndarray]:
    """FSDP2 communicates in every micro-batch, so all ranks get the same number of them."""
    batches = [pack_groups(groups[other::world_size], max_tokens, max_groups) for other in range(world_size)]
    row_count = max(len(batch.micro_batch_ends) for batch in batches)
    if len(batches[rank].micro_batch_ends) == row_count:
        return batches[rank]
    return pack_groups(groups[rank::world_size], max_tokens, max_groups, row_count)


def allocate_token_values(examples: Sequence[Example]) -> np.ndarray:
    """(examples, positions) zeros."""
    max_length = max((len(example.labels) for example in examples), default=0)
    return np.zeros((len(examples), max_length), np.float32)


def stack_token_values(examples: Sequence[Example], values: Sequence[Sequence[float]]) -> np.ndarray:
    """(examples, positions): each example's `values` at its labelled positions, and zero elsewhere."""
    stacked = allocate_token_values(examples)
    for row, example, row_values in zip(stacked, examples, values, strict=True):
        row[np.flatnonzero(example.labels != IGNORE_INDEX)] = row_values
    return stacked


def select_step_rows(row_count: int, batch_size: int, seed: int, step: int) -> list[int]:
    """`batch_size` rows a step, in a new seeded order every epoch."""
    positions = (divmod(step * batch_size + offset, row_count) for offset in range(batch_size))
    return [int(shuffle_indices(row_count, seed, epoch)[index]) for epoch, index in positions]


@lru_cache(maxsize=2)
def shuffle_indices(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
