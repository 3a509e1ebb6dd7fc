"""CUDA-specific code paths, compared with the CPU's results. Run with: scripts/test -m gpu"""

import json

import numpy as np
import pytest
import torch

import minigpt
from minigpt.sample import LanguageModel, SamplingParams
from minigpt.sample.sequence import SequenceState
from tests.chat_models import build_finetune_options, save_chat_model, write_conversations, write_preferences
from tests.sampling_cases import assert_samples_match, generate_mixed_batch
from tests.small_models import build_random_model, compute_logits, get_tokenizer, save_small_model

DEVICE = "cuda"
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]

MODERN = {"arch": "modern", "optimizer": "muon", "tie_weights": False, "n_kv_head": 1, "lr": 1e-3}
RECIPES = pytest.mark.parametrize("recipe", [{}, MODERN], ids=["classic", "modern"])


@pytest.fixture
def replays(monkeypatch):
    """An entry for each replay of a CUDA graph."""
    entries, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: entries.append(replay(graph)))
    return entries


@RECIPES
@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({}, 0.005),
        ({"precision": "auto"}, 0.05),
        ({"precision": "fp16"}, 0.3),  # the loss scaler may skip its first steps
        ({"precision": "auto", "compile": True}, 0.05),
        ({"precision": "auto", "compile": True, "micro_batch_size": 4}, 0.05),
        ({"activation_checkpointing": True}, 0.005),
    ],
    ids=str,
)
def test_training_matches_the_cpu(small, prose, metrics, recipe, changes, tolerance):
    cpu, gpu = small("cpu", **recipe), small("gpu", **recipe, **changes, device=DEVICE)
    assert minigpt.fit(prose, **gpu).val_loss == pytest.approx(
        minigpt.fit(prose, **cpu).val_loss, abs=tolerance
    )
    assert metrics(gpu, "loss") == pytest.approx(metrics(cpu, "loss"), abs=tolerance)


@RECIPES
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"precision": "auto", "compile": True},
        {"shortlist": 32, "average_steps": 3},
    ],
    ids=str,
)
def test_cuda_graph_steps_match_eager_steps(small, prose, metrics, monkeypatch, replays, recipe, changes):
    """With dropout and a changing learning rate, which a CUDA graph could capture as constants."""
    replayed, eager = (small(name, **recipe, **changes, dropout=0.3, device=DEVICE) for name in "ab")
    monkeypatch.setattr("minigpt.sample.decoder._GRAPH_DEVICE_TYPES", set())  # count training steps only
    minigpt.fit(prose, **replayed)
    monkeypatch.setattr("minigpt.train.trainer.can_use_cuda_graph", lambda *_: False)
    minigpt.fit(prose, **eager)
    assert len(replays) == 11
    for column in ("loss", "grad_norm", "val_loss"):
        assert metrics(replayed, column) == pytest.approx(metrics(eager, column), rel=1e-3)


@RECIPES
def test_a_run_moves_between_devices(small, prose, recipe):
    recipe = recipe | {"min_lr": 1e-3, "lr": 1e-3}
    for device, steps in ((DEVICE, 4), ("cpu", 8), (DEVICE, 12)):
        moved = minigpt.fit(prose, **small("moved", **recipe, device=device, max_steps=steps), extend=True)
    assert moved.val_loss == pytest.approx(minigpt.fit(prose, **small(**recipe)).val_loss, abs=0.005)


@RECIPES
def test_sampling_and_evaluation_agree_with_the_cpu(small, prose, recipe):
    trained = minigpt.fit(prose, **small(**recipe))
    cpu, gpu = (minigpt.load(trained.folder, precision="fp32", device=device) for device in ("cpu", DEVICE))
    assert gpu.probabilities("The ") == pytest.approx(cpu.probabilities("The "), abs=1e-4)
    greedy = {"max_tokens": 40, "temperature": 0}
    assert gpu.generate("The ", **greedy) == gpu.generate("The ", **greedy, cache=False)
    assert minigpt.evaluate_model(trained.folder, device=DEVICE).loss == pytest.approx(
        trained.val_loss, abs=0.01
    )


def test_fine_tuning_and_hellaswag_match_the_cpu(small, prose, metrics, tmp_path):
    source, words = minigpt.fit(prose, **small("source")), prose.read_text().split()
    rows = [
        {"ctx": " ".join(words[i : i + 2]), "endings": words[i + 2 : i + 6], "label": i % 4}
        for i in range(50)
    ]
    (questions := tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"init_from": str(source.folder), "hellaswag": str(questions)}
    cpu, gpu = small("cpu", **settings), small("gpu", **settings, device=DEVICE)
    for options in (cpu, gpu):
        minigpt.fit(prose, **options)
    assert metrics(gpu, "val_loss") == pytest.approx(metrics(cpu, "val_loss"), abs=0.005)
    assert metrics(gpu, "hellaswag_acc") == pytest.approx(metrics(cpu, "hellaswag_acc"), abs=0.03)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_devices_agree_with_one(small, prose, metrics, parallel):
    one, two = small("one", device=DEVICE), small("two", device=DEVICE, parallel=parallel)
    minigpt.fit(prose, **one)
    minigpt.fit(prose, **two, devices=2)
    assert metrics(two, "loss") == pytest.approx(metrics(one, "loss"), abs=1e-3)


def test_auto_makes_a_model_that_learns(prose, tmp_path):
    result = minigpt.run(prose, out=tmp_path, minutes=0.1, settings={"train.device": DEVICE})
    assert result.val_loss < 0.8 * result.initial_loss


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.005), ("auto", 0.1)])
def test_sft_matches_the_cpu(tmp_path, metrics, lora_rank, precision, tolerance):
    base = save_small_model(tmp_path / "base", build_random_model("llama"))
    rows = write_conversations(tmp_path / "rows.jsonl")
    cpu = build_finetune_options(tmp_path / "cpu")
    gpu = build_finetune_options(tmp_path / "gpu", device=DEVICE, precision=precision)
    for options in (cpu, gpu):
        minigpt.finetune(base, rows, lora_rank=lora_rank, **options)
    for column in ("loss", "val_loss"):
        assert metrics(gpu, column) == pytest.approx(metrics(cpu, column), abs=tolerance)


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.005), ("auto", 0.1)])
@pytest.mark.parametrize("method", ["dpo", "reward"])
def test_preference_training_matches_the_cpu(tmp_path, metrics, method, precision, tolerance, lora_rank):
    base, rows = save_chat_model(tmp_path / "base"), write_preferences(tmp_path / "rows.jsonl")
    cpu = build_finetune_options(tmp_path / "cpu")
    gpu = build_finetune_options(tmp_path / "gpu", device=DEVICE, precision=precision)
    for options in (cpu, gpu):
        minigpt.finetune(base, rows, method=method, lora_rank=lora_rank, **options)
    for column in ("loss", "val_loss"):
        assert metrics(gpu, column) == pytest.approx(metrics(cpu, column), abs=tolerance)


def score_letter_e(completions):
    return [min(text.count("e"), 4) / 4 for text in completions]


@pytest.mark.parametrize("precision", ["fp32", "auto", "fp16"])
@pytest.mark.parametrize(("method", "lora_rank", "lr"), [("grpo", 0, 1e-3), ("ppo", 4, 5e-3)])
def test_reinforcement_learning_raises_the_reward(tmp_path, replays, method, lora_rank, lr, precision):
    base, rows = save_chat_model(tmp_path / "base"), write_preferences(tmp_path / "rows.jsonl", 24)
    settings = {"max_steps": 32, "batch_size": 4, "lr": lr, "eval_interval": 8}
    options = build_finetune_options(tmp_path / "run", device=DEVICE, precision=precision, **settings)
    options["settings"] |= {"finetune.max_new_tokens": 5, "finetune.group_size": 4}
    result = minigpt.finetune(
        base, rows, method=method, lora_rank=lora_rank, reward=score_letter_e, **options
    )
    assert result.val_reward > result.initial_val_reward + 0.1 and len(replays) > 32


@pytest.mark.parametrize("shape", ["gpt2", "llama", "qwen3"])
def test_the_engine_samples_the_same_tokens_as_on_the_cpu(replays, shape):
    cpu, gpu = (
        LanguageModel(build_random_model(shape).to(device), get_tokenizer(), precision="fp32")
        for device in ("cpu", DEVICE)
    )
    assert_samples_match(generate_mixed_batch(gpu), generate_mixed_batch(cpu))
    assert len(replays) > 80


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("shape", ["gpt2", "qwen3"])
def test_graphs_follow_the_length_and_new_weights(replays, shape, precision):
    models = [build_random_model(shape, block_size=600) for _ in range(3)]
    for model in models[1:]:
        model.blocks[0].attention.qkv.weight.data *= 3
    runner = LanguageModel(models[0].to(DEVICE), get_tokenizer(), precision=precision).create_engine()
    params = SamplingParams(max_tokens=290, ignore_eot=True)
    for _ in range(2):
        sequence = SequenceState("", [1] * 10, params, np.random.default_rng(0), alternative_count=0)
        list(runner.generate_tokens([sequence]))
        runner.update_weights(models[1].to(DEVICE))
    expected = compute_logits(models[2], sequence.ids).log_softmax(1)[range(9, 299), sequence.sample.ids]
    actual = [entry.log_prob for entry in sequence.log_probs]
    assert actual == pytest.approx(expected.tolist(), abs=1e-4 if precision == "fp32" else 0.05)
    assert len(replays) == 2 * (289 - 2)  # after the prefill, every step but the first of each length bucket
