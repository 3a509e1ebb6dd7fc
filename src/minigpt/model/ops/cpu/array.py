"""A tensor inside a kernel: a pointer with a shape and strides. Floating-point elements load as fp32."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from minigpt.model.ops.cpu.simd import (
    FLOAT,
    INT16,
    INT32,
    INT64,
    LANES,
    Operand,
    Value,
    call_function,
    current_builder,
    emit_loop,
    get_lane_indices,
    round_to_bf16,
    select_where,
    to_node,
)

POINTER = ir.PointerType()
CACHE_LINE_BYTES = 64
_PREFETCH_BYTES = 4096
_ELEMENT_TYPES = {
    torch.float32: FLOAT,
    torch.bfloat16: INT16,
    torch.int64: INT64,
    torch.int32: INT32,
    torch.bool: ir.IntType(8),
}


class Lanes(NamedTuple):
    """An index that selects a vector: `size` consecutive elements, and zeros up to LANES."""

    start: Any
    size: int = LANES
    index_in_tile: int = 0

    @property
    def indices(self) -> Value:
        return get_lane_indices() + self.start

    def fill_padding(self, x: Value, padding: float) -> Value:
        return x if self.size == LANES else select_where(get_lane_indices() < self.size, x, padding)


def emit_lane_loop(width: int) -> Iterator[Lanes]:
    """Loop over `width` elements a vector at a time. The body is traced again for a partial last vector."""
    for tile in emit_tile_loop(width, 1):
        yield tile[0]


def emit_tile_loop(width: int, vector_count: int) -> Iterator[list[Lanes]]:
    """The same, `vector_count` vectors at a time."""
    step = vector_count * LANES
    if end := width - width % step:
        for start in emit_loop(0, end, step):
            yield [Lanes(start + offset, LANES, offset // LANES) for offset in range(0, step, LANES)]
    if end < width:
        yield [
            Lanes(offset, min(LANES, width - offset), (offset - end) // LANES)
            for offset in range(end, width, LANES)
        ]


@dataclass(frozen=True)
class Array:
    """Fewer indices than dimensions give a view. Indices are not checked."""

    pointer: Any
    dtype: torch.dtype
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    is_streamed: bool = False
    """Whether each vector access prefetches further on. The CPU's own prefetcher stops at every page."""

    @property
    def transposed(self) -> "Array":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def skip_rows(self, count: Operand) -> "Array":
        return replace(self, pointer=self._compute_address((count,)))

    def view_as_words(self) -> "Array":
        """32-bit elements: fp32 as it is, and bf16 as int32 pairs along the last dimension."""
        if self.dtype == torch.float32:
            return self
        return replace(self, dtype=torch.int32, strides=(*(stride // 2 for stride in self.strides[:-1]), 1))

    def __getitem__(self, key: Any) -> Any:
        indices = key if type(key) is tuple else (key,)
        address, element_type = self._compute_address(indices), _ELEMENT_TYPES[self.dtype]
        if len(indices) < len(self.strides):
            return replace(
                self, pointer=address, shape=self.shape[len(indices) :], strides=self.strides[len(indices) :]
            )
        builder, last = current_builder.get(), indices[-1]
        self._prefetch_ahead(address, last)
        if not isinstance(last, Lanes):
            value = Value(builder.load(address, typ=element_type))
        elif last.size == LANES:
            value = Value(builder.load(address, typ=ir.VectorType(element_type, LANES), align=1))
        else:
            partial = builder.load(address, typ=ir.VectorType(element_type, last.size), align=1)
            value = Value(_resize_vector(partial, LANES))
        if self.dtype == torch.bfloat16:
            return (value.cast_to("zext", INT32) << 16).cast_to("bitcast", FLOAT)
        return value > 0 if self.dtype == torch.bool else value

    def __setitem__(self, key: Any, value: Value) -> None:
        indices = key if type(key) is tuple else (key,)
        node = (round_to_bf16(value) if self.dtype == torch.bfloat16 else value).node
        if isinstance(last := indices[-1], Lanes) and last.size < LANES:
            node = _resize_vector(node, last.size)
        current_builder.get().store(node, address := self._compute_address(indices), align=1)
        self._prefetch_ahead(address, last)

    def prefetch_element(self, indices: tuple[Any, ...]) -> None:
        """Start loading its cache line into L2. An index out of bounds is harmless."""
        _emit_prefetch(self._compute_address(indices))

    def _prefetch_ahead(self, address: Any, index: Any) -> None:
        if self.is_streamed and isinstance(index, Lanes):
            _emit_prefetch(
                current_builder.get().gep(address, [INT64(_PREFETCH_BYTES)], source_etype=ir.IntType(8))
            )

    def _compute_address(self, indices: tuple[Any, ...]) -> Any:
        address, element_type = self.pointer, _ELEMENT_TYPES[self.dtype]
        for index, stride in zip(indices, self.strides, strict=False):
            offset = to_node((index.start if isinstance(index, Lanes) else index) * stride)
            address = current_builder.get().gep(address, [offset], source_etype=element_type)
        return address


def _emit_prefetch(address: Any) -> None:
    call_function("llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(2), INT32(1))


def _resize_vector(node: Any, size: int) -> Any:
    sources = ir.VectorType(INT32, size)([INT32(min(lane, node.type.count)) for lane in range(size)])
    return current_builder.get().shuffle_vector(node, node.type(None), sources)


@contextmanager
def allocate_matrices(*layouts: tuple[torch.dtype, Any, int]) -> Iterator[list[Array]]:
    """Uninitialized scratch matrices, one for each (dtype, row count, width)."""
    builder, blocks, matrices = current_builder.get(), [], []
    for dtype, row_count, width in layouts:
        # With an odd number of cache lines per row, a column does not fall into a single cache set.
        row_bytes = (-(-width * dtype.itemsize // CACHE_LINE_BYTES) | 1) * CACHE_LINE_BYTES
        blocks.append(call_function("malloc", POINTER, to_node(row_count * row_bytes + CACHE_LINE_BYTES)))
        padding = (0 - Value(builder.ptrtoint(blocks[-1], INT64))) & (CACHE_LINE_BYTES - 1)
        pointer = builder.gep(blocks[-1], [padding.node], source_etype=ir.IntType(8))
        matrices.append(Array(pointer, dtype, (row_count, width), (row_bytes // dtype.itemsize, 1)))
    yield matrices
    for block in blocks:
        call_function("free", ir.VoidType(), block)
