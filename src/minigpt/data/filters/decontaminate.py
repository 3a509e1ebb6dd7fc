"""Decontamination: dropping documents that overlap a benchmark, so its score is not memorization."""

import re
from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import Any

import numpy as np

from minigpt.config import DataConfig
from minigpt.data.build.corpus import Corpus
from minigpt.data.build.spool import Block
from minigpt.data.filters.clean import normalize_text
from minigpt.data.filters.ngrams import HashSet, find_words, hash_ngrams
from minigpt.data.ingest.archives import iterate_members, translate_read_errors
from minigpt.data.ingest.records import read_member_rows
from minigpt.data.ingest.sources import Source, SourceFinder
from minigpt.errors import UserError
from minigpt.tokenizer.parallel import parallel_map

# A document is contaminated if it contains any 13-gram of a benchmark's text, as for GPT-3, or the whole of a
# shorter text. Fewer than 8 words can match by chance.
MIN_WORDS, MAX_WORDS = 8, 13
_TEXTS_PER_BATCH = 5000
# A task's prompt labels, which a copy of its question in a document need not have.
_PROMPT_LABELS = re.compile(r"\A\s*(?:Question|Q):|\n\s*(?:Answer|A):\s*\Z")


class BenchmarkIndex:
    """The n-grams of benchmark files, each with the row that it came from."""

    def __init__(self, files: Sequence[Source], data: DataConfig) -> None:
        self.locations: list[dict[str, Any]] = []
        self._parts: list[tuple[int, np.ndarray, np.ndarray]] = []
        for file in files:
            part_count = len(self._parts)
            self._add_file(file, data.model_copy(update={"format": "auto", "encoding": "auto"}))
            if len(self._parts) == part_count:
                raise UserError(
                    f"{file.name} has no text of {MIN_WORDS} words or more to look for. "
                    "Remove it from data.decontaminate."
                )
        self._lengths = sorted({n for n, _, _ in self._parts})
        self._hashes = np.concatenate([hashes for _, hashes, _ in self._parts])
        self._rows = np.concatenate([rows for _, _, rows in self._parts])
        order = self._hashes.argsort(kind="stable")
        self._hashes, self._rows, self._parts = self._hashes[order], self._rows[order], []
        self._set = HashSet([self._hashes])

    def _add_file(self, file: Source, data: DataConfig) -> None:
        finder = SourceFinder()
        texts: list[tuple[int, bytes]] = []
        with translate_read_errors(file.name), file.path.open("rb") as stream:
            for member in iterate_members(file, stream, finder):
                for line, row in read_member_rows(member, data, finder):
                    texts += [(len(self.locations), text) for text in _iterate_row_texts(row)]
                    self.locations.append({"source": member.name, "line": line})
                    if len(texts) >= _TEXTS_PER_BATCH:
                        self._index_texts(texts)
                        texts = []
        self._index_texts(texts)

    def _index_texts(self, texts: list[tuple[int, bytes]]) -> None:
        rows = np.array([row for row, _ in texts], dtype=np.int32)
        edges = np.cumsum([0, *(len(text) + 1 for _, text in texts)])
        words = find_words(b" ".join(text for _, text in texts))
        counts = np.diff(words.starts.searchsorted(edges))
        span_indices = np.arange(len(texts)).repeat(counts)
        for n in range(MIN_WORDS, MAX_WORDS + 1):
            hashes, first_words = hash_ngrams(words, n, edges[:-1])
            is_selected = np.minimum(counts[span_indices[first_words]], MAX_WORDS) == n
            if is_selected.any():
                self._parts.append((n, hashes[is_selected], rows[span_indices[first_words[is_selected]]]))

    def find_matches(self, block: Block) -> dict[int, dict[str, Any]]:
        """For each span of the block that overlaps a benchmark, its index and what it matched."""
        words, block_matches = find_words(block.text), {}
        for n in self._lengths:
            hashes, first_words = hash_ngrams(words, n, block.starts)
            hits = self._set.find_members(hashes)
            span_indices, earliest = np.unique(
                block.get_span_indices(words.starts[first_words[hits]]), return_index=True
            )
            for span_index, hit in zip(span_indices.tolist(), hits[earliest], strict=True):
                passage = block.text[
                    words.starts[first_words[hit]] : words.stops[first_words[hit] + n - 1]
                ].decode()
                location = self.locations[self._rows[self._hashes.searchsorted(hashes[hit])]]
                block_matches[block.first_span + span_index] = {"matched": location, "passage": passage}
        return block_matches


def drop_contaminated(corpus: Corpus, benchmarks: BenchmarkIndex) -> None:
    documents = corpus.kept[~corpus.held_out[corpus.kept]]
    blocks = corpus.spool.iterate_blocks(corpus.spans[documents], "Decontaminating", overlap=1024)
    matches: dict[int, dict[str, Any]] = {}
    for block_matches in parallel_map(benchmarks.find_matches, blocks):
        matches |= block_matches
    corpus.drop_documents("contaminated", ((documents[index], matches[index]) for index in sorted(matches)))


def _iterate_row_texts(row: Any) -> Iterator[bytes]:
    """Yield each string of a row, and the junction of each pair, such as a question and its answer."""
    strings = [
        _PROMPT_LABELS.sub("", normalize_text(string)).encode(errors="ignore")
        for string in dict.fromkeys(_iterate_strings(row))
    ]
    yield from strings
    phrases = [words for string in strings if len(words := string.split()) > 1][:16]
    for prefix, suffix in permutations(phrases, 2):
        yield b" ".join(prefix[1 - MAX_WORDS :] + suffix[: MAX_WORDS - 1])


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)
