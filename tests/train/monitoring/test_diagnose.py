import math

import numpy as np
import pytest

import minigpt
from minigpt.train.monitoring.diagnose import diagnose_curves

STEPS = np.arange(1, 401)
NORMAL_LOSSES = 3 + (math.log(1000) - 3) * np.exp(-STEPS / 60)


def diagnose_losses(loss, train=None, val=None):
    noisy = loss + np.random.default_rng(0).normal(0, 0.05, len(STEPS))
    rows = [{"step": int(step), "loss": value} for step, value in zip(STEPS, noisy, strict=True)]
    for i in range(49, 400, 50):
        rows[i] |= {
            "train_loss": (loss if train is None else train)[i],
            "val_loss": (loss + 0.1 if val is None else val)[i],
        }
    return diagnose_curves(rows, 1000, lambda step: f"text of {step}")


@pytest.mark.parametrize(
    ("curves", "expected"),
    [
        ({"loss": NORMAL_LOSSES}, []),
        ({"loss": np.full(400, math.log(1000))}, ["stuck"]),
        ({"loss": NORMAL_LOSSES + 2 * (STEPS > 250)}, ["jump"]),
        ({"loss": NORMAL_LOSSES, "val": NORMAL_LOSSES + STEPS / 200}, ["overfitting"]),
        ({"loss": NORMAL_LOSSES, "val": NORMAL_LOSSES - 0.5}, ["easy_validation"]),
        ({"loss": NORMAL_LOSSES + 2 * (STEPS == 222)}, ["spikes"]),
    ],
)
def test_each_curve_gets_its_own_finding(curves, expected):
    assert list(diagnose_losses(**curves)) == expected


def test_a_spike_shows_its_step_and_text():
    assert "text of 222" in diagnose_losses(NORMAL_LOSSES + 2 * (STEPS == 222))["spikes"]


def test_a_plateau_is_reported_during_training(prose, small, capsys):
    result = minigpt.fit(prose, **small(lr=1e-9, max_steps=100, eval_interval=70, checkpoint_interval=100))
    assert "stuck" in result.diagnosis
    progress = capsys.readouterr().err
    assert progress.index("stays near") < progress.index("step    100")


def test_a_real_spike_shows_the_atypical_text(small, tmp_path):
    lines = ["the cat sat on the mat. "] * 800
    lines[300] = "QXZJ#7VK@W" * 5
    (tmp_path / "text.txt").write_text("".join(lines))
    options = small(
        max_steps=500, eval_interval=500, checkpoint_interval=500, batch_size=4, lr=1e-2, leak_words=0
    )
    assert "#7VK" in minigpt.fit(tmp_path / "text.txt", **options).diagnosis["spikes"]
