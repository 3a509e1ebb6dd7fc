"""From one unpacked file to its records: rows, their fields, and documents between separators."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, cast

from minigpt.config import DataConfig
from minigpt.data.filters.clean import PART_CHARS, split_into_parts
from minigpt.data.ingest import layouts
from minigpt.data.ingest.archives import Member
from minigpt.data.ingest.decode import decode_member, split_chunks
from minigpt.data.ingest.sources import Source, SourceFinder
from minigpt.data.ingest.tabular import columnar
from minigpt.data.ingest.tabular.csv_rows import read_csv_cells, read_csv_rows
from minigpt.data.ingest.tabular.fields import MissingFieldError, Rows
from minigpt.data.ingest.tabular.json_rows import read_json_rows
from minigpt.data.ingest.tabular.rows import RowSelector
from minigpt.errors import UserError

ROW_FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".arrows", ".feather"], "arrow"),
    **{".json": "json", ".csv": "csv", ".tsv": "tsv"},
}
_COLUMNAR_READERS = {"parquet": columnar.read_parquet_rows, "arrow": columnar.read_arrow_rows}
_CSV_DELIMITERS = {"csv": ",", "tsv": "\t"}
# A name such as a.parquet.gzip states the codec that the Parquet file uses internally.
_PARQUET_WITH_CODEC = re.compile(r"\.(?:parquet|pq)\.(?:gz|gzip|zstd?|snappy|lz4|br|brotli)")
# data.group_by is suggested for at most this many leading files.
_MAX_HINT_FILES = 3

Record = tuple[int, str]
"""A document's first line number and its text. Line 0 marks a continuation of the previous document."""


class FieldlessFiles:
    """Skips the files of rows without the text field, such as package.json, that lie beside text."""

    def __init__(self, data: DataConfig, finder: SourceFinder, files: Sequence[Source]) -> None:
        self._data, self._finder, self._files = data, finder, files
        self._first_error: MissingFieldError | None = None
        self._dataset_sizes: dict[Path, int] = {}

    @cached_property
    def _max_dataset_bytes(self) -> int:
        """A source tree may have some logs or test data. Skipping a real dataset would leave its README."""
        return sum(file.path.stat().st_size for file in self._files) // 4 if len(self._files) >= 10 else 0

    @contextmanager
    def skip_if_fieldless(self, file: Source, member: Member) -> Iterator[None]:
        try:
            yield
        except MissingFieldError as error:
            if detect_format(member, self._data) in ("jsonl", *_COLUMNAR_READERS):
                self._dataset_sizes[file.path] = file.path.stat().st_size
            if member.named or sum(self._dataset_sizes.values()) > self._max_dataset_bytes:
                raise
            self._finder.record_skipped(member.name, "no text field")
            self._first_error = self._first_error or error

    def require_other_text(self) -> None:
        """Raise the error of the first skipped file if no file was read."""
        if self._first_error and not self._finder.report.read:
            raise self._first_error


def detect_format(member: Member, data: DataConfig) -> str:
    if data.format != "auto":
        return data.format
    is_parquet = _PARQUET_WITH_CODEC.fullmatch("".join(member.suffixes[-2:]))
    return "parquet" if is_parquet else ROW_FORMATS.get(member.suffix, "text")


def is_table(member: Member, data: DataConfig) -> bool:
    """Whether the file has rows, by its format or because it contains JSON. No bytes are consumed."""
    if detect_format(member, data) != "text":
        return True
    if not _has_detectable_layout(member, data):
        return False
    head = cast(io.BufferedReader, member.stream).peek(2**16)
    return layouts.starts_with_json(head.decode(json.detect_encoding(head), errors="ignore"))


def read_table_rows(
    member: Member, data: DataConfig, finder: SourceFinder, is_row: Callable[[Any], bool] | None = None
) -> Rows:
    """The whole rows of a file for which `is_table` holds. A CSV or TSV row is a dict by the header.

    A JSON file's only value is one row if `is_row` says so.
    """
    format = detect_format(member, data)
    if format in _COLUMNAR_READERS:
        return _COLUMNAR_READERS[format](member, ())
    chunks = decode_member(member, data.encoding, finder.report)
    if format in _CSV_DELIMITERS:
        return read_csv_rows(member.name, chunks, (), _CSV_DELIMITERS[format])
    return read_json_rows(member.name, chunks, (), is_jsonl=format == "jsonl", is_row=is_row)


def read_member_rows(member: Member, data: DataConfig, finder: SourceFinder) -> Rows:
    """As `read_table_rows`, but a CSV or TSV row is a list of cells, and plain text gives its lines."""
    format = detect_format(member, data)
    if format not in ("text", *_CSV_DELIMITERS):
        return read_table_rows(member, data, finder)
    chunks = decode_member(member, data.encoding, finder.report)
    if format == "text":
        return enumerate(split_chunks(member.name, chunks, "\n"), 1)
    return read_csv_cells(member.name, chunks, _CSV_DELIMITERS[format])


def read_records(member: Member, data: DataConfig, finder: SourceFinder) -> Iterator[Record]:
    """The documents of a plain text file or a file of rows."""
    name, format, selector = member.name, detect_format(member, data), RowSelector(member.name, data)
    fields = [*selector.fields, *filter(None, [data.group_by])]
    values_only = not (data.template or data.group_by)
    if format in _COLUMNAR_READERS:
        rows = _COLUMNAR_READERS[format](member, fields, values_only=values_only)
    else:
        chunks = decode_member(member, data.encoding, finder.report)
        if format == "text":
            head = next(chunks, "")
            chunks = chain([head], chunks)
            if not _is_json_text(member, data, head, selector.fields):
                return _split_text(member, data, head, chunks)
        if format in _CSV_DELIMITERS:
            rows = read_csv_rows(name, chunks, fields, _CSV_DELIMITERS[format], values_only=values_only)
        else:
            rows = read_json_rows(name, chunks, selector.fields, is_jsonl=format == "jsonl")
    rows = selector.require_fields(rows)
    if data.group_by:
        return chain.from_iterable(split_long_record(*group) for group in selector.group_rows(rows))
    if finder.report.read < _MAX_HINT_FILES:
        rows = selector.suggest_group_by(rows)
    return _select_texts(selector, rows)


def _has_detectable_layout(member: Member, data: DataConfig) -> bool:
    return data.format == "auto" and not data.separator and layouts.is_corpus_suffix(member.suffix)


def _is_json_text(member: Member, data: DataConfig, head: str, fields: Sequence[str]) -> bool:
    """A .txt file of JSON is plain text unless it has a selected field."""
    if not _has_detectable_layout(member, data) or not layouts.starts_with_json(head):
        return False
    return member.suffix != ".txt" or any(f'"{field.rpartition(".")[2]}"' in head for field in fields)


def _split_text(member: Member, data: DataConfig, head: str, chunks: Iterator[str]) -> Iterator[Record]:
    if data.separator:
        # A shell passes the two characters \n where a line break is meant.
        return _split_records(member.name, chunks, data.separator.replace("\\n", "\n").replace("\r\n", "\n"))
    if _has_detectable_layout(member, data):
        if end_tag := layouts.detect_doc_end_tag(head):
            records = _split_records(member.name, chunks, end_tag)
            return ((line, layouts.DOC_START_TAG.sub("", text)) for line, text in records)
        if separator := layouts.detect_end_of_text_separator(head):
            first_chunk = next(chunks).removeprefix(separator.lstrip())
            return _split_records(member.name, chain([first_chunk], chunks), separator)
    return split_long_record(1, chunks, at_line_ends=bool(data.remove_patterns))


def _split_records(name: str, chunks: Iterable[str], separator: str) -> Iterator[Record]:
    line, separator_lines = 1, separator.count("\n")
    for segment in split_chunks(name, chunks, separator):
        if segment and not segment.isspace():
            text = segment.lstrip("\n")
            yield from split_long_record(line + len(segment) - len(text), [text.rstrip("\n")])
        line += segment.count("\n") + separator_lines


def _select_texts(selector: RowSelector, rows: Rows) -> Iterator[Record]:
    field = None if selector.template else selector.fields[0]
    for line, row in rows:
        text = row.get(field) if type(row) is dict else field and row
        if type(text) is not str:
            text = selector.select_text(line, row) or ""
        if len(text) < PART_CHARS:
            yield line, text
        else:
            yield from split_long_record(line, [text])


def extract_texts(name: str, rows: Rows) -> Iterator[Record]:
    """The records of numbered strings."""
    for line, text in rows:
        if not isinstance(text, str) and text is not None:
            raise UserError(
                f"{name}, line {line}: expected text, found {type(text).__name__} {repr(text)[:60]}. "
                "Give strings."
            )
        if len(text or "") < PART_CHARS:
            yield line, text or ""
        else:
            yield from split_long_record(line, [text or ""])


def split_long_record(line: int, chunks: Iterable[str], *, at_line_ends: bool = False) -> Iterator[Record]:
    for part in split_into_parts(chunks, at_line_ends=at_line_ends):
        yield line, part
        line = 0
