"""`data.weights`: training on a mixture of sources, each with a given share of the tokens."""

from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from minigpt.config.data import Sampling
from minigpt.data.dataset import Dataset
from minigpt.data.ingest.sources import matches_pattern
from minigpt.data.manifest import Split
from minigpt.data.shards import TokenStream
from minigpt.data.windows import Windows
from minigpt.errors import UserError
from minigpt.urls import redact_urls


def find_pattern(name: str, weights: Mapping[str, float]) -> str | None:
    """The longest pattern that matches the source `name`, so that * stands for all other sources."""
    return max((key for key in sorted(weights) if matches_pattern(name, [key])), key=len, default=None)


def assign_patterns(names: Sequence[str], weights: Mapping[str, float]) -> list[int]:
    """For each training source, its index in the sorted patterns. Every source and pattern must be used."""
    patterns = [find_pattern(name, weights) for name in names]
    if unused := sorted(weights.keys() - set(patterns)):
        raise UserError(
            f"data.weights has {', '.join(unused)}, which selects no training text. The sources include "
            f"{redact_urls(', '.join(names[:3]))}, and each belongs to the longest pattern that matches it. "
            "Correct or remove the pattern."
        )
    if uncovered := [name for name, pattern in zip(names, patterns, strict=True) if pattern is None]:
        raise UserError(
            f"data.weights gives no weight to {len(uncovered):,} source(s), such as "
            f"{redact_urls(', '.join(uncovered[:3]))}. Add a pattern for them (* matches all other sources), "
            "or leave them out with data.exclude."
        )
    indices: dict[str | None, int] = {pattern: index for index, pattern in enumerate(sorted(weights))}
    return [indices[pattern] for pattern in patterns]


def open_source_streams(
    dataset: Dataset, split: Split, weights: Mapping[str, float]
) -> dict[str, TokenStream]:
    """For each pattern, in sorted order, its tokens in `split`. A stream may be empty."""
    ranges: dict[str, list[tuple[int, int]]] = {pattern: [] for pattern in sorted(weights)}
    for entry in dataset.iterate_source_ranges() if weights else ():
        if entry.split == split and (pattern := find_pattern(entry.source, weights)) is not None:
            start, selected = entry.start, ranges[pattern]
            if selected and selected[-1][1] == start:
                start = selected.pop()[0]
            selected.append((start, entry.start + entry.tokens))
    return {pattern: dataset.split(split).select_ranges(selected) for pattern, selected in ranges.items()}


class MixtureWindows(Windows):
    """Interleaves each source's own sequence of windows. Window n depends on the seed and n.

    The sources are scheduled and not sampled, so among the first n windows each has its share to within a
    window per source, for every n. A source that is exhausted starts its next epoch.
    """

    def __init__(
        self,
        dataset: Dataset,
        weights: Mapping[str, float],
        block_size: int,
        *,
        sampling: Sampling,
        seed: int,
    ) -> None:
        super().__init__(dataset.split("train"), block_size, sampling=sampling, seed=seed)
        self.weights = [Fraction(weights[pattern]) for pattern in sorted(weights)]
        self.sources: list[Windows] = []
        for index, (pattern, stream) in enumerate(open_source_streams(dataset, "train", weights).items()):
            if len(stream) <= block_size:
                raise UserError(
                    f"{pattern} in data.weights has {len(stream):,} training tokens, but one window needs "
                    f"{block_size + 1:,} (model.block_size + 1). Add text to it, or lower model.block_size."
                )
            self.sources.append(Windows(stream, block_size, sampling=sampling, seed=seed + (index << 32)))

    def batch(self, first: int, count: int) -> np.ndarray:
        batch = np.empty((count, self.block_size + 1), dtype=np.int64)
        rows, remaining_weight = np.arange(count), sum(self.weights)
        # Each source takes evenly spaced windows from those that the earlier sources left.
        for source, weight in zip(self.sources, self.weights, strict=True):
            numerator, denominator = (weight / remaining_weight).as_integer_ratio()
            taken_counts = [
                (2 * index * numerator + denominator) // (2 * denominator)
                for index in range(first, first + len(rows) + 1)
            ]
            is_taken = np.diff(taken_counts) > 0
            batch[rows[is_taken]] = source.batch(taken_counts[0], int(is_taken.sum()))
            first, rows, remaining_weight = (
                first - taken_counts[0],
                rows[~is_taken],
                remaining_weight - weight,
            )
        return batch


def open_training_windows(
    dataset: Dataset, weights: Mapping[str, float], block_size: int, *, sampling: Sampling, seed: int
) -> Windows:
    if weights:
        return MixtureWindows(dataset, weights, block_size, sampling=sampling, seed=seed)
    return Windows(dataset.split("train"), block_size, sampling=sampling, seed=seed)
