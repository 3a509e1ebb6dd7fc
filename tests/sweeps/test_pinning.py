"""What the groups of a sweep share, without training."""

import pytest

from minigpt.report.comparison import find_differences
from minigpt.report.run import select_settings
from minigpt.sweeps.grid import build_grid
from minigpt.sweeps.planner import SweepPlanner
from minigpt.train.planning import resolve
from minigpt.train.planning.budget import Timings
from tests.chat_models import save_chat_model, write_conversations


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("pinning")


@pytest.fixture
def resolve_groups(prose, sweep_directory, monkeypatch):
    """Each group's settings. A mock step takes longer with a wider model or Muon."""

    def estimate_step_seconds(config, context, duration):
        return config.model.n_embd * config.tokens_per_step * (1 + (config.train.optimizer == "muon")) / 1e6

    monkeypatch.setattr(resolve, "measure_step_seconds", estimate_step_seconds)
    monkeypatch.setattr(
        resolve, "measure_timings", lambda *args, **kw: Timings(estimate_step_seconds(*args, **kw), 0, 0)
    )

    def resolve_settings(vary, settings=None, equal_time=False):
        length = {} if "train.minutes" in vary else {"train.minutes": 0.2}
        settings = {"data.sources": [prose], "train.device": "cpu"} | (
            length if settings is None else settings
        )
        options = {"config": "auto", "settings": settings | {"data.dir": sweep_directory / "data"}}
        is_finetune = "train.init_from" in settings
        planner = SweepPlanner(sweep_directory, options, vary, 0, equal_time, is_finetune, None, None)
        plans = planner.plan_groups(build_grid(vary, settings, 1))
        return [select_settings(each.group.config) for each in plans]

    return resolve_settings


@pytest.fixture
def diff_groups(resolve_groups):
    return lambda *args, **kwargs: find_differences(resolve_groups(*args, **kwargs))


@pytest.mark.parametrize("optimizers", [["adamw", "muon"], ["muon", "adamw"]])
def test_only_the_optimizer_differs_although_its_speed_does(diff_groups, optimizers):
    assert diff_groups({"train.optimizer": optimizers}) == {"train.optimizer": optimizers}


def test_bigram_initialization_is_off_if_some_groups_cannot_use_it(resolve_groups):
    assert resolve_groups({"train.optimizer": ["muon", "adamw"]})[0]["train.prime_tokens"] is None
    assert resolve_groups({"train.grad_clip": [1, 2]})[0]["train.prime_tokens"] > 0


def test_heads_and_mlp_follow_the_width_but_depth_and_steps_do_not(diff_groups):
    assert diff_groups({"model.n_embd": [48, 192]}) == {
        "model.n_head": [2, 3],
        "model.n_embd": [48, 192],
        "model.n_hidden": [96, 384],
    }


def test_equal_time_gives_a_slower_group_fewer_steps(diff_groups):
    steps = diff_groups({"train.optimizer": ["adamw", "muon"]}, equal_time=True)["train.max_steps"]
    assert steps[0] == pytest.approx(2 * steps[1], abs=1)


def test_more_minutes_give_more_steps_of_the_same_model(diff_groups):
    differences = diff_groups({"train.minutes": [0.2, 2]})
    assert differences["train.max_steps"][1] == pytest.approx(
        10 * differences["train.max_steps"][0], rel=0.01
    )
    assert all(key.startswith("train.") for key in differences) and "train.batch_size" not in differences


def test_epochs_are_held_when_the_tokenizer_or_the_batch_varies(diff_groups):
    steps = diff_groups({"tokenizer.kind": ["bpe", "char"]}, {"train.epochs": 2})["train.max_steps"]
    assert steps[1] > 1.5 * steps[0]
    steps = diff_groups({"train.batch_size": [4, 8]}, {"train.epochs": 2})["train.max_steps"]
    assert steps[0] == pytest.approx(2 * steps[1], abs=1)


def test_the_decay_per_step_is_constant_across_learning_rates(diff_groups):
    differences = diff_groups({"train.lr": [1e-3, 1e-2]})
    assert differences.keys() == {"train.lr", "train.weight_decay"}
    assert differences["train.weight_decay"][0] == pytest.approx(10 * differences["train.weight_decay"][1])
    assert diff_groups({"train.lr": [1e-3, 1e-2]}, {"train.weight_decay": 0.5}).keys() == {"train.lr"}


def test_lora_has_its_own_learning_rate(diff_groups, tmp_path):
    settings = {"train.init_from": save_chat_model(tmp_path / "base"), "train.epochs": 1}
    settings["data.sources"] = [write_conversations(tmp_path / "rows.jsonl")]
    differences = diff_groups({"finetune.lora_rank": [0, 4, 8]}, settings)
    assert differences.keys() == {"finetune.lora_rank", "train.lr"}
    assert differences["train.lr"][0] < differences["train.lr"][1] == differences["train.lr"][2]
