"""Muon: momentum, orthogonalized so that every singular value of the update is about one.

`torch.optim.Muon` takes one matrix at a time and always in bf16, which most CPUs only emulate. This one
batches the matrices of equal shape, and computes in the dtype that is fast on the device.
"""

__lazy_modules__ = ["minigpt.model.ops.cpu.optimizer"]

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from minigpt.model.ops.cpu.optimizer import apply_nesterov_momentum, apply_update, iterate_newton_schulz
from minigpt.model.ops.linear import has_cpu_kernel, has_matmul_kernel
from minigpt.train.distributed.dtensor import distribute_like, gather_full_tensor
from minigpt.train.optimizers.base import Optimizer, ParameterGroup

# Keller Jordan's quintic a·s + b·s³ + c·s⁵. Each iteration multiplies a small singular value by 3.4.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_EPS = 1e-17  # a smaller norm of the Gram matrix underflows
_MAX_SMALL_SIZE = 256


def orthogonalize_matrices(x: Tensor, dtype: torch.dtype) -> Tensor:
    """For a stack of matrices U·S·Vᵀ, approximately U·Vᵀ, by the Newton-Schulz iteration."""
    x, is_tall = x.to(dtype), x.size(1) >= x.size(2)
    # A small matrix is better conditioned, and its iterations are a large fraction of a step's time.
    iteration_count = 3 if (is_small := min(x.shape[1:]) <= _MAX_SMALL_SIZE) else 5
    if is_small and has_matmul_kernel(tall := x if is_tall else x.mT, min_thread_rows=0):
        tall = tall.clone(memory_format=torch.contiguous_format)
        iterate_newton_schulz(
            len(x), tall, iteration_count, _EPS, coefficients=(_A, _B, _C), width=tall.size(2)
        )
        return tall if is_tall else tall.mT.contiguous()
    for iteration in range(iteration_count):
        gram = x.mT @ x if is_tall else x @ x.mT
        if iteration == 0:  # this bound on the spectral norm is tighter than x's norm, and saves an iteration
            bound = torch.linalg.matrix_norm(gram, keepdim=True) + _EPS
            x, gram = x * bound.rsqrt(), gram / bound
        polynomial = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
        x = torch.baddbmm(x, *((x, polynomial) if is_tall else (polynomial, x)), beta=_A)
    return x


class Muon(Optimizer):
    def __init__(self, groups: list[ParameterGroup], dtype: torch.dtype, momentum: float = 0.9) -> None:
        super().__init__(groups)
        self.dtype, self.momentum = dtype, momentum

    def update_group(self, weights: list[Any], group: ParameterGroup) -> None:
        weights_by_shape = defaultdict(list)
        for weight in weights:
            weights_by_shape[weight.shape].append(weight)
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        for (row_count, column_count), stack in weights_by_shape.items():
            # With this factor an update changes a layer's outputs by the same amount at any width.
            lr = group["lr"] * max(1, row_count / column_count) ** 0.5
            update_weights = (
                self._update_fused if all(map(_has_fused_update, stack)) else self._update_weights
            )
            update_weights(stack, self.momentum, lr, 1 - group["lr"] * group["weight_decay"])

    def _update_weights(self, weights: list[Any], momentum: float, lr: Any, decay_factor: Any) -> None:
        """Nesterov momentum, orthogonalization of the unsharded directions, weight decay and the update."""
        directions = []
        for weight in weights:
            buffer = self.state[weight]["momentum"].lerp_(weight.grad, 1 - momentum)
            directions.append(gather_full_tensor(weight.grad.lerp(buffer, momentum)))
        updates = orthogonalize_matrices(torch.stack(directions), self.dtype).float().mul_(lr)
        for weight, update in zip(weights, updates, strict=True):
            weight.mul_(decay_factor).sub_(distribute_like(update, weight))

    def _update_fused(self, weights: list[Any], momentum: float, lr: float, decay_factor: float) -> None:
        """The same on a CPU, in two passes over each matrix."""
        row_count, width = weights[0].shape
        directions = torch.empty(len(weights), row_count, width, dtype=self.dtype)
        for weight, direction in zip(weights, directions, strict=True):
            buffer = self.state[weight]["momentum"]
            apply_nesterov_momentum(row_count, weight.grad, buffer, direction, float(momentum), width=width)
        for weight, update in zip(weights, orthogonalize_matrices(directions, self.dtype), strict=True):
            apply_update(row_count, weight, update, float(lr), float(decay_factor), width=width)


def _has_fused_update(weight: Tensor) -> bool:
    return type(weight) is torch.nn.Parameter and weight.is_contiguous() and has_cpu_kernel(weight)
