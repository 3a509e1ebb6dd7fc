"""dpo, reward, grpo and ppo from end to end, on a tiny model."""

import json
import math
import os
import signal
import sys

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import minigpt
from minigpt import UserError
from minigpt.cli import app
from minigpt.run_directory import RunDirectory
from minigpt.train.monitoring.diagnose_policy import diagnose_policy
from minigpt.train.objectives import grpo
from minigpt.train.tasks.rewards import compute_rewards, score_exact_match, score_numeric_match
from minigpt.train.trainer import Trainer
from tests.chat_models import build_finetune_options, save_chat_model, write_preferences
from tests.processes import CONTEXT, run_on_two_ranks, wait_for_exit

METHODS = ["dpo", "reward", "grpo", "ppo"]


def score_letter_e(completions):
    return [min(text.count("e"), 4) / 4 for text in completions]


@pytest.fixture
def build_arguments(tmp_path):
    base, rows = save_chat_model(tmp_path / "base"), write_preferences(tmp_path / "rows.jsonl", 24)

    def build_keywords(method, name="run", lora_rank=4, **settings):
        options = build_finetune_options(tmp_path / name, **{"batch_size": 4} | settings)
        if method in ("grpo", "ppo"):
            options["settings"] |= {"finetune.max_new_tokens": 5, "finetune.group_size": 4}
            options["reward"] = score_letter_e
        return {"model": base, "sources": rows, "method": method, "lora_rank": lora_rank, **options}

    return build_keywords


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("method", ["dpo", "reward"])
def test_preferences_start_at_ln_2_and_are_learned(build_arguments, metrics, method, lora_rank):
    result = minigpt.finetune(**(arguments := build_arguments(method, lora_rank=lora_rank, max_steps=12)))
    assert (result.initial_loss, result.initial_val_loss) == pytest.approx([math.log(2)] * 2, abs=1e-5)
    assert metrics(arguments, "grad_norm")[0] > 0.01
    assert result.val_accuracy == 1 and result.val_loss < 0.6
    assert "Validation accuracy" in result.report.read_text()


@pytest.mark.parametrize(("method", "lora_rank"), [("grpo", 0), ("ppo", 4)])
def test_the_held_out_reward_rises(build_arguments, method, lora_rank):
    result = minigpt.finetune(
        **build_arguments(
            method, lora_rank=lora_rank, max_steps=24, lr=5e-3 if lora_rank else 1e-3, eval_interval=8
        )
    )
    assert result.val_reward > result.initial_val_reward + 0.15 and result.kl > 0
    page = result.report.read_text()
    assert all(
        text in page for text in ("Validation reward", "KL divergence", "Tied groups", "Replies before")
    )
    minigpt.export_model(result.folder, to="hf", out=result.folder / "hf")


def test_ppo_finds_the_optimum_of_a_bandit(build_arguments):
    """One action, and one id that is rewarded: without a KL penalty, the optimal policy always takes it."""
    arguments = build_arguments("ppo", lora_rank=0, max_steps=40, lr=1e-3, eval_interval=20)
    lm = minigpt.load(arguments["model"])
    target = lm.tokenizer.encode("it")[:1]
    arguments["settings"] |= {"finetune.max_new_tokens": 1, "finetune.group_size": 16, "finetune.beta": 0}
    arguments["reward"] = lambda completion_ids: [float(ids == target) for ids in completion_ids]
    result = minigpt.finetune(**arguments)
    assert result.initial_val_reward < 0.3 and result.val_reward > 0.95


def test_the_first_importance_ratio_is_one(build_arguments, monkeypatch):
    ratios, compute_clipped_loss = [], grpo.compute_clipped_loss
    monkeypatch.setattr(
        grpo, "compute_clipped_loss", lambda *args: ratios.append(args[0]) or compute_clipped_loss(*args)
    )
    minigpt.finetune(**build_arguments("grpo", max_steps=3))
    assert (torch.cat(ratios) - 1).abs().max() < 1e-3


def finetune_until_killed(arguments, kill_step):
    run_train_step = Trainer.run_train_step

    def kill_or_run_step(self, batch, state):
        if state.step == kill_step:
            os.kill(os.getpid(), signal.SIGKILL)
        return run_train_step(self, batch, state)

    Trainer.run_train_step = kill_or_run_step
    minigpt.finetune(**arguments)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("method", METHODS)
def test_a_killed_run_resumes_to_the_same_weights(build_arguments, metrics, method):
    """The checkpoint is in the second epoch, so DPO has to recompute its reference."""
    settings = {"max_steps": 10, "eval_interval": 5, "checkpoint_interval": 7}
    expected, actual = (build_arguments(method, name, **settings) for name in "ab")
    minigpt.finetune(**expected)
    (process := CONTEXT.Process(target=finetune_until_killed, args=(actual, 8))).start()
    assert wait_for_exit(process) == -signal.SIGKILL
    minigpt.finetune(**actual)
    checkpoints = (load_file(RunDirectory(each["out"]).list_checkpoints()[0]) for each in (actual, expected))
    torch.testing.assert_close(*checkpoints, atol=0, rtol=0)
    assert metrics(actual, "val_loss") == metrics(expected, "val_loss")


@pytest.mark.parametrize(
    ("method", "parallel"),
    [("dpo", "fsdp"), ("ppo", "ddp")]
    + [
        pytest.param(*pair, marks=pytest.mark.slow)
        for pair in (("reward", "ddp"), ("grpo", "fsdp"), ("grpo", "ddp"))
    ],
)
def test_two_ranks_agree_with_one_process(build_arguments, metrics, method, parallel):
    one, two = (
        build_arguments(method, "a", max_steps=2),
        build_arguments(method, "b", max_steps=2, parallel=parallel),
    )
    minigpt.finetune(**one)
    run_on_two_ranks(minigpt.finetune, **two)
    count = 1 if method in ("grpo", "ppo") else 2  # after an update, rounding can change a sampled token
    for column in ("loss", "grad_norm", "val_loss"):
        assert metrics(two, column)[:count] == pytest.approx(metrics(one, column)[:count], abs=2e-3), column


def test_a_reward_model_scores_text_and_rewards_ppo(build_arguments):
    path = minigpt.finetune(**build_arguments("reward", "judge", max_steps=12)).folder
    replies = ["It is value", "It is the the an error"]
    output = CliRunner().invoke(app, ["score", str(path), "-p", "key", *replies, "--json"]).stdout
    scores, model = json.loads(output)["scores"], minigpt.RewardModel(path)
    assert scores[0] > scores[1]
    assert [model.score_replies("key", [reply])[0] for reply in replies] == pytest.approx(scores, abs=0.1)
    assert math.isfinite(
        minigpt.finetune(**build_arguments("ppo", max_steps=2) | {"reward": path}).val_reward
    )
    with pytest.raises(UserError, match="is a reward model"):
        minigpt.load(path)


def test_a_reward_file_runs_only_when_it_is_named_again(build_arguments, tmp_path):
    marker, path = tmp_path / "imported", tmp_path / "reward.py"
    path.write_text(
        f"open({str(marker)!r}, 'w')\ndef score(prompts, completions, **_): return map(len, completions)"
    )
    arguments = build_arguments("grpo", max_steps=1) | {"reward": f"{path}:score", "method": None}
    assert minigpt.finetune(**arguments).method == "grpo"
    marker.unlink()
    with pytest.raises(UserError, match="never runs code"):
        minigpt.fit(out=arguments["out"])
    assert not marker.exists()


@pytest.mark.parametrize("result", [[0.0], [math.nan] * 4, [None] * 4, None], ids=str)
def test_a_failing_reward_names_the_row_and_keeps_the_checkpoint(build_arguments, result):
    arguments, calls = build_arguments("grpo", checkpoint_interval=1), []

    def score_until_third_step(completions):
        calls.append(len(completions))
        return result if calls.count(4) > 8 else score_letter_e(completions)

    with pytest.raises(UserError, match=r"reward failed on .*rows\.jsonl, line \d+"):
        minigpt.finetune(**arguments | {"reward": score_until_third_step})
    assert RunDirectory(arguments["out"]).list_checkpoints()[0].stem.endswith("02")


def test_a_reward_that_never_varies_is_diagnosed(build_arguments, metrics):
    arguments = build_arguments("grpo", max_steps=4) | {
        "reward": lambda completions: [0.1] * len(completions)
    }
    assert "nothing can be learned" in minigpt.finetune(**arguments).diagnosis["constant_reward"]
    assert metrics(arguments, "tied_fraction") == [1] * 4 and metrics(arguments, "grad_norm") == [0] * 4


@pytest.mark.parametrize(
    ("changes", "finding"),
    [
        ({}, None),
        ({"val_entropy": 0.01}, "collapse"),
        ({"val_reply_length": 30}, "growing_length"),
        ({"val_kl": 40}, "runaway_kl"),
    ],
)
def test_policy_failures_are_named(changes, finding):
    first = {"val_reward": 0.1, "val_entropy": 2, "val_reply_length": 10, "val_kl": 0}
    last = first | {"reward": 0.5, "val_reward": 0.5, "tied_fraction": 0.5, "truncated_fraction": 0} | changes
    assert list(diagnose_policy([first, last], 8)) == ([finding] if finding else [])


def test_the_built_in_rewards():
    def score_texts(function, answer, *texts):
        return compute_rewards(
            function, {"prompt": [], "Answer": answer}, list(texts), [[]] * len(texts), "row"
        )

    assert score_texts(score_exact_match, "Paris", " paris\n", "Paris.") == [1, 0]
    assert score_texts(score_numeric_match, "3 + 4\n#### 1,200", "It is $1200.00.", "1,200 or 5", "none") == [
        1,
        0,
        0,
    ]
    assert score_texts(score_numeric_match, -0.5, "x = -.5", "1-0.5") == [1, 0]
