"""Stopping on a signal: SIGHUP with a closed terminal, nohup, and a signal around an evaluation."""

import os
import signal
import sys

import pytest
import torch
from safetensors.torch import load_file

import minigpt
from minigpt.run_directory import RunDirectory
from minigpt.train.checkpoint import find_latest_checkpoint
from minigpt.train.evaluator import Evaluator
from minigpt.train.trainer import Trainer
from tests.processes import start_cli, wait_for_exit

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@pytest.fixture(autouse=True)
def default_sighup():
    """The test run itself may be under nohup."""
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous)


@pytest.fixture
def signal_during_step(monkeypatch):
    def install_signal(signal_number, target_step):
        run_step = Trainer.run_train_step

        def run_step_with_signal(self, batch, state):
            if state.step + 1 == target_step:
                signal.raise_signal(signal_number)
            return run_step(self, batch, state)

        monkeypatch.setattr(Trainer, "run_train_step", run_step_with_signal)

    return install_signal


@pytest.mark.parametrize("devices", ["1", "2"])
def test_closing_the_terminal_saves_a_checkpoint(prose, small, command, metrics, wait_until, devices):
    options = small(max_steps=50_000, checkpoint_interval=50_000, eval_interval=3)
    master, slave = os.openpty()
    process = start_cli(command("train", prose, options, "--devices", devices), os.ttyname(slave))
    try:
        wait_until(lambda: metrics(options) or not process.is_alive())
        os.close(slave)
        os.close(master)
        row_count = len(metrics(options))
        wait_until(lambda: len(metrics(options)) > row_count + 6 or not process.is_alive())
        os.kill(process.pid, signal.SIGHUP)
        assert wait_for_exit(process) == 128 + signal.SIGHUP
    finally:
        process.kill()
    assert find_latest_checkpoint(RunDirectory(options["out"]))[1] == metrics(options, "step")[-1] > 6


def test_sighup_stays_ignored_under_nohup(prose, small, signal_during_step):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal_during_step(signal.SIGHUP, 3)
    assert minigpt.fit(prose, **small()).steps == 12


@pytest.mark.parametrize("step", [6, 12])
def test_a_stop_defers_the_evaluation_to_the_resumed_run(prose, small, metrics, signal_during_step, step):
    expected, stopped = (small(name, dropout=0.1, average_steps=3) for name in ("expected", "stopped"))
    minigpt.fit(prose, **expected)
    signal_during_step(signal.SIGTERM, step)
    with pytest.raises(minigpt.Interrupted, match=f"saved at step {step}"):
        minigpt.fit(prose, **stopped)
    assert "val_loss" not in metrics(stopped)[-1]
    minigpt.fit(prose, **stopped)
    for column in ("step", "loss", "val_loss", "sample"):
        assert metrics(stopped, column) == metrics(expected, column)
    weights = [load_file(options["out"] / "model/model.safetensors") for options in (expected, stopped)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_a_signal_during_an_evaluation_stops_before_the_next_step(prose, small, monkeypatch):
    evaluate = Evaluator.evaluate_model
    monkeypatch.setattr(
        Evaluator, "evaluate_model", lambda *args: signal.raise_signal(signal.SIGTERM) or evaluate(*args)
    )
    with pytest.raises(minigpt.Interrupted, match="saved at step 6"):
        minigpt.fit(prose, **small())
