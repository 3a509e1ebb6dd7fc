"""Reading conversations from files, and detecting whether files hold conversations at all."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, Literal, NamedTuple

from minigpt.config import DataConfig
from minigpt.data.conversations.layouts import (
    LAYOUT_NAMES,
    find_layout,
    format_field_names,
    get_fields,
    has_preference,
    is_message,
    is_single_conversation,
)
from minigpt.data.ingest.archives import iterate_members, translate_read_errors
from minigpt.data.ingest.inputs import Inputs
from minigpt.data.ingest.records import is_table, read_table_rows
from minigpt.data.ingest.sources import Source
from minigpt.data.ingest.tabular.fields import Rows
from minigpt.data.manifest import Split
from minigpt.errors import UserError


class Location(NamedTuple):
    source: str
    line: int
    named_split: Split | None
    """Set if the source is one of data.val_files or data.test_files."""

    def __str__(self) -> str:
        return f"{self.source}, line {self.line}"


class _FirstRow(NamedTuple):
    file: Source
    location: Location
    fields: dict[str, Any]
    has_text: bool
    """Whether the settings can read it as a document."""


def _read_first_rows(data: DataConfig, *, yes: bool) -> tuple[list[Source], list[_FirstRow]]:
    """The files, and the first row of each that has rows. Errors are left to the reader of the whole file."""
    inputs, rows = Inputs(data, ignore=()), []
    inputs.fetch_files(yes=yes)
    for file in inputs.files:
        with suppress(UserError):
            for location, row in islice(_iterate_rows(inputs, file, requires_rows=False), 1):
                fields = get_fields(row)
                has_text = data.text_field.isdigit() or data.text_field.lower().partition(".")[0] in fields
                rows.append(_FirstRow(file, location, fields, bool(has_text or data.template or not fields)))
    return inputs.files, rows


def _are_conversations(
    files: list[Source], rows: list[_FirstRow], has_layout: Callable[[Any], object] = find_layout
) -> bool:
    """In a directory, conversations must be most of the bytes: a repository may have a few as test data."""
    matches = [row.file for row in rows if has_layout(row.fields)]
    sizes = [sum(file.path.stat().st_size for file in group) for group in (matches, files)]
    return any(file.named for file in matches) or 2 * sizes[0] > sizes[1]


def contains_conversations(data: DataConfig, *, yes: bool, prefers_text: bool) -> bool:
    """With `prefers_text`, a row that also has the text field is no conversation."""
    if data.template or data.text_field != "text":
        return False
    files, rows = _read_first_rows(data, yes=yes)
    return _are_conversations(files, [row for row in rows if not (prefers_text and row.has_text)])


def detect_method(data: DataConfig, *, yes: bool) -> Literal["text", "sft", "dpo"]:
    """sft for conversations and dpo for other pairs, unless the settings say how to read them as text."""
    if data.template or data.text_field != "text":
        return "text"
    files, rows = _read_first_rows(data, yes=yes)
    if _are_conversations(files, rows):
        return "sft"
    if _are_conversations(files, rows, has_preference):
        return "dpo"
    if len(rows) == len(files) == 1 and not rows[0].has_text:
        names = format_field_names(rows[0].fields)
        raise UserError(
            f"{rows[0].location} is neither a conversation nor a text. Its fields are: {names}. For sft, "
            f"name the fields as in one of: {LAYOUT_NAMES}. For text, set data.text_field or data.template."
        )
    return "text"


def read_located_rows(inputs: Inputs) -> Iterator[tuple[Location, Any]]:
    for file in inputs.files:
        yield from _iterate_rows(inputs, file, requires_rows=True)
    inputs.require_matched_patterns()


def _iterate_rows(inputs: Inputs, file: Source, *, requires_rows: bool) -> Iterator[tuple[Location, Any]]:
    with translate_read_errors(file.name), file.path.open("rb") as stream:
        for member in iterate_members(file, stream, inputs.finder):
            if not is_table(member, inputs.data):
                if member.named and requires_rows:
                    raise UserError(
                        f"{member.name} is not a file of rows, such as JSONL, JSON, CSV or Parquet. "
                        "Set data.format, or use --method text."
                    )
                inputs.finder.record_skipped(member.name, "not rows")
                continue
            named_split = inputs.find_named_split(member.name, file)
            rows = read_table_rows(member, inputs.data, inputs.finder, is_single_conversation)
            for line, row in _join_turns(rows) if member.name.lower().endswith(".json") else rows:
                yield Location(member.name, line, named_split), row


def _join_turns(rows: Rows) -> Rows:
    """If the rows of a JSON file are messages, they are one conversation."""
    for line, row in rows:
        is_turn = line == 1 and is_message(row)
        yield line, {"messages": [row, *(turn for _, turn in rows)]} if is_turn else row
