import pytest
import torch
import yaml
from huggingface_hub import constants

import minigpt
from minigpt.errors import UserError
from minigpt.model.store import load_model, read_config
from minigpt.train.planning.init_from import load_source_weights
from tests.small_models import (
    CONTEXT,
    ENGLISH,
    compute_logits,
    get_tokenizer,
    get_trained_model,
    save_small_model,
)


def finetune(source, text, out, stage=minigpt.fit, **changes):
    settings = {"train.init_from": str(source), "train.max_steps": 16, "train.batch_size": 4}
    settings |= {"train.device": "cpu", "train.precision": "fp32", "train.eval_interval": 16}
    return stage(text, out=out, settings=settings | changes)


def assert_improved(source, run, metrics):
    before, after = metrics({"out": run}, "val_loss")
    assert after < before
    assert load_model(run).facts["step"] == 16
    assert load_model(run).tokenizer.fingerprint == load_model(source).tokenizer.fingerprint
    assert read_config(run).model_copy(update={"dropout": 0}) == read_config(source)
    return before


@pytest.fixture
def checkpoint(tmp_path):
    """A directory in GPT-2's format."""
    minigpt.export_model(
        save_small_model(tmp_path / "own", get_trained_model("gpt2", "hf"), "hf"),
        to="hf",
        out=tmp_path / "gpt2",
    )
    return tmp_path / "gpt2"


@pytest.mark.parametrize(("arch", "optimizer"), [("gpt2", "adamw"), ("modern", "muon")])
def test_fine_tuning_from_another_run(tmp_path, prose, small, metrics, arch, optimizer):
    first = minigpt.fit(prose, **small("first", arch=arch, optimizer=optimizer))
    result = finetune(first.folder, prose, tmp_path / "second", **{"train.eval_tokens": 10**6})
    assert assert_improved(first.folder, result.folder, metrics) == pytest.approx(first.val_loss, abs=1e-4)
    settings = yaml.safe_load((result.folder / "config.yaml").read_text())["train"]
    assert (settings["optimizer"], settings["lr"]) == (optimizer, 3e-4)


@pytest.mark.parametrize("old_layout", [False, True])
def test_fine_tuning_from_a_gpt2_directory(tmp_path, prose, checkpoint, metrics, monkeypatch, old_layout):
    if old_layout:
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        get_tokenizer("hf").backend.model.save(str(checkpoint))
        (checkpoint / "added_tokens.json").write_text('{"<|endoftext|>": 599}')
        (checkpoint / "tokenizer.json").unlink()
    files = {path: path.read_bytes() for path in checkpoint.iterdir()}
    result = finetune(checkpoint, prose, tmp_path / "run", minigpt.run)
    assert_improved(checkpoint, result.folder, metrics)
    assert {path: path.read_bytes() for path in checkpoint.iterdir()} == files
    resumed = minigpt.fit(out=result.folder)  # a finished run resumes to the same loss
    assert resumed.val_loss == result.val_loss


def test_the_source_model_is_kept_if_the_loss_never_improves(tmp_path, prose, small):
    first = minigpt.fit(prose, **small("first"))
    divergent_settings = {"train.lr": 0.5, "train.warmup_steps": 0, "train.max_steps": 2}
    result = finetune(first.folder, prose, tmp_path / "second", **divergent_settings)
    assert (result.best_step, result.val_loss) == (0, pytest.approx(first.val_loss, abs=1e-4))


def test_the_sources_shape_replaces_the_configs_with_a_note(tmp_path, prose, checkpoint, capsys):
    changes = {"model.n_layer": 5, "tokenizer.kind": "char", "model.block_size": 32, "train.lr": 2e-5}
    finetune(checkpoint, prose, tmp_path / "run", minigpt.prepare, **changes)
    assert "its own model.n_layer, tokenizer.kind" in capsys.readouterr().err
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (config["model"]["n_layer"], config["model"]["block_size"]) == (2, 32)
    assert config["train"]["lr"] == 2e-5


@pytest.mark.parametrize(("arch", "context"), [("gpt2", 32), ("modern", 32), ("modern", 2 * CONTEXT)])
def test_another_context_keeps_the_logits(tmp_path, arch, context):
    model_config, ids = (
        get_trained_model(arch).config.model_copy(update={"block_size": context}),
        get_tokenizer().encode(ENGLISH),
    )
    model = load_source_weights(
        "it",
        load_model(save_small_model(tmp_path, get_trained_model(arch))),
        model_config,
        get_tokenizer().fingerprint,
    )
    torch.testing.assert_close(
        compute_logits(model, ids[:32]), compute_logits(get_trained_model(arch), ids[:32])
    )
    assert model.head.weight is model.token_embedding.weight


def test_an_incompatible_source_is_refused(tmp_path, prose, small, checkpoint):
    with pytest.raises(UserError, match=f"above {CONTEXT}"):
        finetune(checkpoint, prose, tmp_path / "a", **{"model.block_size": CONTEXT + 1})
    with pytest.raises(UserError, match="another tokenizer"):
        load_source_weights("it", load_model(checkpoint), get_trained_model().config, get_tokenizer("bpe"))
    run = minigpt.fit(prose, **small(max_steps=1)).folder
    with pytest.raises(UserError, match="its own model"):
        minigpt.fit(prose, out=run, overwrite=True, settings={"train.init_from": str(run)})
    with pytest.raises(UserError, match="Ж"):
        minigpt.fit(texts=[f"Ж{ENGLISH}"], out=tmp_path / "b", settings={"train.init_from": str(run)})
    assert load_model(run).facts["step"] == 1


def test_validation_text_that_the_source_trained_on_is_refused(tmp_path, prose, small):
    first = minigpt.fit(prose, **small("first"))
    (part := tmp_path / "part.txt").write_text(prose.read_text("utf-8")[:30_000], "utf-8")
    with pytest.raises(UserError, match=r"About (9\d|100)% of the validation split"):
        finetune(first.folder, part, tmp_path / "second")
    part.write_text(prose.read_text("utf-8")[::-1], "utf-8")
    assert finetune(first.folder, part, tmp_path / "second").steps == 16


def test_a_run_resumes_after_its_source_has_moved(tmp_path, prose, checkpoint):
    directory = finetune(checkpoint, prose, tmp_path / "run").folder
    checkpoint.rename(tmp_path / "moved")
    assert minigpt.fit(out=directory, extend=True, settings={"train.max_steps": 20}).steps == 20
