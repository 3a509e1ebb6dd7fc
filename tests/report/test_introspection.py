import base64

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from minigpt import GPT, GPTConfig
from minigpt.model.store import load_model
from minigpt.report.introspection import forward_with_attention, inspect_predictions
from minigpt.report.spans import format_token_label, tokenize_spans
from minigpt.tokenizer import train_bpe

BYTES = train_bpe([b"abab"], 257)


@pytest.mark.parametrize("shape", [{"arch": "gpt2"}, {"arch": "modern", "n_kv_head": 2}])
def test_attention_maps_reproduce_the_layer_output(shape):
    torch.manual_seed(0)
    model = GPT(GPTConfig(vocab_size=20, n_layer=2, n_head=4, n_embd=32, block_size=16, **shape)).eval()
    attention, seen = model.blocks[1].attention, {}
    torch.nn.init.normal_(attention.qkv.weight, std=0.3)
    attention.register_forward_hook(lambda _, inputs, output: seen.update(inputs=inputs, output=output))
    _, maps = forward_with_attention(model, list(range(12)), 9)
    with torch.inference_mode():
        values = attention.project(*seen["inputs"][:2])[2][0, :, :9]
        mixed = maps[1] @ values.repeat_interleave(4 // len(values), dim=0)
        torch.testing.assert_close(attention.out(mixed.transpose(0, 1).flatten(1)), seen["output"][0, :9])


def test_losses_and_top_k_match_the_model(trained, texts):
    stored = load_model(trained)
    ids = torch.tensor([stored.tokenizer.encode(texts["hindi"])])
    logits, loss = stored.model(ids[:, :-1], ids[:, 1:])
    reading = inspect_predictions(stored, tokenize_spans(stored.tokenizer, texts["hindi"]))
    assert reading["loss"] == pytest.approx(loss.item(), abs=1e-3)
    tokens = [token for span in reading["pieces"] for token in span["tokens"]]
    for token, row, real in zip(tokens, logits[0].softmax(-1), ids[0, 1:], strict=True):
        guesses = token["guesses"]
        assert [guess["p"] for guess in guesses[:5]] == pytest.approx(row.topk(5).values.tolist(), abs=1e-4)
        assert [guess["p"] for guess in guesses if guess["real"]] == pytest.approx(
            [row[real].item()], abs=1e-4
        )


def test_rows_still_sum_to_one_when_tokens_share_a_character(trained, texts):
    stored = load_model(trained)
    spans = tokenize_spans(stored.tokenizer, texts["chinese"])
    assert max(len(span.ids) for span in spans) > 1
    packed = np.frombuffer(
        base64.b64decode(inspect_predictions(stored, spans)["attention"]["weights"]), np.uint8
    )
    maps = np.zeros((4, len(spans), len(spans)))
    maps[:, *np.tril_indices(len(spans))] = (packed.reshape(4, -1) / 255) ** 2
    assert maps.sum(-1) == pytest.approx(1, abs=0.02)


@given(st.text())
def test_spans_keep_all_text_and_tokens(text):
    spans = tokenize_spans(BYTES, text)
    assert "".join(span.text for span in spans) == text
    assert [id for span in spans for id in span.ids] == BYTES.encode(text)


def test_a_vowel_sign_stays_with_its_letter():
    assert [(span.text, len(span.ids)) for span in tokenize_spans(BYTES, "कि我a")] == [
        ("कि", 6),
        ("我", 3),
        ("a", 1),
    ]


def test_part_of_a_character_is_named_by_the_character():
    me = "我".encode()
    assert format_token_label(b" " + me[:1], b"a", b" " + me) == ("␣", "part of 我")
    assert format_token_label(me[1:2], me[:1], me[1:]) == ("", "part of 我")
    assert format_token_label(me[2:], me[:2], me[2:]) == ("我", "")
    assert format_token_label(b"\xe4", b"", me) == ("", "part of another character")
    assert format_token_label(me[2:], b"a", me) == ("", "bytes that make no character here")
