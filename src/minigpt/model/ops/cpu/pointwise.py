"""Activations, dropout, norms and RoPE on a CPU. Each makes one pass over memory, and computes in fp32."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from minigpt.model.ops.cpu.array import Array, Lanes, emit_lane_loop
from minigpt.model.ops.cpu.jit import Kernel
from minigpt.model.ops.cpu.simd import (
    FLOAT,
    Value,
    Variable,
    compute_sigmoid,
    compute_sqrt,
    emit_loop,
    fill_vector,
    get_lane_indices,
    permute_lanes,
    reduce_lanes,
    select_where,
    take_minimum,
)

# The tanh form of GELU is x·sigmoid(A·x + B·x³).
_GELU_A = 2 * math.sqrt(2 / math.pi)
_GELU_B = 0.044715 * _GELU_A
_NORM_TASK_ROWS = 32


def _view_as_rows(x: Tensor) -> Tensor:
    return x.contiguous().view(-1, x.size(-1))


def _view_as_heads(x: Tensor) -> Tensor:
    """(tokens, heads, channels). Queries and keys are a slice of the heads, and are not copied."""
    x = x if x.stride(-1) == 1 else x.contiguous()
    return x.flatten(0, 1) if x.ndim == 4 else x.reshape(-1, 1, x.size(-1))


@Kernel
def _apply_activation(
    row: Value, x: Array, result: Array, grad: Array | None, *, width: int, is_gated: bool
) -> None:
    """SwiGLU or GELU. Given the output's gradient, `result` is the gradient for x."""
    for lanes in emit_lane_loop(width):
        gate, second_half = x[row, lanes], Lanes(width + lanes.start, lanes.size)
        if is_gated:
            sigmoid, slope, value = compute_sigmoid(gate), 1, x[row, second_half]
        else:
            sigmoid = compute_sigmoid(gate * (_GELU_A + _GELU_B * gate * gate))
            slope, value = _GELU_A + 3 * _GELU_B * gate * gate, 1
        if grad is None:
            result[row, lanes] = gate * sigmoid * value
            continue
        result[row, lanes] = grad[row, lanes] * value * sigmoid * (1 + gate * slope * (1 - sigmoid))
        if is_gated:
            result[row, second_half] = grad[row, lanes] * gate * sigmoid


class ActivationFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, is_gated: bool) -> Tensor:
        ctx.constants = {"width": x.size(-1) // (2 if is_gated else 1), "is_gated": is_gated}
        ctx.save_for_backward(rows := _view_as_rows(x))
        y = x.new_empty(*x.shape[:-1], ctx.constants["width"])
        _apply_activation(len(rows), rows, _view_as_rows(y), None, **ctx.constants)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad_x = torch.empty_like(rows := ctx.saved_tensors[0])
        _apply_activation(len(rows), rows, grad_x, _view_as_rows(grad), **ctx.constants)
        return grad_x.view(*grad.shape[:-1], -1), None


def draw_dropout_seed() -> Tensor:
    """A tensor, since a graph would keep the number that it captured."""
    return torch.randint(2**31, (1,))


def compute_dropout_scale(indices: Value, seed: Value, p: Value) -> Value:
    """0 with probability p, and else 1 / (1 - p). It hashes the index, so the backward pass needs no mask."""
    bits = indices
    for multiplier in (0x7FEB352D, 0x446CA68B, 0x2C1B3C6D):
        bits = (bits ^ (bits >> 15) ^ seed) * multiplier
    return select_where((bits >> 8).cast_to("sitofp", FLOAT) < p * 2**24, 0, 1 / (1 - p))


@Kernel
def _apply_dropout(row: Value, x: Array, y: Array, seed: Array, p: Value, *, width: int) -> None:
    for lanes in emit_lane_loop(width):
        y[row, lanes] = x[row, lanes] * compute_dropout_scale(lanes.indices + row * width, seed[0], p)


class DropoutFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float) -> Tensor:
        ctx.options = draw_dropout_seed(), float(p)
        return DropoutFunction.backward(ctx, x)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        rows, result = _view_as_rows(grad), grad.new_empty(grad.shape)
        _apply_dropout(len(rows), rows, _view_as_rows(result), *ctx.options, width=grad.size(-1))
        return result, None


def _emit_row_loop(task: Value, x: Array) -> Iterator[tuple[Value, Value]]:
    for token in emit_loop(task * _NORM_TASK_ROWS, take_minimum((task + 1) * _NORM_TASK_ROWS, x.shape[0])):
        for head in emit_loop(0, x.shape[1]):
            yield token, head


def _compute_mean(width: int, get_vector: Any) -> Value:
    total = Variable(fill_vector(0))
    for lanes in emit_lane_loop(width):
        total += lanes.fill_padding(get_vector(lanes), 0)
    return reduce_lanes(total) * (1 / width)


def _compute_moments(x: Array, eps: Value, width: int, is_centered: bool) -> tuple[Any, Value]:
    """The mean (zero in RMSNorm), and the reciprocal of the deviation from it."""
    mean = _compute_mean(width, x.__getitem__) if is_centered else 0
    return mean, 1 / compute_sqrt(
        _compute_mean(width, lambda lanes: (x[lanes] - mean) * (x[lanes] - mean)) + eps
    )


@Kernel
def _normalize_forward(
    task: Value,
    x: Array,
    weight: Array,
    bias: Array | None,
    y: Array,
    eps: Value,
    *,
    width: int,
    is_centered: bool,
) -> None:
    for row in _emit_row_loop(task, x):
        mean, scale = _compute_moments(x[row], eps, width, is_centered)
        for lanes in emit_lane_loop(width):
            scaled = (x[row][lanes] - mean) * scale * weight[lanes]
            y[row][lanes] = scaled if bias is None else scaled + bias[lanes]


@Kernel
def _normalize_backward(
    task: Value,
    x: Array,
    weight: Array,
    grad: Array,
    grad_x: Array,
    sums: Array,
    eps: Value,
    *,
    width: int,
    is_centered: bool,
) -> None:
    """`sums` (tasks, 2, C) receives this task's terms of the gradients for the weight and the bias."""
    for lanes in emit_lane_loop(width):
        sums[task, 0, lanes] = sums[task, 1, lanes] = fill_vector(0)
    for row in _emit_row_loop(task, x):
        mean, scale = _compute_moments(x[row], eps, width, is_centered)
        total, projection = Variable(fill_vector(0)), Variable(fill_vector(0))
        for lanes in emit_lane_loop(width):
            total += (weighted := grad[row][lanes] * weight[lanes])
            projection += weighted * (x[row][lanes] - mean)
        offset = reduce_lanes(total) * (1 / width) if is_centered else 0
        slope = reduce_lanes(projection) * (1 / width) * scale
        for lanes in emit_lane_loop(width):
            upstream, normalized = grad[row][lanes], (x[row][lanes] - mean) * scale
            grad_x[row][lanes] = (upstream * weight[lanes] - offset - normalized * slope) * scale
            sums[task, 0, lanes] += upstream * normalized
            if is_centered:
                sums[task, 1, lanes] += upstream


class NormFunction(torch.autograd.Function):
    """LayerNorm or RMSNorm, with a result of `dtype`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        is_centered: bool,
        dtype: torch.dtype,
    ) -> Tensor:
        rows, y = _view_as_heads(x), x.new_empty(x.shape, dtype=dtype)
        ctx.save_for_backward(rows, weight)
        ctx.eps, ctx.constants = float(eps), {"width": x.size(-1), "is_centered": is_centered}
        _normalize_forward(
            -(-len(rows) // _NORM_TASK_ROWS), rows, weight, bias, _view_as_heads(y), ctx.eps, **ctx.constants
        )
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        grad_x, sums = (
            rows.new_empty(rows.shape),
            weight.new_empty(-(-len(rows) // _NORM_TASK_ROWS), 2, len(weight)),
        )
        _normalize_backward(
            len(sums), rows, weight, _view_as_heads(grad), grad_x, sums, ctx.eps, **ctx.constants
        )
        grad_weight, grad_bias = sums.sum(0) if any(ctx.needs_input_grad[1:3]) else (None, None)
        return (
            grad_x.view(grad.shape),
            grad_weight,
            grad_bias if ctx.needs_input_grad[2] else None,
            None,
            None,
            None,
        )


@Kernel
def _rotate_pairs(token: Value, x: Array, y: Array, rotations: Array, sign: Value, *, width: int) -> None:
    """`rotations` (T, D) alternates the cosine and the sine of each pair's angle."""
    for lanes in emit_lane_loop(width):
        rotation = rotations[token % rotations.shape[0], lanes]
        cos, sin = permute_lanes(rotation, (~1).__and__), permute_lanes(rotation, (1).__or__) * sign
        sin = select_where((get_lane_indices() & 1) > 0, sin, -1 * sin)
        for head in emit_loop(0, x.shape[1]):
            pairs = x[token, head, lanes]
            y[token, head, lanes] = pairs * cos + permute_lanes(pairs, (1).__xor__) * sin


def _apply_rotations(x: Tensor, rotations: Tensor, sign: float) -> Tensor:
    rows, y = _view_as_heads(x), x.new_empty(x.shape)
    _rotate_pairs(len(rows), rows, _view_as_heads(y), rotations, sign, width=x.size(-1))
    return y


class RotaryFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, angles: Tensor) -> Tensor:
        ctx.rotations = torch.view_as_real(torch.complex(angles.cos(), angles.sin())).view(-1, x.size(-1))
        return _apply_rotations(x, ctx.rotations, 1.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _apply_rotations(grad, ctx.rotations, -1.0), None
