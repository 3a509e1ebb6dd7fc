"""Sampling a token from logits: penalties, temperature, top-k, top-p and min-p."""

import math
from collections.abc import Sequence

import numpy as np

from minigpt.errors import UserError
from minigpt.model.ops.cpu.quantized import Vector
from minigpt.sample.params import SamplingParams

GROUP_SIZE = 256
MIN_TEMPERATURE = 1e-20  # a lower one is greedy, since dividing by it could overflow


def apply_penalties(
    logits: Vector, ids: Sequence[int], block_size: int, new_ids: Sequence[int], params: SamplingParams
) -> Vector:
    """The repetition penalty covers the last `block_size` of `ids`, and the other two cover `new_ids`."""
    if params.repetition_penalty != 1:
        logits, indices, penalty = logits.copy(), np.array(ids[-block_size:]), params.repetition_penalty
        logits[indices] = np.where(logits[indices] > 0, logits[indices] / penalty, logits[indices] * penalty)
    if new_ids and (params.frequency_penalty or params.presence_penalty):
        logits, (indices, counts) = logits.copy(), np.unique(new_ids, return_counts=True)
        logits[indices] -= params.frequency_penalty * counts + params.presence_penalty
    return logits


def require_finite_logit(max_logit: float) -> None:
    if not math.isfinite(max_logit):
        raise UserError(
            "The model's output is not finite. Try --precision fp32; if it persists, training diverged."
        )


def compute_token_weights(logits: Vector, params: SamplingParams) -> Vector:
    """Unnormalized probabilities, with a maximum of 1. Tokens that tie at a threshold are all kept."""
    max_index = logits.argmax()  # the first NaN, if there is one
    require_finite_logit(logits[max_index])
    if params.temperature < MIN_TEMPERATURE:
        weights = np.zeros_like(logits)
        weights[max_index] = 1
        return weights
    weights = logits - logits[max_index]
    weights *= 1 / params.temperature
    np.exp(weights, out=weights)
    if params.top_k and params.top_k < len(weights):
        weights *= weights >= np.partition(weights, -params.top_k)[-params.top_k]
    if params.top_p and params.top_p < 1:
        descending = np.sort(weights)[::-1]
        mass = descending.cumsum(dtype=np.float64)
        weights *= weights >= descending[mass.searchsorted(params.top_p * mass[-1])]
    if params.min_p:
        weights *= weights >= params.min_p
    return weights


def sample_token(weights: Vector, rng: np.random.Generator) -> int:
    """Sample a group of tokens and then a token in it, which is faster than one cumulative sum over all."""
    start = _sample_index(np.add.reduceat(weights, np.arange(0, len(weights), GROUP_SIZE)), rng) * GROUP_SIZE
    return start + _sample_index(weights[start : start + GROUP_SIZE], rng)


def _sample_index(weights: Vector, rng: np.random.Generator) -> int:
    """Inverse-CDF sampling."""
    cumulative = np.add.accumulate(weights, dtype=np.float64)
    return int(cumulative.searchsorted(rng.random() * cumulative[-1], side="right"))
