"""The content of a sweep's page."""

import statistics
from collections import defaultdict
from pathlib import Path
from urllib.parse import quote

from minigpt.report.charts import Axis
from minigpt.report.comparison import find_differences
from minigpt.report.curves import build_comparison_charts, get_run_style
from minigpt.report.render import render_template
from minigpt.report.run import select_settings
from minigpt.report.sweeps.summary import GroupRuns, Sweep, SweepResult
from minigpt.report.sweeps.table import build_table, get_group_labels, list_conclusions
from minigpt.run_directory import Row


def render_sweep_page(sweep: Sweep, result: SweepResult, page_path: Path) -> str:
    labels = get_group_labels(result)
    styles = {name: get_run_style(index) for index, name in enumerate(labels)}
    curves = [
        (labels[each.group.name], styles[each.group.name], _average_evaluations(each, sweep.metric.key))
        for each in sweep.groups
    ]
    settings = [
        (each.runs[0].factory_names if each.runs else {}) | select_settings(each.group.config)
        for each in sweep.groups
    ]
    differences = find_differences(settings)
    return render_template(
        "sweep.html",
        name=sweep.path.resolve().name,
        sweep=sweep,
        result=result,
        labels=labels,
        styles=styles,
        table=build_table(result),
        conclusions=list_conclusions(result),
        axis=_build_score_axis(sweep),
        charts=build_comparison_charts(curves, sweep.metric),
        links=_build_report_links(sweep, page_path),
        differences=differences,
        shared={key: value for key, value in settings[0].items() if key not in (*differences, "seed")},
    )


def _average_evaluations(group: GroupRuns, key: str) -> list[Row]:
    """The mean over the finished runs at each evaluated step."""
    rows_by_step: dict[int, list[Row]] = defaultdict(list)
    for run in group.finished_runs:
        for row in run.evaluations:
            # The loss of an untrained model would flatten the rest of the chart.
            if row.get(key) is not None and (row["step"] or run.config.train.init_from):
                rows_by_step[row["step"]].append(row)
    return [
        {column: statistics.fmean(row[column] for row in rows) for column in ("seconds", "tokens", key)}
        for _, rows in sorted(rows_by_step.items())
    ]


def _build_score_axis(sweep: Sweep) -> Axis | None:
    """It spans every score, and a standard deviation on each side of every mean."""
    values = [score for each in sweep.groups for score in each.scores.values()]
    values += [
        each.mean + sign * (each.std or 0)
        for each in sweep.groups
        if each.mean is not None
        for sign in (-1, 1)
    ]
    if not values:
        return None
    margin = 0.08 * (max(values) - min(values)) or 0.01
    return Axis.build_linear(min(values) - margin, max(values) + margin)


def _build_report_links(sweep: Sweep, page_path: Path) -> dict[str, str]:
    """By run name, a relative URL. A page outside the sweep directory has no links."""
    if page_path.resolve().parent != sweep.path.resolve():
        return {}
    return {
        run.name: quote(f"{run.name}/{run.directory.report.name}")
        for run in sweep.runs
        if run.directory.report.exists()
    }
