"""A sweep's table and conclusions as text, which the terminal and the page share."""

import statistics

from minigpt.console import format_duration
from minigpt.report.formatting import format_compact, format_setting
from minigpt.report.metrics import METRICS
from minigpt.report.sweeps.significance import MIN_SEEDS, SIGNIFICANCE_LEVEL
from minigpt.report.sweeps.summary import Difference, GroupResult, SweepResult

_MISSING = "-"


def get_group_labels(result: SweepResult) -> dict[str, str]:
    """By group name, its varied settings. The name itself if those would be displayed alike."""
    labels = {
        group.name: ", ".join(
            f"{key.split('.')[-1]}={format_setting(value)}" for key, value in group.settings.items()
        )
        for group in result.groups
    }
    is_unique = len(set(labels.values())) == len(labels)
    return {name: label if label and is_unique else name for name, label in labels.items()}


def build_table(result: SweepResult) -> list[dict[str, str]]:
    """A row for each group, by column title. Parameters and tokens are columns only if they differ."""
    labels, rows = get_group_labels(result), []
    for group in result.groups:
        finished = [run for run in group.results if run.state == "finished"]
        row = {
            "group": labels[group.name],
            "finished": f"{group.finished}/{len(result.seeds)}",
            METRICS[result.metric].name: _format_number(group.mean, ".4f"),
            "std": _format_number(group.std, ".4f"),
            "difference": _format_number(group.difference.mean if group.difference else None, "+.4f"),
            "p": _format_number(group.difference.p_value if group.difference else None, ".2g"),
            "parameters": format_compact(finished[0].parameters or 0) if finished else _MISSING,
            "tokens": format_compact(finished[0].tokens) if finished else _MISSING,
            "seconds": _format_number(
                statistics.mean(run.train_seconds for run in finished) if finished else None, ",.1f"
            ),
            "verdict": _format_verdict(group),
        }
        rows.append(row)
    omitted = {key for key in ("parameters", "tokens") if len({row[key] for row in rows} - {_MISSING}) < 2}
    if len(rows) == 1:
        omitted |= {"difference", "p", "verdict"}
    return [{key: cell for key, cell in row.items() if key not in omitted} for row in rows]


def _format_number(value: float | None, specification: str) -> str:
    return _MISSING if value is None else format(value, specification)


def _format_verdict(group: GroupResult) -> str:
    if group.diverged:
        return f"{group.diverged} diverged"
    return group.difference.verdict.replace("_", " ") if group.difference else "baseline"


def list_conclusions(result: SweepResult) -> list[str]:
    labels, metric = get_group_labels(result), METRICS[result.metric]
    differences = [group.difference for group in result.groups if group.difference]
    verdicts, conclusions = {each.verdict for each in differences}, []
    if result.lead:
        conclusions.append(f"{labels[result.lead.group]} has the {metric.superlative} mean {metric.name}.")
    # In a larger grid, the table has each group's difference from the baseline.
    for difference in [result.lead] if result.lead else differences:
        if difference.p_value is not None:
            conclusions.append(_describe_difference(difference, labels, metric.name))
    if "too_few_seeds" in verdicts:
        remedy = (
            f"Use --seeds {MIN_SEEDS} or more; finished runs are kept."
            if len(result.seeds) < MIN_SEEDS
            else "Some runs are not finished."
        )
        conclusions.append(
            f"There are too few seeds to tell a difference from seed noise: the test needs {MIN_SEEDS} "
            f"finished runs in each group. {remedy}"
        )
    if "not_comparable" in verdicts:
        conclusions.append("The groups differ in their validation data or reward, so they are not ranked.")
    if diverged_count := sum(group.diverged for group in result.groups):
        conclusions.append(
            f"{diverged_count} of {len(result.groups) * len(result.seeds)} runs diverged. A group with such "
            "a run is not tested or ranked, and its mean is over its other runs."
        )
    varied_keys = result.groups[0].settings
    if "train.optimizer" in varied_keys and "train.lr" not in varied_keys:
        conclusions.append("The optimizers share one train.lr. To compare each at its best, vary that too.")
    return conclusions + [f"{name} failed: {message}" for name, message in result.errors.items()]


def _describe_difference(difference: Difference, labels: dict[str, str], metric_name: str) -> str:
    assert difference.mean is not None and difference.confidence_interval
    group, reference = labels[difference.group], labels[difference.reference]
    low, high = difference.confidence_interval
    evidence = (
        f"{metric_name} {difference.mean:+.4f}, {1 - SIGNIFICANCE_LEVEL:.0%} confidence interval {low:+.4f} "
        f"to {high:+.4f}; {'paired' if difference.paired else 'Welch'} t-test, p = {difference.p_value:.2g}"
    )
    if difference.verdict == "within_noise":
        return (
            f"The difference of {group} from {reference} is within seed noise ({evidence}). That does not "
            "show that they are equal: more seeds narrow the interval."
        )
    return f"{group} is {difference.verdict} than {reference} by more than seed noise ({evidence})."


def format_sweep(result: SweepResult) -> str:
    rows = build_table(result)
    rows.insert(0, {title: title for title in rows[0]})
    widths = {title: max(len(row[title]) for row in rows) for title in rows[0]}
    lines = [
        "  ".join(
            cell.ljust(widths[title]) if title in ("group", "verdict") else cell.rjust(widths[title])
            for title, cell in row.items()
        ).rstrip()
        for row in rows
    ]
    lines += ["", *list_conclusions(result)]
    if dependent_keys := result.groups[0].dependent_settings:
        lines.append(f"These depend on what is varied, and differ too: {', '.join(dependent_keys)}.")
    lines.append(f"Training took {format_duration(result.train_seconds)}. The report is {result.report}")
    return "\n".join(lines)
