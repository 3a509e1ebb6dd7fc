"""Matrix multiplication, through the fastest library for this CPU."""

__lazy_modules__ = ["minigpt.model.ops.cpu.linear"]

import functools
from typing import Any

import torch
from torch import Tensor, nn

from minigpt.model.ops.cpu import onednn
from minigpt.model.ops.cpu.linear import compute_gradients, compute_output

MIN_KERNEL_ELEMENTS = 2**12
_MAX_NARROW_WEIGHTS = 2**18  # packed, they fit in a core's L2 cache
MIN_THREAD_ROWS = 256  # each thread packs the whole weight
_KERNEL_DTYPES = (torch.float32, torch.bfloat16)


def is_eager_cpu(x: Tensor) -> bool:
    """Whether `cpu/` applies. Elsewhere, torch.compile or a fused CUDA kernel is faster."""
    return x.is_cpu and not torch.compiler.is_compiling()


def has_cpu_kernel(x: Tensor) -> bool:
    """Whether to use a compiled kernel of `cpu/`. For a small tensor, torch's own is as fast."""
    # The threshold is higher in sampling, which would wait for LLVM to load and gains only on a long prompt.
    return (
        is_eager_cpu(x)
        and x.numel() >= MIN_KERNEL_ELEMENTS * (16 if torch.is_inference_mode_enabled() else 1)
        and x.dtype in _KERNEL_DTYPES
        and get_matmul_dtype(x) in _KERNEL_DTYPES
    )


def get_matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype that autocast would multiply `x` in."""
    device_type = x.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else x.dtype


def _should_use_onednn(x: Tensor) -> bool:
    return is_eager_cpu(x) and onednn.is_faster_than_mkl() and get_matmul_dtype(x) == torch.float32


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for two matrices, where no gradient is needed."""
    if _should_use_onednn(a):
        return onednn.matmul(a, b)
    return a @ b


@functools.cache
def _get_matmul_kernel_dtypes() -> tuple[torch.dtype, ...]:
    """The matmuls of `cpu/` are tuned for AVX-512. A matrix unit such as AMX is faster."""
    features = torch.cpu.get_capabilities()
    if not features.get("avx512_f"):
        return ()
    return (
        _KERNEL_DTYPES if features.get("avx512_bf16") and not features.get("amx_bf16") else (torch.float32,)
    )


def has_matmul_kernel(x: Tensor, min_thread_rows: int) -> bool:
    """Whether a kernel of `cpu/` should multiply `x`, given the rows that it needs for each thread."""
    return (
        has_cpu_kernel(x)
        and get_matmul_dtype(x) in _get_matmul_kernel_dtypes()
        and x.numel() >= min_thread_rows * torch.get_num_threads() * x.size(-1)
        and x.size(-1) % 2 == 0
    )


def _is_narrow(x: Tensor, weight: Tensor) -> bool:
    is_weight_suitable = (
        weight.numel() <= _MAX_NARROW_WEIGHTS and len(weight) % 2 == 0 and weight.is_contiguous()
    )
    return is_weight_suitable and weight.size(1) == x.size(-1) and has_matmul_kernel(x, MIN_THREAD_ROWS)


def project_rows(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` for a matrix x, in its dtype, where no gradient is needed."""
    if _is_narrow(x, weight):
        return compute_output(x, weight, bias)
    y = matmul(x, weight.to(x.dtype).T)
    return y if bias is None else y.add_(bias)


def backpropagate_rows(x: Tensor, weight: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `project_rows` for x and `weight`, from that for its result."""
    if _is_narrow(x, weight):
        return compute_gradients(x, weight, grad)
    return matmul(grad, weight.to(x.dtype)), matmul(grad.T, x)


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return project_rows(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        return *backpropagate_rows(x, weight, grad), grad.sum(0) if ctx.needs_input_grad[2] else None


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        # For a few rows, as in sampling, memory bandwidth is the limit in either library.
        if _is_narrow(x, self.weight) or (_should_use_onednn(x) and x.numel() >= 64 * self.in_features):
            rows = x.flatten(0, -2).to(get_matmul_dtype(x))
            return _LinearFunction.apply(rows, self.weight, self.bias).unflatten(0, x.shape[:-1])
        return super().forward(x)
