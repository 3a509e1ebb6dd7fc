"""Activations, dropout and norms."""

__lazy_modules__ = ["minigpt.model.ops.cpu.pointwise"]

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minigpt.model.ops.cpu.pointwise import ActivationFunction, DropoutFunction, NormFunction
from minigpt.model.ops.linear import get_matmul_dtype, has_cpu_kernel


def apply_gelu(x: Tensor) -> Tensor:
    """GELU in its tanh form."""
    return ActivationFunction.apply(x, False) if has_cpu_kernel(x) else F.gelu(x, approximate="tanh")


def apply_swiglu(x: Tensor) -> Tensor:
    """The first half of the channels, through SiLU, gates the second."""
    if has_cpu_kernel(x) and x.size(-1) % 2 == 0:
        return ActivationFunction.apply(x, True)
    gate, value = x.chunk(2, dim=-1)
    return F.silu(gate) * value


def apply_dropout(x: Tensor, p: float) -> Tensor:
    """Zero each element with probability p, and scale up the others to keep the mean."""
    if p == 0:
        return x
    return DropoutFunction.apply(x, p) if has_cpu_kernel(x) else F.dropout(x, p)


def _has_norm_kernel(x: Tensor, norm: nn.RMSNorm | nn.LayerNorm) -> bool:
    is_plain = norm.eps is not None and norm.weight is not None and norm.weight.shape == x.shape[-1:]
    return is_plain and has_cpu_kernel(x) and norm.weight.dtype == torch.float32


def _cast_to_weight(x: Tensor, weight: Tensor | None) -> Tensor:
    return x if weight is None else x.to(weight.dtype)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if _has_norm_kernel(x, self):
            return NormFunction.apply(x, self.weight, None, self.eps, False, get_matmul_dtype(x))
        return super().forward(_cast_to_weight(x, self.weight))


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        if _has_norm_kernel(x, self):
            return NormFunction.apply(x, self.weight, self.bias, self.eps, True, get_matmul_dtype(x))
        return super().forward(_cast_to_weight(x, self.weight))
