import errno
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from minigpt.errors import UserError
from minigpt.model import GPT
from minigpt.model.store import compute_checksum, load_model, read_config, read_facts, write_weights
from tests.small_models import SHAPES, build_random_model, compute_logits, get_tokenizer, save_small_model


def convert_to_version_1(directory, facts, shape="gpt2"):
    """Only `arch` and the sizes, with nulls for the defaults, and no checksum."""
    content = json.loads((directory / "config.json").read_text())
    sizes = {name: content["model"][name] for name in ("vocab_size", "n_layer", "n_embd", "block_size")}
    fields = sizes | {"n_head": 8, "n_kv_head": None, "n_hidden": None, "bias": True} | SHAPES[shape]
    (directory / "config.json").write_text(json.dumps(content | {"format_version": 1, "model": fields}))
    path = directory / "model.safetensors"
    write_weights(path, load_file(path), {"facts": json.dumps(facts)})


@pytest.mark.parametrize("shape", SHAPES)
def test_a_saved_model_round_trips(tmp_path, shape):
    model = build_random_model(shape)
    save_small_model(tmp_path / "model", model, step=7, val_loss=1.5)
    random_state = torch.get_rng_state()
    for name in (tmp_path, tmp_path / "model", str(tmp_path)):
        stored = load_model(name)
        assert torch.equal(compute_logits(stored.model, [5, 6, 7]), compute_logits(model, [5, 6, 7]))
        assert (stored.model.head.weight is stored.model.token_embedding.weight) == model.config.tie_weights
        assert stored.facts == read_facts(name) == {"step": 7, "val_loss": 1.5}
        assert read_config(name) == model.config
    assert torch.equal(torch.get_rng_state(), random_state)
    files = sorted((tmp_path / "model").iterdir())
    assert [file.name for file in files] == ["config.json", "model.safetensors", "tokenizer.json"]
    assert len({file.stat().st_mode for file in files}) == 1


@pytest.mark.parametrize("renames", range(3))
def test_an_interrupted_save_leaves_weights_with_their_facts(tmp_path, monkeypatch, renames):
    first, second = build_random_model(), build_random_model(dropout=0.1)
    second.final_norm.weight.data += 1
    convert_to_version_1(save_small_model(tmp_path, first), {"step": 1})
    replace, allowed = Path.replace, [True] * renames

    def replace_until_killed(self, target):
        if not allowed:
            raise KeyboardInterrupt
        allowed.pop()
        replace(self, target)

    monkeypatch.setattr(Path, "replace", replace_until_killed)
    with pytest.raises(KeyboardInterrupt):
        save_small_model(tmp_path, second, step=2)
    stored = load_model(tmp_path)
    step, expected = (1, first) if renames < 2 else (2, second)  # the second rename is that of the weights
    assert stored.facts == {"step": step}
    assert torch.equal(stored.model.final_norm.weight, expected.final_norm.weight)


def test_a_full_disk_is_an_os_error_and_leaves_the_earlier_model(tmp_path):
    resource = pytest.importorskip("resource")
    limits, model = resource.getrlimit(resource.RLIMIT_FSIZE), build_random_model()
    files = set(save_small_model(tmp_path, model, step=1).iterdir())
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"model\.safetensors") as error:
            save_small_model(tmp_path, model, step=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.value.errno == errno.EFBIG
    assert (set(tmp_path.iterdir()), load_model(tmp_path).facts) == (files, {"step": 1})


def test_another_model_replaces_the_saved_one(tmp_path):
    save_small_model(tmp_path, build_random_model())
    save_small_model(tmp_path, build_random_model("modern", "char"), "char")
    stored = load_model(tmp_path)
    assert (stored.model.config.arch, stored.tokenizer.kind) == ("modern", "char")


def test_another_tokenizer_of_the_same_size_is_refused(tmp_path):
    save_small_model(tmp_path, build_random_model())
    get_tokenizer("hf").save(tmp_path / "tokenizer.json")
    with pytest.raises(UserError, match=r"another tokenizer\.json"):
        load_model(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_truncated_or_missing_file_is_named(tmp_path, name):
    path = save_small_model(tmp_path, build_random_model()) / name
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(UserError, match=name):
        load_model(tmp_path)
    path.unlink()
    with pytest.raises(UserError, match=name):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 2', '"format_version": 3', "Upgrade"),
        ('"norm": "layernorm", ', "", "has no norm"),
        ('"n_layer": 2', '"n_layer": 3', "do not fit"),
        ('"n_head": 8', '"n_head": 7', "divisible"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, old, new, message):
    path = save_small_model(tmp_path, build_random_model()) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text())).replace(old, new))
    with pytest.raises(UserError, match=message):
        load_model(tmp_path)


def test_paths_without_a_model_are_refused(tmp_path):
    with pytest.raises(UserError, match="no directory"):
        load_model(tmp_path / "missing")
    with pytest.raises(UserError, match="not a model"):
        load_model(tmp_path)
    (tmp_path / "config.yaml").touch()
    with pytest.raises(UserError, match="no model yet"):
        load_model(tmp_path)


def test_a_zeroed_block_fails_the_checksum(tmp_path):
    path = save_small_model(tmp_path, build_random_model()) / "model.safetensors"
    content = path.read_bytes()
    path.write_bytes(content[:-8192] + bytes(4096) + content[-4096:])
    with pytest.raises(UserError, match="checksum"):
        load_model(tmp_path)


@pytest.mark.parametrize("shape", SHAPES)
def test_version_1_is_migrated(tmp_path, shape):
    convert_to_version_1(save_small_model(tmp_path, model := build_random_model(shape)), {"step": 3}, shape)
    stored = load_model(tmp_path)
    assert (stored.facts, stored.model.config) == ({"step": 3}, model.config)
    assert torch.equal(compute_logits(stored.model, [5, 6]), compute_logits(model, [5, 6]))


def test_version_2_requires_a_checksum(tmp_path):
    path = save_small_model(tmp_path, build_random_model()) / "model.safetensors"
    write_weights(path, load_file(path), {"facts": "{}"})
    with pytest.raises(UserError, match="no checksum"):
        load_model(tmp_path)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_non_finite_weights_are_refused(tmp_path, value):
    model = build_random_model()
    model.final_norm.weight.data[3] = value
    with pytest.raises(UserError, match=r"final_norm\.weight .* not finite"):
        load_model(save_small_model(tmp_path, model))


@pytest.mark.parametrize("facts", ["5", "[]", '{"val_loss": "low"}', '{"data_dir": 5}', '{"sources": [1]}'])
def test_facts_of_the_wrong_type_are_refused(tmp_path, facts):
    path = save_small_model(tmp_path, build_random_model()) / "model.safetensors"
    weights = load_file(path)
    write_weights(
        path, weights, {"facts": facts, "checksum": compute_checksum(facts, sorted(weights.items()))}
    )
    for read in (load_model, read_facts):
        with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
            read(tmp_path)


@pytest.mark.parametrize(
    "sizes", [{"n_layer": 2_000_000}, {"n_layer": 100}, {"n_embd": 4096}, {"n_hidden": 10**30}], ids=str
)
def test_wrong_sizes_are_refused_before_a_model_is_allocated(tmp_path, monkeypatch, sizes):
    path = save_small_model(tmp_path, build_random_model()) / "config.json"
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content | {"model": content["model"] | sizes}))

    def build_on_meta_device(config):
        assert config.n_layer == 2 and torch.get_default_device().type == "meta"
        return GPT(config)

    monkeypatch.setattr("minigpt.model.store.GPT", build_on_meta_device)
    with pytest.raises(UserError, match=r"config\.json"):
        load_model(tmp_path)
