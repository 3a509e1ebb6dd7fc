"""The softmax of a loss on a CPU. Each row of logits is replaced by its gradient while it is in the cache.

Shapes: logits (N, V), hidden states x (N, C), the head's weight (V, C), labels (N,).
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from minigpt.model.ops.cpu.array import CACHE_LINE_BYTES, Array, Lanes, allocate_matrices, emit_lane_loop
from minigpt.model.ops.cpu.jit import Kernel
from minigpt.model.ops.cpu.simd import (
    LANES,
    Value,
    Variable,
    compute_exp,
    compute_log,
    compute_sigmoid,
    emit_loop,
    fill_vector,
    reduce_lanes,
    select_where,
    take_maximum,
    take_minimum,
)
from minigpt.model.ops.cpu.tiles import compute_dot_product, get_operand_format, multiply_words, pack_columns
from minigpt.model.ops.linear import backpropagate_rows, project_rows

_SCORE_TILE, _SCORE_CHUNK = 4 * LANES, 64


def _exponentiate_row(
    exponentials: Array, get_logits: Callable[[Lanes], Value], width: int
) -> tuple[Value, Value]:
    """Write exp(logits - max). Returns their sum, and the log-sum-exp of the logits."""
    maxima, totals = Variable(fill_vector(-math.inf)), Variable(fill_vector(0))
    for lanes in emit_lane_loop(width):
        exponentials[Lanes(lanes.start)] = logits = lanes.fill_padding(get_logits(lanes), -math.inf)
        maxima.assign_value(take_maximum(maxima, logits))
    maximum = reduce_lanes(maxima, take_maximum)
    for lanes in emit_lane_loop(width):
        exponentials[Lanes(lanes.start)] = values = compute_exp(exponentials[Lanes(lanes.start)] - maximum)
        totals += values
    total = reduce_lanes(totals)
    return total, maximum + compute_log(total)


@Kernel
def _apply_cross_entropy(
    row: Value, logits: Array, labels: Array, losses: Array, *, width: int, needs_grad: bool
) -> None:
    label = labels[row]
    with allocate_matrices((torch.float32, 1, width)) as (exponentials,):
        total, log_total = _exponentiate_row(exponentials[0], logits[row].__getitem__, width)
        losses[row] = log_total - logits[row, label]
        if needs_grad:
            scale = 1 / total
            for lanes in emit_lane_loop(width):
                logits[row, lanes] = exponentials[0, lanes] * scale
            logits[row, label] = exponentials[0, label] * scale - 1


def _require_valid_labels(labels: Tensor, row_count: int, vocab_size: int) -> None:
    if labels.shape != (row_count,):
        raise ValueError(f"Expected {row_count} labels, but their shape is {tuple(labels.shape)}.")
    if len(labels) and not labels.equal(labels.clamp(0, vocab_size - 1)):
        raise IndexError(
            f"labels must be in [0, {vocab_size}), and range from {labels.min()} to {labels.max()}."
        )


def compute_cross_entropy(logits: Tensor, labels: Tensor, *, needs_grad: bool) -> Tensor:
    """Each row's loss. With `needs_grad`, `logits` becomes its gradient: softmax minus the one-hot label."""
    _require_valid_labels(labels, *logits.shape)
    losses = torch.empty(len(logits), dtype=torch.float32)
    _apply_cross_entropy(
        len(logits), logits, labels.contiguous(), losses, width=logits.size(1), needs_grad=needs_grad
    )
    return losses


@Kernel
def _score_labels(
    task: Value, x: Array, weight: Array, labels: Array, log_probs: Array, *, width: int
) -> None:
    """A tile of tokens, one to a lane, against the vocabulary a chunk at a time, with an online softmax."""
    _, word_dtype, word_size = get_operand_format(x.dtype)
    start, depth = task * _SCORE_TILE, width // word_size
    count, tile = (
        take_minimum(x.shape[0] - start, _SCORE_TILE),
        [Lanes(i) for i in range(0, _SCORE_TILE, LANES)],
    )
    maxima, totals = ([Variable(fill_vector(initial)) for _ in tile] for initial in (-3e38, 0))
    layouts = (word_dtype, depth, _SCORE_TILE), (torch.float32, _SCORE_CHUNK, _SCORE_TILE)
    with allocate_matrices(*layouts) as (words, logits):
        pack_columns(words, x.skip_rows(start), count, width)
        for first_id in emit_loop(0, weight.shape[0], _SCORE_CHUNK):
            id_count, rows = (
                take_minimum(weight.shape[0] - first_id, _SCORE_CHUNK),
                weight.skip_rows(first_id),
            )
            new_maxima = [Variable(maximum) for maximum in maxima]
            for row, lanes, value in multiply_words(
                rows.view_as_words(), words, id_count, depth, _SCORE_TILE
            ):
                logits[row, lanes] = value
            for row in emit_loop(0, id_count):
                for lanes, new_maximum in zip(tile, new_maxima, strict=True):
                    new_maximum.assign_value(take_maximum(new_maximum, logits[row, lanes]))
            sums = [Variable(fill_vector(0)) for _ in tile]
            for row in emit_loop(0, id_count):
                for offset in range(0, width, CACHE_LINE_BYTES // weight.dtype.itemsize):
                    rows.prefetch_element((_SCORE_CHUNK + row, offset))
                for lanes, new_maximum, chunk_sum in zip(tile, new_maxima, sums, strict=True):
                    chunk_sum += compute_exp(logits[row, lanes] - new_maximum)
            for maximum, total, new_maximum, chunk_sum in zip(maxima, totals, new_maxima, sums, strict=True):
                total.assign_value(total * compute_exp(maximum - new_maximum) + chunk_sum)
                maximum.assign_value(new_maximum)
        for lanes, maximum, total in zip(tile, maxima, totals, strict=True):
            logits[0, lanes], logits[1, lanes] = maximum, total
        for row in emit_loop(0, count):
            label_logit = compute_dot_product(x[start + row], weight[labels[start + row]], width)
            log_probs[start + row] = label_logit - logits[0, row] - compute_log(logits[1, row])


def compute_label_log_probs(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """Without writing any logits to memory. `x` and `weight` have one dtype, and an even width."""
    _require_valid_labels(labels, len(x), len(weight))
    log_probs, inputs = x.new_empty(len(x), dtype=torch.float32), (x, weight, labels)
    _score_labels(-(-len(x) // _SCORE_TILE), *map(Tensor.contiguous, inputs), log_probs, width=x.size(1))
    return log_probs


@Kernel
def _apply_sampled_cross_entropy(
    row: Value,
    x: Array,
    weight: Array,
    labels: Array,
    log_inclusion: Array,
    *rest: Array,
    width: int,
    size: int,
) -> None:
    """`sampled_softmax.py` has the formula."""
    logits, sampled_ids, biases, losses, grad_x, grad_label_rows = rest
    has_label, label = labels[row] >= 0, take_maximum(labels[row], 0)

    def get_negative_logits(lanes: Lanes) -> Value:
        return select_where((sampled_ids[lanes] ^ label) > 0, logits[row, lanes] + biases[lanes], -math.inf)

    with allocate_matrices((torch.float32, 1, size)) as (exponentials,):
        total, log_total = _exponentiate_row(exponentials[0], get_negative_logits, size)
        margin = log_total - compute_dot_product(x[row], weight[label], width)
        softplus = take_maximum(margin, 0) + compute_log(
            1 + compute_exp(-1 * take_maximum(margin, -1 * margin))
        )
        losses[row] = select_where(has_label, softplus, 0)
        slope = select_where(has_label, compute_sigmoid(margin + log_inclusion[label]), 0)
        scale = slope / total
        for lanes in emit_lane_loop(size):
            logits[row, lanes] = exponentials[0, lanes] * scale
    for lanes in emit_lane_loop(width):
        grad_x[row, lanes], grad_label_rows[row, lanes] = (
            -1 * slope * weight[label, lanes],
            -1 * slope * x[row, lanes],
        )


class SampledCrossEntropyFunction(torch.autograd.Function):
    """Computes the gradients in the forward pass. With `is_sparse`, the weight's is a sparse tensor."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        labels: Tensor,
        sampled_ids: Tensor,
        log_inclusion: Tensor,
        is_sparse: bool,
    ) -> Tensor:
        ids = torch.cat((sampled_ids, labels.clamp_min(0)))
        _require_valid_labels(ids, len(sampled_ids) + len(x), min(len(weight), len(log_inclusion)))
        rows, size = weight.index_select(0, sampled_ids), len(sampled_ids)
        logits, losses = project_rows(x, rows), torch.empty(len(x), dtype=torch.float32)
        grad_x, grad_rows = torch.empty_like(x), weight.new_empty(len(ids), x.size(1))
        _apply_sampled_cross_entropy(
            len(x),
            *(x, weight, labels, log_inclusion, logits, sampled_ids.int(), -log_inclusion[sampled_ids]),
            *(losses, grad_x, grad_rows[size:]),
            width=x.size(1),
            size=size,
        )
        grad_negatives, grad_rows[:size] = backpropagate_rows(x, rows, logits)
        ctx.save_for_backward(grad_x.add_(grad_negatives), grad_rows, ids)
        ctx.weight_shape, ctx.is_sparse = weight.shape, is_sparse
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, grad_rows, ids = ctx.saved_tensors
        grad_weight = torch.sparse_coo_tensor(
            ids[None], grad_rows * grad, ctx.weight_shape, check_invariants=False
        )
        return grad_x * grad, grad_weight if ctx.is_sparse else grad_weight.to_dense(), None, None, None, None
