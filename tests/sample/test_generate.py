from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from minigpt.errors import UserError
from minigpt.model import KVCache
from minigpt.model.cache import allocate_kv_buffer
from minigpt.sample import LanguageModel, cpu_decode, generate_preview
from minigpt.sample.decoder import Decoder
from minigpt.sample.slots import get_window_start
from tests.small_models import (
    CONTEXT,
    ENGLISH,
    SHAPES,
    build_random_model,
    compute_logits,
    generate_greedy_ids,
    get_tokenizer,
    get_trained_model,
)

PROMPT = ENGLISH[:30]
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 0.15, "int8": 0.15}


def build_language_model(model, kind="bpe", precision="fp32"):
    return LanguageModel(model, get_tokenizer(kind), precision=precision)


def sample_ids(lm, prompt=PROMPT, **options):
    return lm.sample(prompt, **{"seed": 0, "ignore_eot": True} | options).samples[0].ids


@pytest.mark.parametrize("prompt", [1, 5])
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("shape", SHAPES)
def test_token_by_token_gives_the_logits_of_the_model(shape, precision, prompt):
    model, ids = get_trained_model(shape), get_tokenizer().encode(ENGLISH)[:CONTEXT]
    cache = KVCache(allocate_kv_buffer(model.config, 1, CONTEXT, torch.device("cpu")))
    decoder = Decoder(model, precision)
    assert decoder.step
    steps = [
        decoder.compute_logits([ids[:prompt]], cache),
        *(decoder.compute_logits([[id]], cache) for id in ids[prompt:]),
    ]
    actual, expected = torch.tensor(np.concatenate(steps)[:, 0]), compute_logits(model, ids)[prompt - 1 :]
    torch.testing.assert_close(
        actual.log_softmax(1), expected.log_softmax(1), atol=TOLERANCES[precision], rtol=0
    )


@pytest.mark.parametrize("shape", ["gpt2", "modern"])
def test_attention_over_many_keys_gives_the_same_tokens(shape, monkeypatch):
    monkeypatch.setattr(cpu_decode, "_MAX_NUMPY_KEY_ELEMENTS", 0)
    model = build_random_model(shape)
    assert sample_ids(build_language_model(model), max_tokens=30, temperature=0) == generate_greedy_ids(
        model, get_tokenizer().encode(PROMPT), 30
    )


@pytest.mark.parametrize("offset", [-200, -55, 0, 55, 200])
def test_attention_holds_for_scores_beyond_the_range_of_exp(offset):
    q, k, v = (torch.randn(2, n, 8, generator=torch.Generator().manual_seed(n)) / 2 for n in (3, 10, 10))
    q[..., 0], k[..., 0] = 0, 1
    q[1, 2, 0] = offset
    actual = cpu_decode._compute_attention(q.numpy(), k.numpy(), v.numpy(), np.ones((10, 1), np.float32))
    torch.testing.assert_close(torch.from_numpy(actual), (q @ k.mT).softmax(-1) @ v, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", ["gpt2", "modern"])
def test_temperature_zero_is_greedy_and_stride_one_slides_the_window(shape):
    model = build_random_model(shape, block_size=16)
    expected = generate_greedy_ids(model, get_tokenizer().encode(PROMPT), 50)
    assert sample_ids(build_language_model(model), max_tokens=50, temperature=0, stride=1) == expected
    assert sample_ids(build_language_model(model), max_tokens=50, top_k=1, stride=1) == expected


@pytest.mark.parametrize("precision", ["auto", "fp32", "int8"])
@pytest.mark.parametrize("shape", ["gpt2", "modern"])
def test_cached_and_uncached_agree_past_the_context(shape, precision):
    lm = build_language_model(build_random_model(shape, block_size=16), precision=precision)
    cached = sample_ids(lm, max_tokens=60)
    assert len(cached) == 60
    assert cached == sample_ids(lm, max_tokens=60, cache=False)


def test_the_window_moves_in_strides_and_is_never_empty_or_too_long():
    assert [get_window_start(length, 8, None) for length in (1, 8, 9, 12, 13)] == [0, 0, 4, 4, 8]
    for block_size, stride in [(1, None), (7, None), (8, 3), (8, 100)]:
        assert all(1 <= n - get_window_start(n, block_size, stride) <= block_size for n in range(1, 50))


@pytest.mark.parametrize("shape", ["gpt2", "modern"])
def test_a_sample_does_not_depend_on_its_batch(shape, monkeypatch):
    lm, prompts = (
        build_language_model(build_random_model(shape, block_size=16)),
        ["", PROMPT, "The", ENGLISH[:200], "The"],
    )
    options = {"n": 3, "max_tokens": 30, "seed": 1, "stop": ["z", "is"]}
    batched = lm.sample(prompts, **options).samples
    assert [sample.prompt for sample in batched] == [prompt for prompt in prompts for _ in range(3)]
    assert len({sample.text for sample in batched}) > 10
    assert {"stop", "length"} <= {sample.finish for sample in batched}
    monkeypatch.setattr(Decoder, "get_max_batch_size", lambda self, length: 1)
    assert lm.sample(prompts, **options).samples == batched


def test_the_seed_determines_the_samples_and_is_reported():
    lm = build_language_model(build_random_model())
    first, second = (lm.sample(max_tokens=20, ignore_eot=True) for _ in range(2))
    assert first.samples != second.samples
    assert lm.sample(max_tokens=20, ignore_eot=True, seed=first.seed).samples == first.samples


def test_streamed_pieces_join_to_the_decoded_ids():
    lm, pieces = build_language_model(build_random_model(kind="bytes"), "bytes"), []
    options = {"max_tokens": 300, "seed": 0, "ignore_eot": True}
    sample = lm.sample(PROMPT, on_text=pieces.append, **options).samples[0]
    assert any(len(character.encode()) == 2 for character in sample.text)
    assert "".join(pieces) == sample.text == lm.tokenizer.decode(sample.ids) == lm.generate(PROMPT, **options)
    assert list(lm.stream(PROMPT, **options)) == pieces


def test_end_of_text_ends_a_sample_unless_ignored():
    lm = build_language_model(build_random_model(kind="char-documents"), "char-documents")
    ids = sample_ids(lm, max_tokens=1000, temperature=5)
    sample = lm.sample(PROMPT, max_tokens=1000, temperature=5, seed=0).samples[0]
    assert (sample.ids, sample.finish) == (ids[: ids.index(lm.tokenizer.eot_id)], "eot")


def test_a_stop_string_is_excluded():
    lm = build_language_model(get_trained_model())
    full_text = lm.generate(PROMPT, max_tokens=40, temperature=0)
    assert lm.generate(PROMPT, max_tokens=40, temperature=0, stop=full_text[21:30]) == full_text[:21]


def test_the_repetition_penalty_counts_prompt_and_sample():
    lm = build_language_model(get_trained_model())
    ids = sample_ids(lm, max_tokens=30, temperature=0, repetition_penalty=1000)
    assert len(set(ids) - set(lm.tokenizer.encode(PROMPT))) == 30


@pytest.mark.parametrize(("kind", "start"), [("bpe", "<|endoftext|>"), ("char", "\n")])
def test_an_empty_prompt_starts_a_document_or_a_line(kind, start):
    model, first = build_random_model(kind=kind), get_tokenizer(kind).backend.token_to_id(start)
    assert sample_ids(
        build_language_model(model, kind), "", max_tokens=5, temperature=0
    ) == generate_greedy_ids(model, [first], 5)


def test_a_long_prompt_is_cropped_with_a_note(capsys):
    expected = generate_greedy_ids(get_trained_model(), get_tokenizer().encode(ENGLISH[:2000]), 1)
    assert (
        sample_ids(build_language_model(get_trained_model()), ENGLISH[:2000], max_tokens=1, temperature=0)
        == expected
    )
    assert "cropped" in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_an_untrained_model_never_emits_a_padding_id(precision):
    lm = build_language_model(build_random_model(kind="char", vocab_size=1000), "char", precision)
    assert max(sample_ids(lm, max_tokens=300, temperature=10)) < lm.tokenizer.vocab_size


def test_next_token_probabilities_are_the_softmax():
    lm, expected = (
        build_language_model(get_trained_model()),
        compute_logits(get_trained_model(), get_tokenizer().encode(PROMPT))[-1].softmax(0),
    )
    np.testing.assert_allclose(lm.probabilities(PROMPT), expected, atol=1e-5)
    best = lm.next_tokens(PROMPT, 3)
    assert [each.id for each in best] == expected.topk(3).indices.tolist()
    assert best[0].text == lm.generate(PROMPT, max_tokens=1, temperature=0)
    assert np.count_nonzero(lm.probabilities(PROMPT, top_k=4)) == 4


def test_a_preview_during_training_changes_no_state():
    model = build_random_model(dropout=0.5).train()
    random_state = torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        text = generate_preview(model, get_tokenizer(), PROMPT, max_tokens=10, seed=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(module.training for module in model.modules())
    assert text == build_language_model(build_random_model()).generate(PROMPT, max_tokens=10, seed=0)


def test_threads_can_share_a_model():
    lm = build_language_model(build_random_model(), precision="int8")
    with ThreadPoolExecutor(4) as pool:
        batched = list(pool.map(lambda seed: sample_ids(lm, max_tokens=40, seed=seed), range(4)))
    assert batched == [sample_ids(lm, max_tokens=40, seed=seed) for seed in range(4)]


def test_invalid_arguments_raise_user_errors():
    lm = build_language_model(build_random_model(kind="char"), "char")
    assert lm.generate("The", max_tokens=0) == ""
    with pytest.raises(UserError, match="Ж"):
        lm.stream("Ж")
    with pytest.raises(UserError, match="0 samples"):
        lm.sample(n=0)
    with pytest.raises(UserError, match="one sample"):
        lm.sample(n=2, on_text=print)
    with pytest.raises(UserError, match="trained with"):
        build_language_model(lm.model, "bpe")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("shape", ["gpt2", "modern"])
def test_a_gpu_agrees_with_the_cpu(shape):
    on_cpu, on_gpu = (
        build_language_model(build_random_model(shape)),
        build_language_model(build_random_model(shape).cuda()),
    )
    assert sample_ids(on_gpu, max_tokens=2 * CONTEXT) == sample_ids(on_cpu, max_tokens=2 * CONTEXT)
    half_precision = build_language_model(on_gpu.model, precision="auto")
    np.testing.assert_allclose(half_precision.probabilities(PROMPT), on_cpu.probabilities(PROMPT), rtol=0.1)
