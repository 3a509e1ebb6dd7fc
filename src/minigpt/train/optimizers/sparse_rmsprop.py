"""The optimizer of the embedding and the head under `train.sparse_updates`.

With a sampled softmax a step has a gradient for about a tenth of their rows, and only those are updated. The
gradient is whitened along the width, as in one-sided Shampoo, since a few directions would dominate it. Each
row is then scaled by its own second moment, as in RMSProp. There is no momentum, so the state is small.
"""

__lazy_modules__ = ["minigpt.model.ops.cpu.optimizer"]

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.model.ops.cpu.optimizer import update_rmsprop_rows
from minigpt.model.ops.linear import MIN_THREAD_ROWS, has_cpu_kernel, has_matmul_kernel, project_rows
from minigpt.train.distributed.dtensor import distribute_like, gather_full_tensor
from minigpt.train.optimizers.base import Optimizer, ParameterGroup

BETA = 0.999
_WHITENING_INTERVAL = 16  # steps between eigendecompositions
_COVARIANCE_RATE = 0.3
_DAMPING = 0.05  # relative to the mean eigenvalue
_EPS = 1e-30


def coalesce_gradient(weight: Any) -> Tensor:
    """Sum the terms that a sparse gradient has for each row, and return the gradient's values.

    It is `Tensor.coalesce`, which is serial and several times slower.
    """
    if weight.grad.is_sparse and not weight.grad.is_coalesced():
        ids = weight.grad._indices()[0].numpy()
        order = ids.astype(np.min_scalar_type(len(weight))).argsort(kind="stable")  # a radix sort for 16 bits
        starts = np.flatnonzero(np.diff(ids[order], prepend=-1))
        sums = F.embedding_bag(
            torch.from_numpy(order), weight.grad._values(), torch.from_numpy(starts), mode="sum"
        )
        rows = torch.from_numpy(ids[order[starts]])[None]
        weight.grad = torch.sparse_coo_tensor(
            rows, sums, weight.shape, is_coalesced=True, check_invariants=False
        )
    return weight.grad.values() if weight.grad.is_sparse else weight.grad


def compute_whitening_matrix(covariance: Tensor) -> Tensor:
    """The damped inverse square root of `covariance`, which is first scaled to a mean eigenvalue of one."""
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance.cpu().double())
    scales = (eigenvalues.clamp_min(0) / (eigenvalues.mean() + _EPS) + _DAMPING).rsqrt()
    return ((eigenvectors * scales) @ eigenvectors.T).to(covariance)


class SparseRMSProp(Optimizer):
    """A row that was last updated `gap` steps ago gets the decay of those steps when it is next used."""

    def update_group(self, weights: list[Any], group: ParameterGroup) -> None:
        for weight in weights:
            table, grad = gather_full_tensor(weight), gather_full_tensor(weight.grad)
            grad = grad.coalesce() if grad.is_sparse else grad.to_sparse(1)
            if not (state := self.state[weight]):
                state["step"] = torch.zeros((), dtype=torch.int64)
                state["last_step"] = table.new_zeros(len(table), dtype=torch.int64)
                state["mean_square"] = table.new_zeros(len(table))
                state["whitening"] = table.new_zeros(2, table.size(1), table.size(1))
            step = int(state["step"].add_(1))
            grads = _whiten_gradients(grad.values(), *state["whitening"].unbind(), step=step)
            tensors = (grad.indices()[0], grads, table, state["mean_square"], state["last_step"])
            step_size = float(group["lr"]) * math.sqrt(1 - BETA**step)  # with the bias correction
            log_decay = math.log(max(1 - group["lr"] * group["weight_decay"], _EPS))
            if has_cpu_kernel(table):
                constants = {"beta": BETA, "eps": _EPS, "width": table.size(1)}
                update_rmsprop_rows(len(grads), *tensors, step, step_size, log_decay, **constants)
            else:
                _update_rows(*tensors, step, step_size, log_decay)
            if table is not weight:  # FSDP2
                weight.copy_(distribute_like(table, weight))


def _whiten_gradients(grads: Tensor, covariance: Tensor, whitening_matrix: Tensor, *, step: int) -> Tensor:
    """At some steps it first updates `covariance` and `whitening_matrix`, in place."""
    if step <= 4 or step % _WHITENING_INTERVAL == 0:
        directions = F.normalize(grads, eps=_EPS).nan_to_num(0, 0, 0)  # every row has the same weight
        gram = directions.T @ directions
        covariance.lerp_(gram / (gram.trace() + _EPS), _COVARIANCE_RATE)
        whitening_matrix.copy_(compute_whitening_matrix(covariance))
    # The matrix is symmetric. oneDNN, which `project_rows` can fall back to, compiles for each row count.
    if has_matmul_kernel(grads, MIN_THREAD_ROWS):
        return project_rows(grads, whitening_matrix)
    return grads @ whitening_matrix


def _update_rows(
    rows: Tensor,
    grads: Tensor,
    table: Tensor,
    mean_squares: Tensor,
    last_steps: Tensor,
    step: int,
    step_size: float,
    log_decay: float,
) -> None:
    squares = grads.square().mean(1, keepdim=True)
    gaps = (step - last_steps[rows, None]) * (squares > 0)  # a row of zeros counts as unused
    last_steps[rows, None] += gaps
    mean_squares[rows, None] = means = mean_squares[rows, None] * BETA**gaps + (1 - BETA) * squares
    table[rows] = table[rows] * (gaps * log_decay).exp() - step_size * grads * (means + _EPS).rsqrt()
