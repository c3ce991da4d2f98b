"""Counting the operations, parameters and memory of a model for given inputs."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from pathlib import Path

from onnx import AttributeProto, helper

from ....core.errors import NnperfError
from ....core.garbage import collector_paused
from ....core.results import NO_FORMULA, LiveTensor, Op, Result, Shape, TensorInfo
from ...runners import Failure, RunnerError
from ..model import dtypes, generate, roles
from ..model.graph import Graph, Model, Node, Parameter
from ..model.inputs import Feeds
from ..model.provenance import SHARED_LINE, locate
from ..model.weights import Weight, attribute_weights, is_integer_table
from . import sizes
from .control import Observed
from .formulas.classical import trees_of
from .registry import find_formula
from .values import Value
from .walk import GraphWalk, alive_at

METHOD_REVISION = 1
"""The revision of counting as a whole. Raise it when shape inference, weight detection or liveness alters counts."""
_INTEGER_TABLES_REVISION = 2
"""The revision from which integer tables are weights. It applies only to models that have one."""
_SETTINGS_REVISION = 3
"""The revision from which a generated input that is a setting gets a value that the model expects."""
_MAX_ATTRIBUTE_CHARS = 48
_MAX_SETTING_LENGTH = 8
_LIMIT_NAME = re.compile("(^|[^a-z])(max|min)")
Observer = Callable[[Model], Observed | str]
"""Runs a model once. Returns the reason instead if it cannot be loaded."""


def revisions(model: Model) -> dict[str, int]:
    """Each op type's formula revision, or 0. Baselines store them to distinguish formula fixes from model changes."""
    found = {node.op_type: formula.revision if (formula := find_formula(node)) else 0 for node in model.nodes}
    data = roles.input_dependent(model)
    has_table = any(is_integer_table(model, tensor, stored, data) for tensor, stored in model.stored.items())
    has_setting = any(generate.setting_for(model, tensor) is not None for tensor in model.required_inputs)
    return {"*": max(METHOD_REVISION, has_table * _INTEGER_TABLES_REVISION, has_setting * _SETTINGS_REVISION)} | found


@collector_paused()
def count(model: Model, feeds: Feeds, conv_transpose: str, root: Path, observe: Observer | None = None) -> Result:
    """Counts the model from inferred shapes. It calls `observe` to run the model only if some cannot be inferred."""
    walk = GraphWalk(model, feeds, conv_transpose, None)
    notes = list(feeds.notes)
    if observe and not all(value.known for node in model.nodes for value in _uncounted_outputs(walk, node)):
        try:
            seen = observe(model)
        except RunnerError as error:
            if walk.problems and error.failure is Failure.RUN:
                raise _input_error(walk) from None
            raise
        if isinstance(seen, str):
            if walk.problems:
                raise _input_error(walk)
            notes.append(f"Some shapes need a run, and the model could not be run: {seen}")
            seen = _observe_without_unknown_ops(model, observe)
        if seen:
            walk = GraphWalk(model, feeds, conv_transpose, seen)
    unsupported = (node for node, tally in walk.tallies.items() if tally.uncounted == NO_FORMULA)
    if any(not value.known for node in unsupported for value in _uncounted_outputs(walk, node)):
        declared = GraphWalk(model, feeds, conv_transpose, walk.observed, trust_declared=True)
        if declared.used_declared and not declared.has_stale_declarations():
            walk = declared
            notes.append("Shapes after ops with no formula are the ones that the file declares.")
    result = _result(walk, root, [*notes, *_control_input_notes(walk), *_empty_product_notes(walk)])
    return result if model.own_params is None else _with_own_params(result, model)


def _control_input_notes(walk: GraphWalk) -> Iterator[str]:
    """A note for each generated input that decides a branch or a shape, except the data's masks and lengths."""
    model, feeds = walk.model, walk.feeds
    for tensor in model.required_inputs:
        name = model.names[tensor]
        shape = feeds.types[name][1]
        is_short = prod(shape) == 1 or (len(shape) == 1 and 0 < shape[0] <= _MAX_SETTING_LENGTH)
        if tensor not in walk.shaping or name in feeds.given or not is_short:
            continue
        is_mask = "mask" in name.lower() and len(shape) > 1
        is_length = generate.length(model, tensor, feeds.types) is not None and not _LIMIT_NAME.search(name.lower())
        if not (is_mask or is_length):
            values = feeds.array(name)
            value = values.item() if values.size == 1 else values.tolist()
            yield f"The input {name!r} decides a branch or a shape, and was generated as {value!r}. Set it with inputs."


def _empty_product_notes(walk: GraphWalk) -> Iterator[str]:
    if found := walk.empty_products():
        others = f" So do {len(found) - 1} more." if len(found) > 1 else ""
        yield f"{found[0].text}, and does no work.{others} Check the sizes and values of the inputs."


def _input_error(walk: GraphWalk) -> NnperfError:
    """The error for inputs that do not fit the model. It suggests axis sizes that would fit, if it finds any."""
    model, symbols = walk.model, walk.feeds.symbols
    found = (sizes.find_working_sizes(model, walk.feeds.resized, symbols) if symbols else None) or {}
    fixes = []
    for axis, size in found.items():
        if size > (given := symbols[axis]):
            fixes.append(f"The axis {axis!r} is too small at {given}. Try {size}.")
        elif size < given:
            most = sizes.largest(model, walk.feeds.resized, found, axis, given)
            fixes.append(f"The axis {axis!r} is too large at {given}. Try {most}.")
    if symbols and not fixes:
        for axis in sizes.axes_affecting_problem(model, walk.feeds.resized, symbols):
            fixes.append(f"That follows from the axis {axis!r}, which is {symbols[axis]}. Give it the size you use.")
    fixes += _control_input_notes(walk)
    fix = " ".join(fixes) or "Check their shapes, and that the model runs in onnxruntime by itself."
    return NnperfError(f"{model.name} does not fit its inputs: {walk.problems[0].text}. {fix}")


def _uncounted_outputs(walk: GraphWalk, node: Node) -> list[Value]:
    tally = walk.tallies[node]
    if not tally.uncounted:
        return []
    if tally.uncounted != NO_FORMULA:
        return [Value()]
    return [value for tensor, value in zip(node.outputs, tally.outputs, strict=False) if tensor]


def _observe_without_unknown_ops(model: Model, observe: Observer) -> Observed:
    """Runs the part of the model that needs no op without a formula."""
    blocked: set[int] = set()
    for node in model.graph.nodes:
        if not blocked.isdisjoint(node.reads) or not all(map(find_formula, Graph([node], [], [], []).walk())):
            blocked.update(node.outputs)
    ends = [
        tensor
        for node in model.graph.nodes
        for tensor in node.outputs
        if tensor and tensor not in blocked and tensor not in model.stored
    ]
    if not blocked or not ends:
        return {}
    part = model.computing(ends)
    seen = observe(part)
    return {} if isinstance(seen, str) else {model.numbers[part.nodes[number]]: runs for number, runs in seen.items()}


def _owners(walk: GraphWalk) -> dict[Node, Weight]:
    """The weights of each node. A weight belongs to the first op that applies it to data, or else that reads it."""
    model, owned = walk.model, dict[Node, Weight]()
    for tensor, weight in walk.weights.items():
        owner, current = model.producers.get(tensor), tensor
        while readers := model.consumers.get(current):
            owner = readers[0][0]
            if not owner.outputs or not walk.values.get(owner.outputs[0], Value()).constant:
                break
            current = owner.outputs[0]
        if owner is not None:
            params, size = owned.get(owner, (0, 0))
            owned[owner] = Weight(params + weight.params, size + weight.bytes)
    return owned


@lru_cache(maxsize=1024)
def _attribute_text(content: bytes, hides_lists: bool) -> str:
    attribute = AttributeProto.FromString(content)
    if attribute.type == AttributeProto.FLOAT:
        text = f"{attribute.f:.6g}"
    elif attribute.type == AttributeProto.FLOATS:  # They may be trained values.
        text = f"[{len(attribute.floats)}]"
    elif attribute.type in (AttributeProto.INT, AttributeProto.INTS, AttributeProto.STRING, AttributeProto.STRINGS):
        value = helper.get_attribute_value(attribute)
        items = value if isinstance(value, list) else [value]
        text = ",".join(item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in items)
    else:
        return ""
    if len(text) > _MAX_ATTRIBUTE_CHARS or (hides_lists and (attribute.strings or attribute.ints)):
        text = "#" + hashlib.sha256(text.encode()).hexdigest()[:8]
    return f"{attribute.name}={text}"


def _attributes(node: Node) -> str:
    is_learned = node.op_type in roles.WITH_VOCABULARIES or node.op_type.endswith("Classifier")
    texts = (_attribute_text(attribute.SerializeToString(), is_learned) for attribute in node.attributes.values())
    return " ".join(sorted(filter(None, texts)))


def _shapes(tensors: Sequence[int], values: Sequence[Value | None]) -> tuple[Shape | None, ...]:
    return tuple([value.shape for tensor, value in zip(tensors, values, strict=False) if tensor and value is not None])


def _result(walk: GraphWalk, root: Path, notes: list[str]) -> Result:
    model, owned, numbers = walk.model, _owners(walk), walk.model.numbers
    parents = {inner: numbers[node] for node in model.nodes for graph in node.graphs.values() for inner in graph.nodes}
    weights = list(walk.weights.values())
    ops = []
    for node, tally in walk.tallies.items():
        scope, source, stack = locate(model, node, root)
        params, weight_bytes = owned.get(node, (0, 0))
        if node.domain:
            inside = attribute_weights(node)
            params, weight_bytes = params + inside.params, weight_bytes + inside.bytes
            weights.append(inside)
        producers = (model.producers.get(tensor) for tensor in node.reads)
        op = Op(
            name=node.name,
            op_type=node.op_type,
            domain=node.domain,
            scope=scope,
            source=source,
            stack=stack,
            attributes=_attributes(node) if node.attributes else "",
            dtype=dtypes.NAMES.get(tally.outputs[0].dtype, "") if tally.outputs else "",
            input_shapes=_shapes(node.inputs, tally.inputs or ()),
            output_shapes=_shapes(node.outputs, tally.outputs),
            macs=None if tally.uncounted else tally.macs,
            elementwise_flops=None if tally.uncounted else tally.elementwise_flops,
            params=params,
            weight_bytes=weight_bytes,
            output_bytes=tally.output_bytes,
            workspace_bytes=tally.workspace_bytes,
            live_bytes=tally.live_bytes,
            calls=tally.calls,
            parent=parents.get(node),
            producers=tuple({numbers[producer]: None for producer in producers if producer}),
            depends_on_values=tally.varies,
            uncounted=tally.uncounted,
            trees=trees_of(node),
        )
        ops.append(op)
    if any(op.depends_on_values for op in ops):
        notes.append("Some counts depend on input values (shapes, branches or trips); they hold for these inputs.")
    if any(frame.text.endswith(SHARED_LINE) for op in ops for frame in op.stack[-1:]):
        notes.append("Where a BatchNorm was folded into the layer before it, the norm's source line stands for both.")
    return Result(
        model=model.name,
        macs=sum(op.macs or 0 for op in ops),
        elementwise_flops=sum(op.elementwise_flops or 0 for op in ops),
        params=sum(weight.params for weight in weights),
        weight_bytes=sum(weight.bytes for weight in weights),
        peak_activation_bytes=walk.peak_bytes,
        ops=tuple(ops),
        inputs=walk.feeds.infos,
        outputs=tuple(
            TensorInfo(model.names[tensor], dtypes.NAMES.get(value.dtype, ""), value.shape)
            for tensor, value in zip(model.graph.outputs, walk.outputs, strict=True)
        ),
        peak_tensors=_peak_tensors(walk),
        notes=tuple(notes),
    )


def _peak_tensors(walk: GraphWalk) -> tuple[LiveTensor, ...]:
    model, nodes = walk.model, walk.model.graph.nodes
    if not walk.peak_bytes:
        return ()
    position = max(range(len(nodes)), key=lambda index: walk.tallies[nodes[index]].live_bytes)
    tensors = [
        LiveTensor(model.names[tensor], model.producers[tensor].name, value.shape, value.nbytes)
        for tensor in alive_at(model.graph, position)
        if (value := walk.values[tensor]).nbytes and not value.constant
    ]
    if workspace := walk.tallies[nodes[position]].workspace_bytes:
        tensors.append(LiveTensor("(workspace)", nodes[position].name, None, workspace))
    return tuple(sorted(tensors, key=lambda tensor: -tensor.bytes))


def _holding_scopes(parameter: Parameter) -> Iterator[str]:
    """The parameter's modules, and then their parents, which may use a child's weights without calling it."""
    yield from parameter.modules
    scope = parameter.modules[0]
    while scope:
        yield (scope := scope.rpartition(".")[0])


def _with_own_params(counts: Result, model: Model) -> Result:
    """The counts with each parameter assigned to an op of its module, or a folded norm's to the layer before it.

    `params` is the torch module's own, since its export copies tied weights, folds norms and stores states.
    """
    readers: dict[str, list[int]] = {}
    for position, op in enumerate(counts.ops):
        if op.params:
            readers.setdefault(op.scope, []).append(position)
    every = [position for positions in readers.values() for position in positions]
    owned = [0] * len(counts.ops)
    last: int | None = None
    for parameter in model.own_params or ():
        candidates = next((readers[scope] for scope in _holding_scopes(parameter) if scope in readers), every)
        fitting = [at for at in candidates if counts.ops[at].params - owned[at] >= parameter.size]
        if parameter.is_of_a_batch_norm and parameter.modules[0] not in readers and last is not None:
            owned[last] += parameter.size
        elif fitting:
            last = min(fitting, key=lambda at: counts.ops[at].params - owned[at])
            owned[last] += parameter.size
    ops = tuple(op if op.params == own else replace(op, params=own) for op, own in zip(counts.ops, owned, strict=True))
    total = sum(owned) if model.is_part else sum(each.size for each in model.own_params or ())
    return replace(counts, ops=ops, params=total, exported_params=counts.params)
