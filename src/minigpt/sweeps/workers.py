"""Distributing a sweep's runs over worker processes, each with its own GPU or share of the CPU cores."""

__lazy_modules__ = ["minigpt.device", "torch"]

import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from minigpt.config import Config
from minigpt.device import select_device
from minigpt.errors import UserError
from minigpt.resources import get_core_count
from minigpt.train.distributed.launch import check_rank_count, launch_ranks

_POLL_SECONDS = 0.05


def assign_devices(configs: Sequence[Config], worker_count: int | None) -> list[str | None]:
    """Each worker's CUDA_VISIBLE_DEVICES, or None to keep that. By default, each GPU has a worker."""
    devices = {select_device(name) for name in {config.train.device for config in configs}}
    if worker_count is not None:
        check_rank_count(worker_count)
    if devices == {torch.device("cpu")}:
        return [None] * (worker_count or 1)
    gpu_count = torch.cuda.device_count() if devices == {torch.device("cuda")} else 1
    if (worker_count := worker_count or gpu_count) > gpu_count:
        raise UserError(
            f"--devices {worker_count} needs a GPU for each run, and train.device allows {gpu_count}. "
            f"Use --devices {gpu_count}."
        )
    if worker_count == 1:
        return [None]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else map(str, range(gpu_count))
    return [name.strip() for name in list(names)[:worker_count]]


@contextmanager
def limit_to_worker_threads(worker_count: int) -> Iterator[None]:
    """Use a worker's thread count, so that timings in this process predict the workers' speed."""
    thread_count = torch.get_num_threads()
    if worker_count > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, get_core_count() // worker_count))
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def run_on_workers(jobs: Sequence[Callable[[], str]], devices: Sequence[str | None]) -> list[str]:
    """Call each job once, on the next idle worker, and return their results in order."""
    with tempfile.TemporaryDirectory() as queue_directory:
        worker = functools.partial(_run_worker, jobs, devices, Path(queue_directory))
        return launch_ranks(worker, min(len(devices), len(jobs)))


def _run_worker(
    jobs: Sequence[Callable[[], str]], devices: Sequence[str | None], queue_directory: Path
) -> list[str]:
    # Workers are launched as ranks, but each trains alone.
    device = devices[int(os.environ.pop("RANK"))]
    del os.environ["WORLD_SIZE"], os.environ["LOCAL_RANK"]
    if device is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = device
    result_paths = [queue_directory / f"{index}.result" for index in range(len(jobs))]
    for job, result_path in zip(jobs, result_paths, strict=True):
        claim_path = result_path.with_suffix(".claim")
        try:
            claim_path.touch(exist_ok=False)  # atomic, so exactly one worker gets the job
        except FileExistsError:
            continue
        (partial_path := result_path.with_suffix(".partial")).write_text(job(), "utf-8", "backslashreplace")
        partial_path.replace(result_path)
    # The launcher kills the other workers soon after the first exits.
    while not all(path.exists() for path in result_paths):
        time.sleep(_POLL_SECONDS)
    return [path.read_text("utf-8") for path in result_paths]
