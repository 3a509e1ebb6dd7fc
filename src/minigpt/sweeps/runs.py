"""The runs of a sweep: finding those that remain, training one, and discarding all."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from minigpt.config import Config
from minigpt.config.factories import Factories
from minigpt.console import format_duration, log_info
from minigpt.errors import UserError
from minigpt.report import write_report
from minigpt.report.metrics import get_metric
from minigpt.report.run import read_run
from minigpt.report.sweeps.index import SweepIndex
from minigpt.run_directory import RunDirectory
from minigpt.sweeps.planner import GroupPlan, require_same_settings
from minigpt.train.run import run_training
from minigpt.train.tasks import RewardFunction

LOG_FILE = "train.log"


@dataclass(frozen=True)
class PendingRun:
    name: str
    position: str  # such as "2 of 6"
    directory: RunDirectory
    config: Config
    data_fingerprint: str
    factories: Factories


def list_pending_runs(path: Path, plans: Sequence[GroupPlan], seeds: Sequence[int]) -> list[PendingRun]:
    """Seed by seed, so that an unfinished sweep has paired results. A diverged run would diverge again."""
    pending = []
    for index, (seed, plan) in enumerate((seed, plan) for seed in seeds for plan in plans):
        directory = RunDirectory(plan.group.get_run_path(path, seed))
        name, position = (
            directory.path.relative_to(path).as_posix(),
            f"{index + 1} of {len(seeds) * len(plans)}",
        )
        run = read_run(name, directory) if directory.config.is_file() else None
        if run:  # it may have been extended, or be left from a sweep whose index was deleted
            require_same_settings(plan.config.settings, run.config, f"{directory.path} holds a run")
        if run and (run.is_finalized or run.state == "diverged"):
            if not directory.report.exists():  # interrupted after training
                write_report(directory.path, model_factory=plan.config.factories.model_factory)
            continue
        config = plan.config.settings.override_values({"seed": seed})
        pending.append(
            PendingRun(name, position, directory, config, plan.group.data_fingerprint, plan.config.factories)
        )
    return pending


def train_run(run: PendingRun, reward: str | RewardFunction | None, *, logs_to_file: bool) -> str:
    """Train or resume. Returns the error message, which is empty if the run finished or diverged."""
    directory, message = run.directory, ""
    log_info(f"Run {run.position}: {run.name}")
    try:
        directory.require_ownership()
        with directory.hold_lock(), _redirect_log(directory.path / LOG_FILE if logs_to_file else None):
            outcome = _train_until_done(run, reward)
            write_report(directory.path, model_factory=run.factories.model_factory)
    except UserError as error:
        message, outcome = str(error), f"failed: {error}"
    log_info(f"Run {run.position} {outcome}")
    release_device_state(is_compiled=run.config.train.compile is True)
    return message


def _train_until_done(run: PendingRun, reward: str | RewardFunction | None) -> str:
    """Describe the outcome. Divergence is a result of the sweep, so it raises no error."""
    directory, metric = run.directory, get_metric(run.config.finetune.method)
    arguments = run.config, directory, directory.read_metadata(), run.data_fingerprint, run.factories
    try:
        result = run_training(*arguments, yes=True, reward=reward)
    except UserError:
        stopped = read_run(run.name, directory) if directory.config.is_file() else None
        if stopped and stopped.state == "diverged":
            return f"diverged at step {stopped.last_row['step']:,}."
        raise
    return f"took {format_duration(result.seconds)}: {metric.name} {getattr(result, metric.key):.4f}."


def release_device_state(*, is_compiled: bool) -> None:
    """Free what a run leaves in this process."""
    if is_compiled:  # each model would count towards the recompilation limit, beyond which it runs eagerly
        torch.compiler.reset()
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


@contextmanager
def _redirect_log(path: Path | None) -> Iterator[None]:
    with ExitStack() as stack:
        if path:
            file = stack.enter_context(path.open("a", buffering=1, encoding="utf-8"))
            stack.enter_context(redirect_stderr(file))
        yield


def discard_runs(path: Path, index: SweepIndex) -> None:
    """Remove what the sweep's runs wrote, and nothing else."""
    directories = [
        RunDirectory(run_path) for group in index.all_groups for run_path in group.list_run_paths(path)
    ]
    for directory in directories:
        directory.require_ownership()
    for directory in directories:
        with directory.hold_lock():
            directory.discard_training()
            for file in (directory.config, directory.path / LOG_FILE):
                file.unlink(missing_ok=True)
        (directory.path / ".lock").unlink(missing_ok=True)
        for each in (directory.checkpoints, directory.model, directory.path, directory.path.parent):
            with suppress(OSError):  # not empty
                each.rmdir()
