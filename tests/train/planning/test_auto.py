from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import minigpt
from minigpt.config.changes import inherit_derived
from minigpt.config.resolved import build_model_config, finalize_config
from minigpt.config.schema import validate_config
from minigpt.run_directory import RunDirectory
from minigpt.train.distributed.context import DistributedContext
from minigpt.train.optimizers.schedule import get_learning_rate
from minigpt.train.planning import resolve
from minigpt.train.planning.auto import TrainingResources, choose_recipe, choose_vocab_size
from minigpt.train.planning.budget import TimeBudget, Timings, get_recalibration_step, plan_time_budget
from minigpt.train.planning.cost import count_flops_per_token
from minigpt.train.state import TrainState


def build_config(minutes, settings=()):
    return validate_config({"auto": True, "train.minutes": minutes, "train.max_steps": None} | dict(settings))


def choose_test_recipe(minutes=5, tokens=20_000_000, flops=2e11, world_size=1, settings=()):
    def estimate_throughput(config):
        return (
            world_size
            * flops
            / count_flops_per_token(build_model_config(config, 4096), config.train.shortlist)
        )

    return choose_recipe(
        build_config(minutes, settings),
        TrainingResources(4096, tokens, tokens // 9, flops < 1e13, world_size, estimate_throughput),
    )


@given(
    st.floats(0.01, 3000), st.integers(300, 10**11), st.sampled_from([1e10, 3e11, 4e14]), st.integers(1, 8)
)
def test_any_corpus_machine_and_budget_gets_a_recipe_that_fits(minutes, tokens, flops, world_size):
    config = choose_test_recipe(minutes, tokens, flops, world_size)
    assert config.model.block_size < tokens // 9
    assert (
        count_flops_per_token(build_model_config(config, 4096), config.train.shortlist) / 6
        < 1000 * tokens + 2e5
    )
    assert config.train.batch_size % world_size == 0
    assert config.train.lr * config.train.weight_decay < 0.1
    assert config.model.n_embd <= choose_test_recipe(2 * minutes, tokens, flops, world_size).model.n_embd


def test_the_model_grows_from_a_laptop_minute_to_gpu_hours():
    laptop, cluster = choose_test_recipe(1), choose_test_recipe(240, 10**10, 4e14, 8)
    assert laptop.model.n_embd <= 128 and laptop.train.shortlist
    assert cluster.model.n_embd >= 1024 and not cluster.train.shortlist
    assert cluster.train.batch_size * cluster.model.block_size >= 2**17


def test_a_multi_epoch_run_is_regularized():
    large_corpus, small_corpus = choose_test_recipe(), choose_test_recipe(tokens=20_000)
    assert large_corpus.model.dropout == 0 < small_corpus.model.dropout
    assert large_corpus.model.embedding_dropout == 0 < small_corpus.model.embedding_dropout
    assert small_corpus.model.tie_weights and not large_corpus.model.tie_weights
    assert large_corpus.train.prime_tokens and not small_corpus.train.prime_tokens
    assert small_corpus.train.average_steps and not large_corpus.train.average_steps
    assert large_corpus.train.weight_decay < small_corpus.train.weight_decay


def test_a_width_that_would_get_too_few_steps_is_skipped():
    def estimate_throughput(config):
        return 12_000 if config.model.n_embd <= 128 else 4_000

    assert (
        choose_recipe(
            build_config(1), TrainingResources(512, 20_000, 2000, True, 1, estimate_throughput)
        ).model.n_embd
        == 128
    )


@pytest.mark.parametrize("minutes", [0.2, 0.5, 1, 2, 3, 5, 10])
def test_only_a_large_tied_model_trains_beyond_14_epochs(minutes):
    config = choose_test_recipe(minutes, tokens=500_000)
    model_config = build_model_config(config, 4096)
    epochs = 60 * minutes * 2e11 / count_flops_per_token(model_config, config.train.shortlist) / 500_000
    assert epochs <= 14 or (config.model.tie_weights and model_config.n_embd >= 160)


@pytest.mark.parametrize(
    "settings",
    [
        {"model.n_embd": 80},
        {"model.n_head": 7},
        {"model.n_kv_head": 2},
        {"model.arch": "gpt2", "train.optimizer": "adamw", "train.shortlist": None},
        {"model.block_size": 300, "train.batch_size": 3, "model.dropout": 0.5},
        {"train.max_steps": 77},
    ],
)
def test_user_settings_take_precedence(settings):
    config = choose_test_recipe(settings=settings)
    assert settings.items() <= config.to_flat_dict().items()
    assert not settings.keys() & config.derived.keys()
    assert config.model.n_embd % config.model.n_head == 0


def test_the_vocabulary_grows_with_the_text_that_can_be_read():
    cpu = {"train.device": "cpu"}
    by_size = [choose_vocab_size(build_config(60, cpu), size) for size in (5 * 10**4, 10**6, 10**8)]
    by_time = [choose_vocab_size(build_config(minutes, cpu), 10**10) for minutes in (0.05, 0.5, 600)]
    assert by_size == sorted(set(by_size)) and by_time == sorted(set(by_time))


@pytest.mark.parametrize(
    ("visible", "expected"), [("0", 32768), ("GPU-1a", 32768), ("", 16384), ("-1", 16384)]
)
def test_a_hidden_gpu_does_not_enlarge_the_vocabulary(monkeypatch, visible, expected):
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr("importlib.metadata.version", lambda name: "2.16.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert choose_vocab_size(build_config(0.5), 10**10) == expected


@given(st.integers(1, 10**6), st.integers(300, 10**11))
def test_a_fixed_step_count_gives_a_model_that_depends_on_nothing_else(steps, tokens):
    def choose_model(settings, on_cpu=True, world_size=1):
        config = validate_config({"auto": True, "train.max_steps": steps} | settings)
        resources = TrainingResources(
            4096, tokens, tokens // 9, on_cpu, world_size, lambda _: pytest.fail("timed a candidate")
        )
        model = choose_recipe(config, resources).model
        return model.model_dump(exclude={"dropout", "embedding_dropout"}), choose_vocab_size(config, tokens)

    expected = choose_model({})
    assert choose_model({"seed": 2, "train.optimizer": "adamw"}) == expected
    assert choose_model({"train.device": "cuda"}, on_cpu=False, world_size=3) == expected


def test_more_steps_give_a_wider_model():
    resources = TrainingResources(4096, 10**10, 10**7, True, 1, None)
    configs = [validate_config({"auto": True, "train.max_steps": steps}) for steps in (200, 5000, 50_000)]
    widths = [choose_recipe(config, resources).model.n_embd for config in configs]
    assert widths == sorted(set(widths))


def build_train_config(**changes):
    settings = {"train.micro_batch_size": 1, "train.compile": False, "train.eval_tokens": 50_000}
    return replace(finalize_config(validate_config(settings), 100).train, **changes)


def test_the_step_count_allows_for_compilation_and_evaluation():
    timings = Timings(step_seconds=0.02, eval_token_seconds=1e-5, compile_seconds=10)
    config = build_train_config(eval_interval=200)
    config = replace(config, max_steps=plan_time_budget(2, config, timings, 10**6).step_count)
    assert timings.estimate_run_seconds(config, 10**6) == pytest.approx(120, rel=0.01)


@given(st.integers(1, 5000), st.floats(0.01, 1), st.integers(0, 300), st.floats(-100, 1000))
def test_recalibration_changes_no_earlier_learning_rate(step_count, fraction, warmup, seconds_left):
    config = build_train_config(schedule="wsd", decay_fraction=fraction, warmup_steps=warmup)
    if step := get_recalibration_step(config, step_count):
        budget = TimeBudget(0.1 * step + seconds_left, step_count, step, fraction)
        context = DistributedContext(torch.device("cpu"), torch.float32)
        with mock.patch.object(TrainState, "elapsed_seconds", 0.1 * step):
            rows = [{"step": 1, "seconds": 0.1}]
            new_count = budget.recalibrate_step_count(TrainState(step_count, step), rows, context)
        assert new_count >= step + max(1, int(seconds_left / 0.1))
        for earlier in range(step):
            expected = get_learning_rate(earlier, step_count, config)
            assert get_learning_rate(earlier, new_count, config) == expected


def test_a_run_corrects_a_wrong_timing_and_still_repeats_exactly(prose, small, metrics, monkeypatch):
    monkeypatch.setattr(resolve, "measure_timings", lambda *_, **__: Timings(6, 0, 0))
    monkeypatch.setattr(TimeBudget, "recalibrate_step_count", lambda *_: 130)
    options, repeated = small(schedule="wsd", decay_fraction=0.6, max_steps=None, minutes=10), small("again")
    assert minigpt.fit(prose, **options).steps == 130
    assert RunDirectory(options["out"]).read_metadata().config.derived["train.max_steps"] == 130
    minigpt.fit(config=options["out"] / "config.yaml", out=repeated["out"])
    for column in ("step", "lr", "loss", "val_loss"):
        assert metrics(repeated, column) == metrics(options, column)


def test_resuming_keeps_a_model_setting_that_no_rule_had_set():
    config = build_config(1)
    resumed = inherit_derived(config, config.fill_unset({"model.n_embd": 64}))
    resumed = resumed.fill_unset({"model.n_kv_head": 1, "train.sparse_updates": True})
    assert resumed.model.n_kv_head is None and not resumed.train.sparse_updates
