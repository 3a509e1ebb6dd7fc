import math
import re
from html import unescape

import pytest
import tokenizers
import torch
from markdown_it import MarkdownIt
from transformers import AutoModelForCausalLM, AutoTokenizer

from minigpt.errors import UserError
from minigpt.export import export_model
from minigpt.model.store import load_model, save_model
from minigpt.tokenizer import Tokenizer
from tests.small_models import (
    CONTEXT,
    ENGLISH,
    FAMILY_SHAPES,
    LOSSY_KINDS,
    SCRIPTS,
    SHAPES,
    build_random_model,
    compute_logits,
    generate_greedy_ids,
    get_tokenizer,
    get_trained_model,
    save_small_model,
)


def export_hf(tmp_path, model, kind="bpe", dtype="auto", **facts):
    export_model(
        save_small_model(tmp_path / "model", model, kind, **facts), to="hf", out=tmp_path / "hf", dtype=dtype
    )
    return tmp_path / "hf"


@pytest.mark.parametrize("shape", SHAPES | FAMILY_SHAPES)
def test_transformers_gives_the_same_logits_and_greedy_tokens(tmp_path, shape):
    model, ids = get_trained_model(shape), get_tokenizer().encode(ENGLISH)[:CONTEXT]
    exported, report = AutoModelForCausalLM.from_pretrained(
        export_hf(tmp_path, model), output_loading_info=True
    )
    assert not any(report.values())
    torch.testing.assert_close(
        exported(torch.tensor([ids])).logits[0], compute_logits(model, ids), atol=1e-4, rtol=0
    )
    generated = exported.generate(torch.tensor([ids[:10]]), max_new_tokens=20, do_sample=False)
    assert generated[0, 10:].tolist() == generate_greedy_ids(model, ids[:10], 20)


@pytest.mark.parametrize("shape", ["gpt2", "modern"])
@pytest.mark.parametrize("kind", ["bpe", "hf", "char", "char-documents"])
def test_transformers_gives_the_same_ids(tmp_path, shape, kind):
    exported = AutoTokenizer.from_pretrained(export_hf(tmp_path, build_random_model(shape, kind), kind))
    assert (len(exported), exported.eos_token_id) == (
        get_tokenizer(kind).vocab_size,
        get_tokenizer(kind).eot_id,
    )
    for text in SCRIPTS.values():
        ids = exported(text, split_special_tokens=text == SCRIPTS["control"]).input_ids
        assert ids == get_tokenizer(kind).encode(text)
        assert exported.decode(ids) == text


@pytest.mark.parametrize("kind", ["bpe", "hf", "char-documents", *LOSSY_KINDS])
def test_appending_eos_token_gives_the_eos_id(tmp_path, kind):
    exported = AutoTokenizer.from_pretrained(export_hf(tmp_path, build_random_model("modern", kind), kind))
    expected = [*get_tokenizer(kind).encode("The value."), get_tokenizer(kind).eot_id]
    assert exported("The value." + exported.eos_token).input_ids == expected


def test_a_published_tokenizer_adds_no_start_token_that_training_never_saw(tmp_path):
    backend = tokenizers.SentencePieceBPETokenizer()
    backend.train_from_iterator([ENGLISH], 200, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    source_tokenizer, model = (
        Tokenizer(tokenizers.Tokenizer.from_str(backend.to_str())),
        build_random_model(vocab_size=200),
    )
    save_model(tmp_path / "model", model.config, model.state_dict(), source_tokenizer, {})
    export_model(tmp_path / "model", to="hf", out=tmp_path / "hf")
    assert AutoTokenizer.from_pretrained(tmp_path / "hf")(ENGLISH[:99]).input_ids == source_tokenizer.encode(
        ENGLISH[:99]
    )
    with pytest.raises(UserError, match="does not work on bytes"):
        export_model(tmp_path / "model", to="gguf", out=tmp_path / "model.gguf")


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 0), ("f16", 0.02), ("bf16", 0.1)])
def test_a_gpt2_export_imports_again(tmp_path, dtype, tolerance):
    imported = load_model(export_hf(tmp_path, get_trained_model(), dtype=dtype)).model
    torch.testing.assert_close(
        compute_logits(imported, [1, 2, 3]),
        compute_logits(get_trained_model(), [1, 2, 3]),
        atol=tolerance,
        rtol=0,
    )


def test_the_card_has_the_metrics_and_an_example_that_runs(tmp_path, monkeypatch, capsys):
    facts = {"step": 1200, "tokens_seen": 4_915_200, "val_loss": math.log(50), "val_bits_per_byte": 1.75}
    monkeypatch.chdir(directory := export_hf(tmp_path, get_trained_model("modern"), init_from=None, **facts))
    card = (directory / "README.md").read_text(encoding="utf-8")
    parameters = sum(parameter.numel() for parameter in get_trained_model("modern").parameters())
    for metric in ("1,200", "4,915,200", "3.9120", "50.00", "1.7500", f"{parameters:,}"):
        assert f"| {metric} |" in card
    assert "None" not in card
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {})
    assert capsys.readouterr().out.startswith("The")


def test_file_names_stay_text_in_the_card(tmp_path):
    sources = ["<b>a</b>.txt", "[b](c) | `d` *e*\n# f\x1b.txt", "caf\udce9.txt"]
    card = (export_hf(tmp_path, build_random_model(), sources=sources) / "README.md").read_text(
        encoding="utf-8"
    )
    html = MarkdownIt("commonmark").enable("table").render(card)
    assert r"<td>&lt;b&gt;a&lt;/b&gt;.txt, [b](c) | `d` *e* # f\x1b.txt, caf\udce9.txt</td>" in html


@pytest.mark.parametrize(
    ("stored_name", "expected"),
    [
        ("a.txt?token=SECRET", "a.txt"),
        ("a.txt?SECRET", "a.txt"),
        ("user:SECRET@host", "host"),
        ("user:SECRET@host?user=a@b&key=SECRET", "host"),
        ("SECRET&signature=SECRET", "(URL)"),
        ("https://user:SECRET@host/a.txt?key=a/SECRET", "a.txt"),
        *((name, name) for name in ("part?.txt", "me@home.txt", "R&D.txt", "year=2020")),
    ],
)
def test_exports_omit_url_credentials_of_stored_facts(tmp_path, stored_name, expected):
    directory = export_hf(
        tmp_path, build_random_model(), sources=[stored_name], init_from="https://u:SECRET@h/m?SECRET"
    )
    export_model(tmp_path / "model", to="gguf", out=directory / "model.gguf")
    assert not [path for path in directory.iterdir() if b"SECRET" in path.read_bytes()]
    assert f"| Text | {expected} |" in unescape((directory / "README.md").read_text(encoding="utf-8"))


def test_only_an_unmodified_export_is_replaced(tmp_path):
    directory = export_hf(tmp_path, build_random_model())
    (directory / "notes.txt").write_text("mine")
    export_hf(tmp_path, build_random_model("modern"))
    assert "qwen3" in (directory / "config.json").read_text()
    (directory / "README.md").write_text("My own card")
    with pytest.raises(UserError, match=r"README\.md"):
        export_hf(tmp_path, build_random_model())
    assert [(directory / name).read_text() for name in ("README.md", "notes.txt")] == ["My own card", "mine"]
    assert "qwen3" in (directory / "config.json").read_text()


@pytest.mark.parametrize(
    ("to", "out"),
    [
        ("hf", "model"),
        ("hf", "."),
        ("hf", "README.md"),
        ("hf", "README.md/x"),
        ("gguf", "README.md"),
        ("gguf", "model"),
    ],
)
def test_nothing_else_is_overwritten(tmp_path, to, out):
    save_small_model(tmp_path / "model", build_random_model())
    (tmp_path / "README.md").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(UserError):
        export_model(tmp_path, to=to, out=tmp_path / out)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("options", "value", "message"),
    [
        ({"to": "onnx"}, 1, "--to hf or --to gguf"),
        ({"to": "hf", "dtype": "q8_0"}, 1, "f32, bf16, f16"),
        ({"to": "hf"}, math.nan, "not finite"),
        ({"to": "gguf"}, 1e6, "--dtype f32"),
    ],
)
def test_what_cannot_be_exported_writes_nothing(tmp_path, options, value, message):
    model = build_random_model()
    model.head.weight.data[0, 0] = value
    with pytest.raises(UserError, match=message):
        export_model(save_small_model(tmp_path / "model", model), out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
