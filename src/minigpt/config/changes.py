"""What may change between the start of a run and its resumption. A change is applied or refused."""

import json
import shlex
from itertools import count
from pathlib import Path
from typing import Any

from minigpt.config.merge import MACHINE_KEYS
from minigpt.config.model import ADJUSTABLE
from minigpt.config.schema import Config
from minigpt.errors import UserError
from minigpt.urls import redact_urls

type Changes = dict[str, tuple[Any, Any]]
"""By key, the old and the new value."""

# These do not affect the optimization. Sources may move, provided that they give the same tokens.
_ALWAYS_CHANGEABLE_KEYS = {
    *MACHINE_KEYS,
    *("data.sources", "data.dir", "train.parallel", "train.activation_checkpointing", "train.trackers"),
    *("train.eval_interval", "train.checkpoint_interval", "train.keep_checkpoints", "train.hellaswag"),
    *("train.tasks", "train.task_limit", "train.average_steps"),
}
# If `auto` left one of these at its default when the run began, no rule may set it on resuming.
_OPTIONAL_RULE_KEYS = ("model.n_kv_head", "train.sparse_updates")
EXTEND_KEYS = {
    *("train.max_steps", "train.minutes", "train.epochs", "train.lr", "train.min_lr", "train.warmup_steps"),
    *("train.schedule", "train.decay_fraction", "train.weight_decay", "train.grad_clip"),
}


def inherit_derived(config: Config, previous: Config) -> Config:
    """Reuse the values that the run derived when it began, so that they are not chosen again."""
    inherited = {key: value for key, value in previous.derived.items() if key not in MACHINE_KEYS}
    if previous.auto:
        values = previous.to_flat_dict()
        inherited = {key: values[key] for key in _OPTIONAL_RULE_KEYS if previous.is_unset(key)} | inherited
    if (config.train.minutes, config.train.epochs) != (previous.train.minutes, previous.train.epochs):
        inherited.pop("train.max_steps", None)
    if config.train.init_from:  # its shape and tokenizer replaced the config's own
        imposed = {key for key in inherited if key.startswith(("model.", "tokenizer."))}
        config = config.unset_keys(imposed - {f"model.{name}" for name in ADJUSTABLE})
    return config.fill_unset(inherited)


def find_changes(config: Config, previous: Config) -> Changes:
    """The settings that differ, except those that `config` leaves to be chosen."""
    old, new = previous.to_flat_dict(), config.to_flat_dict()
    undecided = filter(config.is_unset, (*MACHINE_KEYS, "train.max_steps"))
    ignored = {"derived", "derived_minutes", "auto", *undecided}
    return {
        key: (old[key], value)
        for key, value in new.items()
        if value != old[key] and key not in ignored and not key.startswith("known.")
    }


def format_changes(changes: Changes) -> str:
    return "".join(f"\n  {key}: {old} -> {new}" for key, (old, new) in changes.items())


def format_continuation_command(config: Config, run_path: Path) -> str:
    """The command that trains the model of `run_path` further, on the data that `config` describes."""
    candidates = (Path(f"{run_path.resolve()}-{index}") for index in count(2))
    arguments = [*config.data.sources, "-o", str(next(path for path in candidates if not path.exists()))]
    length_key = "minutes" if config.train.minutes else "max_steps"
    settings = {"train.init_from": str(run_path), f"train.{length_key}": getattr(config.train, length_key)}
    for key, value in config.data.model_dump(exclude={"sources"}, exclude_defaults=True).items():
        if f"data.{key}" not in config.derived:
            settings[f"data.{key}"] = value
    for key, value in settings.items():
        arguments += [
            "-s",
            f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}",
        ]
    return shlex.join(["minigpt", "run", *map(redact_urls, arguments)])


def require_resumable(config: Config, previous: Config, *, extend: bool) -> None:
    allowed = _ALWAYS_CHANGEABLE_KEYS | EXTEND_KEYS if extend else _ALWAYS_CHANGEABLE_KEYS
    refused = {key: change for key, change in find_changes(config, previous).items() if key not in allowed}
    if refused:
        remedy = (
            "To resume with the new values, train with --extend. Otherwise, use"
            if refused.keys() <= EXTEND_KEYS
            else "Use"
        )
        raise UserError(
            f"This directory holds a run with other settings:{format_changes(refused)}\n"
            f"{remedy} another directory with -o, or train with --overwrite to discard that run."
        )
