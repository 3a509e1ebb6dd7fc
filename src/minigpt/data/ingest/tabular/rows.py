"""From the rows of one file to its documents, by data.text_field, data.template and data.group_by."""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import Any

from minigpt.config import DataConfig
from minigpt.console import log_info
from minigpt.data.ingest.tabular.fields import (
    MISSING,
    SAMPLE_ROWS,
    MissingFieldError,
    Rows,
    Template,
    build_missing_field_error,
    convert_to_text,
    format_field_names,
    format_setting,
    get_value,
    suggest_text_settings,
)
from minigpt.errors import UserError

_MAX_SAMPLE_CHARS = 2**24
# data.group_by is suggested for rows of under this mean length, in groups of at least this mean size.
_SHORT_ROW_CHARS, _MIN_GROUP_ROWS = 80, 3


class RowSelector:
    """Selects the text of each row of the file `name`."""

    def __init__(self, name: str, data: DataConfig) -> None:
        self.name, self.group_by = name, data.group_by
        self.template = Template(data.template) if data.template else None
        self.fields = self.template.fields if self.template else [data.text_field]
        self._first_text_row: Any = None

    def require_fields(self, rows: Rows) -> Rows:
        """Return `rows`, once each selected field has been found among the first of them."""
        sample: list[tuple[int, Any]] = []
        pending, size = [*self.fields, *filter(None, [self.group_by])], 0
        for line, row in rows:
            sample.append((line, row))
            try:
                pending = [field for field in pending if not isinstance(self._get_text(row, field), str)]
            except TypeError as error:
                raise MissingFieldError(
                    f"{self.name}, line {line}: {error}. {suggest_text_settings([row])}"
                ) from error
            if self._first_text_row is None and self.fields[0] not in pending:
                self._first_text_row = row
            if (
                not pending
                or len(sample) == SAMPLE_ROWS
                or (size := size + len(str(row))) > _MAX_SAMPLE_CHARS
            ):
                break
        for field in pending:  # a field that is null in every row of the sample does exist
            for line, row in sample:
                if self._get_text(row, field) is MISSING:
                    raise self._build_field_error(f"{self.name}, line {line}", field, row, sample, pending)
        return chain(sample, rows)

    def _get_text(self, row: Any, field: str) -> Any:
        is_text_field = not self.template and field == self.fields[0]
        value = row if is_text_field and not isinstance(row, dict | list) else get_value(row, field)
        return convert_to_text(value, allow_scalars=not is_text_field)

    def _build_field_error(
        self, location: str, field: str, row: Any, sample: list[tuple[int, Any]], missing: list[str]
    ) -> UserError:
        has_no_text = set(self.fields) <= set(missing)
        if has_no_text and not self.template:
            return build_missing_field_error(location, field, [row, *(other for _, other in sample)])
        error_type = MissingFieldError if has_no_text else UserError
        key = "data.template" if field in self.fields else "data.group_by"
        return error_type(
            f"{location} has no field {field!r}. Its fields are: {format_field_names(row)}. Correct "
            f"{key}, or exclude the file with data.exclude."
        )

    def select_text(self, line: int, row: Any) -> str | None:
        """The row's text. It is None for a row without any, such as a message that is only a photo."""
        try:
            text = self.template.render_row(row) if self.template else self._get_text(row, self.fields[0])
        except TypeError as error:
            raise UserError(
                f"{self.name}, line {line}: {error}. Set data.text_field to a field that holds a string, "
                f"or {format_setting('data.template', f'{{{self.fields[0]}}}')} to read numbers as text."
            ) from error
        if text is MISSING:
            self._reject_other_schema(line, row)
        return None if text is MISSING else text

    def _reject_other_schema(self, line: int, row: Any) -> None:
        """A row without the text field is an error if it appears to have its text under another name."""
        if not isinstance(row, dict) or not isinstance(self._first_text_row, dict):
            return
        added = {key: value for key, value in row.items() if key not in self._first_text_row}
        for key, value in added.items():
            if isinstance(value, str) and (len(added) == len(row) or value.count(" ") > 2):
                field = self.fields[0]
                both = format_setting("data.template", f"{{{field}}}{{{key}}}")
                only = format_setting("data.template", f"{{{field}}}")
                raise UserError(
                    f"{self.name}, line {line} has no field {field!r}. Its fields are: "
                    f"{format_field_names(row)}. Set {both} to read both fields, or {only} to drop such rows."
                )

    def group_rows(self, rows: Rows) -> Iterator[tuple[int, Iterator[str]]]:
        """The first line and the text chunks of each group. A row with no group value is its own group."""

        def get_group_key(item: tuple[int, Any]) -> Any:
            value = get_value(item[1], self.group_by or "")
            return object() if value in (MISSING, None, "") else value

        for _, group in groupby(rows, get_group_key):
            first = next(group)
            texts = (self.select_text(*item) for item in chain([first], group))
            yield first[0], _join_lines(texts)

    def suggest_group_by(self, rows: Rows) -> Rows:
        """Return `rows`. Log a hint if the first are very short and a field divides them into groups."""
        sample: list[tuple[int, Any]] = []
        size = 0
        for line, row in rows:
            sample.append((line, row))
            size += len(self.select_text(line, row) or "")
            if len(sample) == SAMPLE_ROWS or size > _SHORT_ROW_CHARS * SAMPLE_ROWS:
                break
        if size < _SHORT_ROW_CHARS * len(sample) and (field := _find_group_field([row for _, row in sample])):
            log_info(
                f"The rows of {self.name} are very short ({size // len(sample)} characters on average), and "
                f"each is one document. Set {format_setting('data.group_by', field)} to join adjacent rows."
            )
        return chain(sample, rows)


def _join_lines(texts: Iterator[str | None]) -> Iterator[str]:
    for index, text in enumerate(text for text in texts if text is not None):
        yield f"\n{text}" if index else text


def _find_group_field(rows: Sequence[Any]) -> str | None:
    """The field with the most groups, among those whose equal values are all consecutive."""
    if not all(isinstance(row, dict) for row in rows):
        return None
    group_counts = {}
    for field in rows[0]:
        values = [row.get(field) for row in rows]
        if all(isinstance(value, str | int) for value in values):
            count = len(set(values))
            if 1 < count <= len(rows) / _MIN_GROUP_ROWS and count == len(list(groupby(values))):
                group_counts[field] = count
    return max(group_counts, key=group_counts.__getitem__, default=None)
