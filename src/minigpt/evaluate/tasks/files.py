"""Finding and reading task files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import NamedTuple

from minigpt.data import read_rows
from minigpt.data.conversations.layouts import get_fields
from minigpt.data.ingest.records import ROW_FORMATS
from minigpt.data.ingest.sources import MissingSourceError, Source, SourceFinder
from minigpt.errors import UserError
from minigpt.evaluate.tasks.layouts import (
    HELLASWAG_LAYOUT,
    Layout,
    Question,
    TaskKind,
    detect_layout,
    parse_question,
)
from minigpt.source_names import get_source_name

_SUBSET_FIELDS = ("subset", "uid", "subject", "category", "split_type")


class TaskRow(NamedTuple):
    line: int
    question: Question
    subset: str | None = None


@dataclass(frozen=True)
class EvalTask:
    name: str
    source: str
    """The file's name, for messages."""
    kind: TaskKind
    rows: list[TaskRow]


@contextmanager
def locate_errors(source: str, line: int) -> Iterator[None]:
    """Prefix the message of a UserError with the file and line."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{source}, line {line}: {error}") from None


def read_tasks(
    sources: Sequence[str | Path],
    *,
    hellaswag: str | Path | None = None,
    subset_field: str | None = None,
    yes: bool = False,
) -> list[EvalTask]:
    """A task for each file of `sources`, named by its stem. The file `hellaswag` is named "hellaswag"."""
    named_files: dict[str, tuple[Source, Layout | None]] = {}
    if hellaswag:
        path = Path(hellaswag).expanduser()
        named_files["hellaswag"] = Source(str(path), path, named=True), HELLASWAG_LAYOUT
    for file in (file for source in sources for file in _list_task_files(str(source), yes=yes)):
        name = _get_task_name(file.name)
        other, _ = named_files.setdefault(name, (file, None))
        if other.path.resolve() != file.path.resolve():
            raise UserError(f"{other.name} and {file.name} would both be the task {name!r}. Rename one.")
    tasks = [_read_task(name, *value, subset_field) for name, value in named_files.items()]
    if subset_field and all(row.subset is None for task in tasks for row in task.rows):
        raise UserError(f"No task has the field {subset_field!r}. Correct or omit --subset-field.")
    return tasks


def _list_task_files(source: str, *, yes: bool) -> list[Source]:
    """In a directory or glob, only the files of rows count."""
    finder = SourceFinder()
    try:
        files = finder.list_local_files([source]) + finder.fetch_remote_files([source], yes=yes)
    except MissingSourceError:
        files = []
    if not (files := [file for file in files if file.named or find_row_suffix(file.name)]):
        raise UserError(f"Found no task file at {source}. Name a JSONL, JSON, CSV, TSV or Parquet file.")
    return files


def find_row_suffix(name: str) -> str | None:
    """The extension of a row format, which a compression extension may follow."""
    suffixes = PurePath(get_source_name(name)).suffixes[-2:]
    return next((suffix for suffix in reversed(suffixes) if suffix.lower() in ROW_FORMATS), None)


def _get_task_name(file_name: str) -> str:
    name, suffix = get_source_name(file_name), find_row_suffix(file_name)
    return name.rpartition(suffix)[0] if suffix else PurePath(name).stem


def _read_task(name: str, file: Source, layout: Layout | None, subset_field: str | None) -> EvalTask:
    """Without `layout`, the first row determines it."""
    subset_fields, rows = [subset_field.strip().lower()] if subset_field else _SUBSET_FIELDS, []
    for line, row in read_rows(file):
        fields = get_fields(row)
        subsets = (str(fields[key]) for key in subset_fields if fields.get(key) not in (None, ""))
        with locate_errors(file.name, line):
            layout = layout or detect_layout(fields)
            rows.append(TaskRow(line, parse_question(fields, layout), next(subsets, None)))
    if not rows or layout is None:
        raise UserError(f"{file.name} is empty. A task needs at least one row.")
    return EvalTask(name, file.name, layout.kind, rows)
