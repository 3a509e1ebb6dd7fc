"""The command line's `-s KEY=VALUE` and `--vary KEY=A,B` arguments."""

import glob
import os
import re
from collections.abc import Sequence
from typing import Any

import yaml

from minigpt.config.schema import Values, format_value, is_list_key, parse_scalar, set_once
from minigpt.config.yaml_loader import load_yaml
from minigpt.errors import UserError

_QUOTING_HINT = "put each item of the list in quotes, as in ['*.txt', 'b']."


def parse_assignments(assignments: Sequence[str], sources: Sequence[str] = ()) -> Values:
    """A repeated list key accumulates. `sources` are searched for file names that contain a comma."""
    values: Values = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise UserError(f"-s takes KEY=VALUE, such as -s train.lr=3e-4, not '{assignment}'.")
        key = key.strip()
        if is_list_key(key):
            values[key] = [*values.get(key, []), *_parse_list(key, text, sources)]
        elif key == "data.weights":
            values[key] = values.get(key, {}) | _parse_weights(text)
        elif key.startswith("data.weights."):
            values["data.weights"] = values.get("data.weights", {}) | {key.split(".", 2)[2]: text}
        else:
            set_once(values, key, None if text == "null" else parse_scalar(key, text))
    return values


def parse_variations(variations: Sequence[str]) -> dict[str, list[Any]]:
    """By key, its values. A comma in [brackets] or {braces} is part of a value, as a list or mapping."""
    axes: dict[str, list[Any]] = {}
    for variation in variations:
        key, _, text = (part.strip() for part in variation.partition("="))
        if not (items := re.findall(r"(?:\[[^][]*\]|\{[^{}]*\}|[^,])+", text)):
            raise UserError(f"--vary takes KEY=A,B, such as --vary train.lr=1e-3,3e-3, not '{variation}'.")
        for item in items:
            ((name, value),) = parse_assignments([f"{key}={item.strip()}"]).items()
            axes.setdefault(name, []).append(value)
    return axes


def _parse_list(key: str, text: str, sources: Sequence[str]) -> list[Any]:
    if text.startswith("[") and text.endswith("]"):
        try:
            items = load_yaml(text, f"The value of {key}")
        except (yaml.YAMLError, UnicodeError) as error:
            raise UserError(f"{key}: {_QUOTING_HINT} The YAML error: {error}") from error
        if not isinstance(items, list):
            raise UserError(f"{key}: {_QUOTING_HINT}")
        return items
    if text == "null":
        return []
    if "," not in text or _matches_path(text, sources):
        return [text] if text else []
    items = []
    for part in re.split(r",\s*(?=\w+://)", text):  # a URL extends to the next URL
        if "://" in part:
            items.append(part)
        elif re.search(r"\{[^{}]*,[^{}]*\}", part):
            raise UserError(f"{key}: patterns have no {{a,b}} syntax. List each one, as in '*.json,*.csv'.")
        else:  # a comma in a [character class] is literal
            items += [item.strip() for item in re.findall(r"(?:\[[^][]*\]|[^,])+", part)]
    return [item for item in items if item]


def _parse_weights(text: str) -> dict[str, str]:
    """PATTERN=WEIGHT pairs, or a mapping in braces. YAML would read an unquoted *.txt as an alias."""
    weights, remainder = {}, "" if text == "null" else text.strip().removeprefix("{").removesuffix("}")
    while remainder.strip():
        if not (pair := re.match(r"(.+?)[=:]\s*([-+.\deE]+)\s*(?:,|$)", remainder)):
            raise UserError(f"data.weights takes pairs such as books=3,code=1, not {format_value(text)}.")
        weights[pair[1].strip().strip("'\"")], remainder = pair[2], remainder[pair.end() :]
    return weights


def _matches_path(pattern: str, sources: Sequence[str]) -> bool:
    """Whether `pattern`, commas included, matches a path in the working directory or under `sources`."""
    pattern = os.path.expanduser(pattern)  # noqa: PTH111 (it never raises)
    candidates = [pattern, *(f"{glob.escape(source)}/**/{pattern}" for source in sources)]
    return os.path.lexists(pattern) or any(
        any(glob.iglob(candidate, recursive=True))  # noqa: PTH207
        for candidate in candidates
    )
