"""Row readers for CSV and TSV, including their common dialects."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from minigpt.data.ingest.decode import MAX_RECORD_CHARS, split_chunks
from minigpt.data.ingest.tabular.fields import (
    SAMPLE_ROWS,
    MissingFieldError,
    Rows,
    build_missing_field_error,
    find_field,
    parse_column_index,
    suggest_text_settings,
)
from minigpt.errors import UserError

"""The number of leading rows from which a file's dialect and fields are determined."""

# The header is searched for in this many leading lines, because a title may precede it.
_HEADER_LINES = 20
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')
_DELIMITERS = (",", ";", "\t", "|")
_NO_DELIMITER = "\x1f"
_MAX_COLUMN_NAME_CHARS = 40


def read_csv_cells(name: str, chunks: Iterable[str], delimiter: str) -> Rows:
    """Every row as a list of cells, header included."""
    head, lines = _read_head(name, chunks)
    return _parse_csv(name, head, lines, 0, delimiter, [])


def read_csv_rows(
    name: str,
    chunks: Iterable[str],
    fields: Sequence[str],
    default_delimiter: str,
    *,
    values_only: bool = False,
) -> Rows:
    """The rows as dicts, by the header that names `fields`. If those are numbers, there is no header.

    With `values_only`, each row after the first SAMPLE_ROWS is just the cell of the single field.
    """
    head, lines = _read_head(name, chunks)
    if not any(map(str.strip, head)):
        return
    start, delimiter, header, has_header = _find_columns(name, head, fields, default_delimiter)
    indices = {column: index for index, column in reversed(list(enumerate(header)))}
    selected = [indices[column] for field in fields if (column := find_field(header, field)) is not None]
    columns, last_index = sorted(indices.items(), key=lambda item: item[1]), max(selected, default=0)
    row_count = 0
    for line, cells in _parse_csv(name, head, lines, start, delimiter, header if has_header else []):
        if (has_header and cells == header) or not any(map(str.strip, cells)):
            continue
        if len(cells) <= last_index or any(map(str.strip, cells[len(header) :])):
            raise _build_csv_error(
                name, line, delimiter, f"{len(cells)} fields where the table has {len(header)}"
            )
        row_count += 1
        if values_only and row_count > SAMPLE_ROWS:
            yield line, cells[last_index]
        else:
            yield line, {column: cells[index] if index < len(cells) else None for column, index in columns}


def _read_head(name: str, chunks: Iterable[str]) -> tuple[list[str], Iterator[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    lines = (line + "\n" for line in split_chunks(name, chunks, "\n"))
    return list(islice(lines, SAMPLE_ROWS)), lines


def _create_csv_reader(head: list[str], lines: Iterable[str], delimiter: str, header: list[str]) -> Any:
    # Spreadsheets quote the cells of a TSV file; most other programs leave quotation marks as they are.
    quoting: Any = csv.QUOTE_NONE if delimiter == "\t" and not _is_quoted(head) else csv.QUOTE_MINIMAL
    has_initial_space = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    return csv.reader(
        chain(head, lines),
        delimiter=delimiter,
        quoting=quoting,
        skipinitialspace=has_initial_space,
        strict=True,
    )


def _parse_csv(
    name: str, head: list[str], lines: Iterable[str], start: int, delimiter: str, header: list[str]
) -> Rows:
    """The cells of each row, from the line of index `start`."""
    reader = _create_csv_reader(head[start:], lines, delimiter, header)
    line = start + 1
    try:
        for cells in reader:
            if delimiter == "\t" and start + reader.line_num > line:
                _reject_merged_rows(name, line, cells)
            if cells:
                yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise _build_csv_error(name, line, delimiter, str(error)) from error


def _build_csv_error(name: str, line: int, delimiter: str, cause: str) -> UserError:
    return UserError(
        f"{name}, line {line}: broken row ({cause}). Put text that holds {delimiter!r} or a line break "
        "in double quotes, and double the quotation marks inside it."
    )


def _find_columns(
    name: str, head: list[str], fields: Sequence[str], default_delimiter: str
) -> tuple[int, str, list[str], bool]:
    """The index of the first data line, the delimiter, the column names, and whether a header gives them."""
    is_numbered = bool(fields) and all(field.isdecimal() for field in fields)
    for field in () if is_numbered else fields:
        if found := _find_header(name, head, field, default_delimiter):
            return *found, True
    start, delimiter, rows = _infer_table(head, default_delimiter)
    header = rows[0]
    numbers = [str(number) for number in range(1, len(header) + 1)]
    is_in_range = all(parse_column_index(field, len(header)) is not None for field in fields)
    # Numbers are names in a header such as 0,1,2 or id,2024.
    has_numeric_header = set(fields) <= set(header) and (not is_in_range or "".join(header).isdecimal())
    if not fields or (is_numbered and has_numeric_header):
        return start + 1, delimiter, header, True
    if is_numbered and is_in_range:
        return start, delimiter, numbers, False
    if is_numbered or any(len(cell) > _MAX_COLUMN_NAME_CHARS or cell.count(" ") > 3 for cell in header):
        raise MissingFieldError(
            f"{name} has no field {fields[0]!r}. In a file without a header row, choose a column by number, "
            f"from 1 to {len(header)}. {suggest_text_settings(rows)}"
        )
    named_rows = [dict(zip(header, cells, strict=False)) for cells in rows[1:]]
    error = build_missing_field_error(name, fields[0], [dict.fromkeys(header), *named_rows])
    raise MissingFieldError(f"{error} If the first row is data, choose a column by number, from 1.")


def _infer_table(head: list[str], default_delimiter: str) -> tuple[int, str, list[list[str]]]:
    """The index of the first line after any title, the delimiter, and the leading rows, without a field name.

    The delimiter is the one that gives most rows the same number of cells, and that no space follows.
    """
    first = next(index for index, line in enumerate(head) if line.strip())
    best_score, best = (0.5, False), (first, _NO_DELIMITER, _sample_rows(head[first:], _NO_DELIMITER))
    for delimiter in dict.fromkeys((default_delimiter, *_DELIMITERS)):
        start = _skip_title(head, delimiter)
        if start is None or not (rows := _sample_rows(head[start:], delimiter)):
            continue
        is_prose = delimiter != "\t" and all(cell.startswith(" ") for cell in rows[0][1:])
        share = Counter(map(len, rows))[len(rows[0])] / len(rows)
        if len(rows[0]) > 1 and (score := (share, not is_prose)) > best_score:
            is_only_column = is_prose and start > first and head[start - 1].strip()
            best_score, best = (best_score, best) if is_only_column else (score, (start, delimiter, rows))
    return best[0], best[1], best[2] or [[head[first].strip()]]


def _skip_title(head: list[str], delimiter: str) -> int | None:
    """The index of the first line with several cells, unless it is prose above an empty line."""
    for index, line in enumerate(head[:_HEADER_LINES]):
        if line.count('"') % 2 and delimiter != "\t":  # a cell that continues on the next line
            return index
        is_above_gap = index + 2 < len(head) and not head[index + 1].strip() and head[index + 2].strip()
        is_title = is_above_gap and line.count(delimiter) == line.count(f"{delimiter} ")
        if any(map(str.strip, _parse_cells(line, delimiter)[1:])) and not is_title:
            return index
    return None


def _sample_rows(head: list[str], delimiter: str) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(csv.Error):  # `head` may end inside a cell
        for cells in islice(filter(None, _create_csv_reader(head, (), delimiter, [])), 100):
            rows.append(cells)
    return rows


def _find_header(
    name: str, head: list[str], field: str, default_delimiter: str
) -> tuple[int, str, list[str]] | None:
    """The header's line number, the delimiter, and the header's cells."""
    found: tuple[int, str, list[str]] | None = None
    for number, line in enumerate(head[:_HEADER_LINES], 1):
        if not line.strip(",;\t\n "):
            continue
        cells_by_delimiter = {
            delimiter: _parse_cells(line, delimiter) for delimiter in (default_delimiter, *_DELIMITERS)
        }
        delimiter = next(
            (key for key, cells in cells_by_delimiter.items() if find_field(cells, field) is not None), ""
        )
        if delimiter and sum(map(bool, cells := cells_by_delimiter[delimiter])) > 1:
            is_prose = f"{delimiter} " in line and delimiter != "\t"
            has_single_column = found is not None and len(found[2]) == 1
            if found and has_single_column and is_prose:
                return found
            if number > 1 and head[number - 2].strip(",;\t\n "):  # no blank line separates it from a title
                first_cells = _parse_cells(head[0], delimiter)
                continues_table = sum(map(bool, first_cells)) == len(cells) and f"{delimiter} " not in head[0]
                if is_prose or has_single_column or continues_table:
                    raise UserError(
                        f"{name}, line {number}: the row with {field!r} could be the header or data. "
                        "If it is the header, delete the lines above it. Otherwise set data.text_field to a "
                        "column of the real header and put cells that contain a delimiter in double quotes."
                    )
            return number, delimiter, cells
        if found:
            return found
        if delimiter:  # alone on its line, the name is a title if a full header comes next
            # With one column, a comma can only be part of the text.
            found = (
                number,
                delimiter if len(cells_by_delimiter[delimiter]) > 1 else _NO_DELIMITER,
                cells_by_delimiter[delimiter],
            )
    return found


def _parse_cells(line: str, delimiter: str) -> list[str]:
    return [cell.replace('"', "") for cell in next(csv.reader([line.rstrip("\n")], delimiter=delimiter), [])]


def _is_tsv_table(lines: Iterable[str]) -> bool:
    """Whether each line is a row by itself: all have the same number of tabs, and none is indented."""
    rows = [line for line in lines if line.strip()]
    tab_counts = {row.count("\t") for row in rows}
    return len(tab_counts) == 1 and tab_counts != {0} and not any(row[0] == "\t" for row in rows)


def _reject_merged_rows(name: str, line: int, cells: list[str]) -> None:
    lines = "\t".join(cells).strip().split("\n")
    if len(lines) > 1 and _is_tsv_table(lines):
        raise UserError(
            f"{name}, line {line}: a quoted cell spans {len(lines)} lines that could each be a row. If they "
            "are rows, put each cell that contains a quotation mark in double quotes, and double the "
            "quotation marks inside it. Otherwise save the file as CSV or JSONL."
        )


def _is_quoted(lines: list[str]) -> bool:
    cells = (cell for line in lines for cell in line.rstrip("\n").split("\t") if '"' in cell)
    if _is_tsv_table(lines) and not all(map(_QUOTED_CELL.fullmatch, cells)):
        return False
    reader = csv.reader(lines, delimiter="\t", strict=True)
    try:
        list(reader)
    except csv.Error:
        return reader.line_num == len(lines) == SAMPLE_ROWS  # the sample may end inside a cell
    return True
