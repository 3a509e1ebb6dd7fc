"""Diagnosis of the loss curves: divergence, plateaus, jumps, spikes and overfitting."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from minigpt.run_directory import Row

_WINDOW_STEPS = 21  # the rolling window, so that a single outlier batch triggers nothing

_DIVERGENCE_HINT = "Lower train.lr, raise train.warmup_steps, or use bf16 in place of fp16."


def is_diverged(row: Row, vocab_size: int) -> bool:
    """Whether the loss is NaN or clearly above ln(vocab_size), the loss of a uniform prediction."""
    return row["loss"] is None or row["loss"] > math.log(vocab_size) + 1


def find_divergence(rows: Sequence[Row], vocab_size: int, *, scaled: bool) -> str | None:
    """A message if training has diverged. With loss scaling (`scaled`), an infinite gradient is normal."""
    recent = [row for row in rows[-_WINDOW_STEPS:] if "loss" in row]  # step 0 is only an evaluation
    for row in recent:
        if row["loss"] is None or (row["grad_norm"] is None and not scaled):
            step = row["step"]
            return f"Training diverged: the loss or its gradient is NaN at step {step}. {_DIVERGENCE_HINT}"
    if len(recent) == _WINDOW_STEPS and all(is_diverged(row, vocab_size) for row in recent):
        return (
            f"Training diverged: since step {recent[0]['step']} the loss ({recent[-1]['loss']:.3g}) has been "
            f"above that of a uniform prediction ({math.log(vocab_size):.2f}). {_DIVERGENCE_HINT}"
        )
    return None


def diagnose_curves(
    rows: Sequence[Row], vocab_size: int, get_batch_text: Callable[[int], str]
) -> dict[str, str]:
    """A message for each finding, by name. `get_batch_text` decodes a passage of a step's batch."""
    train_rows = [row for row in rows if row.get("loss") is not None]
    steps, losses = [row["step"] for row in train_rows], np.array([row["loss"] for row in train_rows])
    evaluations = [row for row in rows if "val_loss" in row]
    findings = {
        "overfitting": _detect_overfitting(evaluations),
        "easy_validation": _detect_easy_validation(evaluations),
    }
    if len(losses) >= 3 * _WINDOW_STEPS:
        medians = np.median(np.lib.stride_tricks.sliding_window_view(losses, _WINDOW_STEPS), axis=1)
        middle = slice(_WINDOW_STEPS // 2, -(_WINDOW_STEPS // 2))
        findings |= {
            "stuck": _detect_plateau(medians, math.log(vocab_size)),
            "jump": _detect_loss_jump(medians, steps[middle]),
            "spikes": _detect_loss_spikes(losses[middle] - medians, steps[middle], get_batch_text),
        }
    return {name: message for name, message in findings.items() if message}


def _detect_plateau(medians: np.ndarray, uniform_loss: float) -> str | None:
    if medians.min() < 0.95 * uniform_loss:
        return None
    return (
        f"The loss stays near {uniform_loss:.2f}, that of a uniform prediction. The learning rate may be too "
        "low, or no gradient reaches the weights. Raise train.lr, and run `minigpt check`."
    )


def _detect_loss_jump(medians: np.ndarray, steps: Sequence[int]) -> str | None:
    min_index = int(medians.argmin())
    if medians[-_WINDOW_STEPS:].min() < medians[min_index] + max(0.5, 0.2 * medians[min_index]):
        return None
    return (
        f"The loss jumped from {medians[min_index]:.2f} at step {steps[min_index]} and has stayed near "
        f"{medians[-1]:.2f}. {_DIVERGENCE_HINT}"
    )


def _detect_loss_spikes(
    residuals: np.ndarray, steps: Sequence[int], get_batch_text: Callable[[int], str]
) -> str | None:
    spikes = np.flatnonzero(residuals > max(0.75, 12 * np.median(np.abs(residuals))))
    if not len(spikes):
        return None
    worst_step = steps[int(residuals.argmax())]
    return (
        f"The loss spiked at {len(spikes)} step(s), most at step {worst_step} (+{residuals.max():.2f}). "
        f"That usually means atypical text. The passage with the highest loss: {get_batch_text(worst_step)!r}"
    )


def _detect_overfitting(evaluations: Sequence[Row]) -> str | None:
    best, last = min(evaluations, key=lambda row: row["val_loss"]), evaluations[-1]
    if last["val_loss"] < 1.01 * best["val_loss"] or last["train_loss"] >= best["train_loss"]:
        return None
    return (
        f"Overfitting: since step {best['step']} the training loss has fallen, but the validation loss has "
        f"risen from {best['val_loss']:.3f} to {last['val_loss']:.3f}. The best model is kept. More text, "
        "more model.dropout or a smaller model would help."
    )


def _detect_easy_validation(evaluations: Sequence[Row]) -> str | None:
    recent = evaluations[-2:]
    if len(recent) < 2 or not all(row["val_loss"] < 0.95 * row["train_loss"] - 0.05 for row in recent):
        return None
    return (
        f"The validation loss ({recent[-1]['val_loss']:.3f}) is below the training loss "
        f"({recent[-1]['train_loss']:.3f}), so the held-out text is easier than the rest and the loss is "
        "optimistic. Inspect the split: data.val_files and data.val_fraction change it."
    )
