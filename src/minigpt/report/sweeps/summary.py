"""A sweep's figures: each group's mean and standard deviation, and its difference from the baseline."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from minigpt.report.comparison import (
    RunFigures,
    collect_figures,
    find_differences,
    has_same_validation,
    redact_setting,
)
from minigpt.report.metrics import BITS_PER_BYTE, Metric, get_metric
from minigpt.report.run import Run, read_run
from minigpt.report.sweeps.index import Group, read_index
from minigpt.report.sweeps.significance import MIN_SEEDS, SIGNIFICANCE_LEVEL, run_t_test
from minigpt.run_directory import RunDirectory

type Verdict = Literal["better", "worse", "within_noise", "too_few_seeds", "diverged", "not_comparable"]

# With the data, these determine the sequence of training examples that a seed gives.
_EXAMPLE_ORDER_KEYS = ("model.block_size", "data.sampling", "data.weights")


@dataclass(frozen=True)
class Difference:
    """The last three fields are None unless the verdict is better, worse or within_noise."""

    group: str
    reference: str
    verdict: Verdict
    mean: float | None  # `group` minus `reference`
    paired: bool | None = None
    p_value: float | None = None
    confidence_interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class GroupResult:
    name: str
    settings: dict[str, Any]  # the varied keys
    dependent_settings: dict[str, Any]  # the other keys that differ between groups
    runs: list[Path]  # one directory for each seed
    results: list[RunFigures]  # of the runs that have started
    finished: int
    diverged: int
    mean: float | None  # of the sweep's metric, over the finished runs
    std: float | None  # the sample standard deviation; None with under two finished runs
    mean_bits_per_byte: float | None  # `mean` and `std`, if that is the metric
    std_bits_per_byte: float | None
    difference: Difference | None  # None for the baseline


@dataclass(frozen=True)
class SweepResult:
    path: Path
    report: Path
    metric: str
    higher_is_better: bool
    seeds: list[int]
    baseline: str
    best: str | None  # the group with the best mean, among those without a diverged run
    lead: Difference | None  # of `best` over the second best, if there are over two groups
    groups: list[GroupResult]
    train_seconds: float  # of all runs
    errors: dict[str, str]  # by run name, why it failed in this call


@dataclass
class GroupRuns:
    group: Group
    runs: list[Run]  # those that have started

    @cached_property
    def finished_runs(self) -> list[Run]:
        return [run for run in self.runs if run.is_finalized]

    @cached_property
    def scores(self) -> dict[int, float]:
        """By seed."""
        return {run.config.seed: run.score for run in self.finished_runs if run.score is not None}

    @property
    def diverged_count(self) -> int:
        return sum(run.state == "diverged" for run in self.runs)

    @property
    def mean(self) -> float | None:
        return statistics.mean(self.scores.values()) if self.scores else None

    @property
    def std(self) -> float | None:
        return statistics.stdev(self.scores.values()) if len(self.scores) > 1 else None


@dataclass
class Sweep:
    """A sweep's files, read without the lock."""

    path: Path
    seeds: list[int]
    groups: list[GroupRuns]

    @property
    def metric(self) -> Metric:
        return get_metric(self.groups[0].group.config["finetune.method"])

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs]


def read_sweep(path: Path) -> Sweep:
    index, groups = read_index(path), []
    for group in index.groups:
        directories = [RunDirectory(group.get_run_path(path, seed)) for seed in index.seeds]
        runs = [
            read_run(directory.path.relative_to(path).as_posix(), directory)
            for directory in directories
            if directory.config.is_file()
        ]
        groups.append(GroupRuns(group, runs))
    return Sweep(path, index.seeds, groups)


def summarize_sweep(sweep: Sweep, errors: Mapping[str, str] | None = None) -> SweepResult:
    metric, group_count = sweep.metric, len(sweep.groups)
    stable_groups = [each for each in sweep.groups if each.scores and not each.diverged_count]
    baseline = (stable_groups or sweep.groups)[0]
    ranked = sorted(stable_groups, key=lambda each: metric.get_sort_key(each.mean or 0))
    ranked = ranked if has_same_validation(sweep.runs) else []
    lead = None
    if len(ranked) > 1 and group_count > 2:  # the scores selected this pair, so every pair counts as tested
        lead = compare_groups(ranked[0], ranked[1], metric, math.comb(group_count, 2))
    differing_keys = find_differences([each.group.config for each in sweep.groups])

    def summarize_group(each: GroupRuns) -> GroupResult:
        group = each.group
        return GroupResult(
            name=group.name,
            settings={key: redact_setting(value) for key, value in group.settings.items()},
            dependent_settings={
                key: redact_setting(group.config.get(key))
                for key in differing_keys
                if key not in group.settings and not key.startswith(("derived", "known."))
            },
            runs=[group.get_run_path(sweep.path, seed) for seed in sweep.seeds],
            results=[collect_figures(run) for run in each.runs],
            finished=len(each.scores),
            diverged=each.diverged_count,
            mean=each.mean,
            std=each.std,
            mean_bits_per_byte=each.mean if metric is BITS_PER_BYTE else None,
            std_bits_per_byte=each.std if metric is BITS_PER_BYTE else None,
            difference=None if each is baseline else compare_groups(each, baseline, metric, group_count - 1),
        )

    return SweepResult(
        path=sweep.path,
        report=RunDirectory(sweep.path).report,
        metric=metric.key,
        higher_is_better=metric.higher_is_better,
        seeds=sweep.seeds,
        baseline=baseline.group.name,
        best=ranked[0].group.name if ranked else None,
        lead=lead,
        groups=list(map(summarize_group, sweep.groups)),
        train_seconds=sum(run.last_row["seconds"] for run in sweep.runs),
        errors=dict(errors or {}),
    )


def compare_groups(
    candidate: GroupRuns, reference: GroupRuns, metric: Metric, comparison_count: int
) -> Difference:
    """Paired by seed if a seed gives both groups the same examples in the same order."""
    names = candidate.group.name, reference.group.name
    if candidate.diverged_count or reference.diverged_count:  # a mean over the other seeds is biased
        return Difference(*names, "diverged", None)
    if not has_same_validation([*candidate.runs, *reference.runs]):
        return Difference(*names, "not_comparable", None)
    is_paired = candidate.group.data_fingerprint == reference.group.data_fingerprint and all(
        candidate.group.config.get(key) == reference.group.config.get(key) for key in _EXAMPLE_ORDER_KEYS
    )
    scores, baseline = candidate.scores, reference.scores
    if is_paired:
        seeds = scores.keys() & baseline.keys()
        scores, baseline = ({seed: each[seed] for seed in seeds} for each in (scores, baseline))
    if not (scores and baseline):
        return Difference(*names, "too_few_seeds", None)
    mean = statistics.mean(scores.values()) - statistics.mean(baseline.values())
    if min(len(scores), len(baseline)) < MIN_SEEDS:
        return Difference(*names, "too_few_seeds", mean)
    test = run_t_test(scores, baseline, paired=is_paired, comparison_count=comparison_count)
    verdict: Verdict = "better" if metric.get_sort_key(mean) < 0 else "worse"
    if test.p_value >= SIGNIFICANCE_LEVEL:
        verdict = "within_noise"
    return Difference(*names, verdict, mean, test.paired, test.p_value, test.confidence_interval)
