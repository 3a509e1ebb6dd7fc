"""Compiling a traced Python function for this CPU with LLVM, and running it on torch's threads.

No C++ compiler is needed. A kernel compiles in about a tenth of a second, and is then cached on disk.
"""

import ctypes
import functools
import hashlib
import itertools
import os
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import NoneType
from typing import Any

import llvmlite
import torch
from llvmlite import binding, ir
from torch import Tensor

from minigpt.model.ops.cpu.array import POINTER, Array
from minigpt.model.ops.cpu.simd import FLOAT, HOST_FEATURES, INT64, Value, current_builder, emit_loop
from minigpt.storage import get_cache_directory

_FIELD_CODES = {int: "q", float: "f4x", NoneType: ""}
_compile_lock = threading.Lock()  # modules share LLVM's global context
_kernel_observer: ContextVar[Callable[..., None] | None] = ContextVar("kernel_observer", default=None)


class Kernel:
    """A decorator for `function(task, *arguments, **constants)`, which `kernel(task_count, ...)` runs.

    Tasks run in parallel. A tensor arrives as an `Array`, and must be contiguous in its last dimension; a
    number arrives as a `Value`. There is one compilation for each combination of dtypes and constants.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self._compiled: dict[tuple[Any, ...], tuple[Any, int, struct.Struct]] = {}

    def __call__(self, task_count: int, *arguments: Tensor | float | None, **constants: Any) -> None:
        if observer := _kernel_observer.get():
            observer(self, (task_count, *arguments), constants)
        self.bind_arguments(task_count, *arguments, **constants)()

    def bind_arguments(
        self, task_count: int, *arguments: Tensor | float | None, **constants: Any
    ) -> Callable[[], None]:
        """A call that can be repeated for as long as the caller keeps the tensors alive."""
        signature: list[Any] = []
        fields: list[float] = []
        for argument in arguments:
            if isinstance(argument, Tensor):
                shape, strides = argument.shape, argument.stride()
                assert argument.is_cpu and (strides[-1] == 1 or shape[-1] <= 1)
                signature.append((argument.dtype, len(shape)))
                fields += (argument.data_ptr(), *shape, *strides[:-1])
            else:
                signature.append(type(argument))
                fields += () if argument is None else (argument,)
        key = (*signature, *constants.items())
        if key not in self._compiled:
            with _compile_lock:
                self._compiled[key] = _load_kernel(self.function, signature, constants)
        _, address, layout = self._compiled[key]
        return functools.partial(self._run_tasks, task_count, address, layout.pack(*fields))

    def _run_tasks(self, task_count: int, address: int, fields: bytes) -> None:
        if _load_parallel_for()(0, task_count, 1, address, fields):
            raise RuntimeError(f"torch_parallel_for failed in {self.function.__name__}")


@contextmanager
def observe_kernels(observer: Callable[..., None]) -> Iterator[None]:
    """Call `observer(kernel, arguments, constants)` before each kernel that this thread runs."""
    token = _kernel_observer.set(observer)
    try:
        yield
    finally:
        _kernel_observer.reset(token)


def _load_kernel(
    function: Callable[..., None], signature: Sequence[Any], constants: dict[str, Any]
) -> tuple[Any, int, struct.Struct]:
    """The engine that owns the machine code, the code's address, and the layout of its arguments."""
    key = repr((_fingerprint_compiler(), function.__qualname__, signature, constants))
    path = get_cache_directory() / "kernels" / hashlib.sha256(key.encode()).hexdigest()
    code = _read_cached_code(path)
    if code is None:
        code = _generate_machine_code(_trace_kernel(function, signature, constants))
        with suppress(OSError):  # a read-only home directory
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600)
            path.write_bytes(hashlib.sha256(code).digest() + code)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _create_target_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    codes = [f"{2 * kind[1]}q" if isinstance(kind, tuple) else _FIELD_CODES[kind] for kind in signature]
    return engine, engine.get_function_address(function.__name__), struct.Struct("=" + "".join(codes))


def _read_cached_code(path: Path) -> bytes | None:
    """None if the file is missing, damaged or half written, or if another user could have written it."""
    with suppress(OSError), path.open("rb") as file:
        content, status = file.read(), os.fstat(file.fileno())
        is_private = os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)
        if is_private and hashlib.sha256(content[32:]).digest() == content[:32]:
            return content[32:]
    return None


@functools.cache
def _fingerprint_compiler() -> str:
    """All that the machine code depends on, besides a kernel's arguments."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    target = binding.get_process_triple(), binding.get_host_cpu_name(), HOST_FEATURES.flatten()
    return hashlib.sha256(b"".join(sources) + repr((target, llvmlite.__version__)).encode()).hexdigest()


def _trace_kernel(function: Callable[..., None], signature: Sequence[Any], constants: dict[str, Any]) -> str:
    """LLVM IR for `void function(first_task, end_task, fields)`. Each field takes 8 bytes."""
    module, field_indices = ir.Module(), itertools.count()
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [INT64, INT64, POINTER]), function.__name__)
    builder, (first_task, end_task, fields) = ir.IRBuilder(entry.append_basic_block()), entry.args

    def load_field(field_type: Any) -> Any:
        return builder.load(
            builder.gep(fields, [INT64(next(field_indices))], source_etype=INT64), typ=field_type
        )

    def load_argument(kind: Any) -> Array | Value | None:
        if not isinstance(kind, tuple):
            return None if kind is NoneType else Value(load_field(FLOAT if kind is float else INT64))
        (dtype, rank), pointer = kind, load_field(POINTER)
        sizes = [Value(load_field(INT64)) for _ in range(2 * rank - 1)]
        return Array(pointer, dtype, tuple(sizes[:rank]), (*sizes[rank:], 1), is_streamed=rank > 1)

    current_builder.set(builder)
    arguments = [load_argument(kind) for kind in signature]
    for task in emit_loop(Value(first_task), Value(end_task)):
        function(task, *arguments, **constants)
    builder.ret_void()
    return str(module)


def _create_target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=binding.get_host_cpu_name(), features=HOST_FEATURES.flatten(), jit=True
    )


def _generate_machine_code(source: str) -> bytes:
    module, machine = binding.parse_assembly(source), _create_target_machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The code is already vectorized and unrolled, so it needs few of LLVM's passes.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))


@functools.cache
def _load_parallel_for() -> Any:
    """From torch's stable C ABI. A second thread pool would compete with torch's for the cores."""
    directory = Path(torch.__file__).parent / "lib"
    path = next(path for path in directory.glob("*torch_cpu.*") if path.suffix in (".so", ".dylib", ".dll"))
    function = ctypes.CDLL(str(path)).torch_parallel_for
    function.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p]
    return function
