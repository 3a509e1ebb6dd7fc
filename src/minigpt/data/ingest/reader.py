"""From files of any supported format to a stream of raw documents."""

import io
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from minigpt.config import DataConfig
from minigpt.console import create_progress_bar, log_info
from minigpt.data.ingest.archives import Member, iterate_members, translate_read_errors
from minigpt.data.ingest.decode import BinaryFileError, decode_member
from minigpt.data.ingest.extract.errors import ExtractionError
from minigpt.data.ingest.extract.formats import MARKUP_FORMATS, UNSUPPORTED, detect_document_format
from minigpt.data.ingest.extract.pool import MAX_FILE_BYTES, ExtractionPool
from minigpt.data.ingest.records import (
    ROW_FORMATS,
    FieldlessFiles,
    Record,
    extract_texts,
    read_records,
    read_table_rows,
    split_long_record,
)
from minigpt.data.ingest.sources import Source, SourceFinder
from minigpt.data.ingest.tabular.fields import Rows
from minigpt.errors import UserError
from minigpt.tokenizer.parallel import get_worker_count

_BATCH_CHARS = 2**19
_QUEUED_ITEMS_PER_WORKER = 32
_QUEUED_BYTES_PER_WORKER = 2**25
_MAX_LOGGED_ERRORS = 5


@dataclass
class RecordBatch:
    name: str
    source: Source | None
    records: list[Record]
    held_out: bool = False


@dataclass
class _Extraction:
    name: str
    source: Source
    size: int
    text: Future[str]


def read_batches(files: Sequence[Source], data: DataConfig, finder: SourceFinder) -> Iterator[RecordBatch]:
    """The records of `files` in order. A document file that yields no text is skipped and counted."""
    errors: list[str] = []
    has_records, fieldless = False, FieldlessFiles(data, finder, files)
    with closing(ExtractionPool()) as pool:
        for item in _read_ahead(_read_files(files, data, finder, pool, fieldless)):
            if isinstance(item, RecordBatch):
                has_records = True
                yield item
                continue
            try:
                text = item.text.result()
            except ExtractionError as error:
                finder.record_skipped(item.name, error.reason)
                if len(errors) < _MAX_LOGGED_ERRORS:
                    errors.append(error.format_message(item.name))
                continue
            has_records = True
            for records in _batch_records(
                split_long_record(1, [text], at_line_ends=bool(data.remove_patterns))
            ):
                yield RecordBatch(item.name, item.source, records)
            finder.report.read += 1
    fieldless.require_other_text()
    if errors and not has_records:
        raise UserError("\n".join(errors))
    for message in errors:
        log_info(f"Skipped a file. {message}")


def _read_files(
    files: Sequence[Source],
    data: DataConfig,
    finder: SourceFinder,
    pool: ExtractionPool,
    fieldless: FieldlessFiles,
) -> Iterator[RecordBatch | _Extraction]:
    with create_progress_bar(
        "Reading", sum(file.path.stat().st_size for file in files), unit="B", unit_scale=True
    ) as progress:
        for file in files:
            with translate_read_errors(file.name), file.path.open("rb") as stream:
                start_bytes, size = progress.n, file.path.stat().st_size
                for member in iterate_members(file, stream, finder):
                    with fieldless.skip_if_fieldless(file, member):
                        for item in _read_member(file, member, data, finder, pool):
                            yield item
                            if not stream.closed:
                                progress.update(start_bytes + stream.tell() - progress.n)
                progress.update(start_bytes + size - progress.n)


def _read_member(
    file: Source, member: Member, data: DataConfig, finder: SourceFinder, pool: ExtractionPool
) -> Iterator[RecordBatch | _Extraction]:
    format = detect_document_format(member.suffix, member.head)
    if format and (data.format == "auto" or format not in MARKUP_FORMATS):
        try:
            content = _read_document(member, format, data, finder)
            yield _Extraction(member.name, file, len(content), pool.submit_document(format, content))
        except ExtractionError as error:
            failure: Future[str] = Future()
            failure.set_exception(error.with_traceback(None))
            yield _Extraction(member.name, file, 0, failure)
        return
    try:
        if member.suffix == ".npy":  # encoding detection can classify it as text
            raise BinaryFileError(f"{member.name} is not plain text. Save or convert it to .txt first.")
        for records in _batch_records(read_records(member, data, finder)):
            yield RecordBatch(member.name, file, records)
        finder.report.read += 1
    except BinaryFileError:
        if member.named:
            raise
        finder.record_skipped(member.name, "binary")


def _read_document(member: Member, format: str, data: DataConfig, finder: SourceFinder) -> str | bytes:
    if format == UNSUPPORTED:
        raise ExtractionError("unsupported format")
    content = bytearray()
    while chunk := member.stream.read(2**20):
        content += chunk
        if len(content) > MAX_FILE_BYTES:
            raise ExtractionError("too large", f"over {MAX_FILE_BYTES / 2**20:g} MiB")
    if format not in MARKUP_FORMATS:
        return bytes(content)
    try:
        return "".join(
            decode_member(replace(member, stream=io.BytesIO(content)), data.encoding, finder.report)
        )
    except UserError as error:
        raise ExtractionError("invalid encoding", str(error)) from None


def _read_ahead(items: Iterable[RecordBatch | _Extraction]) -> Iterator[RecordBatch | _Extraction]:
    """Yield `items` in order. Behind an extraction, queue the next items so that every worker has a file."""
    queue: deque[tuple[RecordBatch | _Extraction, int]] = deque()
    queued_size, worker_count = 0, get_worker_count()
    for item in items:
        if isinstance(item, RecordBatch) and not queue:
            yield item
            continue
        size = item.size if isinstance(item, _Extraction) else sum(len(text) + 16 for _, text in item.records)
        queue.append((item, size))
        queued_size += size
        while queue and (
            isinstance(queue[0][0], RecordBatch)
            or len(queue) > _QUEUED_ITEMS_PER_WORKER * worker_count
            or queued_size > _QUEUED_BYTES_PER_WORKER * worker_count
        ):
            item, size = queue.popleft()
            queued_size -= size
            yield item
    yield from (item for item, _ in queue)


def batch_texts(texts: Iterable[str]) -> Iterator[RecordBatch]:
    """Documents given from Python."""
    if isinstance(texts, str | bytes):
        raise UserError("texts is a single string. Give an iterable of documents, such as [text].")
    records = extract_texts(
        "texts", enumerate(create_progress_bar("Reading", iterable=texts, unit=" documents"), 1)
    )
    return (RecordBatch("texts", None, batch) for batch in _batch_records(records))


def read_rows(file: Source | str | Path) -> Rows:
    """Yield (line, row) for a JSONL, JSON, Parquet, CSV or TSV file, which may be compressed.

    A file with any other extension is read as JSONL. A CSV or TSV row is a dict by the header.
    """
    if not isinstance(file, Source):
        file = Source(str(file), Path(file).expanduser(), named=True)
    finder = SourceFinder()
    with translate_read_errors(file.name), file.path.open("rb") as stream:
        for member in iterate_members(file, stream, finder):
            data = DataConfig.model_validate({"format": "auto" if member.suffix in ROW_FORMATS else "jsonl"})
            yield from read_table_rows(member, data, finder)


def _batch_records(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Group records into batches of about _BATCH_CHARS. A continuation always starts a batch."""
    batch: list[Record] = []
    size = 0
    for record in records:
        if batch and not record[0]:
            yield batch
            batch, size = [], 0
        batch.append(record)
        size += len(record[1]) + 16
        if size >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
