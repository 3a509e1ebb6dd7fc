import math

import pytest

import minigpt
from minigpt.data import Dataset
from minigpt.evaluate import evaluate_model
from minigpt.run_directory import RunDirectory
from tests.small_models import (
    ENGLISH,
    LOSSY_KINDS,
    SCRIPTS,
    build_random_model,
    get_tokenizer,
    save_small_model,
)

TEXT = "".join(
    f"{ENGLISH[start : start + 200]}\n\n    {SCRIPTS['chinese']}\n" for start in range(0, 20_000, 200)
).strip()


def evaluate_text(tmp_path, kind, text):
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    model_directory = save_small_model(tmp_path / "model", build_random_model(kind=kind), kind)
    return evaluate_model(model_directory, tmp_path / "text.txt", precision="fp32")


@pytest.mark.parametrize("kind", LOSSY_KINDS)
@pytest.mark.parametrize("text", [TEXT, "从 前 " * 300 + "山"], ids=["mixed", "unknown"])
def test_a_lossy_tokenizer_is_scored_over_the_original_bytes(tmp_path, capsys, kind, text):
    result, ids = evaluate_text(tmp_path, kind, text), get_tokenizer(kind).encode(text)
    assert len(text.encode()) - 12 < result.bytes <= len(text.encode())  # all but the first token
    expected = result.loss * result.tokens / math.log(2) / result.bytes
    assert result.bits_per_byte == pytest.approx(expected, rel=1e-3)
    assert f"{ids.count(0):,} of {len(ids):,} tokens are the unknown token" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["bpe", "hf", "char"])
def test_a_lossless_tokenizer_counts_exactly_the_predicted_bytes(tmp_path, capsys, kind):
    result = evaluate_text(tmp_path, kind, TEXT)
    expected = len(get_tokenizer(kind).decode(get_tokenizer(kind).encode(TEXT)[1:]).encode())
    assert result.bytes == expected
    assert result.bits_per_byte == pytest.approx(result.loss * result.tokens / math.log(2) / expected, 1e-12)
    assert "lossy" not in capsys.readouterr().err


@pytest.mark.parametrize("kind", [*LOSSY_KINDS, "bpe"])
def test_training_and_validation_figures_use_the_manifest_bytes(tmp_path, small, kind):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    get_tokenizer(kind).save(tmp_path / "tokenizer.json")
    options = small(kind="file", path=str(tmp_path / "tokenizer.json"), val_fraction=0.3, eval_tokens=1500)
    result = minigpt.fit(tmp_path / "text.txt", **options)
    manifest = Dataset.open(result.folder / "data").manifest
    expected = manifest.tokens.val / manifest.text_bytes.val / math.log(2)  # bits per byte at a loss of 1
    assert result.val_bits_per_byte / result.val_loss == pytest.approx(expected, rel=2e-3)
    evaluation = evaluate_model(result.folder, precision="fp32")
    assert evaluation.bits_per_byte == pytest.approx(result.val_bits_per_byte, rel=1e-4)
    row = RunDirectory(result.folder).read_metrics()[-1]
    assert row["val_bits_per_byte"] / row["val_loss"] == pytest.approx(expected, rel=0.08)
    html = minigpt.write_report(result.folder).read_text(encoding="utf-8")
    assert ("is a lower bound" in html) == (kind in LOSSY_KINDS)
