"""The charts of a run and of a comparison."""

import math
from collections.abc import Sequence
from pathlib import Path

from minigpt.config.finetune import RL_METHODS
from minigpt.report.charts import Chart, Line
from minigpt.report.metrics import BITS_PER_BYTE, Metric
from minigpt.report.run import Run
from minigpt.run_directory import Row
from minigpt.source_names import get_source_name

_COLOUR_COUNT = 6  # the classes c0 to c5 in the style sheets
_POST_TRAINING_CHARTS = {
    "accuracy": "Accuracy",
    "kl": "KL divergence",
    "entropy": "Entropy",
    "reply_length": "Reply length",
    "clip_fraction": "Clip fraction",
    "tied_fraction": "Tied groups",
}


def get_run_style(index: int) -> str:
    """CSS classes. Colours repeat cyclically, dashed in every second cycle."""
    return f"c{index % _COLOUR_COUNT}" + " dashed" * (index // _COLOUR_COUNT % 2)


def build_run_charts(run: Run) -> dict[str, Chart]:
    """By name, the charts that have data."""
    rows, clip = run.rows, run.config.train.grad_clip
    loss = Chart(
        "Loss",
        "step",
        [
            Line.from_rows("each batch", "c0 faint" if run.evaluations else "c0 fine", rows, "loss"),
            Line.from_rows("training text", "c0 dotted", rows, "train_loss"),
            Line.from_rows("validation text", "c1 dotted", rows, "val_loss"),
        ],
    )
    selected_column = "val_loss"
    if run.config.finetune.method in RL_METHODS:
        loss, selected_column = _build_paired_chart(run, "Reward", "reward"), "val_reward"
    if run.model_config and not run.config.train.init_from:  # a fine-tune starts far below it
        uniform_loss = math.log(run.model_config.vocab_size)
        loss.level = (uniform_loss, f"uniform: ln V = {uniform_loss:.2f}")
    for row in run.evaluations:
        if run.best and row["step"] == run.best["step"]:
            loss.mark = (row["step"], row[selected_column], f"best: step {row['step']:,}")

    def build_metric_chart(title: str, column: str) -> Chart:
        line = Line.from_rows(title.lower(), "c0 fine", rows, column)
        return Chart(title, "step", [line], from_zero=True, allow_log_scale=column == "grad_norm")

    charts = {
        "loss": loss,
        **{
            column: _build_paired_chart(run, title, column) for column, title in _POST_TRAINING_CHARTS.items()
        },
        "sources": _build_source_chart(run),
        "lr": build_metric_chart("Learning rate", "lr"),
        "grad_norm": build_metric_chart("Gradient norm", "grad_norm"),
        "speed": build_metric_chart("Tokens a second", "tokens_per_second"),
        "tasks": _build_task_chart(run),
        "hellaswag": build_metric_chart("HellaSwag accuracy", "hellaswag_acc_norm"),
    }
    charts["grad_norm"].level = (clip, f"clipped to {clip:g}") if clip else None
    return {name: chart for name, chart in charts.items() if chart.lines}


def _build_paired_chart(run: Run, title: str, column: str) -> Chart:
    lines = [
        Line.from_rows("each batch", "c0 fine", run.rows, column),
        Line.from_rows("validation", "c1 dotted", run.rows, f"val_{column}"),
    ]
    return Chart(title, "step", lines, allow_log_scale=False)


def _build_source_chart(run: Run) -> Chart:
    lines = []
    for index, pattern in enumerate(sorted(run.config.data.weights)):
        rows = [
            {"step": row["step"], "val_loss": row.get("val_loss_by_source", {}).get(pattern)}
            for row in run.evaluations
        ]
        label = get_source_name(pattern) if "://" in pattern or Path(pattern).is_absolute() else pattern
        lines.append(Line.from_rows(label, f"{get_run_style(index)} dotted", rows, "val_loss"))
    return Chart("Validation loss by source", "step", lines)


def _build_task_chart(run: Run) -> Chart:
    columns = {column for row in run.evaluations for column in row if column.endswith("_acc")}
    lines = [
        Line.from_rows(column.removesuffix("_acc"), f"{get_run_style(index)} dotted", run.evaluations, column)
        for index, column in enumerate(sorted(columns - {"hellaswag_acc"}))
    ]
    return Chart("Task accuracy", "step", lines, from_zero=True, allow_log_scale=False)


def build_comparison_charts(curves: Sequence[tuple[str, str, Sequence[Row]]], metric: Metric) -> list[Chart]:
    """`metric` by time and by tokens. Each curve is a label, CSS classes, and evaluation rows."""
    longest = max((row["seconds"] for _, _, rows in curves for row in rows), default=0)
    unit, size = ("hours", 3600) if longest > 7200 else ("minutes", 60) if longest > 120 else ("seconds", 1)
    curves = [
        (label, style, [row | {unit: row["seconds"] / size} for row in rows]) for label, style, rows in curves
    ]
    charts = []
    for title, x in (("training time", unit), ("tokens seen", "tokens")):
        lines = [
            Line.from_rows(label, f"{style} dotted", rows, metric.key, x) for label, style, rows in curves
        ]
        charts.append(
            Chart(f"{metric.name.capitalize()} by {title}", x, lines, allow_log_scale=metric is BITS_PER_BYTE)
        )
    return [chart for chart in charts if chart.lines]
