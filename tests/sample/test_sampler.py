import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from minigpt.errors import UserError
from minigpt.sample import SamplingParams, validate_sampling_params
from minigpt.sample.sampler import apply_penalties, compute_token_weights, sample_token


@given(
    seed=st.integers(0, 1000),
    temperature=st.floats(0.3, 3),
    top_k=st.integers(1, 60),
    top_p=st.floats(0.05, 0.99) | st.just(1.0),
    min_p=st.floats(0, 0.9),
    penalty=st.floats(0.5, 2),
)
def test_the_distribution_is_that_of_transformers(seed, temperature, top_k, top_p, min_p, penalty):
    logits, context_ids = np.random.default_rng(seed).normal(0, 2, 50).astype(np.float32), [3, 7, 7, 20]
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(penalty),
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    expected = transformers.LogitsProcessorList(steps)(
        torch.tensor([context_ids]), torch.tensor(logits[None])
    )
    options = SamplingParams(
        temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=penalty
    )
    weights = compute_token_weights(apply_penalties(logits, context_ids, 1000, [], options), options)
    np.testing.assert_allclose(weights / weights.sum(), expected.softmax(1)[0], atol=1e-5)


def test_tokens_are_drawn_in_proportion_to_their_weights():
    probabilities = {0: 0.1, 255: 0.2, 256: 0.05, 300: 0.25, 999: 0.4}
    weights, random = np.zeros(1000, np.float32), np.random.default_rng(0)
    weights[list(probabilities)] = list(probabilities.values())
    ids, counts = np.unique([sample_token(weights * 2.5, random) for _ in range(10_000)], return_counts=True)
    assert dict(zip(ids.tolist(), counts / 10_000, strict=True)) == pytest.approx(probabilities, abs=0.015)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-19, 1e-4])
def test_a_temperature_near_zero_is_greedy(temperature):
    weights = compute_token_weights(
        np.array([-90, 30, 29], np.float32), SamplingParams(temperature=temperature)
    )
    assert weights.tolist() == [0, 1, 0]


def test_a_diverged_model_is_reported():
    with pytest.raises(UserError, match="not finite"):
        compute_token_weights(np.array([1, np.nan, 2], np.float32), SamplingParams())


def test_bad_options_are_reported_together():
    with pytest.raises(UserError) as error:
        validate_sampling_params(temperature=-1, top_p=1.5, min_p=float("nan"), stop=[""], max_new_tokens=5)
    for name in (
        "temperature is -1",
        "top_p is 1.5",
        "min_p is nan",
        "stop is ''",
        "no option max_new_tokens",
    ):
        assert name in str(error.value)


def test_frequency_and_presence_penalties_count_only_generated_tokens():
    params = SamplingParams(frequency_penalty=0.5, presence_penalty=1)
    logits = apply_penalties(np.zeros(4, np.float32), [3, 1, 1, 2], 10, [1, 1, 2], params)
    assert logits.tolist() == [0, -2, -1.5, 0]
