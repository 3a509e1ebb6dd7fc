"""Merging a command's arguments into its config, and naming its run directory.

Later layers override: the defaults; CONFIG, else RUN/config.yaml, else the preset auto; the command line.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from minigpt.config.files import read_layers, read_values
from minigpt.config.schema import (
    USER_KEYS,
    Config,
    Values,
    flatten_sections,
    is_list_key,
    overlay_values,
    parse_scalar,
    validate_config,
)
from minigpt.config.unused import warn_unused_data_settings
from minigpt.urls import redact_urls

CONFIG_FILE = "config.yaml"

# These depend on the machine, so they are chosen again whenever a run resumes.
MACHINE_KEYS = ("train.device", "train.precision", "train.micro_batch_size", "train.compile")


def load_config(
    config: str | Path | None, directory: Path, settings: Mapping[str, Any], *, is_new_run: bool = False
) -> Config:
    """The config for a run in `directory`. With `is_new_run`, stored derived values are discarded."""
    stored_path = directory / CONFIG_FILE
    name = config or (stored_path if stored_path.is_file() else "auto")
    inherited, own = read_layers(name)
    base = _normalize_layer(overlay_values(inherited, own) if inherited else own)
    overrides = _normalize_layer(flatten_sections(settings))

    stored_derived = base.pop("derived", None)
    # A derived value that has been edited or is overridden counts as set by the user.
    derived = {
        k: v
        for k, v in (stored_derived if isinstance(stored_derived, dict) else {}).items()
        if base.get(k) == v
    }
    requested_minutes = parse_scalar("train.minutes", (base | overrides).get("train.minutes"))
    stale_keys = (
        list(derived)
        if (is_new_run and not config) or requested_minutes != base.get("derived_minutes")
        else []
    )
    # A resumed run inherits its derived step count again, unless train.epochs has been edited.
    if not config and ("train.epochs" in overrides or base.get("train.epochs")):
        stale_keys.append("train.max_steps")
    for key in [*stale_keys, *MACHINE_KEYS]:
        if key in derived:
            del derived[key], base[key]
    derived = {key: value for key, value in derived.items() if key not in overrides}

    file_keys = (
        _get_user_keys(own, is_stored=not config, is_new_run=is_new_run) if Path(name).is_file() else set()
    )
    merged = validate_config(
        overlay_values(base, overrides)
        | {"derived": derived, USER_KEYS: {*overrides, *file_keys} - {*derived}}
    )
    warn_unused_data_settings(merged)
    return merged


def _get_user_keys(values: Values, *, is_stored: bool, is_new_run: bool) -> set[str]:
    """The keys of a file that count as the user's. A run's config.yaml also lists every default."""
    if not (is_stored or "derived" in values):
        return set(values)
    defaults, derived = Config().to_flat_dict(), values.get("derived")
    defaults |= derived if isinstance(derived, dict) else {}
    return {key for key, value in values.items() if is_new_run and value != defaults.get(key)}


def _normalize_layer(layer: Values) -> Values:
    """Wrap the scalar value of a list key in a list, and make paths absolute."""
    normalized = {}
    for key, value in layer.items():
        if is_list_key(key) and isinstance(value, str | PurePath):
            value = [value]
        normalized[key] = (
            [_make_path_absolute(key, item) for item in value]
            if isinstance(value, list)
            else _make_path_absolute(key, value)
        )
    return normalized


def _make_path_absolute(key: str, value: Any) -> Any:
    if not isinstance(value, str | PurePath) or not value:
        return value
    is_path = key in ("data.sources", "data.decontaminate", "data.dir", "train.tasks", "train.hellaswag")
    # These may also be a model id or a glob pattern, so they count as paths only if the file exists.
    may_be_path = key in ("tokenizer.path", "train.init_from", "data.val_files", "data.test_files")
    # Unlike Path.expanduser, os.path.expanduser never raises.
    path = Path(os.path.expanduser(value)) if is_path or may_be_path else None  # noqa: PTH111
    if path and "://" not in str(value) and (is_path or path.exists()):
        return str(path.absolute())
    return str(value)


def get_default_directory(config: str | Path | None, settings: Mapping[str, Any]) -> Path:
    """runs/ and the name of the first source, or of the preset."""
    base = read_values(config) if config and Path(config).is_file() else {}
    sources = _normalize_layer(base | flatten_sections(settings)).get("data.sources")
    if not isinstance(sources, list) or not sources:
        return Path("runs", Path(config or "auto").stem)
    # The last part of the path that is a name and not a pattern, without its extensions.
    first_source = redact_urls(str(sources[0]))
    path = (
        PurePath(re.split("[?#]", first_source)[0]) if "://" in first_source else Path(first_source).resolve()
    )
    names = [part.lstrip(".").split(".")[0] for part in path.parts[1:] if not re.search(r"[*?[]", part)]
    return Path("runs", next((name for name in reversed(names) if name), "text"))
