"""Row readers for JSONL and JSON, including their common dialects."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from minigpt.data.ingest.decode import require_record_size, split_chunks
from minigpt.data.ingest.tabular.fields import (
    MISSING,
    MissingFieldError,
    Rows,
    find_field,
    get_value,
)
from minigpt.errors import UserError

_JSON_SPACE = re.compile(r"[\s\ufeff\x1e]*")
_JSON_LINES_START = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")
# A value that is indented over several lines, or a list of objects that is the whole file.
_WHOLE_JSON_START = re.compile(r"\s*(?:[{\[][ \t]*\n|\[\s*\{.*\s*+\Z)")


def read_json_rows(
    name: str,
    chunks: Iterator[str],
    fields: Sequence[str],
    *,
    is_jsonl: bool,
    is_row: Callable[[Any], bool] | None = None,
) -> Rows:
    """The rows of JSON or JSONL. Where the content contradicts `is_jsonl`, the content decides."""
    head = next(chunks, "")
    if _JSON_LINES_START.match(head) or (is_jsonl and not _WHOLE_JSON_START.match(head)):
        return _read_json_lines(name, chain([head], chunks))
    return _read_json_values(name, chain([head], chunks), fields, is_row)


def _read_json_lines(name: str, chunks: Iterable[str]) -> Rows:
    parse = json.JSONDecoder(strict=False).raw_decode
    for number, raw in enumerate(split_chunks(name, chunks, "\n"), 1):
        line = raw.strip(" \t\ufeff")
        try:
            while line:
                row, end = parse(line)
                if end == len(line):
                    yield number, row
                    break
                if not (rest := line[end:].lstrip(" \t\ufeff")).startswith("{"):
                    raise json.JSONDecodeError("Extra data", line, end)
                yield number, row
                line = rest
        except (ValueError, RecursionError) as error:
            raise UserError(_describe_json_error(name, number, error)) from error


def _read_json_values(
    name: str, chunks: Iterable[str], fields: Sequence[str], is_row: Callable[[Any], bool] | None
) -> Rows:
    """Read one JSON value that holds the rows, or concatenated values, each a row or a list of rows."""
    parts, size = [], 0
    for chunk in chunks:
        parts.append(chunk)
        require_record_size(name, size := size + len(chunk), "JSON")
    text = "".join(parts)
    parts.clear()
    try:
        values = list(_parse_json_values(text))
    except (ValueError, RecursionError) as error:
        # A configuration file with comments is not a damaged dataset.
        key = fields[0].rpartition(".")[2] if fields else ""
        has_field = not fields or re.search(re.escape(f'"{key}"'), text, re.IGNORECASE)
        message = _describe_json_error(name, getattr(error, "lineno", 1), error)
        raise (UserError if has_field else MissingFieldError)(message) from error
    del text
    if len(values) == 1 and not (is_row and is_row(values[0][1])):
        content = values[0][1]
        rows = _select_rows(name, content, fields) if isinstance(content, dict) else content
        yield from enumerate(rows if isinstance(rows, list) else [rows], 1)
    else:
        for line, value in values:
            yield from ((line, row) for row in (value if isinstance(value, list) else [value]))


def _parse_json_values(text: str) -> Rows:
    parse = json.JSONDecoder(strict=False).raw_decode
    line, start, end = 1, 0, 0
    while (space := _JSON_SPACE.match(text, end)) and space.end() < len(text):
        line += text.count("\n", start, space.end())
        start = space.end()
        value, end = parse(text, start)
        yield line, value


def _select_rows(name: str, content: dict[str, Any], fields: Sequence[str]) -> list[Any]:
    """The rows of an object that wraps a collection, of an object of columns, or of a single row."""
    keys = [find_field(content, field) for field in fields]
    candidates = []
    for path, rows, is_list in _find_row_collections(content) if fields else ():
        prefix = f"{path}.".casefold()
        if all(field.casefold().startswith(prefix) for field in fields):
            if _have_fields(rows, [field[len(path) + 1 :] for field in fields]):
                return [{**row, path: row} for row in rows]  # a field is found with or without the prefix
        elif _have_fields(rows, fields):
            if len(fields) == 1 and keys[0] not in (None, path):
                raise UserError(
                    f"{name} has the field {fields[0]!r} both at the top level and in the rows of {path!r}. "
                    f"Set data.text_field={path}.{fields[0]} to read the rows, or "
                    f"data.text_field=.{fields[0]} to read the top-level value."
                )
            candidates += [rows] if is_list else []
    if keys and all(key is not None and isinstance(content[key], list | dict) for key in keys):
        return _transpose_columns(content, keys[0] or "")
    if fields and not any(keys) and len(candidates) == 1 and not fields[0].startswith("."):
        return candidates[0]
    if fields and _have_fields([content], fields):
        return [content]
    values = list(content.values())
    lists = [value for value in values if isinstance(value, list)]
    if len(lists) == 1 and lists[0] and all(isinstance(row, dict) for row in lists[0]):
        return lists[0]
    is_keyed_by_id = len(values) > 1 and all(
        isinstance(row, dict) and fields and _have_fields([row], fields) for row in values
    )
    return values if is_keyed_by_id else [content]


def _have_fields(rows: list[Any], fields: Sequence[str]) -> bool:
    return all(any(get_value(row, field) is not MISSING for row in rows) for field in fields)


def _transpose_columns(content: dict[str, Any], key: str) -> list[Any]:
    """The rows formed by the column `key` and the others of its length. A column is a list or keyed by id."""
    columns = {
        name: list(column.values()) if isinstance(column, dict) else column
        for name, column in content.items()
        if isinstance(column, list | dict) and len(column) == len(content[key])
    }
    if any(isinstance(cell, dict) for cell in columns[key]):
        return columns[key]
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _find_row_collections(content: dict[str, Any]) -> Iterator[tuple[str, list[Any], bool]]:
    """The dotted path and the rows of each nested list or object keyed by id, and whether it is a list."""
    pending = list(content.items())
    for path, value in pending:
        rows = list(value.values()) if isinstance(value, dict) else value
        if isinstance(rows, list) and rows and all(isinstance(row, dict) for row in rows):
            yield path, rows, rows is value
        if isinstance(value, dict):
            pending += [
                (f"{path}.{key}", child) for key, child in value.items() if isinstance(child, dict | list)
            ]


def _describe_json_error(name: str, line: int, error: Exception) -> str:
    cause = str(error)
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return (
        f"{name}, line {line}: not valid JSON ({cause}). Repair or remove that record, "
        "or exclude the file with data.exclude."
    )
