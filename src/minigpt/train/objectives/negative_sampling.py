"""Negative sampling for the sampled softmax (`train.shortlist`).

In a small model the head costs several times as much as all the blocks, and nearly all of that is spent on
ids that are already improbable. Frequent ids are always sampled, and rare ones occasionally.
"""

import numpy as np

_REUSED_ORDER_COUNT = 32


class NegativeSampler:
    def __init__(self, token_counts: np.ndarray, sample_size: int, *, reuses_orders: bool = False) -> None:
        """`token_counts` holds the frequency of each id in a sample of the training text.

        With sparse updates, shuffling the vocabulary is 5% of a step, which `reuses_orders` saves.
        """
        self.sample_size = sample_size
        self.inclusion_probs = compute_inclusion_probs(token_counts, sample_size)
        rng = np.random.default_rng(0)
        self._orders = [self._shuffle_ids(rng) for _ in range(_REUSED_ORDER_COUNT if reuses_orders else 0)]

    def _shuffle_ids(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        order = rng.permutation(len(self.inclusion_probs))
        return order, np.cumsum(self.inclusion_probs[order])

    def sample_ids(self, rng: np.random.Generator) -> np.ndarray:
        """Sorted ids, by systematic sampling: each id has exactly its probability, and the size is fixed."""
        order, totals = (
            self._orders[rng.integers(len(self._orders))] if self._orders else self._shuffle_ids(rng)
        )
        indices = np.searchsorted(totals, np.arange(self.sample_size) + rng.random())
        return np.sort(order[indices.clip(max=len(order) - 1)])


def compute_inclusion_probs(token_counts: np.ndarray, sample_size: int) -> np.ndarray:
    """Probabilities that sum to `sample_size`, increase with the count, and are at most one."""
    # The exponent gives rare ids more than their share, since a context can make any of them likely.
    weights = (token_counts + 1.0) ** 0.75
    tail_sums = np.cumsum(np.sort(weights))[::-1][:sample_size]
    # scales[k] normalizes the other ids if the k most frequent have probability one. The largest is valid.
    scales = (sample_size - np.arange(sample_size)) / tail_sums
    return np.minimum(1.0, weights * scales.max())
