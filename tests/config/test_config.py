from pathlib import Path
from unittest import mock

import pytest
import yaml

import minigpt
from minigpt import UserError
from minigpt.config.assignments import parse_assignments
from minigpt.config.files import list_presets, read_values, write_config
from minigpt.config.merge import get_default_directory, load_config
from minigpt.config.schema import FIELDS, Config, validate_config


def test_all_problems_are_reported_together_with_the_nearest_key():
    with pytest.raises(UserError) as caught:
        validate_config(
            {
                "train.max_stpes": 1,
                "lr": 1,
                "model.lr": 1,
                "train.batch_size": 0,
                "model.n_embd": 100,
                "tokenizer.kind": "x",
            }
        )
    for part in (
        "train.max_stpes: unknown key; did you mean train.max_steps?",
        "  lr: unknown key; did you mean train.lr?",
        "model.lr: unknown key; did you mean train.lr?",
        "train.batch_size: should be greater than 0",
        "n_embd (100) must be divisible by n_head (8)",
        "tokenizer.kind: should be 'char'",
    ):
        assert part in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_encodings_and_crlf_are_read(tmp_path, encoding):
    (tmp_path / "c.yaml").write_text("model:\ntrain:\n  lr: 3e-4\n", encoding=encoding, newline="\r\n")
    assert load_config(tmp_path / "c.yaml", tmp_path, {}).train.lr == 3e-4


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("train: {lr: 1}\ntrain: {max_steps: 3}", "'train' is a duplicate key"),
        ("train: [", "not valid YAML"),
        ("just words", "not a config"),
        ("train: 5", "this is a section"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("format_version: 2", "format_version"),
    ],
)
def test_bad_files(tmp_path, text, cause):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=cause):
        load_config(tmp_path / "c.yaml", tmp_path, {})


def test_a_new_run_validates_its_config_once_before_reading_text(prose, tmp_path):
    with (
        mock.patch.object(Config, "model_validate", wraps=Config.model_validate) as validate,
        mock.patch("minigpt.data.prepare_dataset", side_effect=EOFError),
        pytest.raises(EOFError),
    ):
        minigpt.run(prose, out=tmp_path / "run", minutes=1)
    assert validate.call_count == 1


def test_later_layers_override_earlier_ones(tmp_path):
    assert load_config(None, tmp_path, {}).auto
    write_config(tmp_path / "config.yaml", load_config("tales", tmp_path, {"seed": 5}), resolved=True)
    stored = load_config(None, tmp_path, {"train": {"lr": 0.5}})
    assert (stored.seed, stored.model.n_embd, stored.train.lr, stored.auto) == (5, 256, 0.5, False)
    assert load_config("tiny", tmp_path, {}).seed == 1337


def test_minutes_and_steps_replace_each_other(tmp_path):
    assert load_config("tales", tmp_path, {"train.minutes": 2}).train.max_steps is None
    assert load_config("auto", tmp_path, {"train.max_steps": 7}).train.minutes is None


def test_derived_values_last_only_while_they_apply(tmp_path):
    config = load_config("auto", tmp_path, {}).fill_unset(
        {"train.lr": 0.5, "train.max_steps": 9, "train.device": "cuda"}
    )
    write_config(tmp_path / "config.yaml", config, resolved=True)
    assert load_config(None, tmp_path, {}).derived == {"train.lr": 0.5, "train.max_steps": 9}
    assert load_config(None, tmp_path, {}).train.device == "auto"
    assert load_config(None, tmp_path, {"train.lr": 0.5}).derived == {"train.max_steps": 9}
    for fresh in (
        load_config(None, tmp_path, {"train.minutes": 1}),
        load_config(None, tmp_path, {}, is_new_run=True),
    ):
        assert (fresh.derived, fresh.train.max_steps, fresh.train.lr) == ({}, None, 1e-3)


def test_assignments(tmp_path):
    pairs = [
        "train.lr=1e-4",
        "model.bias=false",
        "train.min_lr=null",
        "data.val_files=*.txt",
        "data.text_field=a=b",
    ]
    config = load_config("tiny", tmp_path, parse_assignments([*pairs, "train.trackers=[wandb, tensorboard]"]))
    assert (config.train.lr, config.model.bias, config.train.min_lr) == (1e-4, False, None)
    assert (config.data.val_files, config.data.text_field) == (["*.txt"], "a=b")
    assert config.train.trackers == ["wandb", "tensorboard"]
    with pytest.raises(UserError, match="KEY=VALUE"):
        parse_assignments(["train.lr"])


@pytest.mark.parametrize(
    ("config", "source", "name"),
    [
        ("tales", None, "tales"),
        ("tales", "my/books/", "books"),
        (None, "wiki.jsonl.gz", "wiki"),
        (None, "code/**/*.py", "code"),
        (None, "https://example.com/a/input.txt?x=1#sha256=0", "input"),
    ],
)
def test_default_directory(config, source, name):
    assert get_default_directory(config, {"data.sources": [source]} if source else {}) == Path("runs", name)


@pytest.mark.parametrize("preset", list_presets())
def test_init_prints_the_preset_with_every_key_explained(preset, tmp_path):
    text = minigpt.init(preset)
    (tmp_path / "c.yaml").write_text(text, encoding="utf-8")
    assert read_values(tmp_path / "c.yaml") == {
        k: v for k, v in read_values(preset).items() if "known." not in k
    }
    all_settings = yaml.safe_load(text.replace("## ", "#").replace("  # ", "  "))
    assert set(all_settings["train"]) == {key[6:] for key in FIELDS if key.startswith("train.")}
    assert all(field.description for field in FIELDS.values())


@pytest.mark.parametrize("classic_preset", ["shakespeare-cpu", "tales", "gpt2"])
def test_a_fast_preset_has_the_data_of_its_classic_preset(classic_preset, tmp_path):
    classic, fast = (
        load_config(name, tmp_path, {})
        for name in (classic_preset, classic_preset.removesuffix("-cpu") + "-fast")
    )
    assert (fast.data, fast.tokenizer, fast.known) == (classic.data, classic.tokenizer, classic.known)
    assert (fast.model.arch, fast.train.optimizer) == ("modern", "muon")


def test_a_file_can_build_on_a_preset(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("base: gpt2\ndata: {sources: [a.txt]}\ntrain: {minutes: 3}")
    config = load_config(file, tmp_path, {})
    assert (config.model.n_embd, config.train.max_steps, config.known.train_tokens) == (768, None, None)
    file.write_text(f"base: {file}")
    with pytest.raises(UserError, match="base must name a preset"):
        load_config(file, tmp_path, {})
