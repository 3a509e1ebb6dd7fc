"""Selection of the device and the compute dtype."""

import ctypes
import functools
import os
import platform
import re

import torch

from minigpt.console import log_info
from minigpt.errors import UserError
from minigpt.resources import get_core_count, get_memory_limit

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def select_device(name: str = "auto") -> torch.device:
    """The device of that name; for "auto", the fastest available type."""
    availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    usable = [kind for kind, is_available in availability.items() if is_available]
    usable += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name != "auto" and name not in usable:
        raise UserError(f"There is no device '{name}' here. Use one of: auto, {', '.join(usable)}.")
    device = torch.device(usable[0] if name == "auto" else name)
    if device.type == "cuda":
        device = _select_supported_gpu(device, required=name != "auto")
    if device.type == "cpu":
        _disable_malloc_trimming()
    _limit_threads()
    return device


def _select_supported_gpu(device: torch.device, *, required: bool) -> torch.device:
    """`device` if torch has kernels for it; else another GPU if it has no index; else the CPU or an error."""
    indices = range(torch.cuda.device_count()) if device.index is None else [device.index]
    supported = [index for index in indices if _has_kernels(torch.cuda.get_device_capability(index))]
    if supported:
        return device if len(supported) == len(indices) else torch.device("cuda", supported[0])
    major, minor = torch.cuda.get_device_capability(indices[0])
    problem = (
        f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(indices[0])} "
        f"(sm_{major}{minor}), only for {', '.join(torch.cuda.get_arch_list())}. "
        "Install a build for it from https://pytorch.org/get-started/locally/"
    )
    if required:
        raise UserError(f"{problem} or use the device cpu.")
    log_info(f"Using the CPU: {problem}")
    return torch.device("cpu")


def _has_kernels(capability: tuple[int, int]) -> bool:
    """Apply CUDA's compatibility rules to the architectures that torch was compiled for."""
    targets = re.findall(r"(sm|compute)_(\d+)(\d)([af]?)", " ".join(torch.cuda.get_arch_list()))
    for kind, major, minor, suffix in targets:
        target = int(major), int(minor)
        if suffix == "a":  # architecture-specific code runs on that architecture only
            compatible = capability == target
        elif kind == "compute" and not suffix:  # the driver compiles PTX for any later architecture
            compatible = capability >= target
        else:
            compatible = capability >= target and capability[0] == target[0]
        if compatible:
            return True
    return not targets  # ROCm names its architectures differently


def _limit_threads() -> None:
    """torch's default thread count ignores cgroup quotas. A count set in the environment is kept."""
    if not os.environ.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} and torch.get_num_threads() > (
        core_count := get_core_count()
    ):
        torch.set_num_threads(core_count)


def has_native_bf16(device: torch.device) -> bool:
    """Query the hardware: torch also accepts bf16 where it emulates it, many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        features = torch.cpu.get_capabilities()
        return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return False


def get_dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, value in DTYPES.items() if value == dtype)


def select_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """The dtype of matrix multiplications; for "auto", a 16-bit one if the device accelerates it."""
    if precision in DTYPES:
        return DTYPES[precision]
    if precision != "auto":
        raise UserError(f"Unknown precision '{precision}'. Use one of: auto, {', '.join(DTYPES)}.")
    if has_native_bf16(device):
        return torch.bfloat16
    has_tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 7
    return torch.float16 if has_tensor_cores else torch.float32


def create_autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Mixed precision: matrix multiplications run in `dtype`, while the weights stay fp32."""
    is_mixed_precision = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_mixed_precision else None, enabled=is_mixed_precision)


def get_total_memory(device: torch.device) -> int:
    """Total, not free: the same device must give the same micro-batches, or a resumed run would differ."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return get_memory_limit() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))  # a node's ranks share it


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


@functools.cache
def _disable_malloc_trimming() -> None:
    """Stop glibc from returning freed tensors to the kernel, which costs page faults on reallocation."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # option numbers from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 2**30)
        libc.mallopt(trim_threshold, 2**31 - 1)
