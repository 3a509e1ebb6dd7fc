"""Preparing a sweep's data, and resolving each group's config before any run starts."""

import io
import json
from collections.abc import Mapping
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minigpt.config import Config, ResolvedConfig
from minigpt.config.changes import find_changes, format_changes
from minigpt.config.factories import FACTORY_KEYWORDS
from minigpt.config.merge import load_config
from minigpt.config.schema import Values, validate_config
from minigpt.console import log_info
from minigpt.errors import UserError
from minigpt.evaluate.tasks import read_tasks
from minigpt.job import open_job
from minigpt.job.options import Options, get_factories, load_run_config
from minigpt.report.metrics import get_metric
from minigpt.report.run import read_run
from minigpt.report.sweeps.index import Group, SweepIndex
from minigpt.run_directory import RunDirectory
from minigpt.sweeps.grid import apply_group
from minigpt.sweeps.pinning import HARDWARE_KEYS, apply_pins, get_initial_pins, matches_any, select_pins
from minigpt.train.run import resolve_run_config
from minigpt.train.tasks import RewardFunction

_DATA_KEYS = (
    *("data.*", "tokenizer.*", "train.init_from"),
    *("finetune.method", "finetune.max_length", "model.block_size"),
)
_MOVABLE_KEYS = ("seed", "data.sources", "data.dir", *HARDWARE_KEYS)
_REMEDY = "Use another directory with -o, or add --overwrite to discard that sweep."


@dataclass(frozen=True)
class GroupPlan:
    group: Group
    config: ResolvedConfig


def load_group_configs(
    path: Path, grid: dict[str, Values], options: Options, vary: Mapping[str, Any]
) -> list[Config]:
    """Each group's unresolved config. An invalid one is reported before the data is read."""
    with redirect_stderr(io.StringIO()):  # the planner logs the warnings
        configs = [
            load_config(options["config"], path, dict(apply_group(options, settings, vary)["settings"]))
            for settings in grid.values()
        ]
    methods = dict.fromkeys(config.finetune.method for config in configs)
    if len(set(map(get_metric, methods))) > 1:
        raise UserError(f"The methods {', '.join(methods)} have no metric in common. Sweep them separately.")
    return configs


@dataclass
class SweepPlanner:
    path: Path
    options: Options  # what all groups share; the sources are in its settings
    vary: Mapping[str, Any]
    first_seed: int
    equal_time: bool
    is_finetune: bool
    reward: str | RewardFunction | None
    previous: SweepIndex | None
    _pins: Values = field(default_factory=dict)
    _fingerprints: dict[str, str] = field(default_factory=dict)  # by the group's varied `_DATA_KEYS`

    def plan_groups(self, grid: dict[str, Values]) -> list[GroupPlan]:
        """A group of `previous` keeps its stored choices, so nothing is timed again."""
        stored_groups = {group.name: group for group in self.previous.all_groups} if self.previous else {}
        self._require_same_design()
        self._pins = get_initial_pins(self.vary)
        for group in stored_groups.values():
            self._add_pins(validate_config(group.config))
        if stored_groups and stored_groups.keys().isdisjoint(grid):  # its settings are checked all the same
            group = next(iter(stored_groups.values()))
            self._plan_group(group.name, group.settings, group)
        plans = []
        for name, settings in grid.items():
            try:
                plans.append(self._plan_group(name, settings, stored_groups.get(name)))
            except UserError as error:
                raise UserError(f"In the group {name}: {error}" if plans else str(error)) from error
        return plans

    def _require_same_design(self) -> None:
        if not self.previous:
            return
        if (keys := self.previous.groups[0].settings.keys()) != set(self.vary):
            raise UserError(
                f"{self.path} holds a sweep that varies {', '.join(keys) or 'only the seed'}. {_REMEDY}"
            )
        if self.previous.equal_time != self.equal_time:
            preposition = "with" if self.previous.equal_time else "without"
            raise UserError(f"{self.path} holds a sweep {preposition} --equal-time. {_REMEDY}")

    def _add_pins(self, config: Config) -> None:
        """The first group that derives a key sets it."""
        self._pins = select_pins(config, self.vary, equal_time=self.equal_time) | self._pins

    def _plan_group(self, name: str, settings: Values, stored: Group | None) -> GroupPlan:
        group = Group(name=name, settings=settings, config={}, data_fingerprint="")
        directory = RunDirectory(group.get_run_path(self.path, self.first_seed))
        stored_config = validate_config(stored.config) if stored else None
        pins = self._pins
        if stored_config:
            pins = {key: value for key, value in stored_config.derived.items() if key not in HARDWARE_KEYS}
        config, group.data_fingerprint = self._prepare_group(directory, settings, pins)
        if stored_config:  # before it is resolved, which may be slow or fail
            require_same_settings(config, stored_config, f"{self.path} holds a sweep")
        if stored and stored.data_fingerprint != group.data_fingerprint:
            raise UserError(
                f"{self.path} holds a sweep on other data: its text or tokenizer changed. {_REMEDY}"
            )
        factories = get_factories(apply_group(self.options, settings, self.vary))
        factories.require_supported(config)
        for run_directory in map(RunDirectory, group.list_run_paths(self.path) if stored else ()):
            if run_directory.has_training():  # a varied factory's name is in the group's
                shared_names = read_run(name, run_directory).factory_names
                factories.require_names(
                    shared_names, [key for key in FACTORY_KEYWORDS if key not in settings]
                )
        resolved = resolve_run_config(config, directory, group.data_fingerprint, factories, self.reward)
        if not stored_config and (resolved.train.tasks or resolved.train.hellaswag):
            # Runs ask no questions, so a large download is confirmed here.
            read_tasks(
                resolved.train.tasks, hellaswag=resolved.train.hellaswag, yes=self.options.get("yes", False)
            )
        group.config = resolved.settings.to_flat_dict()
        self._add_pins(resolved.settings)
        return GroupPlan(group, resolved)

    def _prepare_group(self, directory: RunDirectory, settings: Values, pins: Values) -> tuple[Config, str]:
        """The group's config with `pins`, and its data's fingerprint. Groups share data where they can."""
        data_settings = {key: value for key, value in settings.items() if matches_any([key], _DATA_KEYS)}
        cache_key = json.dumps(data_settings, sort_keys=True)
        options = apply_group(self.options, settings, self.vary)
        settings = dict(options["settings"])
        # With overwrite, the config is that of a new run. Nothing is discarded until training starts.
        options = options | {"out": directory.path, "settings": settings, "overwrite": True}
        if cache_key in self._fingerprints:
            with redirect_stderr(io.StringIO()):  # an earlier group has logged the same
                config, _ = load_run_config(directory, settings, options, is_finetune=self.is_finetune)
            return apply_pins(config, pins), self._fingerprints[cache_key]
        # The data depends on this pin, so it must be a setting already.
        vocab_pin = {key: pins[key] for key in pins.keys() & {"tokenizer.vocab_size"} - settings.keys()}
        options["settings"] = settings | vocab_pin
        with open_job((), options, will_train=True, is_finetune=self.is_finetune) as job:
            log_info(job.summarize_data().text)
            self._fingerprints[cache_key] = job.dataset.fingerprint
            return apply_pins(job.config.unset_keys(vocab_pin), pins), job.dataset.fingerprint


def require_same_settings(config: Config, stored_config: Config, description: str) -> None:
    """`description` names what has `stored_config`."""
    changes = find_changes(config, stored_config)
    if refused := {key: change for key, change in changes.items() if key not in _MOVABLE_KEYS}:
        raise UserError(f"{description} with other settings:{format_changes(refused)}\n{_REMEDY}")
