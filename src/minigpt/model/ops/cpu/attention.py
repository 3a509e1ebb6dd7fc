"""Causal attention on a CPU. As in FlashAttention, scores stay in the cache and are recomputed for gradients.

A task is one query head of one sequence. It takes a tile of queries at a time, and holds their scores
transposed, (S, tile), so that the softmax runs down the vector lanes.

Shapes: q and the output (B, H, T, D), k and v (B, K, S, D), the transposed mask (S, T).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from minigpt.model.ops.cpu.array import Array, Lanes, allocate_matrices, emit_lane_loop
from minigpt.model.ops.cpu.jit import Kernel
from minigpt.model.ops.cpu.pointwise import compute_dropout_scale, draw_dropout_seed
from minigpt.model.ops.cpu.simd import (
    LANES,
    Value,
    Variable,
    compute_exp,
    emit_loop,
    fill_vector,
    select_where,
    take_maximum,
    take_minimum,
)
from minigpt.model.ops.cpu.tiles import (
    compute_dot_product,
    copy_rows,
    get_operand_format,
    multiply_words,
    pack_columns,
    pack_rows,
)

_TILE = 2 * LANES
_TILE_LANES = (Lanes(0), Lanes(LANES))


@dataclass
class _Head:
    """What the forward and the backward kernel share."""

    task: Value
    queries: Array
    keys: Array
    size: int
    mask: Array | None
    dropout: Value | None
    seed: Array | None

    def __post_init__(self) -> None:
        self.dtype, self.word_dtype, self.word_size = get_operand_format(self.queries.dtype)
        self.word_count = self.count_words(self.size)
        self.query_count, self.key_count = self.queries.shape[2], self.keys.shape[2]

    def count_words(self, count: Any) -> Any:
        return (count + self.word_size - 1) // self.word_size

    def select_from(self, heads: Array) -> Array:
        """This task's matrix in an array of query heads or of key heads."""
        head_count = self.queries.shape[1]
        return heads[self.task // head_count, self.task % head_count * heads.shape[1] // head_count]

    def emit_tile_loop(self) -> Iterator[tuple[Value, Value, Value]]:
        """For each tile: its first query, its size, and the number of keys that are not in its future."""
        for start in emit_loop(0, self.query_count, _TILE):
            count = take_minimum(self.query_count - start, _TILE)
            yield start, count, self.key_count - self.query_count + start + count

    def multiply_by_tile(
        self, products: Array, rows: Array, row_count: Value, tile: Array, count: Value
    ) -> None:
        """products = rows · tileᵀ. Columns from `count` on are zero."""
        with allocate_matrices((self.word_dtype, self.word_count, _TILE)) as (words,):
            pack_columns(words, tile, count, self.size)
            for row, lanes, value in multiply_words(
                rows.view_as_words(), words, row_count, self.word_count, _TILE
            ):
                products[row, lanes] = select_where(lanes.indices < count, value, 0)

    def mask_scores(self, scores: Array, key: Value, start: Value, lanes: Lanes) -> Value:
        is_visible = lanes.indices >= key - (self.key_count - self.query_count + start)
        if self.mask is not None:
            is_visible &= self.mask[key, Lanes(start + lanes.start)]
        return select_where(is_visible, scores[key, lanes] * self.size**-0.5, -math.inf)

    def apply_dropout(self, x: Value, key: Value, start: Value, lanes: Lanes) -> Value:
        if self.dropout is None or self.seed is None:
            return x
        indices = lanes.indices + ((self.task * self.key_count + key) * self.query_count + start)
        return x * compute_dropout_scale(indices, self.seed[0], self.dropout)


@Kernel
def _attend_forward(
    task: Value, q: Array, k: Array, v: Array, y: Array, stats: Array, *options: Any, size: int
) -> None:
    """`stats` (B·H, 2, T) receives each query's largest score, and the reciprocal of its softmax's sum."""
    head = _Head(task, q, k, size, *options)
    q, k, v, y = map(head.select_from, (q, k, v, y))
    with allocate_matrices(
        (head.dtype, head.key_count, size + LANES),
        (head.word_dtype, head.key_count, size),
        (torch.float32, head.key_count, _TILE),
        (head.word_dtype, head.key_count, _TILE),
    ) as (keys, value_words, scores, weight_words):
        copy_rows(keys, k, head.key_count, size)
        pack_rows(value_words, v, head.key_count, size)
        for start, count, key_count in head.emit_tile_loop():
            head.multiply_by_tile(scores, keys, key_count, q.skip_rows(start), count)
            maxima = [Variable(fill_vector(-3e38)) for _ in _TILE_LANES]
            totals = [Variable(fill_vector(1e-30)) for _ in _TILE_LANES]
            for key in emit_loop(0, key_count):
                for lanes, maximum in zip(_TILE_LANES, maxima, strict=True):
                    scores[key, lanes] = score = head.mask_scores(scores, key, start, lanes)
                    maximum.assign_value(take_maximum(maximum, score))
            for key in emit_loop(0, key_count):
                for lanes, maximum, total in zip(_TILE_LANES, maxima, totals, strict=True):
                    weight = compute_exp(scores[key, lanes] - maximum)
                    total += weight
                    scores[key, lanes] = head.apply_dropout(weight, key, start, lanes)
            for lanes, maximum, total in zip(_TILE_LANES, maxima, totals, strict=True):
                stats[task, 0, Lanes(start + lanes.start)] = maximum
                stats[task, 1, Lanes(start + lanes.start)] = 1 / total
            pack_rows(weight_words, scores, key_count, _TILE)
            depth = head.count_words(key_count)
            for row, lanes, value in multiply_words(weight_words.transposed, value_words, count, depth, size):
                y[start + row, lanes] = value * stats[task, 1, start + row]


@Kernel
def _attend_backward(
    task: Value, q: Array, k: Array, v: Array, y: Array, stats: Array, *rest: Any, size: int
) -> None:
    """The gradients for k and v are written for each query head."""
    head = _Head(task, q, k, size, *rest[4:])
    q, k, v, y, grad, grad_q, grad_k, grad_v = map(head.select_from, (q, k, v, y, *rest[:4]))
    with (
        allocate_matrices(*[(head.dtype, head.key_count, size + LANES)] * 2) as (keys, values),
        allocate_matrices(*[(torch.float32, head.key_count, size)] * 2) as (key_sums, value_sums),
        allocate_matrices(*[(torch.float32, head.key_count, _TILE)] * 2) as (scores, grad_probs),
        allocate_matrices(*[(head.dtype, head.key_count, _TILE)] * 2) as (probs, grad_scores),
        allocate_matrices(
            (head.word_dtype, head.key_count, size),
            (head.word_dtype, head.key_count, _TILE),
            (head.word_dtype, _TILE, size),
            (torch.float32, 1, _TILE),
        ) as (key_words, grad_score_words, tile_words, mean_grads),
    ):
        copy_rows(keys, k, head.key_count, size)
        copy_rows(values, v, head.key_count, size)
        pack_rows(key_words, k, head.key_count, size)
        for key in emit_loop(0, head.key_count):
            for lanes in emit_lane_loop(size):
                key_sums[key, lanes] = value_sums[key, lanes] = fill_vector(0)
        for start, count, key_count in head.emit_tile_loop():
            head.multiply_by_tile(scores, keys, key_count, q.skip_rows(start), count)
            head.multiply_by_tile(grad_probs, values, key_count, grad.skip_rows(start), count)
            for row in emit_loop(0, _TILE):  # the softmax's gradient is relative to this mean
                query = start + take_minimum(row, count - 1)
                mean_grads[0, row] = compute_dot_product(grad[query], y[query], size)
            for lanes in _TILE_LANES:
                maximum, reciprocal = (stats[task, index, Lanes(start + lanes.start)] for index in (0, 1))
                reciprocal = select_where(lanes.indices < count, reciprocal, 0)
                for key in emit_loop(0, key_count):
                    prob = compute_exp(head.mask_scores(scores, key, start, lanes) - maximum) * reciprocal
                    probs[key, lanes] = dropped = head.apply_dropout(prob, key, start, lanes)
                    grad_score = (dropped * grad_probs[key, lanes] - prob * mean_grads[0, lanes]) * size**-0.5
                    grad_scores[key, lanes] = scores[key, lanes] = grad_score
            for sums, weights, tile in ((value_sums, probs, grad), (key_sums, grad_scores, q)):
                pack_rows(tile_words, tile.skip_rows(start), count, size)
                words, depth = weights.view_as_words(), head.count_words(count)
                for key, lanes, value in multiply_words(words, tile_words, key_count, depth, size):
                    sums[key, lanes] += value
            pack_rows(grad_score_words, scores, key_count, _TILE)
            depth = head.count_words(key_count)
            for row, lanes, value in multiply_words(
                grad_score_words.transposed, key_words, count, depth, size
            ):
                grad_q[start + row, lanes] = value
        for key in emit_loop(0, head.key_count):
            for lanes in emit_lane_loop(size):
                grad_k[key, lanes], grad_v[key, lanes] = key_sums[key, lanes], value_sums[key, lanes]


def _allocate_heads(q: Tensor, length: int) -> Tensor:
    """(B, H, length, D), stored in the order that the linear layers use, (B, length, H, D)."""
    return q.new_empty(len(q), length, q.size(1), q.size(3)).transpose(1, 2)


class AttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, dropout: float, mask: Tensor | None) -> Tensor:
        task_count, length = len(q) * q.size(1), q.size(2)
        padded_length = length + -length % _TILE
        if mask is not None:
            mask = torch.cat((mask.T, mask.new_zeros(k.size(2), padded_length - length)), dim=1)
        ctx.options = (mask, float(dropout), draw_dropout_seed()) if dropout else (mask, None, None)
        y, stats = _allocate_heads(q, length), torch.empty(task_count, 2, padded_length, dtype=torch.float32)
        _attend_forward(task_count, q, k, v, y, stats, *ctx.options, size=q.size(3))
        ctx.save_for_backward(q, k, v, y, stats)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        q, k, v, y, stats = ctx.saved_tensors
        grad_q, grad_k, grad_v = (_allocate_heads(q, x.size(2)) for x in (q, k, v))
        grad = grad if grad.stride(3) == 1 else grad.contiguous()
        _attend_backward(
            len(stats), q, k, v, y, stats, grad, grad_q, grad_k, grad_v, *ctx.options, size=q.size(3)
        )
        if k.size(1) < q.size(1):
            grad_k, grad_v = (
                reduce(torch.add, x.unflatten(1, (k.size(1), -1)).unbind(2)) for x in (grad_k, grad_v)
            )
        return grad_q, grad_k, grad_v, None, None
