"""The grid of a sweep: every combination of the varied settings, and a directory name for each."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any, cast

import xxhash

from minigpt.config.factories import FACTORY_KEYWORDS, get_factory_name, require_factory
from minigpt.config.schema import Values, format_value, parse_scalar
from minigpt.errors import UserError
from minigpt.job.options import Options
from minigpt.report.formatting import format_setting

MAX_RUNS = 10_000
_MAX_NAME_LENGTH = 80
_FIXED_KEYS = ("auto", "format_version", "derived", "derived_minutes", "user_keys", "data.dir")


def build_grid(vary: Mapping[str, Iterable[Any]], settings: Values, seed_count: int) -> dict[str, Values]:
    """By group name, the varied settings. The first group has each key's first value."""
    if seed_count < 1:
        raise UserError(f"--seeds must be at least 1, not {seed_count}.")
    axes = {key: _parse_axis(key, values, settings) for key, values in vary.items()}
    if (run_count := seed_count * math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise UserError(f"The sweep has {run_count:,} runs, over the limit of {MAX_RUNS:,}. Vary less.")
    points = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    return {_format_group_name(point): point for point in points}


def _parse_axis(key: str, values: Iterable[Any], settings: Values) -> list[Any]:
    if key == "seed":
        raise UserError("Every sweep varies the seed. --seeds N sets the count, and -s seed=S the first.")
    if key in _FIXED_KEYS or key.startswith("known."):
        raise UserError(f"{key} cannot be varied. Vary a key of data, tokenizer, model, train or finetune.")
    if key in settings:
        raise UserError(f"{key} is both varied and set to {format_value(settings[key])}. Keep one.")
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise UserError(f"vary[{key!r}] must be a list of values, not {format_value(values)}.")
    if key in FACTORY_KEYWORDS:
        values = [_name_factory(key, value) for value in values]
    try:  # as sweep.json stores them
        axis = json.loads(json.dumps([parse_scalar(key, value) for value in values], default=_convert_value))
    except TypeError as error:
        raise UserError(f"A value of {key} is not valid: {error}") from error
    if not axis:
        raise UserError(f"{key} is varied over no values. List them, as in --vary train.lr=1e-3,3e-3.")
    for index, value in enumerate(axis):
        if value in axis[:index]:
            raise UserError(f"{key} lists {format_value(value)} twice. Keep one.")
    return axis


def _name_factory(keyword: str, factory: Any) -> str | None:
    if factory is None:
        return None
    require_factory(keyword, factory)
    return get_factory_name(factory)


def apply_group(options: Options, settings: Values, vary: Mapping[str, Any]) -> Options:
    """`options` with a group's `settings`, in which a factory's name selects one of those in `vary`."""
    result: dict[str, Any] = {**options, "settings": dict(options["settings"])}
    for key, value in settings.items():
        if key not in FACTORY_KEYWORDS:
            result["settings"][key] = value
        elif options.get(key) is not None:
            raise UserError(f"{key} is both varied and passed as a keyword. Keep one.")
        else:
            result[key] = next((each for each in vary[key] if _name_factory(key, each) == value), None)
    return cast(Options, result)


def _convert_value(value: Any) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "tolist"):  # NumPy and torch
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not a string, number, boolean, list or mapping.")


def _format_group_name(settings: Values) -> str:
    """Such as lr=0.001,optimizer=muon. A hash is appended if characters had to be replaced or dropped."""
    pairs = [(key.split(".")[-1], value) for key, value in sorted(settings.items())]
    name = ",".join(f"{key}={format_setting(value)}" for key, value in pairs) or "baseline"
    safe_name = re.sub(r"[^a-z0-9_.,=+-]+", "-", name.lower())[:_MAX_NAME_LENGTH].rstrip(".")
    is_lossless = safe_name == name and all(
        not isinstance(value, list | dict | str) or value == format_setting(value) != "none"
        for _, value in pairs
    )
    if is_lossless:
        return name
    return f"{safe_name}-{xxhash.xxh32_hexdigest(json.dumps(settings, sort_keys=True).encode())}"
