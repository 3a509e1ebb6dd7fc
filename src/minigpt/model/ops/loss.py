"""The output head fused with its loss, so that the logits are never all in memory.

In a small model the (N, V) logits outweigh everything else. Computed in chunks of rows they stay in the
CPU's cache, where they are converted in place to their own gradient: softmax minus the one-hot label.

Shapes: hidden states `x` (N, C), the head's `weight` (V, C), `labels` (N,).
"""

__lazy_modules__ = ["minigpt.model.ops.cpu.loss"]

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.model.ops.cpu.loss import compute_cross_entropy, compute_label_log_probs
from minigpt.model.ops.linear import (
    backpropagate_rows,
    get_matmul_dtype,
    has_cpu_kernel,
    has_matmul_kernel,
    is_eager_cpu,
    matmul,
    project_rows,
)

IGNORE_INDEX = -100
"""The label of a position that has no loss."""

_CPU_CHUNK_LOGITS = 2**21  # 8 MB of fp32 fits a last-level cache
_MAX_FUSED_SCORING_WIDTH = 256  # in a wider model the logits are a small part of the cost
_GPU_CHUNK_LOGITS = 2**26
_MIN_CHUNK_ROWS = 512  # with fewer, reading the weights takes longer than multiplying by them


def linear_cross_entropy(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """The cross-entropy of the logits `x @ weight.T`, summed over the labels that are not IGNORE_INDEX."""
    # The fused gradient is accumulated before any loss scaling, and over a whole batch fp16 overflows.
    is_fusable = torch.compiler.is_compiling() and get_matmul_dtype(x) != torch.float16
    if is_eager_cpu(x) and not (has_label := labels != IGNORE_INDEX).all():
        x, labels = x[has_label], labels[has_label]
    if x.requires_grad and (is_eager_cpu(x) or is_fusable):
        return FusedLinearCrossEntropy.apply(x, weight, labels)
    return F.cross_entropy(_compute_logits(x, weight), labels, reduction="sum")


def compute_log_probs(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """The log-probability of each label, (N,), and zero at IGNORE_INDEX. It is differentiable."""
    return ChunkedLogProbs.apply(x, weight, labels.clamp_min(0)).masked_fill(labels == IGNORE_INDEX, 0)


class FusedLinearCrossEntropy(torch.autograd.Function):
    """Computes the gradients in the forward pass, while each chunk of logits is in memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        compute = _compute_chunked_gradients if is_eager_cpu(x) else _compute_traceable_gradients
        total, grad_x, grad_weight = compute(x, weight, labels, ctx.needs_input_grad[1])
        ctx.save_for_backward(grad_x, grad_weight)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        grad_x, grad_weight = ctx.saved_tensors
        return grad_x * grad, None if grad_weight is None else grad_weight.float().mul_(grad), None


class ChunkedLogProbs(torch.autograd.Function):
    """Each row has its own upstream gradient, so the backward pass recomputes the logits chunk by chunk."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        x, weight = x.to(get_matmul_dtype(x)), weight.to(get_matmul_dtype(x))
        ctx.save_for_backward(x, weight, labels)
        if x.size(1) == weight.size(1) <= _MAX_FUSED_SCORING_WIDTH and has_matmul_kernel(
            x, min_thread_rows=64
        ):
            return compute_label_log_probs(x, weight, labels)
        log_probs = torch.empty(len(x), device=x.device)
        for rows in _split_rows(x, weight):
            log_probs[rows] = -_compute_chunk_losses(x[rows], weight, labels[rows], needs_grad=False)[0]
        return log_probs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, labels = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows in _split_rows(x, weight):
            grad_logits, scale = _compute_chunk_losses(x[rows], weight, labels[rows])[1], -grad[rows, None]
            grad_x[rows] = matmul(grad_logits, weight) * scale
            if grad_weight is not None:
                grad_weight += matmul(grad_logits.T, (x[rows] * scale).to(x.dtype))
        return grad_x, grad_weight, None


def _compute_chunked_gradients(
    x: Tensor, weight: Tensor, labels: Tensor, needs_weight_grad: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """On a CPU: the summed loss, and its gradients for `x` and `weight`."""
    dtype = get_matmul_dtype(x)
    grad_x, grad_weight = torch.empty_like(x), None
    x, weight = x.to(dtype), weight.to(dtype)
    total = torch.zeros(())
    for rows in _split_rows(x, weight):
        losses, grad_logits = _compute_chunk_losses(x[rows], weight, labels[rows])
        total += losses.sum()
        if needs_weight_grad:
            grad_x[rows], term = backpropagate_rows(x[rows], weight, grad_logits)
            grad_weight = term if grad_weight is None else grad_weight.float().add_(term)
        else:
            grad_x[rows] = matmul(grad_logits, weight)
    if needs_weight_grad and grad_weight is None:
        grad_weight = torch.zeros_like(weight)
    return total, grad_x, grad_weight


def _compute_traceable_gradients(
    x: Tensor, weight: Tensor, labels: Tensor, needs_weight_grad: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The same without chunks, written so that torch.compile fuses everything between the matmuls."""
    x, padded = x.to(get_matmul_dtype(x)), _pad_vocabulary(weight.to(get_matmul_dtype(x)))
    ids = torch.arange(len(padded), device=x.device)
    log_probs = (x @ padded.T).float().masked_fill(ids >= len(weight), -math.inf).log_softmax(1)
    is_label, has_label = ids == labels[:, None], labels[:, None] != IGNORE_INDEX
    grad_logits = torch.where(has_label, log_probs.exp() - is_label.float(), 0).to(x.dtype)
    total = -torch.where(is_label, log_probs, 0).sum(1).sum()
    grad_weight = (grad_logits.T @ x)[: len(weight)].float() if needs_weight_grad else None
    return total, (grad_logits @ padded).float(), grad_weight


def _compute_chunk_losses(
    x: Tensor, weight: Tensor, labels: Tensor, *, needs_grad: bool = True
) -> tuple[Tensor, Tensor]:
    """Each row's cross-entropy; and, with `needs_grad`, its gradient for the logits."""
    logits = project_rows(x, weight) if x.is_cpu else _compute_logits(x, weight)
    if has_cpu_kernel(logits):
        return compute_cross_entropy(logits, labels, needs_grad=needs_grad), logits
    losses = F.cross_entropy(logits.float(), labels, reduction="none")
    if needs_grad:
        probs = logits.float().softmax(1)
        probs[torch.arange(len(probs), device=probs.device), labels] -= 1
        logits = probs.to(x.dtype)
    return losses, logits


def _compute_logits(x: Tensor, weight: Tensor) -> Tensor:
    if x.is_cpu and not torch.is_grad_enabled():
        return matmul(x, weight.T).float()
    return F.linear(x, _pad_vocabulary(weight))[:, : len(weight)].float()


def _pad_vocabulary(weight: Tensor) -> Tensor:
    """Tensor cores need multiples of 64. The padding ids exist only in this file."""
    return F.pad(weight, (0, 0, 0, -len(weight) % 64))


def _split_rows(x: Tensor, weight: Tensor) -> Iterator[slice]:
    size = max(_MIN_CHUNK_ROWS, (_GPU_CHUNK_LOGITS if x.is_cuda else _CPU_CHUNK_LOGITS) // len(weight))
    return (slice(start, start + size) for start in range(0, len(x), size))
