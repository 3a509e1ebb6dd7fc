"""Linear layers for inference, with weight-only quantization: activations and accumulation stay fp32.

Decoding a token on a CPU reads every weight once and is limited by memory bandwidth, so the time is
proportional to the size of the weights in bytes.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from minigpt.model.ops.cpu import onednn

type Vector = NDArray[np.float32]

# Given packed weights, torch looks for a `__torch_function__` by raising an exception, at 15 µs per matmul.
DisableTorchFunction = torch._C.DisableTorchFunction


class DenseLinear(nn.Module):
    """The fallback for any device: a matmul in `dtype`, with an fp32 result."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        # Like the packed layers it has no `weight` or `bias`, so it can represent them in a probe.
        self.matrix, self.offset = weight.to(dtype), None if bias is None else bias.to(dtype)
        is_large = weight.numel() >= 2**18  # a call to oneDNN takes longer than a small matmul
        self.can_pack = is_large and weight.is_cpu and dtype != torch.float16 and onednn.is_faster_than_mkl()

    def forward(self, x: Tensor) -> Tensor:
        # Packing copies the weights, which pays off for a batch of sequences but not for a single one.
        if self.can_pack and x.ndim == 3 and len(x) >= 4:
            self.matrix, self.can_pack = onednn.pack_weight(self.matrix), False
        apply_linear = onednn.apply_packed_linear if self.matrix.is_mkldnn else F.linear
        return apply_linear(x.to(self.matrix.dtype), self.matrix, self.offset).float()

    def forward_vector(self, x: Vector) -> Vector:
        """The layer applied to one token on the CPU."""
        return self.forward(torch.from_numpy(x)).numpy()


def _get_operator(name: str) -> Callable[..., Tensor]:
    """One of torch's quantized operators, without its Python wrapper, which costs as much as a matmul."""
    operator = getattr(torch.ops.quantized, name).default
    return getattr(operator, "_op", operator)


class Fp16Linear(nn.Module):
    """fp16 weights, which fbgemm converts to fp32 as it reads them. It needs AVX2, not fp16 arithmetic."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed = torch.ops.quantized.linear_prepack_fp16(weight.contiguous(), bias)
        self.kernel = _get_operator("linear_dynamic_fp16")
        self.row = torch.empty(1, weight.size(1))
        self.input = self.row.numpy()

    def forward(self, x: Tensor) -> Tensor:
        return self.kernel(x, self.packed)

    def forward_vector(self, x: Vector) -> Vector:
        self.input[...] = x
        return self.kernel(self.row, self.packed).numpy().ravel()


class Int8Linear(nn.Module):
    """int8 weights for one token at a time, and the same rounded weights in `batch_layer` for many.

    `x @ W.T` is the sum of W's columns, each times one entry of x. That is also what a weighted
    embedding bag computes, and torch has a fast one for 8-bit tables that leaves x unrounded.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        (output_count, input_count), group_size = weight.shape, _choose_group_size(weight)
        table = _quantize_columns(weight, group_size)
        self.batch_layer = (Fp16Linear if is_kernel_supported(Fp16Linear) else DenseLinear)(
            _dequantize_columns(table, output_count), bias
        )
        if bias is not None:  # two more columns, with inputs of 1: the bias and its quantization residual
            quantized_bias = _quantize_columns(bias[:, None], group_size)
            residual = _quantize_columns(
                bias[:, None] - _dequantize_columns(quantized_bias, output_count), group_size
            )
            table = torch.cat((table, quantized_bias, residual), dim=1)
        groups, length = table.shape[:2]
        self.unpadded = slice(output_count) if output_count % group_size else None
        rows = torch.arange(groups * length, dtype=torch.int32)
        bags, factors = rows[::length].contiguous(), torch.ones(len(rows))
        self.input = factors.numpy().reshape(groups, length)[
            :, :input_count
        ]  # x, once for each group of outputs
        bag = _get_operator("embedding_bag_byte_rowwise_offsets")
        self.kernel = functools.partial(bag, table.flatten(0, 1), rows, bags, False, 0, False, factors)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.batch_layer(x)
        return y

    def forward_vector(self, x: Vector) -> Vector:
        self.input[...] = x
        y: Vector = self.kernel().numpy().ravel()
        return y[self.unpadded] if self.unpadded else y


def _choose_group_size(weight: Tensor) -> int:
    """The outputs per embedding bag. In a bag, each input's weights share a scale and an offset.

    Bags are distributed over threads, but waking a thread takes as long as a small layer's matmul.
    """
    output_count = len(weight)
    if weight.numel() <= 2**18 and output_count <= 1024:
        return output_count
    return 256 if output_count > 4096 else 128


def _quantize_columns(weight: Tensor, group_size: int) -> Tensor:
    """The columns of `weight` in groups of `group_size` rows: (groups, columns, bytes per group)."""
    blocks = F.pad(weight, (0, 0, 0, -len(weight) % group_size)).unflatten(0, (-1, group_size)).mT
    table: Tensor = torch.ops.quantized.embedding_bag_byte_prepack(blocks.flatten(0, 1).contiguous())
    return table.unflatten(0, blocks.shape[:2])


def _dequantize_columns(table: Tensor, output_count: int) -> Tensor:
    blocks: Tensor = torch.ops.quantized.embedding_bag_byte_unpack(table.flatten(0, 1))
    return blocks.unflatten(0, table.shape[:2]).mT.flatten(0, 1)[:output_count]


def round_to_int8(weight: Tensor) -> Tensor:
    """The fp32 values that `Int8Linear` computes with."""
    return _dequantize_columns(_quantize_columns(weight, _choose_group_size(weight)), len(weight))


@functools.cache
def is_kernel_supported(layer: type[Fp16Linear | Int8Linear]) -> bool:
    """Whether this torch and CPU have the layer's private operators, and they give a correct result."""
    weight, x = torch.linspace(-1, 1, 256).view(16, 16), torch.linspace(0, 1, 16)
    try:
        return np.allclose(
            layer(weight, None).forward_vector(x.numpy()), (weight * x).sum(1).numpy(), atol=0.05
        )
    except (RuntimeError, AttributeError, TypeError):
        return False
