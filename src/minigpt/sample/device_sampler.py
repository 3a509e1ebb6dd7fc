"""`sampler.py` for a batch on a GPU: tensor operations of a fixed shape, with each row's settings as data.

It takes the same two random numbers from a sequence's generator, so a seed gives the same tokens on either.
Shapes: B rows, V token ids, and up to P penalized ids in a row.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from minigpt.sample.params import SamplingParams
from minigpt.sample.sampler import GROUP_SIZE, MIN_TEMPERATURE
from minigpt.sample.sequence import SequenceState


def has_rank_filter(params: SamplingParams) -> bool:
    """Whether top-k or top-p applies. They need a sort, which is the slowest part of sampling."""
    return bool(params.top_k) or (params.top_p or 1) < 1


def encode_settings(params: SamplingParams, uniforms: tuple[float, float]) -> tuple[float, ...]:
    """One row of the `settings` of `sample_tokens`."""
    top_k = min(params.top_k or math.inf, 2**31)
    return params.temperature, top_k, params.top_p or 1, params.min_p or 0, *uniforms


def encode_penalties(sequence: SequenceState, block_size: int) -> NDArray[np.float64] | None:
    """(3, P): the ids that `apply_penalties` may change, and the divisor and the offset of each."""
    params = sequence.params
    if params.repetition_penalty == 1 and not (params.frequency_penalty or params.presence_penalty):
        return None
    context_ids = sequence.ids[-block_size:]
    ids, indices = np.unique(context_ids + sequence.sample.ids, return_inverse=True)
    divisors, counts = np.ones(len(ids)), np.bincount(indices[len(context_ids) :], minlength=len(ids))
    divisors[indices[: len(context_ids)]] = params.repetition_penalty
    offsets = params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
    return np.stack((ids, divisors, offsets))


def apply_batch_penalties(logits: Tensor, penalties: Tensor) -> Tensor:
    """`penalties` is (B, 3, P). An id that is repeated in a row must have the same divisor and offset."""
    ids, (divisors, offsets) = penalties[:, 0].long(), penalties[:, 1:].float().unbind(1)
    selected = logits.gather(1, ids)
    return logits.scatter(
        1, ids, torch.where(selected > 0, selected / divisors, selected * divisors) - offsets
    )


def sample_tokens(logits: Tensor, settings: Tensor, *, should_sort: bool) -> tuple[Tensor, Tensor]:
    """Each row's token and its largest logit, both (B, 1). The token is valid if that logit is finite."""
    temperature, top_k, top_p, min_p, group_uniform, token_uniform = settings.split(1, dim=1)
    max_logits, likeliest_ids = logits.max(1, keepdim=True)
    weights = ((logits - max_logits) * temperature.clamp_min(MIN_TEMPERATURE).reciprocal().float()).exp()
    threshold = min_p.float()
    if should_sort:
        descending = weights.sort(descending=True).values
        kth_weight = descending.gather(1, top_k.long().clamp_max(logits.size(1)) - 1)
        mass = (descending * (descending >= kth_weight)).cumsum(1, dtype=torch.float64)
        last_index = torch.searchsorted(mass, top_p * mass[:, -1:]).clamp_max(logits.size(1) - 1)
        threshold = threshold.maximum(descending.gather(1, last_index))
    weights = F.pad(weights * (weights >= threshold), (0, -logits.size(1) % GROUP_SIZE))
    groups = weights.unflatten(1, (-1, GROUP_SIZE))
    group_index = _sample_indices(groups.sum(2), group_uniform)
    group = groups.gather(1, group_index[..., None].expand(-1, 1, GROUP_SIZE))[:, 0]
    ids = (group_index * GROUP_SIZE + _sample_indices(group, token_uniform)).clamp_max(logits.size(1) - 1)
    return torch.where(temperature < MIN_TEMPERATURE, likeliest_ids, ids), max_logits


def _sample_indices(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Inverse-CDF sampling. The clamp keeps the index of a row of NaN in range."""
    cumulative = weights.cumsum(1, dtype=torch.float64)
    indices = torch.searchsorted(cumulative, uniforms * cumulative[:, -1:], right=True)
    return indices.clamp_max(weights.size(1) - 1)
