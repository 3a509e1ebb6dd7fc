"""Hashing the units of text by which the training and validation splits are compared."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from minigpt.data.build.spool import Block, Spans, Spool, is_record
from minigpt.data.filters.ngrams import HashSet, find_words, hash_ngrams
from minigpt.data.filters.templates import Template
from minigpt.tokenizer.bulk import DOCUMENT_SEPARATOR
from minigpt.tokenizer.parallel import parallel_map

# The opening of a record is its first 6 words, and each 8-gram within its first 24.
_PREFIX_WORDS, _OPENING_NGRAM_WORDS, _OPENING_WORDS = 6, 8, 24


class Unit(IntEnum):
    """The value is added to each hash, so that units of different kinds never match."""

    PASSAGE = 0  # an n-gram of data.leak_words words, template words left out
    OPENING = 1  # the start of a record, template words left out: typically its question
    RECORD = 2  # all words of a record
    LINE = 3  # all words of a line, unless the template covers it


class Matches(NamedTuple):
    """Occurrences of one kind of unit."""

    hashes: np.ndarray
    span_indices: np.ndarray
    """The index of each one's span."""
    extents: Spans
    word_counts: np.ndarray


@dataclass
class _HashedUnits:
    hashes: np.ndarray
    locate: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]
    """For indices into `hashes`: the start and stop offsets in the block, and the word counts."""


@dataclass(frozen=True)
class LeakScanner:
    spool: Spool
    passage_words: int
    template: Template
    is_continuous: bool
    """Whether the spans are parts of continuous texts, so that none is a record however short it is."""

    def select_records(self, spans: Spans) -> np.ndarray:
        return is_record(spans) & (not self.is_continuous)

    def find_shared(self, val: Spans, train: Spans) -> HashSet:
        """The hashes of all units that occur in both `val` and `train`."""
        in_val = HashSet(self._scan_spans(val, tuple(Unit), lambda block, units: units.hashes))
        is_shared = np.zeros(len(in_val.hashes), dtype=bool)
        for hashes in self._scan_spans(
            train, tuple(Unit), lambda _, u: u.hashes[in_val.find_members(u.hashes)]
        ):
            is_shared[in_val.hashes.searchsorted(hashes)] = True
        return HashSet([in_val.hashes[is_shared]])

    def find_matches(self, spans: Spans, unit: Unit, hash_set: HashSet) -> Matches:
        """Where in `spans` the units with a hash in `hash_set` occur."""

        def collect_results(block: Block, units: _HashedUnits) -> Matches:
            hits = hash_set.find_members(units.hashes)
            starts, stops, word_counts = units.locate(hits)
            extents = block.to_spool_offsets(np.stack([starts, stops], axis=1))
            return Matches(
                units.hashes[hits], block.first_span + block.get_span_indices(starts), extents, word_counts
            )

        empty = Matches(np.empty(0, np.uint64), np.empty(0, int), np.empty((0, 2), int), np.empty(0, int))
        return Matches(
            *map(np.concatenate, zip(empty, *self._scan_spans(spans, [unit], collect_results), strict=True))
        )

    def list_keys(
        self, spans: Spans, units: Sequence[Unit], stride: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Span indices and hashes of every record, and of one in `stride` other units, chosen by hash."""

        def collect_results(block: Block, hashed: _HashedUnits) -> tuple[np.ndarray, np.ndarray]:
            sampled = np.arange(len(hashed.hashes))
            if stride > 1 and len(sampled) > len(block.starts):
                sampled = sampled[hashed.hashes <= (2**64 - 1) // stride]
            return block.first_span + block.get_span_indices(hashed.locate(sampled)[0]), hashed.hashes[
                sampled
            ]

        empty = np.empty(0, int), np.empty(0, np.uint64)
        span_indices, hashes = zip(empty, *self._scan_spans(spans, units, collect_results), strict=True)
        return np.concatenate(span_indices), np.concatenate(hashes)

    def _scan_spans[T](
        self, spans: Spans, units: Sequence[Unit], collect_results: Callable[[Block, _HashedUnits], T]
    ) -> Iterator[T]:
        records = self.select_records(spans)

        def scan_block(block: Block) -> list[T]:
            hasher = _BlockHasher(block, self.template, records[block.first_span :][: len(block.starts)])
            results = []
            for unit in units:
                hashed = hasher.hash_units(unit, self.passage_words)
                if unit:
                    hashed.hashes += np.uint64(unit)
                results.append(collect_results(block, hashed))
            return results

        blocks = self.spool.iterate_blocks(spans, "Looking for leaks", overlap=64 * self.passage_words)
        for results in parallel_map(scan_block, blocks):
            yield from results


class _BlockHasher:
    def __init__(self, block: Block, template: Template, records: np.ndarray) -> None:
        self.block, self.records = block, records
        self.words = find_words(block.text)
        self.content_words = template.mask_words(self.words, block.starts)
        self.stops = np.append(
            block.starts[1:] - len(DOCUMENT_SEPARATOR), len(block.text.removesuffix(DOCUMENT_SEPARATOR))
        )

    def hash_units(self, unit: Unit, passage_words: int) -> _HashedUnits:
        match unit:
            case Unit.PASSAGE:
                hashes, firsts = hash_ngrams(self.content_words, passage_words, self.block.starts)
                return _HashedUnits(hashes, lambda hits: self._locate_ngrams(firsts[hits], passage_words))
            case Unit.OPENING:
                return self._hash_openings()
            case Unit.RECORD:
                return self._hash_extents(self.block.starts[self.records], self.stops[self.records])
            case Unit.LINE:
                return self._hash_extents(*self._find_lines())

    def _locate_ngrams(
        self, firsts: np.ndarray, lengths: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        words = self.content_words
        return words.starts[firsts], words.stops[firsts + lengths - 1], np.broadcast_to(lengths, firsts.shape)

    def _hash_openings(self) -> _HashedUnits:
        edges = np.append(
            self.content_words.starts.searchsorted(self.block.starts), len(self.content_words.hashes)
        )
        record_firsts, word_counts = edges[:-1][self.records], np.diff(edges)[self.records]
        counts = (np.minimum(word_counts, _OPENING_WORDS) - _OPENING_NGRAM_WORDS + 1).clip(0)
        ngrams = (record_firsts - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())
        prefixes = record_firsts[word_counts >= _PREFIX_WORDS]
        firsts = np.concatenate([ngrams, prefixes])
        lengths = np.repeat([_OPENING_NGRAM_WORDS, _PREFIX_WORDS], [len(ngrams), len(prefixes)])
        hashes = self.content_words.hash_ranges(firsts, firsts + lengths)
        return _HashedUnits(hashes, lambda hits: self._locate_ngrams(firsts[hits], lengths[hits]))

    def _hash_extents(self, starts: np.ndarray, stops: np.ndarray) -> _HashedUnits:
        firsts, ends = self.words.starts.searchsorted(starts), self.words.starts.searchsorted(stops)
        hashes = self.words.hash_ranges(firsts, ends)
        return _HashedUnits(hashes, lambda hits: (starts[hits], stops[hits], ends[hits] - firsts[hits]))

    def _find_lines(self) -> tuple[np.ndarray, np.ndarray]:
        """The extents of the lines with a word outside the template. A record of one line has none."""
        if self.records.all() and b"\n" not in self.block.text:
            return np.empty(0, int), np.empty(0, int)
        breaks = np.flatnonzero(np.frombuffer(self.block.text, np.uint8) == ord("\n")) + 1
        starts = np.sort(np.concatenate([self.block.starts, breaks]), kind="stable")
        stops = np.sort(np.concatenate([breaks, self.stops]), kind="stable")
        has_content_word = (
            np.diff(self.content_words.starts.searchsorted(starts), append=len(self.content_words.hashes)) > 0
        )
        return starts[has_content_word], stops[has_content_word]
