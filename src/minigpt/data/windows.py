"""Sampling training windows from a split, in an order that depends only on the seed."""

import numpy as np

from minigpt.config.data import Sampling
from minigpt.data.filters.ngrams import mix_bits
from minigpt.data.shards import TokenStream
from minigpt.errors import UserError

# Offsets are computed for this many windows at a time, to amortize NumPy's call overhead.
_PAGE_SIZE = 2048


def require_window(stream: TokenStream, block_size: int) -> None:
    if len(stream) <= block_size:
        remedy = ", or raise data.val_fraction" if stream.name == "val" else ""
        raise UserError(
            f"The {stream.name} split has {len(stream):,} tokens, but one window needs {block_size + 1:,} "
            f"(model.block_size + 1). Add more text, or lower model.block_size{remedy}."
        )


class Windows:
    """An infinite sequence of windows of `block_size + 1` tokens. Window n depends on the seed and n.

    `sequential` tiles the split with windows that overlap by one token and reshuffles them each epoch, so an
    epoch predicts every token once, except for a remainder shorter than a window. `shifted` also shifts the
    tiles in each epoch after the first, so that a token recurs with another context. `random` samples offsets
    with replacement, so tokens are seen unequally often.
    """

    def __init__(self, stream: TokenStream, block_size: int, *, sampling: Sampling, seed: int) -> None:
        require_window(stream, block_size)
        self.stream, self.block_size, self.sampling, self.seed = stream, block_size, sampling, seed % 2**64
        self.per_epoch = (len(stream) - 1) // block_size
        self._page = -1
        self._offsets: list[int] = []

    def batch(self, first: int, count: int) -> np.ndarray:
        """Windows `first` to `first + count`, as int64 of shape (count, block_size + 1)."""
        get_offsets = {
            "sequential": _get_shuffled_offsets,
            "shifted": _get_shifted_offsets,
            "random": _get_random_offsets,
        }[self.sampling]
        batch = np.empty((count, self.block_size + 1), dtype=np.int64)
        for row in range(count):
            page, index = divmod(first + row, _PAGE_SIZE)
            if page != self._page:
                self._page, self._offsets = (
                    page,
                    get_offsets(page, self.seed, len(self.stream), self.block_size),
                )
            start = self._offsets[index]
            batch[row] = self.stream.read(start, start + self.block_size + 1)
        return batch


def _get_window_indices(page: int) -> np.ndarray:
    return np.arange(page * _PAGE_SIZE, (page + 1) * _PAGE_SIZE, dtype=np.uint64)


def _hash_with_seed(seed: int, values: np.ndarray) -> np.ndarray:
    return mix_bits(mix_bits(mix_bits(values + 1) ^ mix_bits(np.array([seed], dtype=np.uint64))) + 1)


def _get_random_offsets(page: int, seed: int, token_count: int, block_size: int) -> list[int]:
    offsets: list[int] = (
        _hash_with_seed(seed, _get_window_indices(page)) % (token_count - block_size)
    ).tolist()
    return offsets


def _get_shuffled_offsets(page: int, seed: int, token_count: int, block_size: int) -> list[int]:
    per_epoch = (token_count - 1) // block_size
    epochs, indices = np.divmod(_get_window_indices(page), per_epoch)
    offsets: list[int] = (
        _permute_indices(indices, per_epoch, _hash_with_seed(seed, epochs)) * block_size
    ).tolist()
    return offsets


def _get_shifted_offsets(page: int, seed: int, token_count: int, block_size: int) -> list[int]:
    epochs = _get_window_indices(page) // ((token_count - 1) // block_size)
    shifts = np.where(epochs, _hash_with_seed(seed ^ 1, epochs) % block_size, 0).astype(np.int64)
    shifted = shifts + _get_shuffled_offsets(page, seed, token_count, block_size)
    offsets: list[int] = shifted.clip(max=token_count - 1 - block_size).tolist()
    return offsets


def _permute_indices(indices: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Apply to each index the pseudorandom permutation of range(size) for its key, without storing it.

    A Feistel network is a bijection on integers of 2 * `half_bits` bits. Cycle walking, which applies it
    again to each result of `size` or more, restricts it to range(size).
    """
    half_bits = ((size - 1).bit_length() + 1) // 2 or 1
    mask = (1 << half_bits) - 1
    indices, out_of_range = indices.copy(), np.arange(len(indices))
    while len(out_of_range):
        left, right, key = (
            indices[out_of_range] >> half_bits,
            indices[out_of_range] & mask,
            keys[out_of_range],
        )
        for _ in range(8):
            key = mix_bits(key + 1)
            left, right = right, left ^ (mix_bits(right ^ key) & mask)
        indices[out_of_range] = left << half_bits | right
        out_of_range = out_of_range[indices[out_of_range] >= size]
    return indices
