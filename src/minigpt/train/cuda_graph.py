"""A whole training step as one CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from minigpt.config import ResolvedTrainConfig
from minigpt.data.batches import Batch
from minigpt.model.ops.cuda_graph import CudaGraph
from minigpt.train.distributed.context import DistributedContext


def can_use_cuda_graph(config: ResolvedTrainConfig, context: DistributedContext) -> bool:
    """Loss scaling, activation checkpointing and sparse updates read device state, which a graph cannot do.

    A step of several micro-batches already saturates the device.
    """
    is_single_pass = context.world_size == 1 and config.micro_batch_size >= config.batch_size
    is_capturable = context.dtype != torch.float16 and not (
        config.activation_checkpointing or config.sparse_updates
    )
    return context.device.type == "cuda" and is_single_pass and is_capturable


class CudaGraphRunner:
    def __init__(self) -> None:
        self._graph: CudaGraph | None = None

    def run_step(self, function: Callable[..., Tensor], batch: Batch[Tensor], *scalars: float) -> Tensor:
        """`function(batch, *scalars)`. The function and the shapes must be the same at every call.

        The scalars are passed on as tensors, because a graph would keep the numbers that it captured.
        """

        def call_function(*tensors: Tensor) -> Tensor:
            remaining = iter(tensors)
            return function(batch.map_arrays(lambda _: next(remaining)), *remaining)

        device = batch.input_ids.device
        self._graph = self._graph or CudaGraph(device)
        scalar_tensors = [torch.full((), float(scalar), device=device) for scalar in scalars]
        return self._graph.run_function(call_function, [*batch.list_arrays(), *scalar_tensors]).clone()
