"""Choosing the text to hold out, before any tokenizer is trained."""

import sys
from dataclasses import dataclass
from itertools import islice

import numpy as np

from minigpt.config import DataConfig
from minigpt.data.build.corpus import Corpus
from minigpt.data.build.spool import Spans, Spool, count_span_bytes, get_span_lengths, subtract_spans
from minigpt.data.filters.ngrams import mix_bits
from minigpt.data.manifest import SplitMethod
from minigpt.errors import UserError

# Whole documents are held out if their size is within this relative tolerance of the target.
TOLERANCE = 0.2
# The end of a text is atypical if its byte frequencies deviate this many times as much as the median part's.
# Tiny Shakespeare measures about 1.2, and books that end in long notes 10 or more.
_MAX_DEVIATION_RATIO = 2
_PART_COUNT, _MIN_PASSAGE_BYTES, _MAX_SAMPLE_BYTES = 10, 500, 2**18


@dataclass
class SplitSpans:
    train: Spans
    val: Spans
    """The held-out text, also when it becomes the test split."""
    method: SplitMethod


def get_val_fraction(data: DataConfig, text_bytes: int) -> float:
    """By default a tenth, until that is 1 MB; then 1 MB, until that is 0.5%; and never over 100 MB."""
    if data.val_fraction != "auto":
        return data.val_fraction
    return min(0.1, max(1e6 / text_bytes, 0.005), 100e6 / text_bytes)


def split_spans(
    corpus: Corpus, spans: Spans, fraction: float, data: DataConfig, *, keeps_tails: bool
) -> SplitSpans:
    """Hold out `fraction` of `spans`. With `keeps_tails`, even an atypical end of a text is held out."""
    documents, target = corpus.find_documents(spans), fraction * count_span_bytes(spans)
    if data.split == "contiguous":
        return _split_at_offset(spans, _find_split_offset(corpus.spool, spans, 1 - fraction))
    if data.split == "document" and len(corpus.kept) == 1:
        raise UserError(
            "data.split=document needs two documents or more, and there is one. Use data.split=auto, or if "
            "the file holds many documents, set data.separator to the string between them."
        )
    if np.ptp(documents):
        is_val = choose_validation(
            get_span_lengths(spans), corpus.digests[documents], target, data.split_seed
        )
        if data.split == "document" or abs(count_span_bytes(spans[is_val]) - target) <= TOLERANCE * target:
            return SplitSpans(spans[~is_val], spans[is_val], "document")
    # Whole documents miss the target, so an equal fraction of each large one is held out.
    lengths = get_span_lengths(spans)
    large = spans[lengths >= min(TOLERANCE * target, lengths.max())]
    fraction = min(target / count_span_bytes(large), 1) if len(spans) > 1 else fraction
    parts = [_choose_passages(corpus.spool, span, fraction, keeps_tails) for span in large]
    val = np.concatenate(parts)
    method: SplitMethod = "passages" if len(val) > len(large) else "tails" if len(spans) > 1 else "contiguous"
    return SplitSpans(subtract_spans(spans, val), val[get_span_lengths(val) > 0], method)


def choose_validation(lengths: np.ndarray, digests: np.ndarray, target: float, seed: int) -> np.ndarray:
    """Select documents in a seeded order up to `target` bytes, skipping those that would overshoot.

    The order derives from each document's content hash, so it is independent of names and reading order.
    """
    order = mix_bits(digests + mix_bits(np.array([seed % 2**64], dtype=np.uint64))).argsort(kind="stable")
    chosen = np.zeros(len(lengths), dtype=bool)
    chosen_bytes = 0
    for document in order[lengths[order] <= (1 + TOLERANCE) * target]:
        total = chosen_bytes + lengths[document]
        if total <= (1 + TOLERANCE) * target and abs(total - target) < target - chosen_bytes:
            chosen[document], chosen_bytes = True, total
        if chosen_bytes >= 0.99 * target:
            break
    if not chosen.any():
        chosen[np.abs(lengths - target).argmin()] = True
    if chosen.all():
        chosen[lengths.argmin()] = False
    return chosen


def _choose_passages(spool: Spool, span: np.ndarray, fraction: float, keeps_tails: bool) -> Spans:
    """The last `fraction` of a text. If that is atypical, as end matter is, passages from all of the text."""
    start, stop = span.tolist()
    tail_start = _find_split_offset(spool, span[None], 1 - fraction)
    passage_bytes = (stop - tail_start) // _PART_COUNT
    if keeps_tails or passage_bytes < _MIN_PASSAGE_BYTES or not _is_atypical(spool, start, tail_start, stop):
        return np.array([[tail_start, stop]])
    centers = start + (stop - start) * (2 * np.arange(_PART_COUNT) + 1) // (2 * _PART_COUNT)
    edges = (centers[:, None] + np.array([-1, 1]) * (passage_bytes // 2)).ravel().tolist()
    return np.reshape([_find_word_boundary(spool, edge, stop) for edge in edges], (-1, 2))


def _find_word_boundary(spool: Spool, position: int, stop: int) -> int:
    """`find_boundary` returns its limit if that is near, which would extend a passage to the end."""
    return min(spool.find_boundary(position, sys.maxsize), stop)


def _is_atypical(spool: Spool, start: int, tail_start: int, stop: int) -> bool:
    """Compare the tail and evenly spaced other parts by the Hellinger distance of their bytes."""
    tail_bytes = stop - tail_start
    size = min(tail_bytes, (tail_start - start) // (_PART_COUNT - 1), _MAX_SAMPLE_BYTES)  # no overlap
    offsets = np.linspace(start, tail_start, _PART_COUNT, dtype=np.int64) + (tail_bytes - size) // 2
    samples = [np.frombuffer(spool.read(offset, offset + size), np.uint8) for offset in offsets.tolist()]
    roots = np.sqrt([np.bincount(sample, minlength=256) for sample in samples])
    deviations = np.square(roots - np.median(roots, axis=0)).sum(axis=1)
    return bool(deviations[-1] > _MAX_DEVIATION_RATIO * np.median(deviations[:-1]))


def _find_split_offset(spool: Spool, spans: Spans, fraction: float) -> int:
    """The spool offset at which the first `fraction` of the characters of `spans` ends."""

    def mask_character_starts(text: bytes) -> np.ndarray:
        data = np.frombuffer(text, dtype=np.uint8)
        result: np.ndarray = (data & 0xC0 != 0x80) & (data != 0)
        return result

    counts = np.cumsum(
        [np.count_nonzero(mask_character_starts(block.text)) for block in spool.iterate_blocks(spans)]
    )
    character_index = min(int(round(fraction * counts[-1], 6)), counts[-1] - 1)
    index = int(counts.searchsorted(character_index, side="right"))
    block = next(islice(spool.iterate_blocks(spans), index, None))
    return int(
        block.to_spool_offsets(
            np.flatnonzero(mask_character_starts(block.text))[[character_index - counts[index]]]
        )[0]
    )


def _split_at_offset(spans: Spans, position: int) -> SplitSpans:
    index = int(np.flatnonzero((spans[:, 0] <= position) & (position < spans[:, 1]))[0])
    train, val = spans[: index + 1].copy(), spans[index:].copy()
    train[-1, 1] = val[0, 0] = position
    return SplitSpans(train[get_span_lengths(train) > 0], val, "contiguous")
