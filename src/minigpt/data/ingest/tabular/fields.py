"""From a row to its text: field paths, templates, and the error that suggests them."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile
from typing import Any

from minigpt.data.filters.clean import repair_mojibake
from minigpt.errors import UserError

MISSING: Any = object()
"""The value of a field that a row does not have. A null field has the value None."""

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_MAX_SUGGESTION_DEPTH = 8

Rows = Iterator[tuple[int, Any]]
"""Each row with its line, or where a format has no lines, its number from 1."""

SAMPLE_ROWS = 1000


class MissingFieldError(UserError):
    """A file has no text in the selected field. It is raised before the file's first record."""


def find_field(fields: Iterable[str], name: str) -> str | None:
    """The field of that name, or failing that, the one that differs only in case or surrounding space."""
    candidates = [field for field in fields if field.strip().casefold() == name.strip().casefold()]
    return name if name in candidates else candidates[0] if len(candidates) == 1 else None


def parse_column_index(field: str, column_count: int) -> int | None:
    """The index that `field` selects, if it is a number from 1 to `column_count`."""
    return int(field) - 1 if re.fullmatch("[0-9]{1,9}", field) and 0 < int(field) <= column_count else None


def get_value(value: Any, path: str) -> Any:
    """The value at a dotted `path`, or MISSING. A path through a list gives the list of its items' values."""
    if isinstance(value, dict):
        if (key := path if path in value else find_field(value, path)) is not None:
            return value[key]
        if path.startswith("."):
            return get_value(value, path[1:])
        for dot in re.finditer(r"\.", path):  # a key may contain dots
            key = find_field(value, path[: dot.start()])
            if key is not None and (child := get_value(value[key], path[dot.end() :])) is not MISSING:
                return child
    elif isinstance(value, list) and value:
        name, _, rest = path.partition(".")
        if (index := parse_column_index(name, len(value))) is not None:
            return get_value(value[index], rest) if rest else value[index]
        return [child for item in value if (child := get_value(item, path)) is not MISSING] or MISSING
    elif value is None or value == []:
        return None
    return MISSING


def convert_to_text(value: Any, *, allow_scalars: bool = False) -> Any:
    """A string, or None or MISSING if `value` has no text. A number is a TypeError unless `allow_scalars`."""
    if isinstance(value, str) or value is None or value is MISSING:
        return value
    if isinstance(value, dict):
        return convert_to_text(get_value(value, "text"), allow_scalars=allow_scalars)
    if isinstance(value, list):
        items = [convert_to_text(item, allow_scalars=allow_scalars) for item in value]
        if items and all(item is MISSING for item in items):
            return MISSING
        texts = [item for item in items if item and item is not MISSING]
        # Rich text is a list of inline spans, which carry their own white space. Other items are lines.
        is_inline = any(isinstance(item, dict) for item in value) and (
            any(isinstance(item, str) for item in value) or any(text != text.strip() for text in texts)
        )
        return ("" if is_inline else "\n").join(texts)
    if allow_scalars and not isinstance(value, bytes):
        return str(value)
    raise TypeError(f"expected text, found {type(value).__name__} {repr(value)[:60]}")


class Template:
    """`data.template`. A placeholder is only a field path, and substituted text is not scanned again."""

    def __init__(self, source: str) -> None:
        self._source = source.replace("\\n", "\n")  # a shell passes a line break as the two characters \n
        self.fields = list(dict.fromkeys(filter(None, _PLACEHOLDER.findall(self._source))))
        if not self.fields:
            raise UserError(f"data.template={source!r} names no field. Put each in braces, as in {{text}}.")
        levels = zip(*(field.split(".")[:-1] for field in self.fields), strict=False)
        self._parent = ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))

    def render_row(self, row: Any) -> str | None:
        """If all fields lie in one list, as in {turns.role}: {turns.text}, each item gives one line."""
        items = get_value(row, self._parent) if self._parent else None
        paths = [field[len(self._parent) + 1 :] for field in self.fields]
        if isinstance(items, list) and not any(path[:1].isdecimal() for path in paths):
            return "\n".join(filter(None, (self._render_fields(item, paths) for item in items)))
        return self._render_fields(row, self.fields)

    def _render_fields(self, row: Any, paths: list[str]) -> str | None:
        values = (convert_to_text(get_value(row, path), allow_scalars=True) for path in paths)
        texts = {
            field: repair_mojibake(value) if isinstance(value, str) else ""
            for field, value in zip(self.fields, values, strict=True)
        }
        if not any(texts.values()):
            return None
        return _PLACEHOLDER.sub(lambda match: texts[match[1]] if match[1] else match[0][0], self._source)


def format_setting(key: str, value: str) -> str:
    """A setting as it is typed in a shell."""
    return f"{key}={shlex.quote(value)}"


def format_field_names(row: Any) -> str:
    names = islice(row, 30) if isinstance(row, dict) else ()
    return ", ".join(repr(name[:40]) for name in names) or "none"


def build_missing_field_error(location: str, field: str, rows: Sequence[Any]) -> MissingFieldError:
    """The error for a `field` that `rows` lack, with the setting that selects most of their text."""
    return MissingFieldError(
        f"{location} has no field {field!r}. Its fields are: {format_field_names(rows[0])}. "
        + suggest_text_settings(rows)
    )


def suggest_text_settings(rows: Sequence[Any]) -> str:
    sizes, prose_sizes = Counter[str](), Counter[str]()
    for row in rows:
        for path, text in _iterate_strings(row, ()):
            sizes[path] += len(text)
            if text.count(" ") > 2 or not text.isascii():
                prose_sizes[path] += len(text)
    remedy = "Set data.text_field to the field with the text"
    if sizes:
        best, best_size = (prose_sizes or sizes).most_common(1)[0]
        remedy = f"Set {format_setting('data.text_field', best)} to read the field with the most text"
        paths = [
            path
            for path in sizes
            if 20 * prose_sizes[path] > best_size and path.rpartition(".")[0] == best.rpartition(".")[0]
        ]
        if 1 < len(paths) <= 8:
            template = "\\n".join(f"{{{path}}}" for path in paths)
            remedy += f", or {format_setting('data.template', template)} to combine fields"
    return f"{remedy}. Or exclude the file with data.exclude, or read it as plain text with data.format=text."


def _iterate_strings(value: Any, path: tuple[str, ...], depth: int = 0) -> Iterator[tuple[str, str]]:
    """Each string in `value` with its dotted path. The cells of a row that is a list have their numbers."""
    if isinstance(value, str) and path:
        yield ".".join(path), value
    elif isinstance(value, dict) and depth < _MAX_SUGGESTION_DEPTH:
        for key, child in islice(value.items(), 100):
            yield from _iterate_strings(child, (*path, key), depth + 1)
    elif isinstance(value, list) and depth < _MAX_SUGGESTION_DEPTH:
        for number, item in enumerate(value[:100], 1):
            is_cell = not path and isinstance(item, str)
            yield from _iterate_strings(item, (str(number),) if is_cell else path, depth + 1)
