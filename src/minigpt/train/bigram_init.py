"""Bigram initialization of the embedding and the head, for `train.prime_tokens`.

Much of a short run is spent learning token similarity, for which a rare token gets few updates. Counting
co-occurrences is far cheaper than training, and a low-rank factorization of the counts gives an embedding
and a head that already encode it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.data.shards import TokenStream
from minigpt.model import GPT
from minigpt.train.distributed.context import DistributedContext

# Both are large relative to their learning rates, so that gradient noise does not erase them early.
EMBEDDING_RMS = 4.0
HEAD_RMS_TIMES_WIDTH = 50.0
_CONSTANT_CHANNEL = 4.0  # relative to the embedding's RMS
_UNIGRAM_SCALE = 0.4  # relative to the head's RMS, for each nat
_PAIR_DISTANCES = (1, 1, 2, 3)  # adjacent tokens count twice
_CHUNK_TOKENS = 4096  # tokens per contiguous read
_POWER_ITERATIONS = 3


class SparseMatrix(NamedTuple):
    """A square matrix in coordinate (COO) format."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    size: int


@torch.no_grad()
def initialize_from_bigrams(
    model: GPT, stream: TokenStream, token_count: int, seed: int, context: DistributedContext
) -> None:
    """Initialize the embedding and head by truncated SVD of co-occurrence counts in `token_count` tokens."""
    vocab_size, width = model.head.weight.shape

    def compute_statistics() -> tuple[Tensor, tuple[Tensor, Tensor]]:
        sample = _sample_chunks(stream, token_count)
        counts = sum(np.bincount(part.ravel(), minlength=vocab_size) for part in np.array_split(sample, 64))
        scores = compute_cooccurrence_scores(sample, np.divide(counts, sample.size, dtype=np.float32))
        smoothed_probs = torch.tensor((counts + 1) / (sample.size + vocab_size), dtype=torch.float32)
        return smoothed_probs, factorize_matrix(scores, width, seed)

    probs, factors = context.run_on_rank_zero(compute_statistics)
    embedding, head, head_rms = model.token_embedding.weight, model.head.weight, HEAD_RMS_TIMES_WIDTH / width
    for table, rows, rms in zip((embedding, head), factors, (EMBEDDING_RMS, head_rms), strict=True):
        is_seen = rows.any(dim=1)
        table[is_seen] = F.normalize(rows[is_seen]) * width**0.5 * rms
    # The model has no biases, so channel 0 serves as one: it is constant, and the head maps it to the unigram
    # log-probabilities. The other gains start at zero, which makes those the initial prediction.
    embedding[:, 0] = _CONSTANT_CHANNEL * EMBEDDING_RMS
    head[:, 0] = (probs.log() - probs @ probs.log()) * _UNIGRAM_SCALE * head_rms
    normalized_constant = _CONSTANT_CHANNEL / (1 + (_CONSTANT_CHANNEL**2 - 1) / width) ** 0.5
    gains = model.final_norm.get_parameter("weight").zero_()
    gains[0] = 1 / (normalized_constant * _UNIGRAM_SCALE * head_rms)


def _sample_chunks(stream: TokenStream, token_count: int) -> np.ndarray:
    """About `token_count` tokens, as chunks that are evenly spaced over `stream`."""
    chunk_count = -(-min(token_count, len(stream)) // _CHUNK_TOKENS)
    length = min(_CHUNK_TOKENS, len(stream) // chunk_count)
    offsets = np.linspace(0, len(stream) - length, chunk_count, dtype=int)
    return np.stack([stream.read(start, start + length) for start in offsets.tolist()])


def compute_cooccurrence_scores(sample: np.ndarray, frequencies: np.ndarray) -> SparseMatrix:
    """A smoothed pointwise mutual information (PMI) of the column's id up to 3 tokens after the row's."""
    vocab_size = len(frequencies)
    sizes = [sample[:, distance:].size for distance in _PAIR_DISTANCES]
    pairs = np.empty(pair_count := sum(sizes), np.min_scalar_type(vocab_size**2))
    for distance, part in zip(_PAIR_DISTANCES, np.split(pairs, np.cumsum(sizes[:-1])), strict=True):
        codes = part.reshape(
            sample[:, distance:].shape
        )  # in place: temporary arrays take longer than the sort
        codes[:] = sample[:, :-distance]
        codes *= vocab_size
        np.add(codes, sample[:, distance:], out=codes, casting="unsafe")
    pairs, counts = _count_repeated_values(pairs)  # the others are half of all, and mostly noise
    first, second = np.divmod(pairs, vocab_size)
    observed, expected = counts.astype(np.float32), pair_count * frequencies[first] * frequencies[second]
    # The logarithm matches the scale of logits. The other two factors give frequent pairs more weight.
    return SparseMatrix(
        first, second, np.log1p(observed / expected) * expected**0.1 * observed / (observed + 1), vocab_size
    )


def _count_repeated_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values that occur more than once, and their counts. Unlike `np.unique`, it sorts in place."""
    values.sort()
    is_repeat = np.concatenate([[False], values[1:] == values[:-1], [False]])
    firsts, lasts = np.flatnonzero(is_repeat[1:] != is_repeat[:-1]).reshape(-1, 2).T
    return values[firsts], lasts - firsts + 1


def factorize_matrix(matrix: SparseMatrix, width: int, seed: int) -> tuple[Tensor, Tensor]:
    """Two (V, width) factors such that `left @ right.T` approximates `matrix`: randomized truncated SVD."""
    generator = torch.Generator().manual_seed(seed)
    multiply = _build_matmul(matrix)
    multiply_transposed = _build_matmul(matrix._replace(rows=matrix.columns, columns=matrix.rows))
    right = torch.randn(matrix.size, width + 10, generator=generator)
    for _ in range(_POWER_ITERATIONS):  # subspace iteration, which converges to the top singular vectors
        basis = torch.linalg.qr(multiply(right)).Q
        right = multiply_transposed(basis)
    u, singular_values, vh = torch.linalg.svd(right, full_matrices=False)
    # The top singular values dominate. A random rotation spreads each component over all channels.
    rotation = torch.linalg.qr(torch.randn(width, width, generator=generator)).Q[: len(singular_values)]
    projection = (singular_values[:width, None] + 1e-4 * singular_values[0]).rsqrt() * rotation
    # Multiplying by the matrix last leaves the row of an id that never occurs at exactly zero.
    return multiply(u[:, :width]) @ projection, right @ vh[:width].T @ projection


def _build_matmul(matrix: SparseMatrix) -> Callable[[Tensor], Tensor]:
    """The function `x -> matrix @ x`, as a weighted sum of rows of x by `embedding_bag`."""
    order = np.argsort(matrix.rows.astype(np.min_scalar_type(matrix.size)), kind="stable")
    offsets = torch.from_numpy(np.searchsorted(matrix.rows[order], np.arange(matrix.size)))
    indices = torch.from_numpy(matrix.columns[order].astype(np.int64))
    weights = torch.from_numpy(matrix.values[order])
    return lambda x: F.embedding_bag(indices, x.contiguous(), offsets, mode="sum", per_sample_weights=weights)
