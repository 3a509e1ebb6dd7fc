"""`minigpt sweep`: a grid of settings, trained with several seeds and compared."""

__lazy_modules__ = [
    "minigpt.sweeps.planner",
    "minigpt.sweeps.runs",
    "minigpt.sweeps.workers",
    "minigpt.train.distributed.context",
    "minigpt.train.planning.announce",
]

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from minigpt.config import Config
from minigpt.config.schema import validate_config
from minigpt.console import log_info
from minigpt.errors import UserError
from minigpt.job import explain_disk_errors
from minigpt.job.options import Options, Sources, add_finetune_settings, parse_arguments
from minigpt.report import write_report
from minigpt.report.sweeps.index import SweepIndex, is_sweep_directory, read_index
from minigpt.report.sweeps.summary import SweepResult, read_sweep, summarize_sweep
from minigpt.run_directory import RunDirectory, is_report
from minigpt.sweeps.grid import build_grid
from minigpt.sweeps.planner import GroupPlan, SweepPlanner, load_group_configs
from minigpt.sweeps.runs import (
    LOG_FILE,
    PendingRun,
    discard_runs,
    list_pending_runs,
    release_device_state,
    train_run,
)
from minigpt.sweeps.workers import assign_devices, limit_to_worker_threads, run_on_workers
from minigpt.train.distributed.context import init_distributed
from minigpt.train.planning.announce import confirm_long_run
from minigpt.train.planning.cost import count_flops_per_token

__all__ = ["sweep"]

# Type aliases are evaluated lazily, which defers the import of torch.
type _Plans = Sequence[GroupPlan]
type _Runs = Sequence[PendingRun]
type _Reward = str | Callable[..., Sequence[float]] | None


def sweep(
    sources: Sources = (),
    *,
    vary: Mapping[str, Iterable[Any]] | None = None,
    seeds: int = 3,
    model: str | Path | None = None,
    method: str | None = None,
    lora_rank: int | None = None,
    reward: Path | _Reward = None,
    equal_time: bool = False,
    devices: int | None = None,
    **options: Unpack[Options],
) -> SweepResult:
    """Train every combination of the values in `vary` with `seeds` seeds, or resume that, and compare them.

    `vary` takes config keys, and `model_factory` and `optimizer_factory`, where None is the built-in one.
    With `model`, each run is a fine-tune, and `method`, `lora_rank` and `reward` are as in `finetune`.
    `equal_time` gives each group the steps that fit in `minutes`, in place of the first group's.
    `devices` is the number of runs at a time; by default, the number of GPUs.
    """
    reward = str(reward) if isinstance(reward, Path) else reward
    options["settings"] = add_finetune_settings(options.get("settings", {}), model, method, lora_rank, reward)
    directory, options = _parse_sweep_arguments(sources, options)
    vary = {key: list(each) if isinstance(each, Iterator) else each for key, each in (vary or {}).items()}
    path, grid = directory.path, build_grid(vary, dict(options["settings"]), seeds)
    configs = load_group_configs(path, grid, options, vary)
    seed_list = list(range(configs[0].seed, configs[0].seed + seeds))
    validate_config({"seed": seed_list[-1]})
    _require_supported(configs, equal_time=equal_time)
    _require_ownership(directory)
    worker_devices = assign_devices(configs, devices)[: len(grid) * seeds]
    if not configs[0].data.dir:
        options["settings"] = {**options["settings"], "data.dir": str(path / "data")}

    with explain_disk_errors(directory), directory.hold_lock():
        stored = read_index(path) if is_sweep_directory(path) else None
        previous = None if options.get("overwrite") else stored
        is_finetune = bool(configs[0].train.init_from)
        planner = SweepPlanner(path, options, vary, seed_list[0], equal_time, is_finetune, reward, previous)
        with limit_to_worker_threads(len(worker_devices)):
            plans = planner.plan_groups(grid)
            pending = list_pending_runs(path, plans, seed_list) if previous else None
            if not options.get("yes"):
                run_count = len(grid) * seeds if pending is None else len(pending)
                _confirm_duration(plans, -(-run_count // len(worker_devices)))
        release_device_state(is_compiled=any(plan.config.train.compile for plan in plans))
        if stored and not previous:  # every check has passed, so the new sweep is certain to start
            discard_runs(path, stored)
        SweepIndex(
            seeds=seed_list,
            equal_time=equal_time,
            groups=[plan.group for plan in plans],
            earlier_groups=[group for group in previous.all_groups if group.name not in grid]
            if previous
            else [],
        ).write_file(path)
        if pending is None:
            pending = list_pending_runs(path, plans, seed_list)
        log_info(f"{len(pending)} of the sweep's {len(grid) * seeds} runs are left to train.")
        errors = _train_runs(pending, worker_devices, reward)
        write_report(path)
    if len(errors) == len(grid) * seeds:
        raise UserError(f"Every run failed. {next(iter(errors.values()))}")
    return summarize_sweep(read_sweep(path), errors)


def _parse_sweep_arguments(sources: Sources, options: Options) -> tuple[RunDirectory, Options]:
    """The sweep directory, and options whose settings include the sources and minutes."""
    directory, settings = parse_arguments(sources, options)
    if not options.get("out"):
        directory = RunDirectory(Path(f"{directory.path}-sweep"))
    if options.get("extend"):
        raise UserError("A sweep cannot be extended. For another length, use another directory.")
    if (texts := options.get("texts")) is not None:
        options = options | {"texts": list(texts)}  # each tokenizer reads them
    # The preset is explicit, so that no group reads the config.yaml of its run.
    return directory, options | {"settings": settings, "config": options.get("config") or "auto"}


def _require_supported(configs: Sequence[Config], *, equal_time: bool) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("A sweep starts its own workers. Run it without torchrun, with --devices N.")
    if len({bool(config.train.init_from) for config in configs}) > 1:
        raise UserError("train.init_from must name a model in every group, or in none.")
    if equal_time and any(config.train.max_steps or config.train.epochs for config in configs):
        raise UserError("--equal-time needs the length in --minutes, not in train.max_steps or train.epochs.")


def _require_ownership(directory: RunDirectory) -> None:
    if directory.path.is_file():
        raise UserError(f"{directory.path} is a file. Name a directory for the sweep with -o.")
    if directory.config.exists():
        raise UserError(f"{directory.path} holds a run, or a config.yaml. Name another directory with -o.")
    if directory.report.exists() and not (is_sweep_directory(directory.path) and is_report(directory.report)):
        raise UserError(
            f"{directory.report} is not a sweep's report. Move it, or name another directory with -o."
        )


def _confirm_duration(plans: _Plans, run_count: int) -> None:
    """Ask once for the whole sweep, as if all `run_count` runs were of the costliest group."""
    config = max(
        (plan.config for plan in plans),
        key=lambda each: each.train.max_steps * each.tokens_per_step * count_flops_per_token(each.model),
    )
    if not config.settings.finetune.has_conversations:
        with init_distributed(config.settings.train) as context:
            confirm_long_run(config, context, run_count * config.train.max_steps)


def _train_runs(runs: _Runs, devices: Sequence[str | None], reward: _Reward) -> dict[str, str]:
    """By run name, the error messages."""
    is_parallel = len(devices) > 1 and len(runs) > 0
    jobs = [functools.partial(train_run, run, reward, logs_to_file=is_parallel) for run in runs]
    if is_parallel:
        log_info(f"Training {len(devices)} at a time. Each run's progress is in its {LOG_FILE}.")
    messages = run_on_workers(jobs, devices) if is_parallel else [job() for job in jobs]
    return {run.name: message for run, message in zip(runs, messages, strict=True) if message}
