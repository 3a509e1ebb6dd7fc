"""The corpus during preparation: its text in a spool file, and per-document metadata in memory."""

import json
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from minigpt.data.build.spool import Spans, Spool
from minigpt.data.ingest.documents import CleanedBatch
from minigpt.data.ingest.sources import get_sort_key
from minigpt.data.manifest import DROPPED, Documents
from minigpt.errors import UserError
from minigpt.tokenizer.bulk import DOCUMENT_SEPARATOR

MAX_DOCUMENTS = 200_000_000


class Corpus:
    """Documents are indexed in reading order. `kept` lists those not dropped, by file name and line."""

    spans: Spans
    digests: np.ndarray
    held_out: np.ndarray
    """Whether a document is from one of data.val_files or data.test_files."""
    kept: np.ndarray

    def __init__(self, workspace: Path) -> None:
        self._spool_path = workspace / "text"
        self.spool = Spool(self._spool_path)
        self.boilerplate_bytes = 0
        self._drop_log = (workspace / DROPPED).open("w", encoding="utf-8", newline="\n")
        self._drop_counts: Counter[str] = Counter()
        self.names: list[str] = []
        self._name_starts = array("q")  # for each name, its first document
        self._lines = array("q")

    def close(self) -> None:
        self._drop_log.close()
        self.spool.file.close()
        self._spool_path.unlink()

    def append_batches(self, batches: Iterable[CleanedBatch]) -> None:
        starts, digests, violations = array("q"), array("Q"), array("q")
        held_out: list[bool] = []  # for each name
        position, digest = 0, xxhash.xxh3_64()
        for batch in batches:
            if self.names[-1:] != [batch.name] or held_out[-1] != batch.held_out:
                self.names.append(batch.name)
                self._name_starts.append(len(starts))
                held_out.append(batch.held_out)
            continued = int(not batch.lines[0])
            continuation, new_texts = b"".join(batch.texts[:continued]), batch.texts[continued:]
            if continued:
                digest.update(continuation)
                digests[-1] = digest.intdigest()
            if new_texts:
                digest = xxhash.xxh3_64(new_texts[-1])  # the next batch may continue it
                digests.extend(map(xxhash.xxh3_64_intdigest, new_texts))
                strides = [len(text) + len(DOCUMENT_SEPARATOR) for text in new_texts[:-1]]
                starts.extend(
                    accumulate(strides, initial=position + len(continuation) + len(DOCUMENT_SEPARATOR))
                )
                self._lines.extend(batch.lines[continued:])
            for index, (reason, detail) in batch.violations.items():
                violations.append(len(starts) - len(batch.texts) + index)
                excerpt = batch.texts[index][:200].decode(errors="ignore")
                self._log_dropped(violations[-1], reason, excerpt, matched=detail)
            position += self.spool.file.write(DOCUMENT_SEPARATOR.join([continuation, *new_texts]))
            self.boilerplate_bytes += batch.boilerplate_bytes
            if len(starts) > MAX_DOCUMENTS:
                raise UserError(f"There are over {MAX_DOCUMENTS:,} documents. Join short ones, or use fewer.")

        edges = np.append(starts, position + len(DOCUMENT_SEPARATOR)).astype(np.int64)
        self.spans = np.stack([edges[:-1], edges[1:] - len(DOCUMENT_SEPARATOR)], axis=1)
        self.digests = np.array(digests, dtype=np.uint64)
        bounds = np.append(self._name_starts, len(starts)).astype(np.int64)
        self.held_out = np.repeat(np.array(held_out, dtype=bool), np.diff(bounds))
        # An archive lists its members in any order.
        by_name = sorted(range(len(self.names)), key=lambda index: get_sort_key(self.names[index]))
        ranges = (np.arange(bounds[index], bounds[index + 1]) for index in by_name)
        self.kept = np.concatenate([np.empty(0, dtype=np.int64), *ranges])
        self._remove_documents(violations)

    def get_location(self, document: int) -> dict[str, Any]:
        name = self.names[bisect_right(self._name_starts, document) - 1]
        return {"source": name, "line": self._lines[document]}

    def find_documents(self, spans: Spans) -> np.ndarray:
        """The index of the document that contains each span."""
        return self.spans[:, 0].searchsorted(spans[:, 0], side="right") - 1

    def find_sources(self, spans: Spans) -> np.ndarray:
        """The index in `names` of each span's source."""
        return np.searchsorted(self._name_starts, self.find_documents(spans), side="right") - 1

    def hash_file_names(self) -> np.ndarray:
        """For each document that is a whole file, the hash of its name. For a row, 0."""
        counts = np.diff(self._name_starts, append=len(self.spans))
        hashes = np.fromiter(map(hash_source_name, self.names), np.uint64)
        hashes[counts != 1] = 0
        return hashes.repeat(counts)

    def is_whole_file(self, document: int) -> bool:
        """Whether the document is the only one of its file, as opposed to a row."""
        index = bisect_right(self._name_starts, document)
        end = self._name_starts[index] if index < len(self._name_starts) else len(self.spans)
        return end - self._name_starts[index - 1] == 1

    def drop_documents(self, reason: str, decisions: Iterable[tuple[int, dict[str, Any]]]) -> None:
        """Drop and log documents. `decisions` gives each one's index and the details of its match."""
        documents = array("q")
        for document, details in decisions:
            documents.append(document)
            self._log_dropped(
                document, reason, self.spool.read_excerpt(*self.spans[document].tolist()), **details
            )
        self._remove_documents(documents)

    def count_documents(self) -> Documents:
        return Documents(read=len(self.spans), kept=len(self.kept), dropped=dict(self._drop_counts))

    def _log_dropped(self, document: int, reason: str, excerpt: str, **details: Any) -> None:
        self._drop_counts[reason] += 1
        self._drop_log.write(
            format_log_line({**self.get_location(document), "reason": reason, **details, "excerpt": excerpt})
        )

    def _remove_documents(self, documents: "array[int]") -> None:
        is_kept = np.ones(len(self.spans), dtype=bool)
        is_kept[np.asarray(documents)] = False
        self.kept = self.kept[is_kept[self.kept]]


def hash_source_name(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode(errors="backslashreplace"))


def format_log_line(entry: dict[str, Any]) -> str:
    """One JSON line with non-ASCII text unescaped. Surrogates from non-UTF-8 file names are escaped."""
    return json.dumps(entry, ensure_ascii=False).encode(errors="backslashreplace").decode() + "\n"
