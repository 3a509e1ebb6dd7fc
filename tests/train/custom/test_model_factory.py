"""A user's model is what trains, resumes, evaluates and samples. What cannot work for it is refused."""

import functools
import math
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from typer.testing import CliRunner

import minigpt
from minigpt import UserError
from minigpt.cli import app
from minigpt.data import Dataset
from minigpt.evaluate.tasks.likelihood import Request, compute_likelihoods
from minigpt.model.custom import build_custom_model
from minigpt.model.gpt import MLP, Attention
from minigpt.model.store import load_model, read_facts
from minigpt.sample import LanguageModel
from tests.chat_models import build_finetune_options, save_chat_model, write_conversations, write_preferences
from tests.custom_code import (
    BLOCK_EXAMPLE,
    EXAMPLES,
    MUON,
    ClampedMLP,
    ConvolutionMLP,
    GatedGPT,
    RunningMeanMLP,
    SoftcapGPT,
    assert_exact_resume,
    assert_same_weights,
    build_lion,
    build_with_mlp,
    interrupt_at_step,
)
from tests.small_models import build_random_model, compute_logits, generate_greedy_ids, get_tokenizer


def use_mlp(mlp_class):
    return functools.partial(build_with_mlp, mlp_class=mlp_class)


def build_shared_blocks(config):
    model = minigpt.GPT(config)
    model.blocks[1] = model.blocks[0]
    return model


class WindowAttention(Attention):
    """It derives its mask from the cache's length, which is wrong in a batch of unequal lengths."""

    def forward(self, x, angles, cache, mask):
        start = cache.length if cache is not None else 0
        distances = torch.arange(start, start + x.size(1))[:, None] - torch.arange(start + x.size(1))
        return super().forward(x, angles, cache, (distances >= 0) & (distances < 5))


def build_window_model(config):
    model = minigpt.GPT(config)
    for index, block in enumerate(model.blocks):
        block.attention = WindowAttention(config, index)
    return model


def build_random_custom_model(factory):
    model = build_custom_model(factory, build_random_model("llama").config)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.2)
    return model


@pytest.fixture(scope="module")
def clamped_run(prose, tmp_path_factory):
    directory = tmp_path_factory.mktemp("custom") / "clamped"
    settings = {"train.max_steps": 10, "tokenizer.kind": "char", "train.precision": "fp32"}
    result = minigpt.run(prose, out=directory, settings=settings, model_factory=use_mlp(ClampedMLP))
    return directory, result


def test_the_block_example_runs(prose, tmp_path, capsys):
    BLOCK_EXAMPLE["compare_blocks"]([str(prose)], tmp_path, 4)
    plain_count = sum(each.numel() for each in load_model(tmp_path / "built-in").model.parameters())
    model = load_model(tmp_path / "gated", model_factory=GatedGPT).model
    gate_count = sum(block.gate.weight.numel() for block in model.blocks)
    assert f"gated: {plain_count + gate_count:,} parameters" in capsys.readouterr().out
    assert all(block.gate.weight.any() for block in model.blocks)
    assert "GatedGPT" in (tmp_path / "comparison.html").read_text()


@pytest.mark.parametrize(
    ("factory", "settings"),
    [
        (GatedGPT, MUON | {"dropout": 0.1, "average_steps": 5}),
        (use_mlp(RunningMeanMLP), {"average_steps": 5}),
        (build_shared_blocks, {"activation_checkpointing": True}),
    ],
    ids=["example", "buffers", "shared-blocks"],
)
def test_resuming_is_exact(prose, small, metrics, factory, settings):
    directory = assert_exact_resume(prose, small, metrics, settings, model_factory=factory)
    assert len(minigpt.generate(directory, "The", max_tokens=9, model_factory=factory).samples[0].ids) == 9


def test_an_unchanged_subclass_trains_like_the_built_in_model(prose, small):
    class SameGPT(minigpt.GPT):
        pass

    minigpt.fit(prose, **small("plain", **MUON))
    minigpt.fit(prose, **small("same", **MUON), model_factory=SameGPT)
    assert_same_weights(small("plain")["out"], small("same")["out"])


def test_muon_trains_every_weight_and_keeps_the_factorys_initialization(prose, small, capsys):
    def build_model(config):
        model = build_with_mlp(config, ConvolutionMLP)
        nn.init.constant_(model.head.weight, 0.001)
        return model

    checks = minigpt.check(prose, **small(**MUON), model_factory=build_model)
    assert [check.name for check in checks if not check.passed] == []
    assert "prime_tokens has no effect: model_factory sets or removes head.weight" in capsys.readouterr().err
    minigpt.fit(prose, **small(**MUON, lr=1e-9), model_factory=build_model)
    head = load_model(small()["out"], model_factory=build_model).model.head.weight
    torch.testing.assert_close(head, torch.full_like(head, 0.001))


def test_a_forward_of_its_own_gives_the_loss_and_the_logits(prose, small):
    result = minigpt.fit(prose, **(options := small(shortlist=32)), model_factory=SoftcapGPT)
    model = load_model(options["out"], model_factory=SoftcapGPT).model
    assert result.initial_loss == pytest.approx(math.log(model.config.vocab_size) + 1, abs=0.1)
    stream = Dataset.open(options["out"] / "data").split("val")
    ids = torch.tensor(stream.read(0, len(stream)).astype("int64"))
    with torch.no_grad():
        logits = torch.cat([model(window[None])[0][0] for window in ids[:-1].split(16)])
    assert result.val_loss == pytest.approx(float(F.cross_entropy(logits, ids[1:])), abs=1e-5)


@pytest.mark.parametrize(
    ("factory", "has_kv_cache", "can_batch"),
    [
        (GatedGPT, True, True),
        (use_mlp(ClampedMLP), True, True),
        (build_window_model, True, False),
        (use_mlp(ConvolutionMLP), False, False),
        (SoftcapGPT, False, False),
    ],
    ids=["gate", "clamp", "window", "convolution", "softcap"],
)
def test_sampling_follows_the_models_forward(factory, has_kv_cache, can_batch):
    model, tokenizer = build_random_custom_model(factory), get_tokenizer()
    language_model, prompts = LanguageModel(model.train(), tokenizer), ["The value", "An object is set to"]
    samples = language_model.sample(prompts, max_tokens=10, temperature=0, ignore_eot=True).samples
    decoder = language_model.create_engine().decoder
    assert (decoder.has_kv_cache, decoder.can_batch, model.training) == (has_kv_cache, can_batch, True)
    for prompt, sample in zip(prompts, samples, strict=True):
        assert sample.ids == generate_greedy_ids(model.eval(), tokenizer.encode(prompt), 10)


@pytest.mark.parametrize("factory", [GatedGPT, build_window_model, use_mlp(ConvolutionMLP), SoftcapGPT])
def test_task_likelihoods_follow_the_models_forward(factory):
    model, requests = build_random_custom_model(factory).eval(), []
    for ending in ([7, 8], [9, 10, 11]):
        requests.append(Request([*range(20, 32), *ending], len(ending)))
    expected = [
        compute_logits(model, ids[:-1]).log_softmax(-1)[range(-count, 0), ids[-count:]].sum().item()
        for ids, count in requests
    ]
    assert compute_likelihoods(model, requests).log_likelihoods == pytest.approx(expected, abs=1e-4)


def test_evaluation_and_the_report_use_the_model(clamped_run, tmp_path):
    (directory, result), factory = clamped_run, use_mlp(ClampedMLP)
    evaluation = minigpt.evaluate_model(directory, precision="fp32", model_factory=factory)
    assert evaluation.loss == pytest.approx(result.val_loss, abs=1e-5)
    assert result.sample and 'id="attention"' in result.report.read_text()
    page = minigpt.write_report(directory, out=tmp_path / "page.html").read_text()
    assert f"{result.parameters:,}" in page and "Predictions need the model" in page


def test_the_report_has_no_attention_maps_for_changed_attention(prose, small):
    page = minigpt.run(prose, **small(), model_factory=build_window_model).report.read_text()
    assert 'id="predictions"' in page and 'id="attention"' not in page


def test_a_model_needs_its_own_factory(clamped_run, prose, tmp_path):
    directory, name = clamped_run[0], r"build_with_mlp\(mlp_class=ClampedMLP\)"
    shutil.copytree(directory / "model", tmp_path / "copy")
    for call, message in [
        (lambda: minigpt.load(tmp_path / "copy"), f"trained with model_factory={name}"),
        (lambda: minigpt.evaluate_model(directory), "imports no code"),
        (lambda: minigpt.finetune(directory, prose, out=tmp_path / "tuned"), "imports no code"),
        (lambda: minigpt.write_report(directory, prompt="The"), f"needs model_factory={name}"),
        (lambda: minigpt.fit(out=directory), f"model_factory={name}, but this call has model_factory=None"),
        (lambda: minigpt.load(directory, model_factory=GatedGPT), "blocks.0.gate.weight has shape None"),
        (lambda: minigpt.load(directory, model_factory=use_mlp(MLP)), "computes other logits"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
    result = CliRunner().invoke(app, ["sample", str(directory)])
    assert result.exit_code and "model_factory" in str(result.exception) + result.output
    assert minigpt.load(tmp_path / "copy", model_factory=lambda config: build_with_mlp(config, ClampedMLP))


def test_resuming_refuses_edited_code(prose, small, monkeypatch):
    train = functools.partial(minigpt.fit, prose, **small(**MUON), model_factory=use_mlp(ClampedMLP))
    interrupt_at_step(7, train)
    monkeypatch.delattr(ClampedMLP, "forward")
    with pytest.raises(UserError, match="computes other logits"):
        train()


def test_what_would_replace_the_layers_is_refused(clamped_run, prose, tmp_path):
    directory, keywords = clamped_run[0], {"model_factory": use_mlp(ClampedMLP)}
    for call, message in [
        (lambda: minigpt.export_model(directory, to="hf", out=tmp_path / "hf"), "Cannot export"),
        (lambda: minigpt.load(directory, precision="int8", **keywords), "samples in fp32"),
        (lambda: minigpt.evaluate_model(directory, precision="int8", **keywords), "no int8 layers"),
        (lambda: minigpt.finetune(directory, prose, lora_rank=4, out=tmp_path / "a", **keywords), "LoRA"),
        (lambda: minigpt.plan(config="gpt2", gpu="h100", **keywords), "built-in model"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
    assert not (tmp_path / "hf").exists()


class AcausalMLP(MLP):
    """Its gain is zero at first, which hides the leak."""

    def __init__(self, config):
        super().__init__(config)
        self.gain = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return super().forward(x) + self.gain * x.mean(1, keepdim=True)


class UnregisteredMLP(MLP):
    def __init__(self, config):
        super().__init__(config)
        self.layers = [nn.Linear(config.n_embd, config.n_embd)]

    def forward(self, x):
        return self.layers[0](super().forward(x))


class LogitsOnlyGPT(minigpt.GPT):
    def forward(self, ids, targets=None):
        return super().forward(ids)[0]


def build_untied_model(config):
    model = minigpt.GPT(config)
    model.head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
    return model


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        ("model.py:MyGPT", "imports no code by name"),
        (nn.Identity(), "not an instance of Identity"),
        (lambda config: nn.Identity(), "must return a minigpt.GPT"),
        (lambda config: minigpt.GPT(config.model_copy(update={"n_layer": 1})), "changed the config"),
        (functools.cache(minigpt.GPT), "same object twice"),
        (build_untied_model, "does not tie head.weight"),
        (LogitsOnlyGPT, r"must return \(logits, loss\)"),
        (use_mlp(AcausalMLP), "a later token changes an earlier prediction"),
        (use_mlp(UnregisteredMLP), "same state_dict gives other logits"),
    ],
)
def test_a_protocol_violation_is_refused_before_training(prose, small, factory, message):
    with pytest.raises(UserError, match=message):
        minigpt.fit(prose, **small(), model_factory=factory)
    assert not (small()["out"] / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    "method",
    ["sft", *(pytest.param(name, marks=pytest.mark.slow) for name in ("text", "dpo", "reward", "ppo"))],
)
def test_fine_tuning_keeps_the_model(clamped_run, prose, tmp_path, method):
    sources = (write_conversations if method == "sft" else write_preferences)(tmp_path / "rows.jsonl", 24)
    options = build_finetune_options(tmp_path / "tuned", max_steps=2, batch_size=4)
    if method == "ppo":
        options["settings"] |= {"finetune.max_new_tokens": 3, "finetune.group_size": 2}
        options["reward"] = lambda completions: [len(set(text)) for text in completions]
    factory, sources = use_mlp(ClampedMLP), prose if method == "text" else sources
    result = minigpt.finetune(clamped_run[0], sources, method=method, model_factory=factory, **options)
    stored = load_model(result.folder, allows_reward_model=True, model_factory=factory)
    assert stored.facts["model_factory"] == read_facts(clamped_run[0])["model_factory"]
    assert math.isfinite(result.val_loss) and stored.facts["method"] == method


def test_a_sweep_varies_both_factories(prose, small):
    options, vary = small(max_steps=2), {"model_factory": [None, GatedGPT]}
    result = minigpt.sweep(prose, vary=vary | {"optimizer_factory": [None, build_lion]}, seeds=1, **options)
    assert [list(group.settings.values()) for group in result.groups] == [
        [model, optimizer] for model in (None, "GatedGPT") for optimizer in (None, "build_optimizers")
    ]
    assert len({group.mean_bits_per_byte for group in result.groups}) == 4
    minigpt.sweep(prose, seeds=1, model_factory=GatedGPT, **(options := small("shared", max_steps=2)))
    with pytest.raises(UserError, match="GatedGPT, but this call has model_factory=None"):
        minigpt.sweep(prose, seeds=2, **options)


class ShiftedMLP(MLP):
    def forward(self, x):
        return super().forward(x + F.pad(x, (0, 0, 1, -1)))


@pytest.mark.parametrize(
    ("factory", "message"), [(use_mlp(ShiftedMLP), "lets one affect the next"), (SoftcapGPT, "would bypass")]
)
def test_conversations_are_refused_if_packing_would_change_the_model(tmp_path, factory, message):
    base, rows = save_chat_model(tmp_path / "base"), write_conversations(tmp_path / "rows.jsonl")
    with pytest.raises(UserError, match=message):
        minigpt.finetune(base, rows, model_factory=factory, **build_finetune_options(tmp_path / "run"))


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_match_one(prose, small, parallel, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES.parent)  # the ranks import the factory's module
    factory = use_mlp(ConvolutionMLP)
    dense = MUON | {"shortlist": None}
    expected = minigpt.fit(prose, **small("one", **dense), model_factory=factory)
    actual = minigpt.fit(prose, **small("two", **dense, parallel=parallel), model_factory=factory, devices=2)
    assert actual.val_loss == pytest.approx(expected.val_loss, abs=1e-3)
