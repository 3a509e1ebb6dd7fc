"""Causal attention and rotary position embedding (RoPE)."""

__lazy_modules__ = ["minigpt.model.ops.cpu.attention", "minigpt.model.ops.cpu.pointwise"]

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from minigpt.model.ops.cpu.attention import AttentionFunction
from minigpt.model.ops.cpu.pointwise import RotaryFunction
from minigpt.model.ops.linear import get_matmul_dtype, has_cpu_kernel

_BACKENDS_WITHOUT_PLANS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0, mask: Tensor | None = None
) -> Tensor:
    """softmax(q·kᵀ / √D)·v, where no query attends to a later key.

    q is (B, H, T, D) and covers the last T of the S positions in k and v, which are (B, K, S, D).
    `mask`, (T, S) or (B, 1, T, S), is True where a query may attend to a key, and must itself be causal.
    """
    query_length, key_length = q.size(2), k.size(2)
    group_size = q.size(1) // k.size(1)
    if query_length > 1 and has_cpu_kernel(q) and _has_kernel_layout(q, k, v, mask):
        return AttentionFunction.apply(*(x.to(get_matmul_dtype(v)) for x in (q, k, v)), dropout, mask)
    if query_length == 1 < group_size:  # in decoding, the heads that share a key head are its queries
        grouped = q.reshape(len(q), k.size(1), group_size, -1)
        return _run_fused_kernel(grouped, k, v, mask, dropout, is_causal=False).reshape(q.shape)
    if mask is None and 1 < query_length < key_length:
        mask = torch.ones(query_length, key_length, dtype=torch.bool, device=q.device).tril(
            key_length - query_length
        )
    is_causal = mask is None and query_length == key_length
    if mask is not None and q.is_cuda and group_size > 1:  # no fused CUDA kernel has both a mask and groups
        k, v = k.repeat_interleave(group_size, dim=1), v.repeat_interleave(group_size, dim=1)
    return _run_fused_kernel(q, k, v, mask, dropout, is_causal=is_causal)


def _has_kernel_layout(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """The CPU kernel does not broadcast."""
    (row_count, head_count, length, size), (_, kv_head_count, key_length, _) = q.shape, k.shape
    return (
        k.shape == v.shape == (row_count, kv_head_count, key_length, size)
        and head_count % kv_head_count == 0
        and length <= key_length
        and q.stride(3) == k.stride(3) == v.stride(3) == 1
        and (mask is None or (mask.shape == (length, key_length) and mask.dtype == torch.bool))
    )


def _run_fused_kernel(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, *, is_causal: bool
) -> Tensor:
    """cuDNN builds a plan for each new shape, so only compiled code, whose shapes are fixed, may use it."""
    is_eager_cuda = q.is_cuda and not torch.compiler.is_compiling()
    with sdpa_kernel(_BACKENDS_WITHOUT_PLANS) if is_eager_cuda else nullcontext():
        return F.scaled_dot_product_attention(
            q, k, v, mask, dropout, is_causal=is_causal, enable_gqa=k.size(1) < q.size(1)
        )


def apply_rotary_embedding(x: Tensor, angles: Tensor) -> Tensor:
    """Rotate each pair of adjacent channels of x (B, T, H, D) by its angle (T, 1, D/2)."""
    has_layout = x.ndim == 4 and angles.shape == (x.size(1), 1, x.size(3) / 2) and not angles.requires_grad
    if has_layout and has_cpu_kernel(x):
        return RotaryFunction.apply(x, angles)
    pairs = x.to(angles.dtype).unflatten(-1, (-1, 2))
    cos, sin = angles.cos(), angles.sin()
    if not (x.is_mps or torch.compiler.is_compiling()):  # one complex multiply replaces six passes
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * torch.complex(cos, sin))
    else:
        a, b = pairs.unbind(-1)
        rotated = torch.stack((a * cos - b * sin, a * sin + b * cos), dim=-1)
    return rotated.flatten(-2).type_as(x)
