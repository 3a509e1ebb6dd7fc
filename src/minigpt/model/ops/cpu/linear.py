"""The matmuls of a narrow linear layer on a CPU, where a step's activations are larger than the cache.

There the BLAS libraries wait for memory about half of the time. These kernels prefetch the next block of rows
while they multiply, read the output's gradient once for both products, and cast the weight as they pack it.

Shapes: x (N, depth), weight (width, depth), and the output or its gradient (N, width). A task is one thread's
share of the N rows.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from minigpt.model.ops.cpu.array import Array, Lanes, allocate_matrices, emit_lane_loop
from minigpt.model.ops.cpu.jit import Kernel
from minigpt.model.ops.cpu.simd import LANES, Value, emit_loop, fill_vector, take_minimum
from minigpt.model.ops.cpu.tiles import (
    get_operand_format,
    multiply_words,
    pack_columns,
    pack_rows,
)

_BLOCK_ROWS = 128


def _emit_block_loop(task: Value, task_count: Value, row_count: Value) -> Iterator[tuple[Value, Value]]:
    """Loop over a task's share of the rows: the start and the size of each block."""
    end = (task + 1) * row_count // task_count
    for start in emit_loop(task * row_count // task_count, end, _BLOCK_ROWS):
        yield start, take_minimum(end - start, _BLOCK_ROWS)


def _prefetch_next_block(
    matrix: Array, start: Value, row: Value, lanes: Lanes, row_size: int, size: int
) -> None:
    """Called for each vector of a product with `row_size` columns, it covers up to `size` elements."""
    if lanes.index_in_tile * LANES * matrix.dtype.itemsize % 64 == 0:
        matrix.prefetch_element((start + _BLOCK_ROWS, take_minimum(row * row_size + lanes.start, size)))


@Kernel
def _project_forward(
    task: Value,
    task_count: Value,
    x: Array,
    weight: Array,
    bias: Array | None,
    y: Array,
    *,
    depth: int,
    width: int,
) -> None:
    _, word_dtype, word_size = get_operand_format(x.dtype)
    word_count = depth // word_size
    with allocate_matrices((word_dtype, word_count, width)) as (words,):
        pack_columns(words, weight, width, depth)
        for start, row_count in _emit_block_loop(task, task_count, x.shape[0]):
            block = x.skip_rows(start).view_as_words()
            for row, lanes, value in multiply_words(block, words, row_count, word_count, width):
                y[start + row, lanes] = value if bias is None else value + bias[lanes]
                _prefetch_next_block(y, start, row, lanes, width, _BLOCK_ROWS * width)
                _prefetch_next_block(x, start, row, lanes, max(width, depth), _BLOCK_ROWS * depth)


@Kernel
def _project_backward(
    task: Value, x: Array, weight: Array, grad: Array, grad_x: Array, sums: Array, *, depth: int, width: int
) -> None:
    """`sums` (tasks, width, depth) receives each task's term of the weight's gradient."""
    _, word_dtype, word_size = get_operand_format(x.dtype)
    for row in emit_loop(0, width):
        for lanes in emit_lane_loop(depth):
            sums[task, row, lanes] = fill_vector(0)
    layouts = [(word_dtype, _BLOCK_ROWS // word_size, size) for size in (width, depth)]
    with allocate_matrices(*layouts, (word_dtype, width // word_size, depth)) as (grad_words, x_words, words):
        pack_rows(words, weight, weight.shape[0], depth)
        for start, row_count in _emit_block_loop(task, sums.shape[0], x.shape[0]):
            block = grad.skip_rows(start)
            pack_rows(grad_words, block, row_count, width)
            pack_rows(x_words, x.skip_rows(start), row_count, depth)
            products = multiply_words(block.view_as_words(), words, row_count, width // word_size, depth)
            for row, lanes, value in products:
                grad_x[start + row, lanes] = value
                for matrix in (x, grad_x):
                    _prefetch_next_block(matrix, start, row, lanes, depth, _BLOCK_ROWS * depth)
            word_count = (row_count + word_size - 1) // word_size
            for row, lanes, value in multiply_words(grad_words.transposed, x_words, width, word_count, depth):
                sums[task, row, lanes] += value
                _prefetch_next_block(grad, start, row, lanes, depth, _BLOCK_ROWS * width)


def compute_output(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y, task_count = x.new_empty(len(x), len(weight)), torch.get_num_threads()
    _project_forward(
        task_count, task_count, x.contiguous(), weight, bias, y, depth=x.size(1), width=len(weight)
    )
    return y


def compute_gradients(x: Tensor, weight: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    grad_x, sums = (
        x.new_empty(x.shape),
        x.new_empty(torch.get_num_threads(), *weight.shape, dtype=torch.float32),
    )
    x, grad = x.contiguous(), grad.contiguous()
    _project_backward(len(sums), x, weight, grad, grad_x, sums, depth=x.size(1), width=len(weight))
    return grad_x, sums.sum(0)
