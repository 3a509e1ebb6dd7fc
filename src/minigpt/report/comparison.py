"""The figures of a comparison of runs, for its page and for `report --json`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minigpt.report.formatting import format_setting
from minigpt.report.run import Run
from minigpt.source_names import get_source_name


@dataclass(frozen=True)
class RunFigures:
    """The `val_` fields are of the best model, and None if the method does not measure them."""

    name: str
    path: Path
    state: str
    method: str
    seed: int
    val_loss: float | None
    val_bits_per_byte: float | None
    val_accuracy: float | None
    val_reward: float | None
    kl: float | None
    best_step: int | None
    steps: int
    tokens: int
    parameters: int | None
    train_seconds: float
    tokens_per_second: float | None
    diagnosis: dict[str, str]


@dataclass(frozen=True)
class Comparison:
    metric: str | None  # the field of `RunFigures` that ranks the runs; None if they share none
    higher_is_better: bool | None
    comparable: bool  # one metric, on the same validation data
    ranking: list[str]  # run names, best first; empty unless `comparable`
    runs: list[RunFigures]
    differences: dict[str, list[Any]]  # by setting that differs, each run's value


def collect_figures(run: Run) -> RunFigures:
    best = run.best or {}
    return RunFigures(
        name=run.name,
        path=run.directory.path,
        state=run.state,
        method=run.config.finetune.method.replace("auto", "text"),
        seed=run.config.seed,
        val_loss=best.get("val_loss"),
        val_bits_per_byte=best.get("val_bits_per_byte"),
        val_accuracy=best.get("val_accuracy"),
        val_reward=best.get("val_reward"),
        kl=best.get("val_kl"),
        best_step=best.get("step"),
        steps=run.last_row["step"],
        tokens=run.last_row["tokens"],
        parameters=sum(run.parameters.values()) or None,
        train_seconds=run.last_row["seconds"],
        tokens_per_second=run.throughput,
        diagnosis=run.diagnosis or {},
    )


def build_comparison(runs: Sequence[Run]) -> Comparison:
    metric = runs[0].metric if len({run.metric for run in runs}) == 1 else None
    is_comparable = metric is not None and has_same_validation(runs)
    return Comparison(
        metric=metric.key if metric else None,
        higher_is_better=metric.higher_is_better if metric else None,
        comparable=is_comparable,
        ranking=[run.name for run in rank_runs(runs) if is_comparable and run.score is not None],
        runs=[collect_figures(run) for run in runs],
        differences=find_differences([run.settings for run in runs]),
    )


def rank_runs(runs: Sequence[Run]) -> list[Run]:
    """By metric, best first. Runs without a score are last."""
    return sorted(
        runs, key=lambda run: (run.score is None, run.metric.key, run.metric.get_sort_key(run.score or 0))
    )


def has_same_validation(runs: Sequence[Run]) -> bool:
    """Runs whose data directory is missing are assumed to match."""
    return len({run.validation_signature for run in runs} - {None}) <= 1


def find_differences(settings: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """By key, every value, for the keys whose displayed values differ."""
    keys = dict.fromkeys(key for each in settings for key in each)
    columns = {key: [redact_setting(each.get(key)) for each in settings] for key in keys}
    return {key: values for key, values in columns.items() if len(set(map(format_setting, values))) > 1}


def redact_setting(value: Any) -> Any:
    """Shorten each URL to its file name, which has no credentials."""
    if isinstance(value, dict):
        return {redact_setting(key): item for key, item in value.items()}
    if isinstance(value, list):
        return list(map(redact_setting, value))
    return get_source_name(value) if isinstance(value, str) and "://" in value else value
