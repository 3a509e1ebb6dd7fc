"""Matrix multiplication inside a kernel, one tile of accumulator registers at a time.

Its operands are 32-bit words. A word is one fp32 number or, on a CPU with a bf16 dot-product instruction,
two bf16 numbers that are adjacent in the dimension that is summed over.
"""

from collections.abc import Iterator
from typing import Any

import torch

from minigpt.model.ops.cpu.array import Array, Lanes, allocate_matrices, emit_lane_loop, emit_tile_loop
from minigpt.model.ops.cpu.simd import (
    HAS_BF16_DOT,
    INT32,
    LANES,
    Operand,
    Value,
    Variable,
    add_products,
    emit_if,
    emit_loop,
    fill_vector,
    reduce_lanes,
    round_to_bf16,
    select_where,
    take_minimum,
)

_HAS_32_REGISTERS = LANES != 8  # AVX-512 and NEON have 32 vector registers, and AVX2 has 16


def get_operand_format(dtype: torch.dtype) -> tuple[torch.dtype, torch.dtype, int]:
    """For matrices of `dtype`: the dtype of the multiplication, that of a word, and numbers per word."""
    is_paired = HAS_BF16_DOT and dtype == torch.bfloat16
    return (torch.bfloat16, torch.int32, 2) if is_paired else (torch.float32, torch.float32, 1)


def multiply_words(
    a: Array, b: Array, row_count: Any, depth: Operand, width: int
) -> Iterator[tuple[Value, Lanes, Value]]:
    """Loop over the vectors of `a` (row_count, depth) times `b` (depth, width): row, lanes and value."""
    for tile in emit_tile_loop(width, 4 if _HAS_32_REGISTERS else 3):
        height = 8 if _HAS_32_REGISTERS and len(tile) <= 2 else 4
        for start in emit_loop(0, row_count, height):
            a_rows = [a[take_minimum(start + offset, row_count - 1)] for offset in range(height)]
            totals = [[Variable(fill_vector(0)) for _ in tile] for _ in a_rows]
            for index in emit_loop(0, depth):
                b_vectors = [b[index, lanes] for lanes in tile]
                for a_row, row_totals in zip(a_rows, totals, strict=True):
                    a_word = a_row[index]
                    for total, b_vector in zip(row_totals, b_vectors, strict=True):
                        total.assign_value(add_products(total, a_word, b_vector))
            for offset, row_totals in enumerate(totals):
                with emit_if((row := start + offset) < row_count):
                    for lanes, total in zip(tile, row_totals, strict=True):
                        yield row, lanes, Value(total.node)


def compute_dot_product(a: Array, b: Array, width: int) -> Value:
    total = Variable(fill_vector(0))
    for lanes in emit_lane_loop(width):
        total += a[lanes] * b[lanes]
    return reduce_lanes(total)


def combine_into_words(vectors: list[Value]) -> Value:
    """One fp32 vector as it is, or two interleaved as bf16."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = (round_to_bf16(vector).cast_to("zext", INT32) for vector in vectors)
    return low | (high << 16)


def pack_rows(words: Array, source: Array, row_count: Value, width: int) -> None:
    """Make words of a matrix whose rows are summed over."""
    step = 2 if words.dtype == torch.int32 else 1
    for row in emit_loop(0, row_count, step):
        for lanes in emit_lane_loop(width):
            vectors = [source[row, lanes]]
            if step == 2:  # an odd last row is paired with zeros
                second = source[take_minimum(row + 1, row_count - 1), lanes]
                vectors.append(select_where(row + 1 < row_count, second, 0))
            words[row // step, lanes] = combine_into_words(vectors)


def copy_rows(destination: Array, source: Array, row_count: Operand, width: int) -> None:
    """Convert to the dtype of `destination`, whose rows are filled with zeros up to a whole vector."""
    for row in emit_loop(0, row_count):
        for lanes in emit_lane_loop(width):
            destination[row, Lanes(lanes.start)] = source[row, lanes]


def pack_columns(words: Array, source: Array, row_count: Operand, width: int) -> None:
    """Make transposed words, (depth, row_count), of a matrix whose `width` columns are summed over."""
    dtype, depth = (torch.bfloat16, -(-width // 2)) if words.dtype == torch.int32 else (torch.float32, width)
    with allocate_matrices((dtype, row_count, width + LANES)) as (converted,):
        copy_rows(converted, source, row_count, width)
        source_words = converted.view_as_words()
        for row in emit_loop(0, row_count):
            for start in emit_loop(0, depth - depth % 8, 8):
                for index in range(8):
                    words[start + index, row] = source_words[row, start + index]
            for index in range(depth - depth % 8, depth):
                words[index, row] = source_words[row, index]
