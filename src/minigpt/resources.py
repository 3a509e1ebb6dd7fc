"""The CPUs and memory available to this process: the machine's, under its affinity mask and cgroups."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

PROCESS_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_cpu_count() -> int:
    """Logical CPUs."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for directory in _list_cgroups("cpu"):
        match _read_integers(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                counts.append(math.ceil(quota / period))
    return min(counts)


def get_core_count() -> int:
    """Physical cores. Matrix multiplication gains nothing from a core's second hardware thread."""
    cpu_count = get_cpu_count()
    return min(cpu_count, psutil.cpu_count(logical=False) or cpu_count)


def limit_openmp_spinning() -> None:
    """By default an idle thread spins 300,000 times. If cores are shared, that starves the thread it awaits.

    libgomp reads the variable when torch is imported. A lower count costs a small model's sampling a tenth.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def get_memory_limit() -> int:
    """In bytes."""
    limits = [psutil.virtual_memory().total]
    for directory in _list_cgroups("memory"):
        limits += _read_integers(directory, "memory.max", "memory.limit_in_bytes")
    return min(limits)


def _list_cgroups(controller: str) -> Iterator[Path]:
    """The process's v1 and v2 cgroup directories, and their ancestors, whose limits also apply."""
    for line in _read_text(PROCESS_CGROUPS).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            path = PurePosixPath(name.lstrip("/"))
            yield from (mount / ancestor for ancestor in (path, *path.parents))


def _read_integers(directory: Path, *names: str) -> list[int]:
    """The positive integers in these files. "max" and -1 mean unlimited, and are omitted."""
    return [int(word) for name in names for word in _read_text(directory / name).split() if word.isdigit()]


def _read_text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:  # not Linux, the other cgroup version, or a cgroup outside the container
        return ""
