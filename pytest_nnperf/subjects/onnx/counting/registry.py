"""The table of formulas and shape rules, by domain and op type."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, TypeVar

from ....core.errors import NnperfError, brief
from ....core.results import Shape
from ...arithmetic import Cost
from ..model import dtypes
from ..model.graph import STANDARD, Node
from .values import OpCall, UnknownError, Value

CostRule = Callable[[OpCall], Cost | int]
ShapeRule = Callable[[OpCall], Sequence[Value] | None]
"""Returns the outputs, or None to leave the call to onnx's own inference."""
C = TypeVar("C", bound=CostRule)
S = TypeVar("S", bound=ShapeRule)
Key = tuple[str, str]


@dataclass(frozen=True)
class Formula:
    cost: CostRule
    revision: int = 1
    """The formula's version. Raise it when results change, so that old baselines are recounted and not failed."""
    summary: str = ""
    owner: str | None = None
    """For a user's formula, its qualified name."""


FORMULAS: dict[Key, Formula] = {}
SHAPE_RULES: dict[Key, ShapeRule] = {}


def _keys(op_types: str, domains: str | Iterable[str]) -> list[Key]:
    return [
        (domain, name) for domain in ([domains] if isinstance(domains, str) else domains) for name in op_types.split()
    ]


def _add(table: dict[Key, Any], key: Key, entry: object) -> None:
    if key in table:
        raise NnperfError(f"The op {key[1]!r} of domain {key[0]!r} already has a formula. Register each op once.")
    table[key] = entry


def formula(op_types: str, domain: str | Iterable[str] = STANDARD, *, revision: int = 1) -> Callable[[C], C]:
    """Registers the cost of the space-separated op types. The docstring's first line goes in the manual."""

    def register(function: C) -> C:
        for key in _keys(op_types, domain):
            _add(FORMULAS, key, Formula(function, revision, (function.__doc__ or "").partition("\n")[0]))
        return function

    return register


def shape_rule(op_types: str, domain: str | Iterable[str] = STANDARD) -> Callable[[S], S]:
    def register(function: S) -> S:
        for key in _keys(op_types, domain):
            _add(SHAPE_RULES, key, function)
        return function

    return register


def find_formula(node: Node) -> Formula | None:
    return FORMULAS.get((node.domain, node.op_type)) or FORMULAS.get(("*", node.op_type))


def find_shape_rule(node: Node) -> ShapeRule | None:
    if (node.domain, node.op_type) in FORMULAS:
        return SHAPE_RULES.get((node.domain, node.op_type))
    return SHAPE_RULES.get(("*", node.op_type))


def register_formula(
    op_type: str,
    function: CostRule | None = None,
    *,
    domain: str | None = None,
    shapes: Callable[[OpCall], Sequence[Sequence[int]]] | None = None,
    revision: int = 1,
) -> Any:
    """Registers a cost formula for an op. Use it as a decorator, or pass the function.

    The function takes an `OpCall` and returns a `Cost`, or a number of MACs. With no `domain` it serves that op type
    in every domain that has no formula of its own. `shapes` returns the shape of each output; without it, shapes come
    from a run. Raise `revision` when the formula changes, so that baselines are recounted.

    Example: `register_formula("Scale2", lambda op: Cost(elementwise_flops=op.size(0)), domain="com.example")`
    """
    if not isinstance(op_type, str) or not (function is None or callable(function)):
        raise NnperfError("Write @register_formula('MyOp', domain='com.example') above a function of one argument.")

    def guarded(rule: Callable[[OpCall], Any], convert: Callable[[OpCall, Any], Any]) -> Callable[[OpCall], Any]:
        def call(op: OpCall) -> Any:
            try:
                return convert(op, rule(op))
            except UnknownError:
                raise
            except Exception as error:
                raise NnperfError(
                    f"The formula for {op_type} failed on {op.node.name!r}: {type(error).__name__}: {brief(error)}"
                ) from error

        return call

    def register(cost: CostRule) -> CostRule:
        key = ("*" if domain is None else STANDARD if domain == "ai.onnx" else domain, op_type)
        owner = f"{cost.__module__}.{getattr(cost, '__qualname__', '')}"
        if key in FORMULAS and FORMULAS[key].owner == owner and "<" not in owner:  # Its module was imported again.
            del FORMULAS[key]
            SHAPE_RULES.pop(key, None)
        built_in = (STANDARD, op_type)
        entry = Formula(guarded(cost, _checked_cost), revision, owner=owner)
        _add(FORMULAS, built_in if domain is None and built_in in FORMULAS else key, entry)
        if shapes is not None:
            SHAPE_RULES[key] = guarded(shapes, _checked_shapes)
        return cost

    return register if function is None else register(function)


def _checked_cost(op: OpCall, result: Any) -> Cost:
    if result is None:
        raise ValueError("it returned None; return a Cost or a number of MACs")
    cost = result if isinstance(result, Cost) else Cost(result)
    if any(count < 0 or count != int(count) for count in vars(cost).values()):
        raise ValueError("counts must be whole numbers, 0 or more")
    return replace(cost, **{name: int(count) for name, count in vars(cost).items()})


def _checked_shapes(op: OpCall, shapes: Any) -> list[Value]:
    return [Value(op.dtype() if op.has(0) else 0, tuple(map(operator.index, shape))) for shape in shapes]


def cost_of_foreign_op(
    domain: str,
    op_type: str,
    arguments: Mapping[str, Any],
    inputs: Sequence[tuple[str, Shape]],
    outputs: Sequence[tuple[str, Shape]],
) -> Cost | None:
    """The cost by a user's formula of a non-ONNX op, such as torch's, or None. Its arguments act as attributes."""
    found = FORMULAS.get((domain, op_type)) or FORMULAS.get(("*", op_type))
    if found is None:
        return None
    codes = {name: code for code, name in dtypes.NAMES.items()}
    given, made = ([Value(codes.get(dtype, 0), shape) for dtype, shape in side] for side in (inputs, outputs))
    node: Any = SimpleNamespace(name=op_type, op_type=op_type, outputs=[True] * len(made), attr=arguments.get)
    cost = found.cost(OpCall(node, given, made))
    assert isinstance(cost, Cost)
    return cost
