"""Stopping torch's idle threads from spinning while another program needs the cores.

Between parallel operations, libgomp's threads spin for milliseconds. On an idle machine that saves a wakeup
for each operation. On a shared one, a spinning thread starves the thread that it is waiting for.

The spin count is fixed when torch is imported, but libgomp spins only briefly while it has more threads than
CPUs. A team of sleeping threads therefore switches the spinning off, without changing any result.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import torch

_POLL_SECONDS = 0.25
_TOLERATED_CPUS = 0.4  # above the rounding error of the kernel's tick counts


@contextmanager
def adapt_openmp_spinning() -> Iterator[None]:
    """Monitor the load until the context ends. Only Linux builds of torch use libgomp."""
    thread_count, stop = torch.get_num_threads(), threading.Event()
    if sys.platform == "linux" and thread_count > 1:
        with suppress(OSError):  # another OpenMP runtime
            libgomp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
            threading.Thread(target=_monitor_load, args=(libgomp, thread_count, stop), daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def _measure_foreign_load(stop: threading.Event) -> float:
    """How many of this process's CPUs other processes keep busy, over one polling interval."""

    def read_clocks() -> tuple[float, float]:
        times = psutil.cpu_times(percpu=True)
        own_cpus = [times[cpu] for cpu in os.sched_getaffinity(0) if cpu < len(times)]
        return sum(
            cpu.user + cpu.nice + cpu.system for cpu in own_cpus
        ) - time.process_time(), time.monotonic()

    start_busy, start_time = read_clocks()
    stop.wait(_POLL_SECONDS)
    end_busy, end_time = read_clocks()
    return (end_busy - start_busy) / (end_time - start_time + 1e-9)


def _monitor_load(libgomp: ctypes.CDLL, thread_count: int, stop: threading.Event) -> None:
    spare_count = max(0, len(os.sched_getaffinity(0)) - thread_count)

    def wait_until(is_shared: bool) -> None:
        while (
            not stop.is_set() and (_measure_foreign_load(stop) > spare_count + _TOLERATED_CPUS) != is_shared
        ):
            pass

    def hold_sleeping_team() -> None:
        """A thread's team lasts as long as the thread."""
        libgomp.GOMP_parallel(ctypes.CDLL(None).getpid, None, spare_count + 2, 0)
        wait_until(is_shared=False)

    wait_until(is_shared=True)
    while not stop.is_set():
        holder = threading.Thread(target=hold_sleeping_team, daemon=True)
        holder.start()
        holder.join()
        wait_until(is_shared=True)
