"""A setting that has no effect gets a warning, if the user set it."""

import re

import pytest

import minigpt
from minigpt.config.files import list_presets


@pytest.fixture
def read_warned_keys(capsys):
    return lambda: re.findall(r"^([\w.]+)=.* has no effect", capsys.readouterr().err, re.MULTILINE)


@pytest.mark.parametrize(
    ("preset", "key", "value", "other_settings"),
    [
        ("tiny", "train.prime_tokens", 1000, {"model.tie_weights": False}),
        ("tiny", "train.prime_tokens", 1000, {"train.optimizer": "muon"}),
        ("tales-fast", "model.bias", True, {}),
        ("tiny", "model.bias", True, {"auto": True}),
        ("tiny", "train.decay_fraction", 0.7, {}),
        ("tiny", "train.min_lr", 0, {"train.max_steps": 10}),
        ("tiny", "train.shortlist", 1000, {}),
        ("tiny", "train.parallel", "fsdp", {}),
        ("tiny", "train.micro_batch_size", 17, {}),
        ("tiny", "train.average_steps", 1, {}),
        ("gpt2", "tokenizer.pattern", "qwen35", {}),
        ("shakespeare", "tokenizer.vocab_size", 300, {"known.vocab_size": 65}),
        ("tales", "data.val_fraction", 0.2, {}),
        ("tiny", "data.split_seed", 1, {"data.split": "contiguous"}),
        ("tiny", "data.text_field", "body", {"data.format": "text"}),
        ("tiny", "data.separator", "---", {"data.format": "csv"}),
        ("tiny", "data.encoding", "cp1252", {"data.format": "parquet"}),
    ],
)
def test_an_ineffective_setting_is_reported_once(
    tmp_path, read_warned_keys, preset, key, value, other_settings
):
    minigpt.plan(config=preset, out=tmp_path, gpu="h100", settings={key: value} | other_settings)
    assert read_warned_keys() == [key]


@pytest.mark.parametrize("preset", list_presets())
def test_presets_have_no_ineffective_settings(tmp_path, read_warned_keys, preset):
    (tmp_path / "c.yaml").write_text(minigpt.init(preset), encoding="utf-8")
    minigpt.plan(config=tmp_path / "c.yaml", out=tmp_path, gpu="h100", settings={"known.vocab_size": 8192})
    assert read_warned_keys() == []


def test_only_the_users_own_keys_are_reported(tmp_path, read_warned_keys):
    (tmp_path / "c.yaml").write_text("base: tales-fast\nmodel: {bias: true}\ntrain: {optimizer: adamw}")
    minigpt.plan(config=tmp_path / "c.yaml", out=tmp_path, gpu="h100")
    assert read_warned_keys() == ["model.bias"]


def test_a_stored_run_resumes_without_warnings(prose, small, read_warned_keys):
    directory = minigpt.fit(prose, **small(arch="modern", prime_tokens=1000)).folder
    assert read_warned_keys() == ["train.prime_tokens"]
    minigpt.fit(out=directory)
    minigpt.fit(config=directory / "config.yaml", out=directory)
    assert read_warned_keys() == []
