import math
import time
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import minigpt
from minigpt.config import GPTConfig
from minigpt.config.schema import validate_config
from minigpt.data.shards import TokenStream
from minigpt.train import run, state
from minigpt.train.bigram_init import (
    SparseMatrix,
    compute_cooccurrence_scores,
    factorize_matrix,
    initialize_from_bigrams,
)
from minigpt.train.distributed.context import DistributedContext
from minigpt.train.planning.cost import estimate_training_bytes
from minigpt.train.tasks import text as text_task
from minigpt.train.weight_init import initialize_model

RECIPE = {"optimizer": "muon", "arch": "modern", "tie_weights": False, "lr": 1e-3}


def build_model_pair(ids, vocab_size, tokens=10**6):
    """The same new model twice, the second with bigram initialization."""
    model_config = GPTConfig(
        vocab_size=vocab_size, arch="modern", n_layer=1, n_head=2, n_embd=16, tie_weights=False
    )
    plain, primed = (initialize_model(model_config, "muon", 0) for _ in range(2))
    stream = TokenStream("train", [np.asarray(ids, dtype=np.uint32)])
    initialize_from_bigrams(primed, stream, tokens, 0, DistributedContext(torch.device("cpu"), torch.float32))
    return plain, primed


@pytest.mark.parametrize("vocab_size", [15, 16, 256, 257, 65_536, 70_000])
def test_cooccurrence_scores_count_the_pairs_within_each_row(vocab_size):
    sample = vocab_size - 1 - np.random.default_rng(0).integers(6, size=(3, 20))
    rows, unigram_counts = sample.tolist(), Counter(sample.ravel().tolist())
    pairs = Counter(
        pair for row in rows for gap in (1, 1, 2, 3) for pair in zip(row, row[gap:], strict=False)
    )
    scores = compute_cooccurrence_scores(sample, np.bincount(sample.ravel(), minlength=vocab_size) / 60)
    assert set(zip(scores.rows, scores.columns, strict=True)) == {pair for pair in pairs if pairs[pair] > 1}
    for a, b, value in zip(scores.rows, scores.columns, scores.values, strict=True):
        n, expected = pairs[a, b], pairs.total() * unigram_counts[a] * unigram_counts[b] / 60**2
        assert value == pytest.approx(math.log(1 + n / expected) * expected**0.1 * n / (n + 1), rel=1e-4)


@pytest.mark.parametrize("size", [5, 200])
def test_the_factors_multiply_to_a_matrix_of_low_rank(size):
    random = np.random.default_rng(0)
    dense = (random.normal(size=(size, 4)) @ random.normal(size=(4, size))).astype(np.float32)
    left, right = factorize_matrix(SparseMatrix(*dense.nonzero(), dense.ravel(), size), 8, seed=1)
    np.testing.assert_allclose(left @ right.T, dense, atol=0.01)


def test_ids_with_the_same_contexts_get_similar_vectors():
    """There are four classes of ids, which follow each other cyclically."""
    ids = np.arange(20_000) % 4 * 10 + np.random.default_rng(0).integers(10, size=20_000)
    _, model = build_model_pair(ids, 40)
    for table in (model.token_embedding.weight, model.head.weight):
        nearest = torch.cdist(table, table).topk(10, largest=False).indices
        assert torch.equal(nearest // 10, torch.arange(40)[:, None].expand(40, 10) // 10)


@given(st.lists(st.integers(0, 29), min_size=2, max_size=200), st.integers(1, 10**6))
def test_weights_are_finite_and_unseen_ids_keep_their_random_channels(ids, tokens):
    plain, primed = build_model_pair(ids, 40, tokens)
    assert all(weight.isfinite().all() for weight in primed.parameters())
    assert torch.equal(primed.token_embedding.weight[30:, 1:], plain.token_embedding.weight[30:, 1:])


def test_the_initial_prediction_is_the_unigram_distribution():
    probs = 1 / np.arange(1, 41) / sum(1 / np.arange(1, 41))
    _, model = build_model_pair(np.random.default_rng(0).choice(40, 100_000, p=probs), 40)
    log_probs = model(torch.arange(40)[None])[0][0].detach().log_softmax(1).numpy()
    assert ((np.log(probs) - log_probs) @ probs).max() < 0.01


@pytest.mark.parametrize("change", [{"prime_tokens": None}, {"tie_weights": True}, {"optimizer": "adamw"}])
def test_other_recipes_keep_their_random_initialization(prose, small, monkeypatch, change):
    monkeypatch.setattr(text_task, "initialize_from_bigrams", initialize := mock.Mock())
    minigpt.fit(prose, **small(**RECIPE | {"prime_tokens": 1000, "max_steps": 1} | change))
    initialize.assert_not_called()


@pytest.mark.parametrize("change", [{"train.optimizer": "adamw"}, {"train.init_from": "model"}])
def test_memory_is_reserved_for_priming_only_in_a_run_that_primes(change):
    def estimate_bytes(settings):
        base = {"train.optimizer": "muon", "train.prime_tokens": 10**9, "train.micro_batch_size": 1}
        model_config = GPTConfig(vocab_size=100, tie_weights=False)
        return estimate_training_bytes(
            model_config, validate_config(base | settings).train, 1, on_cpu=True, item_size=4
        )

    assert estimate_bytes(change) < 10**9 < estimate_bytes({})


def test_a_primed_run_passes_the_checks_and_learns_more(prose, small):
    settings = RECIPE | {"kind": "bpe", "vocab_size": 1000, "max_steps": 100, "eval_interval": 100}
    options = small("primed", **settings, prime_tokens=10**6)
    assert all(check.passed for check in minigpt.check(prose, **options))
    plain, primed = minigpt.fit(prose, **small(**settings)), minigpt.fit(prose, **options)
    assert primed.initial_loss < plain.initial_loss
    assert primed.val_loss < plain.val_loss - 0.1


def test_priming_counts_as_training_time(prose, small, monkeypatch):
    offsets = []
    monkeypatch.setattr(text_task, "initialize_from_bigrams", lambda *_: offsets.append(1000))
    for module in (run, state, text_task):
        monkeypatch.setattr(
            module, "time", mock.Mock(perf_counter=lambda: time.perf_counter() + sum(offsets))
        )
    result = minigpt.fit(prose, **small(**RECIPE, prime_tokens=1000))
    assert result.seconds > result.train_seconds > 1000
