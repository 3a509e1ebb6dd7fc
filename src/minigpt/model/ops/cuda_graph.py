"""Capture and replay of a function as a CUDA graph.

A small model's step is hundreds of kernels, which a GPU runs faster than Python can launch them. A graph
captures the launches once and replays them in one call, on the same memory.
"""

import functools
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

_CAPTURE_LOCK = threading.Lock()  # threads share the capture stream


class CudaGraph:
    """Graphs with one memory `pool` overwrite each other's outputs, so read each before the next run."""

    def __init__(self, device: torch.device, pool: Any = None) -> None:
        self.device, self.pool = device, pool
        self._graph: torch.cuda.CUDAGraph | None = None

    def run_function(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """`function(*inputs)` on the device. The function and the shapes must be the same at every call.

        It must not read a tensor's value from Python. The next call overwrites the result. On a device
        other than CUDA, the function is simply called.
        """
        if self.device.type != "cuda":
            return function(*(tensor.to(self.device) for tensor in inputs))
        if self._graph is None:
            return self._run_and_capture(function, inputs)
        for static, tensor in zip(self._static_inputs, inputs, strict=True):
            assert static.shape == tensor.shape
            static.copy_(tensor, non_blocking=True)
        self._graph.replay()
        return self._static_output

    def _run_and_capture(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """Run eagerly first, so that compilation and one-time allocations are not captured."""
        self._static_inputs = [tensor.to(self.device, copy=True) for tensor in inputs]
        stream, caller_stream = _get_capture_stream(self.device), torch.cuda.current_stream(self.device)
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(caller_stream)
        with _CAPTURE_LOCK, torch.cuda.stream(stream):
            result = function(*self._static_inputs)
            torch.cuda.empty_cache()  # a capture can neither reuse cached blocks nor release them
            with _capture_kernels(graph, self.pool):
                self._static_output = function(*self._static_inputs)  # executes no kernel
        caller_stream.wait_stream(stream)
        self._graph = graph
        return result


@contextmanager
def _capture_kernels(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """The garbage collector is disabled, since destroying another graph would invalidate the capture."""
    with ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        graph.capture_begin(pool, capture_error_mode="thread_local")
        stack.callback(graph.capture_end)
        yield


@functools.cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured. One other is reused, since each gets a cuBLAS workspace."""
    return torch.cuda.Stream(device)
