import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigpt.data import TokenStream, Windows, shards
from minigpt.errors import UserError

SAMPLINGS = ["sequential", "shifted", "random"]


def build_position_stream(tokens, parts=3):
    """A split in which each token is its own position."""
    return TokenStream("train", np.array_split(np.arange(tokens), parts))


@given(st.integers(20, 3000), st.integers(1, 16), st.integers(0, 2**70), st.integers(0, 3))
def test_an_epoch_predicts_every_token_once(tokens, block_size, seed, epoch):
    windows = Windows(build_position_stream(tokens), block_size, sampling="sequential", seed=seed)
    batch = windows.batch(epoch * windows.per_epoch, windows.per_epoch)
    x, y = batch[:, :-1], batch[:, 1:]
    assert (y == x + 1).all()
    assert sorted(y.ravel()) == list(range(1, y.size + 1))
    assert tokens - 1 - y.size < block_size


@given(st.integers(20, 3000), st.integers(1, 16), st.integers(0, 2**70), st.integers(0, 3))
def test_a_shifted_epoch_predicts_all_but_the_ends_once(tokens, block_size, seed, epoch):
    windows = Windows(build_position_stream(tokens), block_size, sampling="shifted", seed=seed)
    batch = windows.batch(epoch * windows.per_epoch, windows.per_epoch)
    assert (np.diff(batch) == 1).all()
    assert (np.bincount(batch[:, 1:].ravel(), minlength=tokens)[block_size : -2 * block_size] == 1).all()


def test_shifted_epochs_start_windows_at_other_offsets():
    windows = Windows(build_position_stream(1001), 10, sampling="shifted", seed=0)
    offsets = [np.bincount(windows.batch(epoch * 100, 100)[:, 0] % 10).argmax() for epoch in range(60)]
    assert offsets[0] == 0 and set(offsets) == set(range(10))


def test_random_windows_reach_both_ends():
    batch = Windows(build_position_stream(30), 8, sampling="random", seed=0).batch(0, 500)
    assert set(batch[:, 0]) == set(range(22))
    assert (np.diff(batch) == 1).all()


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_window_depends_on_seed_and_index_only(sampling):
    def get_batch(seed, first, count):
        return (
            Windows(build_position_stream(50_000), 8, sampling=sampling, seed=seed)
            .batch(first, count)
            .tolist()
        )

    assert get_batch(1, 2040, 10) + get_batch(1, 2050, 6) == get_batch(1, 2040, 16) != get_batch(2, 2040, 16)


def test_each_epoch_is_reshuffled_across_shards():
    windows = Windows(build_position_stream(8001, parts=4), 8, sampling="sequential", seed=0)
    first, second = (windows.batch(epoch * 1000, 1000)[:, 0] for epoch in (0, 1))
    assert set(first[:40] // 2001) == {0, 1, 2, 3}
    assert np.abs(np.corrcoef([first, second, np.arange(1000)])[np.triu_indices(3, 1)]).max() < 0.1


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_no_window_crosses_into_the_other_split(prepare, sampling, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 64)
    result = prepare(texts=["".join(chr(0x4E00 + position) for position in range(1000))])
    assert len(result.manifest.shards["train"]) == 15
    for split, positions in {"train": range(900), "val": range(900, 1000)}.items():
        batch = Windows(result.dataset.split(split), 70, sampling=sampling, seed=0).batch(0, 300)
        assert (np.diff(batch) == 1).all()
        assert set(batch.ravel().tolist()) <= set(positions)


def test_a_split_shorter_than_a_window_is_refused():
    assert Windows(build_position_stream(65), 64, sampling="random", seed=0).batch(0, 1).shape == (1, 65)
    with pytest.raises(UserError, match="has 64 tokens, but one window needs 65"):
        Windows(build_position_stream(64), 64, sampling="random", seed=0)


def test_memory_does_not_grow_over_an_epoch():
    windows = Windows(build_position_stream(400_001), 8, sampling="sequential", seed=0)
    allocated_bytes = []
    tracemalloc.start()
    for first in range(0, windows.per_epoch, 100):
        windows.batch(first, 100)
        allocated_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(allocated_bytes) - allocated_bytes[len(allocated_bytes) // 2] < 100_000
