"""The processes that train together. A single process is a world of size one."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from minigpt.config import TrainConfig
from minigpt.device import create_autocast, select_device, select_dtype
from minigpt.errors import UserError

# The other ranks block while rank 0 prepares a corpus. A dead rank is still detected immediately.
PROCESS_GROUP_TIMEOUT = timedelta(days=2)


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    dtype: torch.dtype
    rank: int = 0
    world_size: int = 1
    control_group: Any = None  # a gloo process group for everything but gradients and weights

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def autocast(self) -> torch.autocast:
        return create_autocast(self.device, self.dtype)

    def wait_for_device(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def all_reduce_sum(self, values: Sequence[float]) -> list[float]:
        """Sum each value over the ranks."""
        if self.world_size == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(totals, group=self.control_group)
        return totals.tolist()

    def all_reduce_mean(self, value: float) -> float:
        return self.all_reduce_sum([value])[0] / self.world_size

    def all_reduce_max(self, value: int) -> int:
        return int(max(self.all_reduce_sum([value * (rank == self.rank) for rank in range(self.world_size)])))

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only, and broadcast its result or exception."""
        if self.world_size == 1:
            return function()
        outcome: list[Any] = [None, None]
        if self.is_rank_zero:
            try:
                outcome[0] = function()
            except (UserError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, src=0, group=self.control_group)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]


@contextmanager
def init_distributed(config: TrainConfig) -> Iterator[DistributedContext]:
    """Initialize the process group if WORLD_SIZE is above one, as under `torchrun`."""
    world_size = int(os.environ.get("WORLD_SIZE", "1"))
    device = select_device(config.device)
    if world_size > 1 and device.type == "cuda":
        device = select_device(f"cuda:{os.environ.get('LOCAL_RANK', '0')}")
    elif world_size > 1:
        device = select_device("cpu")  # MPS has no collectives
    if device.index is not None:
        torch.cuda.set_device(device)
    dtype = select_dtype(device, config.precision)
    if world_size == 1:
        yield DistributedContext(device, dtype)
        return
    dist.init_process_group("nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo")
    try:
        yield DistributedContext(
            device,
            dtype,
            dist.get_rank(),
            world_size,
            dist.new_group(backend="gloo", timeout=PROCESS_GROUP_TIMEOUT),
        )
    finally:
        dist.destroy_process_group()
