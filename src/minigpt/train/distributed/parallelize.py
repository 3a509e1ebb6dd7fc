"""Activation checkpointing, torch.compile, DDP and FSDP2, applied to a plain objective from outside."""

__lazy_modules__ = ["torch.distributed.fsdp"]

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from minigpt.config import ResolvedTrainConfig
from minigpt.model.custom import is_custom_model
from minigpt.train.distributed.context import DistributedContext
from minigpt.train.objectives import Objective


def is_sharded(config: ResolvedTrainConfig, context: DistributedContext) -> bool:
    return config.parallel == "fsdp" and context.world_size > 1


def parallelize_module(
    objective: Objective, config: ResolvedTrainConfig, context: DistributedContext
) -> nn.Module:
    """Move `objective` to the device and return the module that a step calls. Weights keep their names."""
    if is_sharded(config, context):
        return _apply_fsdp(_wrap_blocks(objective, config), context)
    objective.to(context.device)
    if config.activation_checkpointing or config.compile:
        # A copy with the same weights takes the wrappers, so that evaluating the original compiles nothing.
        shared_weights = {id(weight): weight for weight in (*objective.parameters(), *objective.buffers())}
        memo: dict[int, Any] = shared_weights | {id(objective.adapter): objective.adapter}
        objective = _wrap_blocks(copy.deepcopy(objective, memo), config)
    if context.world_size > 1:
        module = nn.parallel.DistributedDataParallel(
            objective, gradient_as_bucket_view=True, find_unused_parameters=is_custom_model(objective.model)
        )
        module.broadcast_buffers = False  # they are constant; the constructor's argument is deprecated
        return module
    return objective


def _wrap_blocks(objective: Objective, config: ResolvedTrainConfig) -> Objective:
    blocks: Any = objective.model.blocks
    if config.compile:  # regional compilation: all blocks share one compiled graph
        torch._dynamo.config.recompile_limit = 64  # each model shape in this process counts as one
        torch._dynamo.config.optimize_ddp = False  # DDP already overlaps communication between the blocks
        for block in blocks:
            block.forward = torch.compile(block.forward, dynamic=False)
        objective.compile_loss()
    if config.activation_checkpointing:
        for block in blocks:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    return objective


def _apply_fsdp(objective: Objective, context: DistributedContext) -> Objective:

    mesh = init_device_mesh(context.device.type, (context.world_size,))
    for block in objective.model.blocks:
        fully_shard(block, mesh=mesh)
    fully_shard(objective, mesh=mesh)  # the embedding and the head are in one group, so they can stay tied
    return objective


@contextmanager
def set_gradient_sync(module: nn.Module, enabled: bool) -> Iterator[None]:
    """Let DDP skip the all-reduce until a step's last micro-batch.

    FSDP2 reduces after each one: deferring that would need the memory for unsharded gradients.
    """
    if enabled or not isinstance(module, nn.parallel.DistributedDataParallel):
        yield
    else:
        with module.no_sync():
            yield
