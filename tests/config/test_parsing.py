"""How YAML and `-s` values are read, and the limits on both."""

import time

import pytest

from minigpt import UserError
from minigpt.config.assignments import parse_assignments
from minigpt.config.files import write_config
from minigpt.config.merge import load_config
from minigpt.config.schema import FIELDS, parse_scalar, validate_config

ALIAS_BOMB = "[&a0 [x,x], " + ", ".join(f"&a{n + 1} [{','.join([f'*a{n}'] * 9)}]" for n in range(9)) + "]"
ALIAS_CHAIN = "[&a0 [x], " + ", ".join(f"&a{n + 1} [*a{n}]" for n in range(300)) + "]"


@pytest.fixture
def config_from_yaml(tmp_path):
    def load_text(text):
        (tmp_path / "c.yaml").write_text(text)
        return load_config(tmp_path / "c.yaml", tmp_path, {})

    return load_text


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("seed", "0100", 100),
        ("seed", "18446744073709551615", 2**64 - 1),
        ("train.max_steps", "1e3", 1000),
        ("train.max_steps", "10_000", 10_000),
        ("train.lr", "1e-3", 0.001),
        ("train.compile", "no", False),
        ("train.min_lr", "null", None),
        ("data.languages", "[no, en]", ["no", "en"]),
        (
            "data.exclude",
            "[0100, 1.10, 1:30, on, 1e3, 2024-13-01]",
            ["0100", "1.10", "1:30", "on", "1e3", "2024-13-01"],
        ),
        ("data.text_field", "2024-01-01", "2024-01-01"),
        ("data.text_field", "true", "true"),
        ("data.separator", "=", "="),
    ],
)
def test_the_type_of_the_key_decides_how_a_value_is_read(config_from_yaml, tmp_path, key, text, expected):
    config = config_from_yaml(f"{key}: {text}")
    assert config.to_flat_dict()[key] == expected
    assert load_config("tiny", tmp_path, parse_assignments([f"{key}={text}"])).to_flat_dict()[key] == expected
    write_config(tmp_path / "config.yaml", config, resolved=True)
    assert load_config(None, tmp_path, {}).to_flat_dict() == config.to_flat_dict()


def test_aliases_merge_keys_and_scalar_tags_are_supported(config_from_yaml):
    config = config_from_yaml("model: {<<: {n_layer: 3}, dropout: &p !!float 1e-1, embedding_dropout: *p}")
    assert (config.model.n_layer, config.model.embedding_dropout) == (3, 0.1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {minutes: 1:30}", "train.minutes: should be a valid number"),
        ("train: {max_steps: yes}", "train.max_steps: should be a valid integer"),
        ("seed: 2024-13-01", "seed: should be a valid integer"),
        ("seed: !!int x", "seed: should be a valid integer"),
        ("seed: !!map x", "not valid YAML"),
        ("? [a]\n: 1", "not valid YAML"),
        ("seed: " + "9" * 5000, "seed: "),
        ("train.lr: 1\ntrain: {lr: 2}", "train.lr is set twice"),
        ("train: {batch_size: 100000}\nmodel: {block_size: 100000}", "at most 134,217,728 tokens"),
        ("seed: " + "[" * 100_000 + "]" * 100_000, "16 levels|nesting depth"),
        ("seed: " + ALIAS_CHAIN, "16 levels"),
        ("seed: " + ALIAS_BOMB, "too large"),
        ("seed: &a [*a]", "too large"),
        ("seed: [&a " + "x" * 10**6 + ", *a" * 100 + "]", "too large"),
        ("#" * 32_000_001, "too large"),
        ("\n".join(f"key{n}: 1" for n in range(5000)), "unknown key"),
    ],
    ids=lambda value: value[:30],
)
def test_an_invalid_file_is_rejected_quickly(config_from_yaml, text, message):
    start = time.process_time()
    with pytest.raises(UserError, match=message):
        config_from_yaml(text)
    assert time.process_time() - start < 3


@pytest.mark.parametrize(
    "key", [key for key in FIELDS if parse_scalar(key, "2") == 2 and key != "derived_minutes"]
)
def test_every_numeric_setting_has_an_upper_limit(key):
    with pytest.raises(UserError, match=key):
        validate_config({key: 10**40})


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["a", "b"], ["a", "b"]),
        (["a,b", "[c, d]"], ["a", "b", "c", "d"]),
        (["*.json, *.csv"], ["*.json", "*.csv"]),
        (["x[a,b].txt,c"], ["x[a,b].txt", "c"]),
        (["['a,b']"], ["a,b"]),
        (["a,https://example.com/b,c?d=1,2,hf://e"], ["a", "https://example.com/b,c?d=1,2", "hf://e"]),
        (["books/old/Smith, John.txt"], ["books/old/Smith, John.txt"]),
        (["Smith, J*"], ["Smith, J*"]),
        (["[]"], []),
    ],
)
def test_list_assignments(tmp_path, monkeypatch, texts, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "books/old").mkdir(parents=True)
    (tmp_path / "books/old/Smith, John.txt").touch()
    assert parse_assignments([f"data.exclude={text}" for text in texts], ["books"]) == {
        "data.exclude": expected
    }


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["seed=1", "seed=2"], "seed is set twice, to 1 and 2"),
        (["data.exclude=*.{json,csv}"], "List each one"),
        (["data.exclude=[a]: [b]"], "in quotes"),
        ([f"data.exclude={ALIAS_BOMB}"], "too large"),
        (["data.exclude=" + "[" * 5000 + "]" * 5000], "16 levels|nesting depth"),
    ],
)
def test_invalid_assignments(assignments, message):
    with pytest.raises(UserError, match=message):
        parse_assignments(assignments)


def test_a_truncated_value_has_no_url_credentials():
    with pytest.raises(UserError, match="set twice") as caught:
        parse_assignments([f"train.hellaswag=https://user:{'secret' * 20}@example.com/{n}" for n in "ab"])
    assert "secret" not in str(caught.value)


def test_a_scalar_may_repeat_its_value():
    assert parse_assignments(["train.lr=1e-3", "train.lr=0.001"]) == {"train.lr": 0.001}
