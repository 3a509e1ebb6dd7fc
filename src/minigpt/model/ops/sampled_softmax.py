"""Sampled softmax: a cross-entropy in which a random subset of the vocabulary stands for all of it."""

__lazy_modules__ = ["minigpt.model.ops.cpu.loss"]

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.model.ops.cpu.loss import SampledCrossEntropyFunction
from minigpt.model.ops.linear import get_matmul_dtype, has_cpu_kernel
from minigpt.model.ops.loss import IGNORE_INDEX


def sampled_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    sampled_ids: Tensor,
    log_inclusion: Tensor,
    *,
    is_sparse: bool = False,
) -> Tensor:
    """An estimate of `linear_cross_entropy` in which each label competes only with `sampled_ids` (sorted).

    `log_inclusion` (V,) is the log of each id's probability of being sampled. An id with probability 0.1
    counts ten times. With `is_sparse`, the gradient for `weight` is a sparse tensor of the rows in use.
    """
    if has_cpu_kernel(x):
        x = x.to(get_matmul_dtype(x)).contiguous()
        return SampledCrossEntropyFunction.apply(
            x, weight, labels.contiguous(), sampled_ids, log_inclusion, is_sparse
        )
    has_label, labels = labels != IGNORE_INDEX, labels.clamp_min(0)
    rows = F.embedding(torch.cat((sampled_ids, labels)), weight, sparse=is_sparse)
    negative_rows, label_rows = rows.split((len(sampled_ids), len(labels)))
    label_logits = (x * label_rows).sum(-1)
    logits = F.linear(x, negative_rows).float() - log_inclusion[sampled_ids]
    negatives = logits.masked_fill(sampled_ids == labels[:, None], -math.inf).logsumexp(1)
    estimate = (F.softplus(negatives - label_logits) * has_label).sum()
    # The gradient of that estimate would favour rare ids. With the label's logit corrected too, the objective
    # is the likelihood of the label given the sample, whose optimum is the full softmax's.
    objective = (F.softplus(negatives - label_logits + log_inclusion[labels]) * has_label).sum()
    return objective + (estimate - objective).detach()
