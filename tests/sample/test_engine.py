import functools

import numpy as np
import pytest
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from minigpt.errors import UserError
from minigpt.model import gpt
from minigpt.model.ops.cuda_graph import CudaGraph
from minigpt.sample import LanguageModel, SamplingParams, engine
from minigpt.sample.decoder import Decoder
from minigpt.sample.sequence import SequenceState
from tests.sampling_cases import assert_samples_match, generate_mixed_batch
from tests.small_models import build_random_model, compute_logits, generate_greedy_ids, get_tokenizer

PREFIX = list(range(100, 140))


@functools.cache
def get_language_model(shape, precision="fp32", *, uses_graphs=False):
    """With `uses_graphs`, the CPU runs the GPU's decode step and sampler: everything but the capture."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("minigpt.sample.decoder._GRAPH_DEVICE_TYPES", {"cpu"} if uses_graphs else set())
        return LanguageModel(build_random_model(shape), get_tokenizer(), precision=precision)


def create_sequence(ids, max_tokens=6, seed=0, temperature=1.0, **options):
    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, ignore_eot=True)
    return SequenceState("", ids, params, np.random.default_rng(seed), alternative_count=2, **options)


def assert_log_probs_match_the_model(model, sequence, tolerance=1e-4):
    log_probs = compute_logits(model, sequence.ids).log_softmax(1)
    first = 1 if sequence.scores_prompt else sequence.prompt_length
    assert [entry.id for entry in sequence.log_probs] == sequence.ids[first:]
    for index, entry in enumerate(sequence.log_probs, first - 1):
        assert entry.log_prob == pytest.approx(log_probs[index, entry.id].item(), abs=tolerance)
        assert entry.alternatives[0][1] == pytest.approx(log_probs[index].max().item(), abs=tolerance)


@pytest.fixture
def forward_sizes(monkeypatch):
    """For each forward pass, the number of tokens in each row."""
    sizes, compute_logits = [], Decoder.compute_logits

    def record_sizes(self, rows, cache, **options):
        sizes.append(list(map(len, rows)))
        return compute_logits(self, rows, cache, **options)

    monkeypatch.setattr(Decoder, "compute_logits", record_sizes)
    return sizes


requests = st.fixed_dictionaries(
    {
        "prefix_length": st.sampled_from([0, 3, 20, 40]),
        "suffix": st.lists(st.integers(0, 2), min_size=1, max_size=30),
        "max_tokens": st.integers(0, 12),
        "delay_steps": st.sampled_from([0, 0, 1, 5, 30]),
        "scores_prompt": st.sampled_from([False, False, True]),
        "removes_earlier": st.sampled_from([False, False, False, True]),
    }
)


@pytest.mark.parametrize("uses_graphs", [False, True], ids=["eager", "graph"])
@settings(max_examples=40)
@given(
    st.sampled_from(["gpt2", "llama"]), st.lists(requests, min_size=1, max_size=9), st.sampled_from([8, 512])
)
def test_any_schedule_gives_each_sequence_its_own_distribution(uses_graphs, shape, requests, prefill_tokens):
    lm, sequences, removed = get_language_model(shape, uses_graphs=uses_graphs), [], set()
    runner = lm.create_engine(min_row_count=len(requests) % 3 + 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "_PREFILL_TOKENS", prefill_tokens)
        patch.setattr("minigpt.sample.slots._CAPACITY_STEP", 4)
        patch.setattr("minigpt.sample.graph_decode._MIN_BUCKET_LENGTH", 4)
        for seed, request in enumerate(requests):
            ids = PREFIX[: request["prefix_length"]] + request["suffix"]
            if request["removes_earlier"]:
                removed.update(sequences[-2:-1])
                runner.remove_sequences(sequences[-2:-1])
            sequences.append(
                create_sequence(ids, request["max_tokens"], seed, scores_prompt=request["scores_prompt"])
            )
            runner.add_sequence(sequences[-1])
            for _ in range(request["delay_steps"]):
                runner.run_step()
        while runner.sequence_count:
            runner.run_step()
    for sequence in set(sequences) - removed:
        assert len(sequence.sample.ids) == sequence.params.max_tokens
        assert_log_probs_match_the_model(lm.model, sequence)


def test_a_shared_prefix_is_computed_once_and_is_kept_for_later_requests(forward_sizes):
    runner = get_language_model("llama").create_engine(min_row_count=4)
    list(runner.generate_tokens([create_sequence([*PREFIX, index, 7], 2) for index in range(3)]))
    assert sum(map(sum, forward_sizes)) <= 40 + 3 * 4
    list(runner.generate_tokens([create_sequence([5] * 30, 2)]))
    forward_sizes.clear()
    list(runner.generate_tokens([create_sequence([*PREFIX, 9, 9, 9], 1)]))
    assert forward_sizes == [[3]]


def test_a_long_prompt_does_not_stall_a_running_sequence(forward_sizes, monkeypatch):
    monkeypatch.setattr(engine, "_PREFILL_TOKENS", 10)
    runner, running = get_language_model("llama").create_engine(), create_sequence([1], 50)
    runner.add_sequence(running)
    runner.run_step()
    runner.add_sequence(create_sequence(PREFIX, 1))
    for _ in range(6):
        runner.run_step()
    assert forward_sizes[1:] == [[10], [1, 1]] * 3 and len(running.sample.ids) == 4


def test_update_weights_discards_the_cache_of_the_old_weights():
    lm = LanguageModel(build_random_model("llama"), get_tokenizer(), precision="fp32")
    runner, new_model = lm.create_engine(), build_random_model("llama")
    list(runner.generate_tokens([create_sequence(PREFIX)]))
    new_model.blocks[0].attention.qkv.weight.data *= 3
    runner.update_weights(new_model)
    list(runner.generate_tokens([sequence := create_sequence(PREFIX)]))
    assert_log_probs_match_the_model(new_model, sequence)


def test_an_edit_that_ignores_the_mask_is_not_batched(monkeypatch):
    causal_attention = gpt.causal_attention
    monkeypatch.setattr(
        gpt, "causal_attention", lambda q, k, v, dropout, mask: F.relu(causal_attention(q, k, v))
    )
    lm = LanguageModel(build_random_model("llama"), get_tokenizer(), precision="fp32")
    sequences = [create_sequence(PREFIX[:length], temperature=0.0) for length in (3, 30)]
    list((runner := lm.create_engine()).generate_tokens(sequences))
    assert runner.decoder.has_kv_cache and not runner.decoder.can_batch
    assert sequences[0].sample.ids == generate_greedy_ids(lm.model, PREFIX[:3], 6)


@pytest.mark.parametrize("shape", ["gpt2", "qwen3"])
def test_the_graph_step_samples_the_tokens_of_the_numpy_sampler(shape, forward_sizes):
    actual = generate_mixed_batch(get_language_model(shape, uses_graphs=True))
    assert sum(sizes == [1] * len(sizes) for sizes in forward_sizes) <= 1  # the row with cache=False
    assert_samples_match(actual, generate_mixed_batch(get_language_model(shape)))


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["gpt2", "llama"])
def test_the_graph_step_can_be_replayed_from_one_trace(monkeypatch, shape):
    """Like a CUDA graph, a trace keeps the first call's Python values and cannot read a tensor's value."""
    traces = {}

    def replay_trace(graph, function, inputs):
        if graph not in traces:
            traces[graph] = make_fx(lambda *tensors: function(*tensors))(*inputs)
            assert "lift_fresh" not in traces[graph].code  # on a GPU, a copy from the host
        return traces[graph](*inputs)

    monkeypatch.setattr(CudaGraph, "run_function", replay_trace)
    monkeypatch.setattr("minigpt.model.ops.linear.MIN_KERNEL_ELEMENTS", 2**62)  # a trace omits LLVM kernels
    actual = generate_mixed_batch(get_language_model(shape, uses_graphs=True))
    assert_samples_match(actual, generate_mixed_batch(get_language_model(shape)))
    assert 1 < len(traces) < 12


def test_a_padding_row_of_the_graph_step_keeps_its_cached_prefix(forward_sizes):
    lm, prompt = get_language_model("llama", uses_graphs=True), list(range(200, 296))
    runner = lm.create_engine(min_row_count=4)
    list(runner.generate_tokens([create_sequence(prompt, 1)]))
    list(runner.generate_tokens([create_sequence([index, 1]) for index in range(3)]))
    forward_sizes.clear()
    list(runner.generate_tokens([sequence := create_sequence(prompt, 1)]))
    assert not forward_sizes
    expected = compute_logits(lm.model, prompt)[-1].log_softmax(0)[sequence.ids[-1]].item()
    assert sequence.log_probs[0].log_prob == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("shape", ["gpt2", "qwen3"])
def test_the_graph_step_in_bf16_is_close_and_leaves_the_model_in_fp32(shape):
    lm = get_language_model(shape, "bf16", uses_graphs=True)
    list(lm.create_engine().generate_tokens([sequence := create_sequence(PREFIX)]))
    assert_log_probs_match_the_model(lm.model, sequence, tolerance=0.03)
    assert lm.probabilities("The") == pytest.approx(get_language_model(shape).probabilities("The"), rel=0.05)


@pytest.mark.parametrize("options", [{}, {"top_p": 0.5}, {"temperature": 0}], ids=str)
def test_the_graph_step_reports_nonfinite_logits(monkeypatch, options):
    monkeypatch.setattr("minigpt.sample.decoder._GRAPH_DEVICE_TYPES", {"cpu"})
    model = build_random_model()
    model.position_embedding.weight.data[3] = np.nan
    with pytest.raises(UserError, match="not finite"):
        LanguageModel(model, get_tokenizer(), precision="fp32").generate(ignore_eot=True, **options)
