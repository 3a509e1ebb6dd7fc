import json
import sys
from unittest import mock

import pytest

import minigpt


def test_tensorboard_gets_every_loss_once(small, prose, metrics):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = small(trackers=["tensorboard"])
    minigpt.fit(prose, **options)
    events = EventAccumulator(str(options["out"] / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(metrics(options, "loss"))


def test_wandb_gets_numbers_and_no_text(small, prose, metrics, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.Mock())
    options = small(trackers=["wandb"])
    minigpt.fit(prose, **options)
    settings = {"console": "off", "x_disable_meta": True, "disable_git": True, "save_code": False}
    wandb.Settings.assert_called_once_with(**settings)
    arguments = dict(wandb.init.call_args.kwargs)
    assert arguments.pop("settings") is wandb.Settings.return_value
    assert arguments.pop("dir") == options["out"]  # local only
    assert arguments["config"]["model.n_embd"] == 32
    assert all(isinstance(value, int | float) for value in arguments["config"].values())
    assert options["out"].parent.name not in repr(arguments) and prose.name not in repr(arguments)
    rows = [call.args[0] for call in wandb.init().log.call_args_list]
    assert [row["loss"] for row in rows] == metrics(options, "loss")
    assert not any(isinstance(value, str | dict) for row in rows for value in row.values())


def test_a_missing_tracker_says_how_to_install_it(small, prose, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(minigpt.UserError, match=r"pip install .*\[wandb\]"):
        minigpt.fit(prose, **small(trackers=["wandb"]))


def test_two_ranks_track_the_task_scores_that_eval_gives(small, prose, metrics, tmp_path, capfd):
    words = [word for word in prose.read_text(encoding="utf-8").split() if word.isalpha()]
    rows = [{"ctx": words[i], "endings": words[i + 1 : i + 5], "label": i % 4} for i in range(0, 205, 5)]
    (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pairs = [{"sentence_good": words[i], "sentence_bad": words[i + 1]} for i in range(41)]
    (tasks := tmp_path / "tasks").mkdir()
    (tasks / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in pairs))
    (tasks / "single.jsonl").write_text(json.dumps({"query": "a", "choices": ["in", "on"], "gold": 0}))
    options = small(hellaswag=file, tasks=tasks)
    result = minigpt.fit(prose, devices=2, **options)
    output = capfd.readouterr().err
    assert "Warning" not in output and "leaked" not in output
    scores = minigpt.evaluate_model(result.folder, tasks=tasks, hellaswag=file, precision="fp32").tasks
    score = scores["hellaswag"]
    assert (score.n, metrics(options, "hellaswag_acc_norm")[-1]) == (41, score.acc_norm)
    assert metrics(options, "pairs_acc")[-1] == scores["pairs"].acc
    assert metrics(options, "single_acc_norm")[-1] == scores["single"].acc_norm
    assert not metrics(options, "pairs_acc_norm")
