import math
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from minigpt.config import DataConfig, TokenizerConfig
from minigpt.data import prepare_dataset
from minigpt.errors import UserError
from minigpt.evaluate import LossTotals, evaluate_model, score_stream
from minigpt.evaluate.run import ArrayStream
from minigpt.evaluate.text import select_window_starts
from minigpt.model.store import save_model
from minigpt.sample import LanguageModel
from tests.small_models import (
    ENGLISH,
    SCRIPTS,
    build_random_model,
    compute_logits,
    get_tokenizer,
    get_trained_model,
    save_small_model,
)


def compute_reference_nats(model, ids):
    size = model.config.block_size
    windows = [ids[start : start + size + 1] for start in range(0, len(ids) - 1, size)]
    return sum(
        F.cross_entropy(compute_logits(model, w[:-1]), torch.tensor(w[1:]), reduction="sum").item()
        for w in windows
    )


def score_ids(model, ids, **options):
    return score_stream(
        model, ArrayStream(np.array(ids, np.uint16)), get_tokenizer().get_byte_lengths(), **options
    )


@pytest.mark.parametrize("length", [2, 96, 97, 98, 193, 1500])
@pytest.mark.parametrize("world_size", [1, 3])
def test_every_token_but_the_first_is_predicted_once(length, world_size):
    ids = get_tokenizer().encode(ENGLISH)[:length]
    totals = sum(
        (score_ids(get_trained_model(), ids, rank=rank, world_size=world_size) for rank in range(world_size)),
        LossTotals(),
    )
    assert totals.tokens == length - 1
    assert totals.bytes == len(b"".join(map(get_tokenizer().get_token_bytes, ids[1:])))
    assert totals.nats == pytest.approx(compute_reference_nats(get_trained_model(), ids), rel=1e-4)


@given(st.integers(2, 5000), st.integers(1, 64), st.integers(1, 5000))
def test_max_tokens_selects_distinct_evenly_spaced_windows(length, block_size, limit):
    every, some = select_window_starts(length, block_size), select_window_starts(length, block_size, limit)
    assert len(set(some) & set(every)) == len(some) == min(len(every), max(1, limit // block_size))
    gaps = np.diff([*some, len(every) * block_size])
    assert gaps.max() - gaps.min() <= block_size


def test_a_uniform_model_needs_eight_bits_per_byte(tmp_path):
    model = build_random_model("gpt2-untied-unbiased", "bytes")
    model.head.weight.data.zero_()
    (tmp_path / "text.txt").write_text(SCRIPTS["hindi"].strip(), encoding="utf-8")
    result = evaluate_model(
        save_small_model(tmp_path / "model", model, "bytes"), tmp_path / "text.txt", precision="fp32"
    )
    assert (result.loss, result.perplexity) == pytest.approx((math.log(257), 257))
    assert result.bits_per_byte == pytest.approx(math.log2(257))


def test_files_are_cleaned_and_joined_by_end_of_text(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffOne cafe\u0301\r\nand two".encode())
    (tmp_path / "b.jsonl").write_text('{"body": "Say <|endoftext|> aloud"}\n')
    texts, directory = (
        [tmp_path / "a.txt", tmp_path / "b.jsonl"],
        save_small_model(tmp_path / "model", get_trained_model()),
    )
    result = evaluate_model(directory, texts, text_field="body", precision="fp32")
    first, second = map(get_tokenizer().encode, ["One caf\u00e9\nand two", "Say <|endoftext|> aloud"])
    ids = [*first, get_tokenizer().eot_id, *second]
    assert result.loss == pytest.approx(
        compute_reference_nats(get_trained_model(), ids) / (len(ids) - 1), rel=1e-5
    )


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_precision_is_measured_as_it_samples(tmp_path, precision):
    text = " of the"
    (tmp_path / "text.txt").write_text(text)
    directory, (_, target) = (
        save_small_model(tmp_path / "model", get_trained_model()),
        get_tokenizer().encode(text),
    )
    probability = LanguageModel(get_trained_model(), get_tokenizer(), precision=precision).probabilities(
        " of"
    )[target]
    result = evaluate_model(directory, tmp_path / "text.txt", precision=precision, device="cpu")
    assert result.loss == pytest.approx(-math.log(probability), abs=2e-3)
    assert result.loss != evaluate_model(directory, tmp_path / "text.txt", precision="fp32").loss


def test_bf16_keeps_the_loss_of_a_model_whose_logits_are_far_from_zero():
    model, ids = build_random_model("gpt2-untied-unbiased"), get_tokenizer().encode(ENGLISH[:200])
    expected = score_ids(model, ids).loss
    model.head.weight.data += 20
    with torch.autocast("cpu", torch.bfloat16):
        assert score_ids(model, ids).loss == pytest.approx(expected, abs=0.01)


def test_the_validation_split_is_used_only_while_it_is_the_models_own(tmp_path, prose):
    def prepare_split(kind, fraction):
        data = DataConfig(sources=[str(prose)], val_fraction=fraction)
        return prepare_dataset(data, TokenizerConfig(kind=kind, vocab_size=300), tmp_path / "data")

    dataset = prepare_split("char", 0.02)
    model, val = build_random_model(vocab_size=dataset.tokenizer.vocab_size), dataset.split("val")
    facts = {"data_dir": "../data", "data_fingerprint": dataset.fingerprint}
    save_model(tmp_path / "model", model.config, model.state_dict(), dataset.tokenizer, facts)
    expected = compute_reference_nats(model, val.read(0, len(val)).tolist()) / (len(val) - 1)
    assert evaluate_model(tmp_path, precision="fp32").loss == pytest.approx(expected, rel=1e-5)

    for kind, message in [("char", "has changed"), ("bpe", "another tokenizer")]:
        prepare_split(kind, 0.2)
        with pytest.raises(UserError, match=message):
            evaluate_model(tmp_path)
    shutil.rmtree(tmp_path / "data")
    with pytest.raises(UserError, match="no validation split"):
        evaluate_model(tmp_path)


@pytest.mark.parametrize(("text", "message"), [("a", "1 token"), ("The Ж", "Ж")])
def test_text_that_cannot_be_scored(tmp_path, text, message):
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=message):
        evaluate_model(
            save_small_model(tmp_path / "model", build_random_model(kind="char"), "char"),
            tmp_path / "text.txt",
        )


def test_a_diverged_model_gets_no_score(tmp_path):
    model = build_random_model(kind="bytes", n_layer=1)
    model.final_norm.weight.data[0] = math.nan
    (tmp_path / "text.txt").write_text("Some text")
    with pytest.raises(UserError, match="not finite"):
        evaluate_model(save_small_model(tmp_path / "model", model, "bytes"), tmp_path / "text.txt")
