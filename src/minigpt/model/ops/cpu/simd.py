"""The values that kernels are written in. Each operation on one appends an instruction to LLVM IR.

As in Triton, a kernel is a Python function that runs once, while it is traced. Python's `for` and `if` unroll
and specialize the code; `emit_loop` and `emit_if` are the loops and branches that remain at run time.
A vector has LANES elements of fp32 or int32, and a scalar is fp32 or int64.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from llvmlite import binding, ir

HOST_FEATURES = binding.get_host_cpu_features()
LANES = 16 if HOST_FEATURES.get("avx512f") else 8 if HOST_FEATURES.get("avx") else 4
HAS_BF16_DOT = bool(HOST_FEATURES.get("avx512bf16"))

INT16, INT32, INT64, FLOAT = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
INT_VECTOR, FLOAT_VECTOR = ir.VectorType(INT32, LANES), ir.VectorType(FLOAT, LANES)

current_builder: ContextVar[ir.IRBuilder] = ContextVar("current_builder")

type Operand = Value | int | float


class _BFloatType(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloatType()


def _define_operator(int_name: str, float_name: str = "", *, is_reflected: bool = False) -> Any:
    def apply_operator(self: "Value", other: Operand) -> "Value":
        left, right = _unify_types(other, self) if is_reflected else _unify_types(self, other)
        builder = current_builder.get()
        if _is_float(left.type):  # "contract" permits fused multiply-add, and no reordering
            return Value(getattr(builder, float_name)(left, right, flags=["contract"]))
        return Value(getattr(builder, int_name)(left, right))

    return apply_operator


def _define_comparison(symbol: str) -> Any:
    def compare_values(self: "Value", other: Operand) -> "Value":
        (left, right), builder = _unify_types(self, other), current_builder.get()
        return Value(
            (builder.fcmp_ordered if _is_float(left.type) else builder.icmp_signed)(symbol, left, right)
        )

    return compare_values


class Value:
    """A scalar or a vector at run time. A scalar or a Python number is broadcast to match a vector."""

    def __init__(self, node: Any) -> None:
        self._node = node

    @property
    def node(self) -> Any:
        return self._node

    __add__ = __radd__ = _define_operator("add", "fadd")
    __mul__ = __rmul__ = _define_operator("mul", "fmul")
    __sub__, __rsub__ = _define_operator("sub", "fsub"), _define_operator("sub", "fsub", is_reflected=True)
    __truediv__, __rtruediv__ = _define_operator("", "fdiv"), _define_operator("", "fdiv", is_reflected=True)
    __floordiv__, __mod__ = _define_operator("sdiv"), _define_operator("srem")
    __and__, __or__, __xor__ = _define_operator("and_"), _define_operator("or_"), _define_operator("xor")
    __lshift__, __rshift__ = _define_operator("shl"), _define_operator("lshr")
    __lt__, __le__, __gt__, __ge__ = (_define_comparison(symbol) for symbol in ("<", "<=", ">", ">="))

    def __bool__(self) -> bool:
        raise TypeError("A traced value has no truth value. Use emit_if or select_where.")

    def cast_to(self, instruction: str, element_type: Any) -> "Value":
        """Apply an LLVM cast, such as "bitcast" or "zext", to each element."""
        node = self.node
        result_type = ir.VectorType(element_type, LANES) if _is_vector(node.type) else element_type
        return Value(getattr(current_builder.get(), instruction)(node, result_type))


class Variable(Value):
    """A value that a loop carries from one iteration to the next. LLVM keeps it in a register."""

    def __init__(self, initial: Operand) -> None:
        builder, node = current_builder.get(), to_node(initial)
        with builder.goto_entry_block():
            self._pointer = builder.alloca(node.type)
        builder.store(node, self._pointer)

    @property
    def node(self) -> Any:
        return current_builder.get().load(self._pointer)

    def assign_value(self, value: Operand) -> None:
        current_builder.get().store(to_node(value, self._pointer.allocated_type), self._pointer)

    def __iadd__(self, other: Operand) -> "Variable":  # type: ignore[misc]
        self.assign_value(self + other)
        return self


def _is_vector(node_type: Any) -> bool:
    return isinstance(node_type, ir.VectorType)


def _is_float(node_type: Any) -> bool:
    return isinstance(getattr(node_type, "element", node_type), ir.FloatType)


def to_node(operand: Operand, node_type: Any = None) -> Any:
    """The IR of `operand`, converted to `node_type` if it is a Python number or a scalar."""
    if not isinstance(operand, Value):
        node_type = node_type or (FLOAT if isinstance(operand, float) else INT64)
        number = float(operand) if _is_float(node_type) else operand
        return node_type([node_type.element(number)] * LANES if _is_vector(node_type) else number)
    node, builder = operand.node, current_builder.get()
    if not _is_vector(node_type) or _is_vector(node.type):
        return node
    node = builder.trunc(node, INT32) if node.type == INT64 else node
    vector = builder.insert_element(node_type(ir.Undefined), node, INT32(0))
    return builder.shuffle_vector(vector, vector, INT_VECTOR(None))


def _unify_types(*operands: Operand) -> list[Any]:
    values = [Value(each.node) if isinstance(each, Value) else each for each in operands]
    types = [each.node.type for each in values if isinstance(each, Value)]
    common_type = max(types, key=_is_vector, default=None)
    return [to_node(each, common_type) for each in values]


def call_function(name: str, result_type: Any, *nodes: Any) -> Any:
    """Call an LLVM intrinsic or a function of the C library."""
    builder = current_builder.get()
    function = builder.module.globals.get(name) or ir.Function(
        builder.module, ir.FunctionType(result_type, [node.type for node in nodes]), name
    )
    return builder.call(function, nodes)


def emit_loop(start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
    """A run-time `range`. It yields once, for the loop's body to be traced."""
    builder, counter = current_builder.get(), Variable(start)
    header, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(header)
    builder.position_at_end(header)
    builder.cbranch((counter < stop).node, body, end)
    builder.position_at_end(body)
    yield Value(counter.node)
    counter += step
    builder.branch(header)
    builder.position_at_end(end)


def emit_if(condition: Value) -> AbstractContextManager[Any]:
    return current_builder.get().if_then(condition.node)


def select_where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    nodes = _unify_types(if_true, if_false)
    if _is_vector(condition.node.type):
        nodes = [to_node(Value(node), FLOAT_VECTOR if _is_float(node.type) else INT_VECTOR) for node in nodes]
    return Value(current_builder.get().select(condition.node, *nodes))


def take_maximum(a: Value, b: Operand) -> Value:
    """NaN if `a` is NaN."""
    return select_where(a < b, b, a)


def take_minimum(a: Value, b: Operand) -> Value:
    return select_where(a > b, b, a)


def fill_vector(value: Operand) -> Value:
    return Value(to_node(value, FLOAT_VECTOR))


def get_lane_indices() -> Value:
    return Value(INT_VECTOR([INT32(lane) for lane in range(LANES)]))


def permute_lanes(x: Value, get_source: Callable[[int], int]) -> Value:
    node, sources = x.node, INT_VECTOR([INT32(get_source(lane)) for lane in range(LANES)])
    return Value(current_builder.get().shuffle_vector(node, node, sources))


def reduce_lanes(x: Value, combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    """The sum of a vector's elements, or their reduction by another function."""
    for bit in range(LANES.bit_length() - 1):
        x = combine(x, permute_lanes(x, (1 << bit).__xor__))
    return Value(current_builder.get().extract_element(x.node, INT32(0)))


def compute_sqrt(x: Value) -> Value:
    node = x.node
    return Value(
        call_function(f"llvm.sqrt.{f'v{LANES}' if _is_vector(node.type) else ''}f32", node.type, node)
    )


def compute_log(x: Value) -> Value:
    """Of a scalar."""
    return Value(call_function("llvm.log.f32", FLOAT, x.node))


def compute_exp(x: Value) -> Value:
    """2ⁿ·2ʳ with an integer n and |r| ≤ ½, to a relative 2e-7·(1 + |x|). It is exactly 0 below -88."""
    exponent = take_minimum(take_maximum(x * math.log2(math.e), -127), 127)
    shifted = exponent + (1.5 * 2**23 + 127)  # the addition rounds, and leaves n + 127 in the lowest bits
    remainder = exponent - (shifted - (1.5 * 2**23 + 127))
    power: Any = 0.0
    for degree in range(6, -1, -1):  # Taylor's series, by Horner's rule
        coefficient = math.log(2) ** degree / math.factorial(degree)
        power = power * remainder + coefficient if degree < 6 else coefficient
    return power * (shifted.cast_to("bitcast", INT32) << 23).cast_to("bitcast", FLOAT)


def compute_sigmoid(x: Value) -> Value:
    return 1 / (1 + compute_exp(-1 * x))


def round_to_bf16(x: Value) -> Value:
    """The bits of the nearest bf16 numbers, as int16."""
    if HAS_BF16_DOT and _is_vector(x.node.type):
        result_type = ir.VectorType(_BFLOAT, LANES)
        rounded = call_function("llvm.x86.avx512bf16.cvtneps2bf16.512", result_type, x.node)
        return Value(rounded).cast_to("bitcast", INT16)
    bits = x.cast_to("bitcast", INT32)
    return ((bits + ((bits >> 16) & 1) + 0x7FFF) >> 16).cast_to("trunc", INT16)


def add_products(total: Value, a: Value, b: Value) -> Value:
    """total + a·b. If the elements are int32, each holds two bf16 numbers, and both products are added."""
    if _is_float(b.node.type):
        return total + a * b
    pairs_type, builder = ir.VectorType(_BFLOAT, 2 * LANES), current_builder.get()
    pairs = [builder.bitcast(node, pairs_type) for node in _unify_types(a, b)]
    return Value(call_function("llvm.x86.avx512bf16.dpbf16ps.512", FLOAT_VECTOR, total.node, *pairs))
