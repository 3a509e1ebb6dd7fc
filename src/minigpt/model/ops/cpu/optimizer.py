"""The optimizers on a CPU. A task is one row of a weight matrix, or one matrix to orthogonalize."""

import math

from minigpt.model.ops.cpu.array import Array, allocate_matrices, emit_lane_loop
from minigpt.model.ops.cpu.jit import Kernel
from minigpt.model.ops.cpu.simd import (
    FLOAT,
    Value,
    Variable,
    compute_exp,
    compute_sqrt,
    emit_if,
    emit_loop,
    fill_vector,
    reduce_lanes,
    select_where,
)
from minigpt.model.ops.cpu.tiles import (
    compute_dot_product,
    copy_rows,
    get_operand_format,
    multiply_words,
    pack_rows,
)


@Kernel
def update_rmsprop_rows(
    task: Value,
    rows: Array,
    grads: Array,
    table: Array,
    mean_squares: Array,
    last_steps: Array,
    step: Value,
    step_size: Value,
    log_decay: Value,
    *,
    beta: float,
    eps: float,
    width: int,
) -> None:
    """The update of `SparseRMSProp` for `rows[task]`, whose gradient is `grads[task]`."""
    square = compute_dot_product(grads[task], grads[task], width) * (1 / width)
    with emit_if(square > 0):
        row = rows[task]
        gap = (step - last_steps[row]).cast_to("sitofp", FLOAT)
        last_steps[row] = step
        mean_squares[row] = mean = mean_squares[row] * compute_exp(gap * math.log(beta)) + square * (1 - beta)
        decay_factor, scale = compute_exp(gap * log_decay), step_size / compute_sqrt(mean + eps)
        for lanes in emit_lane_loop(width):
            table[row, lanes] = table[row, lanes] * decay_factor - grads[task, lanes] * scale


@Kernel
def apply_nesterov_momentum(
    row: Value, grad: Array, buffer: Array, direction: Array, momentum: Value, *, width: int
) -> None:
    for lanes in emit_lane_loop(width):
        buffer[row, lanes] = mean = grad[row, lanes] + (buffer[row, lanes] - grad[row, lanes]) * momentum
        direction[row, lanes] = grad[row, lanes] + (mean - grad[row, lanes]) * momentum


@Kernel
def apply_update(row: Value, weight: Array, update: Array, lr: Value, decay: Value, *, width: int) -> None:
    for lanes in emit_lane_loop(width):
        weight[row, lanes] = weight[row, lanes] * decay - update[row, lanes] * lr


@Kernel
def iterate_newton_schulz(
    task: Value,
    matrices: Array,
    iteration_count: Value,
    eps: Value,
    *,
    coefficients: tuple[float, ...],
    width: int,
) -> None:
    """`muon.orthogonalize_matrices` in place, for tall matrices of an even width that fit in the cache."""
    x, (a, b, c), row_count = matrices[task], coefficients, matrices.shape[1]
    dtype, word_dtype, word_size = get_operand_format(x.dtype)
    layouts = (dtype, row_count, width), (word_dtype, row_count, width), *[(dtype, width, width)] * 2
    with allocate_matrices(*layouts) as (previous, words, gram, polynomial):
        for iteration in emit_loop(0, iteration_count):
            copy_rows(previous, x, row_count, width)
            pack_rows(words, x, row_count, width)
            squares, depth = Variable(fill_vector(0)), (row_count + word_size - 1) // word_size
            for row, lanes, value in multiply_words(words.transposed, words, width, depth, width):
                gram[row, lanes] = value
                squares += value * value
            scale = select_where(iteration < 1, 1 / (compute_sqrt(reduce_lanes(squares)) + eps), 1)
            pack_rows(words, gram, matrices.shape[2], width)
            for row, lanes, value in multiply_words(
                gram.view_as_words(), words, width, width // word_size, width
            ):
                diagonal = select_where((lanes.indices ^ row) > 0, fill_vector(0), a)
                terms = diagonal + (gram[row, lanes] * b + value * scale * c) * scale
                polynomial[row, lanes] = terms * compute_sqrt(scale)
            pack_rows(words, polynomial, matrices.shape[2], width)
            for row, lanes, value in multiply_words(
                previous.view_as_words(), words, row_count, width // word_size, width
            ):
                x[row, lanes] = value
