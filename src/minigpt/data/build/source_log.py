"""Attributing tokens to source files as they are written, in sources.jsonl."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minigpt.data.build.corpus import Corpus, format_log_line
from minigpt.data.build.spool import Spans
from minigpt.data.manifest import SOURCES, SourceRange, Split
from minigpt.tokenizer import Tokenizer, encode_blocks


class TokenBlock(NamedTuple):
    split: Split
    parts: list[tuple[str, np.ndarray]]
    """Source names, each with token ids."""


def encode_corpus(corpus: Corpus, spans: dict[Split, Spans], tokenizer: Tokenizer) -> Iterator[TokenBlock]:
    """Encode the splits in order with one encoder, whose initialization is slow."""
    pending: deque[tuple[Split, list[str]]] = deque()  # the blocks that the encoder has read ahead

    def iterate_texts() -> Iterator[bytes]:
        for split, split_spans in spans.items():
            sources = corpus.find_sources(split_spans)
            for block in corpus.spool.iterate_blocks(split_spans, "Tokenizing") if len(sources) else ():
                block_sources = sources[block.first_span :][: len(block.starts)]
                firsts = np.flatnonzero(np.diff(block_sources, prepend=-1))
                pending.append((split, [corpus.names[index] for index in block_sources[firsts]]))
                starts = block.starts[firsts].tolist()
                for start, stop in zip(starts, [*starts[1:], None], strict=True):
                    yield block.text[start:stop]

    encoded = encode_blocks(tokenizer, iterate_texts())
    for first_ids in encoded:
        split, names = pending.popleft()
        yield TokenBlock(split, list(zip(names, [first_ids, *islice(encoded, len(names) - 1)], strict=True)))


class SourceLog:
    """Writes a line for each run of tokens from one source. Its memory does not grow with the sources."""

    def __init__(self, workspace: Path) -> None:
        self._file = (workspace / SOURCES).open("w", encoding="utf-8", newline="\n")

    def close(self) -> None:
        self._file.close()

    def record_split(self, split: Split, blocks: Iterable[TokenBlock]) -> Iterator[np.ndarray]:
        """Yield the ids of each of `blocks`, and log their sources."""
        source, start, position = "", 0, 0
        for block in blocks:
            for name, ids in block.parts:
                if name != source:
                    self._write_range(SourceRange(source, split, start, position - start))
                    source, start = name, position
                position += len(ids)
            yield np.concatenate([ids for _, ids in block.parts])
        self._write_range(SourceRange(source, split, start, position - start))

    def _write_range(self, entry: SourceRange) -> None:
        if entry.tokens:
            self._file.write(format_log_line(entry._asdict()))
