"""Bounded samples of a token stream's n-grams, to estimate its overlap with a later validation split.

A sketch hashes the n-gram at every `stride`-th position. The validation split is hashed at every position,
so a shared n-gram matches with probability 1 / `stride`. For text, `leaks.py` is the exact tool.
"""

from dataclasses import dataclass, replace

import numpy as np

from minigpt.data.dataset import Dataset
from minigpt.data.filters.ngrams import mix_bits
from minigpt.data.manifest import Split

MAX_SKETCH_HASHES = 2**18
_MIN_STRIDE = 8
_CHUNK_TOKENS = 2**22
_BYTES_PER_WORD = 6
_TEMPLATE_MIN_COUNT = 4  # a phrase with this many occurrences in a dataset counts as its template
_TEMPLATE_SAMPLE_TOKENS = 2**20


@dataclass(frozen=True)
class NgramSketch:
    """Sampled n-gram hashes of the training split of the dataset with `data_fingerprint`."""

    data_fingerprint: str
    ngram_length: int
    stride: int
    hashes: np.ndarray


@dataclass(frozen=True)
class Overlap:
    match_count: int
    full_match_count: float
    """The expected `match_count` if the whole validation split is in the sketched text."""

    @property
    def fraction(self) -> float:
        return min(1.0, self.match_count / self.full_match_count) if self.match_count else 0.0


def get_ngram_length(dataset: Dataset, word_count: int) -> int:
    """The approximate number of tokens in `word_count` words."""
    return round(_BYTES_PER_WORD * word_count / dataset.manifest.bytes_per_token) + 1


def build_sketch(dataset: Dataset, ngram_length: int) -> NgramSketch:
    """Hashes at most MAX_SKETCH_HASHES n-grams, whatever the size of the training split."""
    stream = dataset.split("train")
    stride = max(_MIN_STRIDE, -(-len(stream) // MAX_SKETCH_HASHES))
    chunk_length = stride * -(-_CHUNK_TOKENS // stride)
    hashes = [
        _hash_ngrams(stream.read(start, start + chunk_length + ngram_length - 1), ngram_length, stride)
        for start in range(0, len(stream), chunk_length)
    ]
    return NgramSketch(dataset.fingerprint, ngram_length, stride, np.sort(np.concatenate(hashes)))


def merge_sketches(sketches: list[NgramSketch]) -> list[NgramSketch]:
    """One sketch per dataset, in order. The largest are subsampled to bound the total size."""
    merged = list({sketch.data_fingerprint: sketch for sketch in sketches}.values())
    while sum(hash_counts := [len(sketch.hashes) for sketch in merged]) > 4 * MAX_SKETCH_HASHES:
        largest = merged[index := hash_counts.index(max(hash_counts))]
        merged[index] = replace(largest, stride=2 * largest.stride, hashes=largest.hashes[1::2])
    return merged


def estimate_overlap(
    sketch: NgramSketch, dataset: Dataset, passage_length: int, split: Split = "val"
) -> Overlap:
    """How much of a held-out `split`, templates excluded, is in sketched passages of `passage_length`."""
    tokens, length = dataset.split(split).read(0, len(dataset.split(split))), sketch.ngram_length
    if len(tokens) < length:
        return Overlap(0, 0.0)
    hashes = _hash_ngrams(tokens, length)
    # An n-gram that is nearly all template would match by chance, so a quarter of it must be other text.
    phrase_length = -(-length // 4)
    is_content = ~_find_template_tokens(tokens, dataset, max(phrase_length, 4))
    is_eligible = _sum_windows(is_content, length) >= phrase_length
    positions = np.flatnonzero(is_eligible & np.isin(hashes, sketch.hashes))
    if passage_length > length + sketch.stride:  # keep the runs of matches that span a whole passage
        runs = np.split(positions, np.flatnonzero(np.diff(positions) > max(length, sketch.stride)) + 1)
        min_span = passage_length - length - sketch.stride
        positions = np.concatenate([run if len(run) and np.ptp(run) >= min_span else run[:0] for run in runs])
    return Overlap(len(np.unique(hashes[positions])), float(is_eligible.sum()) / sketch.stride)


def _find_template_tokens(tokens: np.ndarray, dataset: Dataset, phrase_length: int) -> np.ndarray:
    """A mask of the `tokens` that are part of a phrase which recurs in `dataset`."""
    phrases = _hash_ngrams(tokens, phrase_length)
    training_phrases = _hash_ngrams(dataset.split("train").read(0, _TEMPLATE_SAMPLE_TOKENS), phrase_length)
    values, counts = np.unique(np.concatenate([phrases, training_phrases]), return_counts=True)
    is_start = np.isin(phrases, values[counts >= _TEMPLATE_MIN_COUNT])
    return _sum_windows(np.pad(is_start, phrase_length - 1), phrase_length)[: len(tokens)] > 0


def _sum_windows(values: np.ndarray, length: int) -> np.ndarray:
    sums = np.concatenate([[0], np.cumsum(values)])
    window_sums: np.ndarray = sums[length:] - sums[:-length]
    return window_sums


def _hash_ngrams(tokens: np.ndarray, length: int, stride: int = 1) -> np.ndarray:
    """Stored sketches depend on this function, so it must never change."""
    if len(tokens) < length:
        return np.empty(0, dtype=np.uint64)
    ngrams = np.lib.stride_tricks.sliding_window_view(tokens, length)[::stride]
    return mix_bits(np.einsum("ij,j->i", ngrams, mix_bits(np.arange(1, length + 1, dtype=np.uint64))))
