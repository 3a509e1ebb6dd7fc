"""A resumed run equals an uninterrupted one, and a changed setting is applied or refused."""

import errno
import os
import random
import signal
import sys
import time

import pytest
import safetensors.torch
import torch
import yaml
from safetensors.torch import load_file

import minigpt
from minigpt import UserError
from minigpt.run_directory import RunDirectory
from minigpt.train import checkpoint
from tests.processes import start_cli, wait_for_exit

KILL_COUNT = int(os.environ.get("MINIGPT_KILLS", "4"))
MUON = {"optimizer": "muon", "arch": "modern", "shortlist": 32, "average_steps": 5}
MUON |= {"tie_weights": False, "sparse_updates": True}
BIGRAM_INIT = MUON | {"tie_weights": False, "prime_tokens": 2000}
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def get_latest_checkpoint(options):
    return RunDirectory(options["out"]).list_checkpoints()[0]


def assert_identical(a, b, metrics):
    for path in (get_latest_checkpoint, lambda options: options["out"] / "model" / "model.safetensors"):
        torch.testing.assert_close(load_file(path(a)), load_file(path(b)), atol=0, rtol=0)
    for column in ("step", "loss", "lr", "grad_norm", "val_loss", "sample"):
        assert metrics(a, column) == metrics(b, column)


@posix
@pytest.mark.parametrize(
    ("recipe", "sampling"),
    [({}, "sequential"), (BIGRAM_INIT, "shifted"), (BIGRAM_INIT, "random")],
    ids=["adamw-sequential", "muon-shifted", "muon-random"],
)
def test_a_run_is_identical_after_sigkill_at_random_times(
    prose, small, command, metrics, wait_until, recipe, sampling
):
    steps = 10 * KILL_COUNT + 10
    settings = recipe | {"sampling": sampling, "dropout": 0.1, "max_steps": steps, "checkpoint_interval": 3}
    # A training split of 3,000 tokens makes the run cross epochs.
    uninterrupted, killed = (small(name, val_fraction=0.95, **settings) for name in ("calm", "killed"))
    rng = random.Random(0)

    def is_saving():
        return any((killed["out"] / "checkpoints").glob(".*"))

    for kill in range(KILL_COUNT):
        process, target_step = start_cli(command("train", prose, killed)), 9 * kill + rng.randrange(9)
        wait_until(lambda: len(metrics(killed)) >= target_step or not process.is_alive())  # noqa: B023
        if kill % 2:
            wait_until(lambda: is_saving() or not process.is_alive())  # noqa: B023
        else:
            time.sleep(rng.random() * 0.02)
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
    for options in (uninterrupted, killed):
        assert wait_for_exit(start_cli(command("train", prose, options))) == 0
    assert metrics(killed, "step") == list(range(1, steps + 1))
    assert_identical(uninterrupted, killed, metrics)
    assert not is_saving()


@posix
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_a_second_writer_is_refused(
    prose, small, command, metrics, wait_until, tmp_path, signal_number
):
    options = small(max_steps=50_000, checkpoint_interval=50_000, eval_interval=50_000)
    process = start_cli(command("train", prose, options), tmp_path / "output.txt")
    try:
        wait_until(lambda: len(metrics(options)) > 3)
        with pytest.raises(UserError, match="Another process is writing"):
            minigpt.fit(prose, **options)
    finally:
        os.kill(process.pid, signal_number)
    assert wait_for_exit(process) == 128 + signal_number
    last, errors = metrics(options, "step")[-1], (tmp_path / "output.txt").read_text()
    assert f"saved at step {last}." in errors and "Traceback" not in errors
    assert checkpoint.find_latest_checkpoint(RunDirectory(options["out"]))[1] == last


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:]]
)
def test_a_damaged_checkpoint_falls_back_to_the_previous_one(prose, small, metrics, capsys, damage):
    uninterrupted, damaged = small("calm"), small("damaged")
    for options in (uninterrupted, damaged):
        minigpt.fit(prose, **options)
    get_latest_checkpoint(damaged).write_bytes(damage(get_latest_checkpoint(damaged).read_bytes()))
    minigpt.fit(prose, **damaged)
    assert "damaged; falling back to step 8" in capsys.readouterr().err
    assert_identical(uninterrupted, damaged, metrics)


def test_the_ema_can_be_enabled_and_disabled_during_a_run(prose, small, metrics):
    constant_lr = {"min_lr": 3e-3, "eval_interval": 4}
    minigpt.fit(prose, **small("plain", **constant_lr))
    for steps, average in ((4, None), (5, 1000), (12, None)):
        minigpt.fit(prose, extend=True, **small(**constant_lr, max_steps=steps, average_steps=average))
    assert metrics(small(), "loss") == metrics(small("plain"), "loss")
    before, averaged, *_ = metrics(small(), "val_loss")
    assert before - 0.2 < averaged < before


def test_the_model_is_kept_if_every_checkpoint_is_damaged(prose, small):
    minigpt.fit(prose, **small())
    for path in RunDirectory(small()["out"]).list_checkpoints():
        path.write_bytes(b"")
    with pytest.raises(UserError, match="Every checkpoint"):
        minigpt.fit(prose, **small())
    assert minigpt.load(small()["out"]).generate("The", max_tokens=3)


def test_a_full_disk_loses_nothing(prose, small, metrics, monkeypatch):
    uninterrupted, full, save_file = (
        small("calm"),
        small("full", keep_checkpoints=1),
        safetensors.torch.save_file,
    )

    def write_until_disk_full(tensors, path, metadata):
        save_file(tensors, path, metadata)
        if "08" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="disk is full"):
        patch.setattr(safetensors.torch, "save_file", write_until_disk_full)
        minigpt.fit(prose, **full)
    assert checkpoint.find_latest_checkpoint(RunDirectory(full["out"]))[1] == 4
    for options in (uninterrupted, full):
        minigpt.fit(prose, **options)
    assert_identical(uninterrupted, full, metrics)


def test_running_out_of_memory_names_the_remedy(prose, small, monkeypatch):
    with pytest.raises(UserError, match=r"needs about .* GB.*micro_batch_size"):
        minigpt.fit(prose, **small(n_embd=65536, n_layer=100))
    monkeypatch.setattr(
        "minigpt.train.trainer.Trainer.run_train_step", lambda *_: torch.empty(2**60, dtype=torch.uint8)
    )
    with pytest.raises(UserError, match=r"Out of memory.*micro_batch_size"):
        minigpt.fit(prose, **small())


@pytest.mark.parametrize("lr", [30, 1e20])
def test_a_diverged_run_stops_with_advice_and_can_resume(prose, small, metrics, lr):
    settings = {"max_steps": 60, "warmup_steps": 0, "eval_interval": 100}
    with pytest.raises(UserError, match=r"diverged.*Lower train\.lr"):
        minigpt.fit(prose, **small(lr=lr, **settings))
    assert "diverged" in metrics(small())[-1]["diagnosis"]
    path, _ = checkpoint.find_latest_checkpoint(RunDirectory(small()["out"]))
    assert all(tensor.abs().max() < 10 for tensor in load_file(path).values())
    result = minigpt.fit(prose, extend=True, **small(**settings))
    assert result.val_loss < result.initial_loss - 0.5


def test_a_finished_run_is_reused_pruned_and_extended(prose, small, metrics):
    first = minigpt.fit(prose, **small())
    rows = metrics(small())
    assert [path.stem[-2:] for path in RunDirectory(first.folder).list_checkpoints()] == ["12", "08"]
    assert minigpt.fit(out=first.folder) == minigpt.fit(prose, **small()) == first
    with pytest.raises(UserError, match=r"max_steps: 12 -> 24\n.*--extend"):
        minigpt.fit(prose, **small(max_steps=24))
    with pytest.raises(UserError, match="max_steps=6 is below the checkpoint's step 12"):
        minigpt.fit(prose, extend=True, **small(max_steps=6))
    assert minigpt.fit(prose, extend=True, **small(max_steps=24)).val_loss < first.val_loss
    assert metrics(small())[:12] == rows and metrics(small(), "step") == list(range(1, 25))


def test_a_changed_setting_is_applied_or_refused(prose, small, metrics, capsys):
    directory = minigpt.fit(prose, **small()).folder
    rows = metrics(small())
    for change in ({"n_embd": 64}, {"seed": 1}, {"batch_size": 4}, {"kind": "bpe"}, {"sampling": "random"}):
        with pytest.raises(UserError, match=rf"{next(iter(change))}: .*\n.*--overwrite"):
            minigpt.fit(prose, extend=True, **small(**change))
    minigpt.fit(prose, **small(micro_batch_size=2))
    assert "train.micro_batch_size: 8 -> 2" in capsys.readouterr().err

    edited = yaml.safe_load((directory / "config.yaml").read_text())
    edited["model"]["dropout"] = 0.3
    (directory / "config.yaml").write_text(yaml.safe_dump(edited))
    with pytest.raises(UserError, match=r"model\.dropout: 0\.0 -> 0\.3"):
        minigpt.fit(out=directory)
    assert metrics(small()) == rows
    minigpt.fit(out=directory, overwrite=True)
    assert metrics(small(), "loss") != [row["loss"] for row in rows]


def test_changed_text_never_replaces_a_runs_data(prose, small, tmp_path):
    text = tmp_path / "text.txt"
    text.write_bytes(prose.read_bytes())
    first = minigpt.fit(text, **small())
    text.write_bytes(prose.read_bytes()[::-1].decode("ascii", "ignore").encode())
    for stage in (minigpt.prepare, minigpt.fit):
        with pytest.raises(UserError):
            stage(text, **small())
    assert minigpt.fit(prose, **small()) == first  # the same text at another path


def test_a_model_without_its_checkpoints_is_not_overwritten(prose, small):
    for path in RunDirectory(minigpt.fit(prose, **small()).folder).list_checkpoints():
        path.unlink()
    with pytest.raises(UserError, match="not the checkpoints"):
        minigpt.fit(prose, **small())


@pytest.mark.parametrize(
    "invalid_setting",
    [{"device": "cuda:99"}, {"block_size": 20_000}, {"max_steps": 10**9}, {"hellaswag": "no.jsonl"}],
)
def test_a_run_that_cannot_start_discards_and_stores_nothing(prose, small, invalid_setting):
    first = minigpt.fit(prose, **small())
    with pytest.raises(UserError):
        minigpt.fit(prose, overwrite=True, **small(**invalid_setting))
    assert minigpt.fit(out=first.folder) == first


def test_minutes_edited_in_the_config_are_applied(prose, tmp_path):
    first = minigpt.fit(prose, out=tmp_path, minutes=0.002)
    edited = yaml.safe_load((tmp_path / "config.yaml").read_text())
    edited["train"]["minutes"] = 0.02
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(edited))
    assert minigpt.fit(out=tmp_path, extend=True).steps > first.steps
    with pytest.raises(UserError, match="No steps are left"):
        minigpt.fit(out=tmp_path, extend=True, settings={"train.lr": 1e-4})


def test_a_finished_run_survives_losing_its_model_metrics_and_config(prose, small):
    first = minigpt.fit(prose, **small())
    for name in ("model", "metrics.jsonl", "config.yaml"):
        (first.folder / name).rename(first.folder.parent / name)
        assert minigpt.fit(prose, **small()).val_loss == first.val_loss


def test_auto_keeps_the_vocabulary_of_a_shared_data_directory(prose, small, tmp_path):
    first = minigpt.fit(prose, **small(kind="bpe", vocab_size=300, dir=tmp_path / "shared"))
    minigpt.prepare(prose, out=tmp_path / "second", settings={"data.dir": tmp_path / "shared"})
    assert minigpt.evaluate_model(first.folder, precision="fp32").loss == pytest.approx(first.val_loss)


def test_a_checkpoint_header_has_no_url_credentials(prose, small, monkeypatch):
    url = "https://user:secret@example.invalid/a.txt?key=secret"

    def build_checkpointer(directory, trainer, settings, *arguments):
        settings = settings.override_values({"data.sources": [url]})
        return checkpoint.Checkpointer(directory, trainer, settings, *arguments)

    monkeypatch.setattr("minigpt.train.run.Checkpointer", build_checkpointer)
    minigpt.fit(prose, **small())
    content = get_latest_checkpoint(small()).read_bytes()
    assert b"https://example.invalid/a.txt" in content and b"secret" not in content
