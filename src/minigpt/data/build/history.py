"""The record of where each document went, so that it keeps its split when the corpus grows.

A split of whole documents with a given size cannot be a function of each document alone: one added book
changes which books come nearest to that size. So a dataset records its split, and later ones inherit it.
"""

import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from minigpt.data.build.corpus import Corpus, hash_source_name
from minigpt.data.build.spool import Spans, find_containing_spans, get_span_lengths, merge_spans
from minigpt.data.dataset import Dataset
from minigpt.data.manifest import HISTORY, SPLITS, Split
from minigpt.errors import UserError
from minigpt.tokenizer.bulk import DOCUMENT_SEPARATOR

_DOCUMENT = np.dtype([("digest", "<u8"), ("length", "<i8"), ("name_hash", "<u8")])
_DECODE_TOKENS = 2**18


@dataclass(frozen=True)
class SplitRecord:
    """The split of one dataset."""

    documents: np.ndarray
    """Of type _DOCUMENT. `name_hash` is 0 unless the document is a whole file."""
    held_out: np.ndarray
    """Rows of: index in `documents`, start and stop offsets in that document, index in SPLITS."""


@dataclass(frozen=True)
class SplitHistory:
    """The splits that a new dataset inherits, newest first."""

    records: Sequence[SplitRecord] = ()
    is_binding: bool = True
    """If false, no model depends on the records, and they apply only if text has been added to the corpus."""
    keeps_tails: bool = False
    """Hold out the end of a text even if it is atypical, to reproduce data of format version 1."""

    def select_records(self, corpus: Corpus) -> list[SplitRecord]:
        """The records that apply to `corpus`."""
        records = list(self.records)
        if self.is_binding or not records:
            return records
        previous = records[0].documents
        if np.array_equal(previous["digest"], corpus.digests[corpus.kept]):
            return records[1:]  # the same text and the same inheritance give the same split
        _, indices, is_edited = _match_documents(corpus, corpus.kept, previous)
        return records if np.isin(previous["digest"], previous["digest"][indices[~is_edited]]).all() else []


def locate_recorded_spans(corpus: Corpus, records: Sequence[SplitRecord]) -> tuple[Spans, dict[Split, Spans]]:
    """The spans of `corpus` that `records` cover, and those among them that were held out."""
    remaining = corpus.kept
    known, held_out = [np.empty((0, 2), np.int64)], [np.empty((0, 3), np.int64)]
    for record in records:
        matched, indices, is_edited = _match_documents(corpus, remaining, record.documents)
        spans, old_lengths = (
            corpus.spans[remaining[matched]],
            record.documents["length"][indices],
        )
        spans[~is_edited, 1] = (spans[:, 0] + old_lengths)[~is_edited]  # appended text is new
        known.append(spans)
        remaining = np.delete(remaining, matched)
        positions = np.full(len(record.documents), -1)
        positions[indices] = np.arange(len(indices))
        rows = record.held_out[positions[record.held_out[:, 0]] >= 0]
        owners = positions[rows[:, 0]]
        is_whole = rows[:, 2] - rows[:, 1] == old_lengths[owners]
        extents = np.where(is_whole[:, None], spans[owners], spans[owners, :1] + rows[:, 1:3])
        # Offsets into an edited document are invalid, so a part of one is not held out again.
        held_out.append(np.column_stack([extents, rows[:, 3]])[is_whole | ~is_edited[owners]])
    rows = np.concatenate(held_out)
    by_split = {split: merge_spans(rows[rows[:, 2] == index, :2]) for index, split in enumerate(SPLITS)}
    return merge_spans(np.concatenate(known)), by_split


def write_history(
    workspace: Path, corpus: Corpus, spans: dict[Split, Spans], inherited: Sequence[SplitRecord]
) -> None:
    document_spans, held_out = corpus.spans[corpus.kept], []
    for index, split in enumerate(SPLITS[1:], 1):
        owners = find_containing_spans(document_spans, spans[split])
        offsets = spans[split] - document_spans[owners, :1]
        held_out.append(np.column_stack([owners, offsets, np.full(len(owners), index)]))
    records = [SplitRecord(_list_documents(corpus, corpus.kept), np.concatenate(held_out)), *inherited]
    np.savez(workspace / HISTORY, *(array for each in records for array in (each.documents, each.held_out)))


def read_split_records(dataset: Dataset) -> list[SplitRecord]:
    """The dataset's own record, then those that it inherited. Token files have none."""
    if not dataset.manifest.documents.read:
        return []
    if not dataset.manifest.has_sources:
        return [_recover_record(dataset)]
    path = dataset.directory / HISTORY
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            return [
                SplitRecord(arrays[f"arr_{index}"], arrays[f"arr_{index + 1}"])
                for index in range(0, len(arrays), 2)
            ]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is missing or damaged ({error}).") from error


def _list_documents(corpus: Corpus, indices: np.ndarray) -> np.ndarray:
    documents = np.empty(len(indices), _DOCUMENT)
    documents["digest"] = corpus.digests[indices]
    documents["length"] = get_span_lengths(corpus.spans)[indices]
    documents["name_hash"] = corpus.hash_file_names()[indices]
    return documents


def _match_documents(
    corpus: Corpus, corpus_indices: np.ndarray, recorded: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Match by content, or else by file name. Returns the indices of the matches in `corpus_indices` and in
    `recorded`, and whether each has changed other than by appended text."""
    documents = _list_documents(corpus, corpus_indices)
    indices = _find_indices(documents["digest"], recorded["digest"])
    by_name = _find_indices(documents["name_hash"], recorded["name_hash"])
    is_edited = np.zeros(len(documents), dtype=bool)
    for document in np.flatnonzero((indices < 0) & (by_name >= 0) & (documents["name_hash"] != 0)):
        indices[document] = by_name[document]
        start, stop = corpus.spans[corpus_indices[document]]
        old, digest = recorded[by_name[document]], xxhash.xxh3_64()
        for block in corpus.spool.iterate_blocks(np.array([[start, min(stop, start + old["length"])]])):
            digest.update(block.text)
        is_edited[document] = digest.intdigest() != old["digest"]
    matched = np.flatnonzero(indices >= 0)
    return matched, indices[matched], is_edited[matched]


def _find_indices(values: np.ndarray, table: np.ndarray) -> np.ndarray:
    """For each value, its first index in `table`, or -1."""
    order = table.argsort(kind="stable")
    indices = order[table[order].searchsorted(values).clip(max=len(table) - 1)]
    return np.where(table[indices] == values, indices, -1)


def _recover_record(dataset: Dataset) -> SplitRecord:
    """Format version 1 has no record. Its whole documents are decoded, and its files are known by name."""
    train, val = (np.fromiter(_decode_documents(dataset, split), _DOCUMENT) for split in SPLITS[:2])
    files = np.array([(0, 0, hash_source_name(name)) for name in dataset.manifest.recipe.files], _DOCUMENT)
    held_out = np.zeros((len(val), 4), dtype=np.int64)
    held_out[:, 0], held_out[:, 2] = len(train) + np.arange(len(val)), val["length"]
    held_out[:, 3] = SPLITS.index("val")
    return SplitRecord(np.concatenate([train, val, files]), held_out)


def _decode_documents(dataset: Dataset, split: Split) -> Iterator[tuple[int, int, int]]:
    tokenizer, stream = dataset.tokenizer, dataset.split(split)
    token_bytes = [
        DOCUMENT_SEPARATOR if id == tokenizer.eot_id else tokenizer.get_token_bytes(id)
        for id in range(tokenizer.vocab_size)
    ]
    digest, length = xxhash.xxh3_64(), 0
    for start in range(0, len(stream), _DECODE_TOKENS):
        text = b"".join(map(token_bytes.__getitem__, stream.read(start, start + _DECODE_TOKENS).tolist()))
        for index, part in enumerate(text.split(DOCUMENT_SEPARATOR)):
            if index:
                yield digest.intdigest(), length, 0
                digest, length = xxhash.xxh3_64(), 0
            digest.update(part)
            length += len(part)
    yield digest.intdigest(), length, 0
