"""fp32 matrix multiplication through oneDNN, for the CPUs on which it is faster than MKL."""

import functools

import torch
from torch import Tensor


@functools.cache
def is_faster_than_mkl() -> bool:
    """MKL, torch's fp32 default, leaves AVX-512 unused on AMD processors. oneDNN uses it."""
    features = torch.cpu.get_capabilities()
    is_amd_with_avx512 = features.get("sse4a", False) and features.get("avx512_f", False)
    return bool(is_amd_with_avx512) and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")


def pack_weight(weight: Tensor) -> Tensor:
    """A copy in oneDNN's blocked layout, to which `matmul` converts its operand in every call."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 64)


def apply_packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
