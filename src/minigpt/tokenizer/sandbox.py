"""Rendering an untrusted Jinja template, with `transformers`' settings and bounded time and memory.

Jinja's sandbox blocks access to Python. The bounds come from rewriting the syntax tree: every loop iteration
and every computed value is charged to a budget.
"""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from minigpt.errors import UserError

TIMEOUT_SECONDS = 2.0  # of CPU time
MAX_TEMPLATE_LENGTH = 100_000
_MAX_ADDED_LENGTH = 1_000_000  # characters of output beyond twice the input
_INTERMEDIATE_SIZE_FACTOR = 32  # the total size of all computed values, relative to the output's limit
_BUDGET_KEY = "render budget"  # not an identifier, so that a template cannot assign to it
# None of these can return a value that is much larger than its arguments, except `join` and `replace`.
_FILTERS = {"capitalize", "count", "d", "default", "dictsort", "first", "float", "int", "items", "last"}
_FILTERS |= {"length", "list", "lower", "map", "max", "min", "reject", "rejectattr", "reverse", "safe"}
_FILTERS |= {"select", "selectattr", "sort", "string", "title", "trim", "unique", "upper"}
_STRING_METHODS = {"capitalize", "count", "endswith", "find", "join", "lower", "lstrip", "replace", "rfind"}
_STRING_METHODS |= {"rsplit", "rstrip", "split", "splitlines", "startswith", "strip", "title", "upper"}
_CHARGED_NODES = (nodes.Add, nodes.Call, nodes.Concat, nodes.Dict, nodes.Filter, nodes.List, nodes.Tuple)


class _Budget:
    def __init__(self, size: float) -> None:
        self.size = size
        self.deadline = time.thread_time() + TIMEOUT_SECONDS
        self.next_check = 0.0  # `thread_time` is a system call, and `monotonic` is not

    def charge_size(self, size: int) -> None:
        self.size -= size
        if self.size < 0:
            raise TemplateError("its values exceed the size limit")
        if (now := time.monotonic()) > self.next_check:
            self.next_check = now + 0.05
            if time.thread_time() > self.deadline:
                raise TemplateError(f"it exceeds the timeout of {TIMEOUT_SECONDS:g} s")


def _measure_size(value: Any) -> int:
    """About the length of `str(value)`."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return 1 + sum(map(_measure_size, value)) if isinstance(value, list | tuple) else 1


@pass_context
def _charge_value(context: Context, value: Any) -> Any:
    context.parent[_BUDGET_KEY].charge_size(_measure_size(value))
    return value


@pass_context
def _charge_iterations(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        context.parent[_BUDGET_KEY].charge_size(1)
        yield item


@pass_context
def _join_items(context: Context, items: Iterable[Any], separator: str = "") -> str:
    texts = [_charge_value(context, str(item)) for item in items]
    context.parent[_BUDGET_KEY].charge_size(len(texts) * len(separator))
    return separator.join(texts)


@pass_context
def _replace_text(context: Context, text: Any, old: str, new: str, count: int = -1) -> str:
    context.parent[_BUDGET_KEY].charge_size(str(text).count(old) * len(new))
    return str(text).replace(old, new, count)


def _dump_json(value: Any, indent: int | None = None, ensure_ascii: bool = False) -> str:
    return json.dumps(value, indent=indent and min(indent, 8), ensure_ascii=ensure_ascii)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


class _OpaqueNamespace(Namespace):
    def __repr__(self) -> str:  # nested namespaces would have a representation of exponential size
        return "<Namespace>"


class _BudgetTransformer(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _apply_filter("charge_iterations", node.iter)
        elif isinstance(node, nodes.CallBlock):  # it passes its body to the call, which must stay outermost
            node.call = node.call.node  # type: ignore[assignment]
        elif isinstance(node, nodes.Output):
            node.nodes = [_apply_filter("charge_value", child) for child in node.nodes]
        elif isinstance(node, _CHARGED_NODES) and getattr(node, "ctx", "load") == "load":
            return _apply_filter("charge_value", node)
        return node


def _apply_filter(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _GenerationTag(Extension):
    """`{% generation %}` marks a reply for `transformers`, and renders its body unchanged."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _BoundedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self) -> None:
        extensions = [loopcontrols, _GenerationTag]
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions)
        self.filters = {name: self.filters[name] for name in _FILTERS} | {
            "charge_value": _charge_value,
            "charge_iterations": _charge_iterations,
            "join": _join_items,
            "replace": _replace_text,
            "tojson": _dump_json,
        }
        del self.globals["lipsum"]
        self.globals |= {"namespace": _OpaqueNamespace, "raise_exception": _raise_exception}
        self.globals["strftime_now"] = lambda format: datetime.now().strftime(format[:100])

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_allowed = attr in _STRING_METHODS if isinstance(obj, str) else not isinstance(obj, int)
        return is_allowed and super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> None:
        """`str.format` takes an unbounded width, so it is left to `is_safe_attribute` to refuse."""

    def call(self, context: Context, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(text := getattr(function, "__self__", None), str):
            if function.__name__ == "join":
                return _join_items(context, args[0], text)
            if function.__name__ == "replace":
                return _replace_text(context, text, *args)
        context.parent[_BUDGET_KEY].charge_size(1)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        operands = left, right
        if operator == "**" or (operator == "%" and isinstance(left, str)):
            raise TemplateError(f"the operator {operator} is not supported")
        if any(isinstance(operand, int) and abs(operand) > 2**63 for operand in operands):
            raise TemplateError("an integer exceeds 64 bits")
        if operator == "*" and not all(isinstance(operand, int | float) for operand in operands):
            count, sequence = operands if isinstance(left, int) else operands[::-1]
            context.parent[_BUDGET_KEY].charge_size(max(count, 0) * _measure_size(sequence))
        return super().call_binop(context, operator, left, right)


class SandboxedTemplate:
    def __init__(self, source: str) -> None:
        if len(source) > MAX_TEMPLATE_LENGTH:
            raise UserError(f"The chat template has over {MAX_TEMPLATE_LENGTH:,} characters. Shorten it.")
        environment = _BoundedEnvironment()
        try:
            tree = _BudgetTransformer().visit(environment.parse(source))
            self._template = environment.from_string(tree.set_environment(environment))
        except (TemplateError, RecursionError, SyntaxError, ValueError) as error:
            raise UserError(
                f"The chat template is invalid: {error}. Correct the model's template."
            ) from error

    def render_text(self, variables: dict[str, Any]) -> str:
        max_length = _MAX_ADDED_LENGTH + 2 * _measure_size(variables)
        try:
            text = self._template.render(
                variables | {_BUDGET_KEY: _Budget(_INTERMEDIATE_SIZE_FACTOR * max_length)}
            )
            if len(text) > max_length:
                raise TemplateError(f"its output exceeds {max_length:,} characters")
        except Exception as error:  # a template can raise anything
            raise UserError(
                f"The chat template cannot render the conversation: {str(error)[:500].rstrip('.')}. "
                "Correct the messages or the model's template."
            ) from error
        return text
