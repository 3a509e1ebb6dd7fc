"""Row readers for Parquet and Arrow IPC files."""

__lazy_modules__ = ["pyarrow", "pyarrow.ipc", "pyarrow.parquet"]

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from minigpt.data.ingest.archives import Member, open_seekable
from minigpt.data.ingest.tabular.fields import SAMPLE_ROWS, Rows, find_field, parse_column_index

_BATCH_BYTES, _MAX_BATCH_ROWS = 2**22, 4096
_ARROW_FILE_MAGIC = b"ARROW1"


def read_parquet_rows(member: Member, fields: Sequence[str], *, values_only: bool = False) -> Rows:
    """Rows with at least the columns that `fields` select; with no `fields`, whole rows."""
    with open_seekable(member.stream) as stream:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        batch_rows = _get_batch_rows(sum(group.total_byte_size for group in groups), file.metadata.num_rows)
        yield from _read_rows(
            file.schema_arrow,
            lambda columns: file.iter_batches(batch_rows, columns=columns),
            fields,
            values_only,
        )


def read_arrow_rows(member: Member, fields: Sequence[str], *, values_only: bool = False) -> Rows:
    """As `read_parquet_rows`, for Arrow's file format (Feather) and its stream format."""
    with open_seekable(member.stream) as stream:
        is_file = stream.read(len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC

        def open_reader() -> Any:
            stream.seek(0)
            return pyarrow.ipc.open_file(stream) if is_file else pyarrow.ipc.open_stream(stream)

        def iterate_batches(columns: list[str] | None) -> Iterator[Any]:
            reader = open_reader()
            for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
                selected = batch if columns is None else batch.select(columns)
                selected.validate(full=True)  # Arrow uses a corrupt file's offsets unchecked
                batch_rows = _get_batch_rows(selected.nbytes, len(selected))
                yield from (
                    selected.slice(start, batch_rows) for start in range(0, len(selected), batch_rows)
                )

        yield from _read_rows(open_reader().schema, iterate_batches, fields, values_only)


def _get_batch_rows(byte_count: int, row_count: int) -> int:
    return min(_BATCH_BYTES // (byte_count // max(row_count, 1) + 1) + 1, _MAX_BATCH_ROWS)


def _read_rows(
    schema: Any,
    iterate_batches: Callable[[list[str] | None], Iterator[Any]],
    fields: Sequence[str],
    values_only: bool,
) -> Rows:
    """With `values_only`, each row after the first SAMPLE_ROWS may be just the value of the single field."""
    names = schema.names
    columns = {field: _find_column(names, field) for field in fields}
    if not fields or None in columns.values():  # the error for a missing field describes whole rows
        yield from enumerate(chain.from_iterable(batch.to_pylist() for batch in iterate_batches(None)), 1)
        return
    selected = list(dict.fromkeys(filter(None, columns.values())))
    # The first rows also have the columns that data.group_by could name.
    key_types = (pyarrow.types.is_string, pyarrow.types.is_large_string, pyarrow.types.is_integer)
    keys = [column.name for column in schema if any(is_type(column.type) for is_type in key_types)]
    sample_columns = [name for name in names if name in selected or (name in keys and names.count(name) == 1)]
    numbers = {field: column for field, column in columns.items() if field.isdecimal() and field != column}

    def convert_rows(batch: Any) -> Any:
        rows = batch.to_pylist()
        return [row | {key: row[name] for key, name in numbers.items()} for row in rows] if numbers else rows

    rows = chain.from_iterable(map(convert_rows, iterate_batches(sample_columns)))
    yield from enumerate(islice(rows, SAMPLE_ROWS), 1)
    is_flat = values_only and find_field(names, fields[0]) and selected[0] in keys
    batches = (
        batch.column(0).to_pylist() if is_flat else convert_rows(batch) for batch in iterate_batches(selected)
    )
    yield from islice(enumerate(chain.from_iterable(batches), 1), SAMPLE_ROWS, None)


def _find_column(names: list[str], field: str) -> str | None:
    index = parse_column_index(field, len(names))
    column = find_field(names, field) or find_field(names, field.removeprefix(".").partition(".")[0])
    return column or (None if index is None else names[index])
