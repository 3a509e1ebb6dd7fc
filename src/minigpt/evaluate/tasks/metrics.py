"""A task's accuracies with their standard errors, overall and by subset."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from minigpt.evaluate.tasks.files import TaskRow
from minigpt.evaluate.tasks.layouts import TaskKind
from minigpt.evaluate.text import LossTotals


@dataclass(frozen=True)
class Prediction:
    """The result of one row. The fields that do not apply to the task's kind are None."""

    row: TaskRow
    correct: bool
    cropped: bool
    correct_norm: bool | None = None
    log_likelihoods: list[float] | None = None
    """Of each of the question's choices."""
    text: str | None = None


@dataclass(frozen=True)
class TaskScore:
    """The figures that do not apply to `kind` are None, as are the standard errors of a single row."""

    kind: TaskKind
    n: int
    acc: float
    acc_stderr: float | None
    acc_norm: float | None
    acc_norm_stderr: float | None
    chance: float | None
    """The accuracy of uniform guessing."""
    perplexity: float | None
    """For last-word prediction: per continuation, not per token."""
    cropped: int
    """Rows that were longer than the model's context."""
    subsets: dict[str, "TaskScore"] = field(default_factory=dict)


def summarize_predictions(kind: TaskKind, predictions: Sequence[Prediction]) -> TaskScore:
    groups = defaultdict(list)
    for prediction in predictions:
        if prediction.row.subset is not None:
            groups[prediction.row.subset].append(prediction)
    score = _compute_score(kind, predictions)
    if max(map(len, groups.values()), default=0) < 2:  # the field is a row id
        return score
    return replace(score, subsets={name: _compute_score(kind, groups[name]) for name in sorted(groups)})


def _compute_score(kind: TaskKind, predictions: Sequence[Prediction]) -> TaskScore:
    row_count, chance, perplexity = len(predictions), None, None
    acc = fmean(each.correct for each in predictions)
    normalized = [each.correct_norm for each in predictions if each.correct_norm is not None]
    acc_norm = fmean(normalized) if normalized else None
    if kind == "last_word":
        nats = -math.fsum(value for each in predictions for value in each.log_likelihoods or ())
        perplexity = LossTotals(nats, row_count).perplexity
    elif kind != "generation":
        chance = fmean(1 / len(each.row.question.choices) for each in predictions)
    return TaskScore(
        kind=kind,
        n=row_count,
        acc=acc,
        acc_stderr=_compute_standard_error(acc, row_count),
        acc_norm=acc_norm,
        acc_norm_stderr=_compute_standard_error(acc_norm, row_count),
        chance=chance,
        perplexity=perplexity,
        cropped=sum(each.cropped for each in predictions),
    )


def _compute_standard_error(accuracy: float | None, row_count: int) -> float | None:
    """Of the mean of 0/1 outcomes, from their sample variance."""
    if accuracy is None or row_count < 2:
        return None
    return math.sqrt(accuracy * (1 - accuracy) / (row_count - 1))
