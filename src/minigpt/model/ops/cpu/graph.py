"""Capture and replay of a function on a CPU, as a CUDA graph does on a GPU.

Python, autograd, views and allocation take over a third of a small model's step, all on one core. A graph
keeps only the calls that compute, bound to buffers that it allocates once.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from minigpt.model.ops.cpu.jit import Kernel, observe_kernels

_ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}

type Call = Callable[[], object]


class ReplayError(Exception):
    """A shape, or a value that Python read from a tensor, is not what it was during the capture."""


class CpuGraph:
    """Of `function(*inputs)`, which must have no side effects. Other tensors are read at their addresses."""

    def __init__(self, function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> None:
        self._inputs = [tensor.clone() for tensor in inputs]
        recorder = _Recorder()
        with recorder, observe_kernels(recorder.record_kernel):
            outputs = function(*self._inputs)
        operands = [*(each for _, each in recorder.calls), recorder.describe_tensors(outputs)]
        _allocate_buffers(operands)
        # A bound kernel has only the addresses of its tensors, so this keeps them alive.
        *self._operands, self._outputs = _build_tensors(operands)
        self._calls = [bind(*each) for (bind, _), each in zip(recorder.calls, self._operands, strict=True)]

    @torch.no_grad()
    def replay_calls(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The function's result for `inputs`. The next replay overwrites it."""
        for static, tensor in zip(self._inputs, inputs, strict=True):
            _copy_tensor(static, tensor)
        for call in self._calls:
            call()
        return list(self._outputs)


@dataclass(eq=False)
class _Buffer:
    byte_count: int
    storage: Any = None


@dataclass(frozen=True)
class _View:
    """A temporary tensor, without a reference that would keep its memory allocated."""

    buffer: _Buffer
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_conjugate: bool


@dataclass(frozen=True)
class _SparseView:
    shape: tuple[int, ...]
    parts: list[Any]
    """The indices and the values."""


def _list_dense_tensors(tree: Any) -> list[Tensor]:
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
    return [part for x in tensors for part in ((x._indices(), x._values()) if x.is_sparse else (x,))]


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Callable[..., Call], Any]] = []
        """For each call: a function that binds it, and that function's arguments."""
        self._buffers: weakref.WeakKeyDictionary[Any, _Buffer] = weakref.WeakKeyDictionary()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import torch's compiler

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator is torch.ops.aten.clone.default and args[0].is_sparse:
            operator = torch.ops.aten.detach.default  # autograd copies a sparse gradient, only to own it
            kwargs = {}
        result = operator(*args, **kwargs)
        argument_storages = {x.untyped_storage() for x in _list_dense_tensors((args, kwargs))}
        new_storages = {x.untyped_storage() for x in _list_dense_tensors(result)} - argument_storages
        self._buffers.update({storage: _Buffer(storage.nbytes()) for storage in new_storages})
        if operator._schema.is_mutable:
            if torch.Tag.inplace_view not in operator.tags:
                self._append_call(_bind_in_place, operator, args, kwargs)
        elif new_storages:
            if operator.overloadpacket.__name__ not in _ALLOCATORS:
                self._append_call(_bind_with_result, operator, args, kwargs, result)
        elif isinstance(result, int | float):
            self._append_call(_bind_guard, operator, args, kwargs, result)
        return result

    def record_kernel(self, kernel: Kernel, arguments: Any, constants: dict[str, Any]) -> None:
        self._append_call(lambda *tensors: kernel.bind_arguments(*tensors, **constants), *arguments)

    def _append_call(self, bind: Callable[..., Call], *operands: Any) -> None:
        self.calls.append((bind, self.describe_tensors(operands)))

    def describe_tensors(self, tree: Any) -> Any:
        def describe_tensor(x: Tensor) -> Any:
            if x.is_sparse:
                return _SparseView(x.shape, self.describe_tensors(_list_dense_tensors(x)))
            if (buffer := self._buffers.get(x.untyped_storage())) is None:
                return x
            return _View(buffer, x.dtype, int(x.storage_offset()), x.shape, x.stride(), x.is_conj())

        return tree_map_only(Tensor, describe_tensor, tree)


def _allocate_buffers(operands: list[Any]) -> None:
    """Reuse the storage that was freed last, which is still in the cache."""
    buffer_lists = [_list_buffers(each) for each in operands]
    last_uses = {buffer: index for index, buffers in enumerate(buffer_lists) for buffer in buffers}
    free_storages: dict[int, list[Any]] = defaultdict(list)
    for index, buffers in enumerate(buffer_lists):
        for buffer in buffers:
            if buffer.storage is None:
                candidates = free_storages[buffer.byte_count]
                buffer.storage = candidates.pop() if candidates else torch.UntypedStorage(buffer.byte_count)
        for buffer in buffers:
            if last_uses[buffer] == index:
                free_storages[buffer.byte_count].append(buffer.storage)


def _list_buffers(tree: Any) -> list[_Buffer]:
    leaves = [leaf.parts if isinstance(leaf, _SparseView) else leaf for leaf in tree_leaves(tree)]
    return list(dict.fromkeys(leaf.buffer for leaf in tree_leaves(leaves) if isinstance(leaf, _View)))


def _build_tensors(tree: Any) -> Any:
    def build_tensor(view: _View | _SparseView) -> Tensor:
        if isinstance(view, _SparseView):
            indices, values = _build_tensors(view.parts)
            return torch.sparse_coo_tensor(indices, values, view.shape, check_invariants=False)
        x = torch.empty(0, dtype=view.dtype).set_(view.buffer.storage, view.offset, view.shape, view.strides)
        return x.conj() if view.is_conjugate else x

    return tree_map_only((_View, _SparseView), build_tensor, tree)


def _copy_tensor(destination: Tensor, source: Tensor) -> None:
    if destination.shape != source.shape:
        raise ReplayError
    destination.copy_(source)


def _bind_in_place(operator: Any, args: Any, kwargs: dict[str, Any]) -> Call:
    return functools.partial(operator, *args, **kwargs)


def _bind_guard(operator: Any, args: Any, kwargs: dict[str, Any], expected: float) -> Call:
    def check_value() -> None:
        if operator(*args, **kwargs) != expected:
            raise ReplayError

    return check_value


def _bind_with_result(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Call:
    destinations = _list_dense_tensors(result)
    if isinstance(result, Tensor) and not result.is_sparse:
        if operator.overloadpacket.__name__ in ("clone", "_to_copy"):
            return functools.partial(result.copy_, args[0])
        if out_variant := _find_out_variant(operator):
            return functools.partial(out_variant, *args, **kwargs, out=result)

    def compute_and_copy() -> None:
        for pair in zip(destinations, _list_dense_tensors(operator(*args, **kwargs)), strict=True):
            _copy_tensor(*pair)

    return compute_and_copy


@functools.cache
def _find_out_variant(operator: Any) -> Any:
    """The overload that writes to `out`. It would resize that, so the result's shape must be static."""

    def list_parameters(overload: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in overload._schema.arguments]

    packet, expected = operator.overloadpacket, [*list_parameters(operator), ("out", "Tensor")]
    overloads = [] if torch.Tag.dynamic_output_shape in operator.tags else packet.overloads()
    return next(
        (each for name in overloads if list_parameters(each := getattr(packet, name)) == expected), None
    )
