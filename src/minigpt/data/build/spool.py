"""The spool: a temporary file with the cleaned corpus, which the stages stream in blocks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from minigpt.console import create_progress_bar
from minigpt.tokenizer.bulk import DOCUMENT_SEPARATOR

# Small enough that the arrays made from one block stay in the processor's cache.
BLOCK_BYTES = 2**19
# A document up to this size is a record: a row, a page or a chat. A longer one is continuous text.
RECORD_BYTES = 2**15

# Positions at which every split pattern ends a pre-token, so that splitting changes no token or word.
_BOUNDARY = re.compile(r"(?<=\S)(?= )|(?<=\S\n)(?=\S)|(?<=[^\W\d_])(?=[，。、,.;])")
_BOUNDARY_SEARCH_BYTES = 4096

type Spans = np.ndarray
"""Parts of the spool, as an int64 array of shape (n, 2): start and stop in bytes."""


def get_span_lengths(spans: Spans) -> np.ndarray:
    result: np.ndarray = spans[:, 1] - spans[:, 0]
    return result


def is_record(spans: Spans) -> np.ndarray:
    return get_span_lengths(spans) <= RECORD_BYTES


def count_span_bytes(spans: Spans) -> int:
    return int(get_span_lengths(spans).sum())


def merge_spans(spans: Spans) -> Spans:
    """Sort `spans`, and merge those that overlap or are adjacent."""
    if not len(spans):
        return spans
    spans = spans[spans[:, 0].argsort()]
    max_stops = np.maximum.accumulate(spans[:, 1])
    gaps = np.flatnonzero(spans[1:, 0] > max_stops[:-1])
    return np.stack([spans[np.append(0, gaps + 1), 0], max_stops[np.append(gaps, -1)]], axis=1)


def intersect_spans(spans: Spans, others: Spans) -> Spans:
    """The parts of `spans` that lie within the disjoint `others`, in the order of `spans`."""
    others = others[others[:, 0].argsort()]
    firsts = others[:, 1].searchsorted(spans[:, 0], side="right")
    counts = others[:, 0].searchsorted(spans[:, 1]) - firsts
    overlapping = others[(firsts - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())]
    repeated = spans.repeat(counts, axis=0)
    result: Spans = overlapping.clip(repeated[:, :1], repeated[:, 1:])
    return result


def subtract_spans(spans: Spans, removals: Spans) -> Spans:
    """`spans` minus `removals`, in the order of `spans`."""
    edges = np.concatenate([[-1], merge_spans(removals).ravel(), [np.iinfo(np.int64).max]])
    return intersect_spans(spans, edges.reshape(-1, 2))


def find_containing_spans(spans: Spans, parts: Spans) -> np.ndarray:
    order = spans[:, 0].argsort()
    span_indices: np.ndarray = order[spans[order, 0].searchsorted(parts[:, 0], side="right") - 1]
    return span_indices


@dataclass
class Block:
    """Several whole spans, or a part of a long one."""

    text: bytes
    """The spans' text, with DOCUMENT_SEPARATOR after each span except the last of the stream."""
    first_span: int
    """The index of the block's first span among the spans being read."""
    starts: np.ndarray
    """Each span's offset in `text`."""
    spool_starts: np.ndarray
    """Each span's offset in the spool."""

    def get_span_indices(self, offsets: np.ndarray) -> np.ndarray:
        """For each offset in `text`, the index within this block of the span that contains it."""
        return self.starts.searchsorted(offsets, side="right") - 1

    def to_spool_offsets(self, offsets: np.ndarray) -> np.ndarray:
        positions: np.ndarray = offsets + (self.spool_starts - self.starts)[self.get_span_indices(offsets)]
        return positions


class Spool:
    """UTF-8 documents joined by DOCUMENT_SEPARATOR. Read instead of mapped, to bound resident memory."""

    def __init__(self, path: Path) -> None:
        self.file = path.open("w+b")

    def read(self, start: int, stop: int) -> bytes:
        self.file.seek(start)
        return self.file.read(stop - start)

    def read_excerpt(self, start: int, stop: int) -> str:
        return self.read(start, min(stop, start + 200)).decode(errors="ignore")

    def iterate_blocks(
        self, spans: Spans, description: str | None = None, *, overlap: int = 0
    ) -> Iterator[Block]:
        """Yield the text of `spans` in order, with a progress bar if `description` is given.

        Each part of a long span overlaps the next by about `overlap` bytes, so that no n-gram is missed.
        """
        progress = (
            create_progress_bar(description, count_span_bytes(spans), unit="B", unit_scale=True)
            if description
            else None
        )
        for first, parts in self.plan_blocks(spans, BLOCK_BYTES):
            last = first + len(parts) - 1
            text, stop, span_stop = self.read_spans(parts), int(parts[-1, 1]), int(spans[last, 1])
            if stop < span_stop and overlap:
                text += self.read(stop, self.find_boundary(stop + overlap, span_stop))
            elif stop == span_stop and last < len(spans) - 1:
                text += DOCUMENT_SEPARATOR
            lengths = get_span_lengths(parts) + len(DOCUMENT_SEPARATOR)
            yield Block(text, first, lengths.cumsum() - lengths, parts[:, 0])
            if progress is not None:
                progress.update(count_span_bytes(parts))
        if progress is not None:
            progress.close()

    def count_blocks(self, spans: Spans) -> int:
        return sum(1 for _ in self.plan_blocks(spans, BLOCK_BYTES))

    def plan_blocks(self, spans: Spans, block_bytes: int) -> Iterator[tuple[int, Spans]]:
        """Group short spans and split long ones to about `block_bytes`. Yields (first index, spans)."""
        ends = (get_span_lengths(spans) + len(DOCUMENT_SEPARATOR)).cumsum()
        first = 0
        while first < len(spans):
            preceding_bytes = ends[first - 1] if first else 0
            last = int(ends.searchsorted(preceding_bytes + block_bytes, side="right"))
            if last > first:
                yield first, spans[first:last]
            else:
                start, stop = spans[first].tolist()
                while start < stop:
                    boundary = self.find_boundary(start + block_bytes, stop)
                    yield first, np.array([[start, boundary]])
                    start = boundary
            first = max(last, first + 1)

    def read_spans(self, spans: Spans) -> bytes:
        """The text of `spans`, joined by DOCUMENT_SEPARATOR. Adjacent spans are read in one call."""
        gaps = np.flatnonzero(spans[1:, 0] != spans[:-1, 1] + len(DOCUMENT_SEPARATOR))
        starts, stops = spans[np.append(0, gaps + 1), 0], spans[np.append(gaps, -1), 1]
        return DOCUMENT_SEPARATOR.join(map(self.read, starts.tolist(), stops.tolist()))

    def find_boundary(self, position: int, stop: int) -> int:
        """The next pre-token boundary from `position`, or the next character start if none is near."""
        if position + _BOUNDARY_SEARCH_BYTES >= stop:
            return stop
        window = self.read(position, position + _BOUNDARY_SEARCH_BYTES)
        aligned = window.lstrip(bytes(range(0x80, 0xC0)))
        text = aligned.decode(errors="ignore")
        boundary = _BOUNDARY.search(text)
        return (
            position
            + len(window)
            - len(aligned)
            + (len(text[: boundary.start()].encode()) if boundary else 0)
        )
