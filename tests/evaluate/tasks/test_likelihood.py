import random

import pytest
import torch

from minigpt.evaluate.tasks import likelihood
from minigpt.evaluate.tasks.likelihood import Request, compute_likelihoods
from minigpt.model import gpt
from tests.small_models import build_random_model, compute_logits, generate_greedy_ids


def generate_requests(model):
    """Three token ids give many shared prefixes, duplicates, and sequences that are prefixes of others."""
    rng, prefix = random.Random(0), list(range(10, 40))
    sequences = [
        prefix[: rng.choice([0, 30])] + rng.choices(range(3), k=rng.randint(2, 9)) for _ in range(40)
    ]
    requests = [Request(ids, rng.randint(1, len(ids) - 1)) for ids in sequences]
    return [*requests, Request(prefix + generate_greedy_ids(model, prefix, 3), 3)]


def assert_matches_separate_passes(model):
    requests = generate_requests(model)
    for (ids, count), actual, is_greedy in zip(requests, *compute_likelihoods(model, requests), strict=True):
        log_probs = compute_logits(model, ids[:-1])[-count:].log_softmax(1)
        assert actual == pytest.approx(float(log_probs[range(count), ids[-count:]].sum()), abs=1e-3)
        assert is_greedy == (log_probs.argmax(1).tolist() == ids[-count:])


@pytest.mark.parametrize("shape", ["gpt2", "modern"])
@pytest.mark.parametrize("chunk_size", [1, 7, 512])
def test_the_tree_matches_separate_passes_and_computes_each_prefix_once(shape, chunk_size, monkeypatch):
    monkeypatch.setattr(likelihood, "_CPU_CHUNK_TOKENS", chunk_size)
    monkeypatch.setattr(likelihood, "_HEAD_ROWS", 50)
    model, token_counts = build_random_model(shape), []
    assert_matches_separate_passes(model)
    requests = generate_requests(model)
    model.token_embedding.register_forward_hook(lambda _, inputs, __: token_counts.append(inputs[0].numel()))
    compute_likelihoods(model, requests)
    assert sum(token_counts) == len({tuple(ids[:end]) for ids, _ in requests for end in range(1, len(ids))})


def test_an_edit_that_mixes_adjacent_tokens_is_scored_without_the_tree(monkeypatch):
    forward = gpt.MLP.forward
    monkeypatch.setattr(gpt.MLP, "forward", lambda self, x: forward(self, x.cumsum(1)))
    assert_matches_separate_passes(build_random_model())


def test_bf16_is_close_to_fp32():
    model = build_random_model("modern")
    requests = generate_requests(model)
    with torch.autocast("cpu", torch.bfloat16):
        actual = compute_likelihoods(model, requests).log_likelihoods
    assert actual == pytest.approx(compute_likelihoods(model, requests).log_likelihoods, rel=0.01)
