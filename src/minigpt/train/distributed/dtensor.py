"""Conversion between full tensors and FSDP2's sharded DTensors. Plain tensors pass through."""

__lazy_modules__ = ["torch.distributed.tensor"]

from typing import Any

from torch import Tensor
from torch.distributed.tensor import distribute_tensor


def gather_full_tensor(tensor: Any) -> Tensor:
    """The full tensor. If it is sharded, every rank must call this."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def distribute_like(tensor: Tensor, like: Any) -> Tensor:
    """This rank's shard of a full tensor that every rank has, on the device and in the layout of `like`."""
    if not hasattr(like, "full_tensor"):
        return tensor.to(like.device)

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)
