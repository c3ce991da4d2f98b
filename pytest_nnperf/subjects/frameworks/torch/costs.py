"""The table of what each torch op costs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, TypeVar

import torch

from ....core.errors import NnperfError
from ....core.results import Shape
from ...arithmetic import Cost, in_complex_numbers
from .tensors import Packed, dtype_name, shape_of, tensors_in


class TorchCall:
    """One call of an op, as a formula sees it. `call["weight"]` is an argument, by its name in the op's schema."""

    def __init__(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any, packed: Packed) -> None:
        self.op, self.args, self.kwargs, self.result, self._packed = op, args, kwargs, result, packed
        self.conv_transpose = "input"
        self.domain: str = op.namespace
        self.name: str = op.__name__.partition(".")[0]

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The arguments by name. Those that were left at their default are absent."""
        declared = self.op._schema.arguments if hasattr(self.op, "_schema") else ()
        return dict(zip((each.name for each in declared), self.args, strict=False)) | self.kwargs

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    @cached_property
    def inputs(self) -> list[Any]:
        return list(tensors_in((*self.args, *self.kwargs.values())))

    @cached_property
    def outputs(self) -> list[Any]:
        return list(tensors_in([self.result]))

    @property
    def size(self) -> int:
        """The number of elements of the first input."""
        return int(self.inputs[0].numel())

    @property
    def output_size(self) -> int:
        return int(self.outputs[0].numel())

    @property
    def is_backward(self) -> bool:
        return "backward" in self.name

    def weights(self, value: Any) -> Iterator[Any]:
        """The tensors in an argument, unpacked if they were packed for a quantised kernel."""
        return self._packed.unpack(value)

    def weight_shape(self, value: Any) -> Shape:
        return shape_of(next(self.weights(value)))


Rule = Callable[[TorchCall], Cost]
R = TypeVar("R", bound=Rule)
FORMULAS: dict[tuple[str, str], Rule] = {}


def formula(names: str, domain: str = "aten") -> Callable[[R], R]:
    """Registers the cost of the space-separated ops, and so of their in-place forms."""

    def register(rule: R) -> R:
        for name in names.split():
            assert (domain, name) not in FORMULAS, name
            FORMULAS[domain, name] = rule
        return rule

    return register


def with_gradients(names: str) -> str:
    return " ".join(f"{name} {name}_backward" for name in names.split())


def each_rank(*patterns: str) -> str:
    """The names of the ops for one, two and three dimensions, whose number stands at each pattern's `{}`."""
    return " ".join(pattern.format(rank) for pattern in patterns for rank in (1, 2, 3))


def _one_per_output(call: TorchCall) -> Cost:
    return Cost(elementwise_flops=call.output_size if call.outputs else call.size)


def _is_pointwise(op: Any, name: str) -> bool:
    """Whether any overload of the op is tagged pointwise, since some in-place forms lack the tag."""
    packet = getattr(torch.ops.aten, name, None)
    forms = [op, *(getattr(packet, each) for each in packet.overloads())] if packet else [op]
    return any(torch.Tag.pointwise in form.tags for form in forms)


def is_view(op: Any) -> bool:
    """Whether it only describes existing memory in another way."""
    return bool(getattr(op, "is_view", False)) or torch.Tag.inplace_view in getattr(op, "tags", ())


@cache
def find_rule(op: Any) -> Rule | None:
    name = op.__name__.partition(".")[0]
    plain = name if name.endswith("__") else name.removesuffix("_")
    if (op.namespace, plain) in FORMULAS or op.namespace != "aten":
        return FORMULAS.get((op.namespace, plain))
    if is_view(op) or torch.Tag.view_copy in op.tags:
        return FORMULAS["aten", "clone"]
    if plain.startswith("_foreach_"):
        return FORMULAS["aten", "_foreach"]
    return _one_per_output if _is_pointwise(op, plain) else None


def _users_cost(call: TorchCall) -> Cost | None:
    """The cost by a user's formula, or None. If the registry is not imported, no formula has been registered."""
    registry = sys.modules.get("pytest_nnperf.subjects.onnx.counting.registry")
    if registry is None:
        return None
    inputs, outputs = ([(dtype_name(each), shape_of(each)) for each in side] for side in (call.inputs, call.outputs))
    cost: Cost | None = registry.cost_of_foreign_op(call.domain, call.name, call.arguments, inputs, outputs)
    return cost


def _torchs_cost(call: TorchCall) -> Cost | None:
    """The cost by a formula from `torch.utils.flop_counter.register_flop_formula`, which gives FLOPs."""
    registry = getattr(sys.modules.get("torch.utils.flop_counter"), "flop_registry", {})
    if (count := registry.get(getattr(call.op, "overloadpacket", call.op))) is None:
        return None
    try:
        return Cost(int(count(*call.args, **call.kwargs, out_val=call.result)) // 2)
    except Exception as error:
        raise NnperfError(f"The FLOP formula that torch has for {call.op} raised {error!r}. Correct it.") from None


def cost_of(call: TorchCall, rule: Rule | None) -> Cost | None:
    """The cost of a call. None if there is no formula, or it does not fit this form of the op."""
    if rule is None:
        return _users_cost(call) or _torchs_cost(call)
    try:
        cost = rule(call)
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):
        return None  # Another release of torch may give the op other arguments, and that must not end the call.
    if call.name.startswith("_fft") or not any(each.is_complex() for each in call.inputs):
        return cost
    return in_complex_numbers(cost)
