"""Converting TensorFlow graphs, SavedModels and Keras models to ONNX, through tf2onnx."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx

from ....core.errors import NnperfError, brief, suggest
from ...paths import read_npz
from .inputs import is_shape
from .untrained import WeightPerturber

OPSET = 17
_NOT_OUTPUTS = frozenset({"Const", "Placeholder", "NoOp", "Assert", "PlaceholderWithDefault", "Assign", "SaveV2"})


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


with _quietly():
    import tensorflow as tf
    import tf2onnx


@contextlib.contextmanager
def _nudging_untrained(source: Any) -> Iterator[None]:
    """Perturbs the model's untrained variables, and restores their values on exit."""
    nudger, changed = WeightPerturber(), []
    try:
        for variable in {id(each): each for each in getattr(source, "variables", ())}.values():
            value = np.array(variable.numpy())
            perturbed = nudger.perturbed(value, np.finfo(value.dtype).eps) if value.dtype.kind == "f" else None
            if perturbed is not None:
                changed.append((variable, value))
                variable.assign(perturbed)
        yield
    finally:
        for variable, value in changed:
            variable.assign(value)


def _tensor(name: str) -> str:
    return name if re.search(r":[0-9]+$", name) else f"{name}:0"


def _shape_of(value: Any) -> list[int]:
    return list(value if is_shape(value) else np.shape(value))


def _is_list(inputs: Any) -> bool:
    return isinstance(inputs, list | tuple) and not is_shape(inputs)


def _has_no_rank(placeholder: Any) -> bool:
    return "shape" not in placeholder.attr or bool(placeholder.attr["shape"].shape.unknown_rank)


def _from_graph(graph: Any, inputs: Any, outputs: Sequence[str]) -> onnx.ModelProto:
    """Converts a GraphDef. By default its inputs are the placeholders, and its outputs the nodes nothing reads."""

    nodes = {node.name: node for node in graph.node}
    if any(node.op.startswith(("VarHandleOp", "Variable")) for node in graph.node):
        raise NnperfError("This TensorFlow graph still has variables. Freeze it, or pass its SavedModel.")
    given = {_tensor(name): value for name, value in inputs.items()} if isinstance(inputs, Mapping) else {}
    read = {name.lstrip("^").partition(":")[0] for node in graph.node for name in node.input}
    unread = (name for name, node in nodes.items() if name not in read and node.op not in _NOT_OUTPUTS)
    ends = [_tensor(name) for name in outputs or unread]
    for name in (*given, *ends):
        if name.partition(":")[0] not in nodes:
            raise NnperfError(f"The TensorFlow graph has no node {name!r}. {suggest(name.partition(':')[0], nodes)}")
    starts, seen, pending = list(given), set[str](), [name.partition(":")[0] for name in ends]
    while pending:
        name = pending.pop()
        if name not in seen and _tensor(name) not in given and name in nodes:
            seen.add(name)
            pending += [each.lstrip("^").partition(":")[0] for each in nodes[name].input]
    starts += [_tensor(name) for name, node in nodes.items() if name in seen and node.op == "Placeholder"]
    shapes = {name: _shape_of(value) for name, value in given.items() if value is not None}
    if not given and inputs is not None and len(starts) == 1:
        shapes[starts[0]] = _shape_of(inputs[0] if _is_list(inputs) else inputs)
    try:
        converted = tf2onnx.convert.from_graph_def(
            graph, input_names=starts, output_names=ends, opset=OPSET, shape_override=shapes or None
        )
    except Exception as error:
        shapeless = (name.partition(":")[0] for name in starts if name not in shapes)
        name = next((each for each in shapeless if _has_no_rank(nodes[each])), "")
        if not name:
            raise
        raise NnperfError(
            f"The placeholder {name!r} has no shape, and the graph cannot be converted without one ({brief(error)}).\n"
            f"Give it: inputs={{{name!r}: (1, 40)}}, or on the command line --shape {name}=1,40."
        ) from None
    return cast("onnx.ModelProto", converted[0])


def _from_function(function: Any, signature: Sequence[Any]) -> onnx.ModelProto:

    proto, _ = tf2onnx.convert.from_function(tf.function(function), input_signature=list(signature), opset=OPSET)
    return cast("onnx.ModelProto", proto)


def _from_saved_model(saved: Any) -> onnx.ModelProto:

    signatures = dict(getattr(saved, "signatures", {}))
    if "serving_default" not in signatures and len(signatures) != 1:
        raise NnperfError(
            f"The SavedModel has no serving_default signature (it has: {', '.join(signatures) or 'none'}). "
            "Save it with one, or pass tf.saved_model.load(path).signatures[name]."
        )
    function = signatures.get("serving_default") or next(iter(signatures.values()))
    specs = dict(sorted(function.structured_input_signature[1].items()))
    named = [tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in specs.items()]
    return _from_function(lambda *values: function(**dict(zip(specs, values, strict=True))), named)


def _from_keras(model: Any, inputs: Any) -> onnx.ModelProto:
    import keras

    declared = getattr(model, "inputs", None)
    if declared:
        names = [each.name.partition(":")[0] for each in declared]
        # Keras numbers unnamed inputs by how many tensors the process has made, which must not reach a baseline.
        names = [
            f"input_{index}" if re.fullmatch(r"(keras_tensor|input_layer)(_[0-9]+)?", name) else name
            for index, name in enumerate(names)
        ]
        specs = [tf.TensorSpec(each.shape, each.dtype, name) for each, name in zip(declared, names, strict=True)]
        structure = getattr(model, "_inputs_struct", specs)
        if len(specs) == 1 and not isinstance(structure, dict):
            structure = 0  # Any leaf stands for one bare tensor.
    elif inputs is None:
        raise NnperfError(f"The Keras model {model.name!r} does not declare its inputs. Pass example inputs or shapes.")
    else:
        many = _is_list(inputs)
        numbered = {f"input_{index}": value for index, value in enumerate(inputs if many else [inputs])}
        values = dict(sorted(inputs.items())) if isinstance(inputs, Mapping) else numbered
        specs = [
            tf.TensorSpec(_shape_of(each), getattr(each, "dtype", "float32"), name) for name, each in values.items()
        ]
        structure = dict.fromkeys(values, 0) if isinstance(inputs, Mapping) else [0] * len(specs) if many else 0
    if keras.backend.backend() != "tensorflow":
        raise NnperfError(
            f"Keras is on its {keras.backend.backend()} backend, so this model cannot be converted. "
            "Pass the loaded model with example inputs, or set KERAS_BACKEND=tensorflow."
        )
    return _from_function(
        lambda *tensors: model(tf.nest.pack_sequence_as(structure, list(tensors)), training=False), specs
    )


def _from_session(folder: Path) -> onnx.ModelProto:
    """Converts a TensorFlow 1 SavedModel, whose reference variables can be frozen only in a session."""

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        signatures = tf.compat.v1.saved_model.load(session, ["serve"], str(folder)).signature_def
        signature = signatures.get("serving_default") or next(iter(signatures.values()))
        starts = [info.name for _, info in sorted(signature.inputs.items())]
        ends = [info.name for _, info in sorted(signature.outputs.items())]
        nodes = [name.partition(":")[0] for name in ends]
        frozen = tf.compat.v1.graph_util.convert_variables_to_constants(session, session.graph_def, nodes)
    return _from_graph(frozen, dict.fromkeys(starts), ends)


def _has_reference_variables(folder: Path) -> bool:
    marks = {"saved_model.pb": b"\x12\x0aVariableV2", "saved_model.pbtxt": b'op: "VariableV2"'}
    return any((folder / name).exists() and mark in (folder / name).read_bytes() for name, mark in marks.items())


def _load(path: Path) -> Any:

    try:
        if path.is_dir() or path.name == "saved_model.pb":
            folder = path if path.is_dir() else path.parent
            return folder if _has_reference_variables(folder) else tf.saved_model.load(str(folder))
        if path.suffix == ".keras":
            import keras

            return keras.saving.load_model(path, compile=False)
        return tf.compat.v1.GraphDef.FromString(path.read_bytes())
    except Exception as error:
        raise NnperfError(
            f"TensorFlow {tf.__version__} could not load {path.name}: {type(error).__name__}: {brief(error)}\n"
            "If the file is whole, it needs another TensorFlow or Keras, or a package of custom ops imported first. "
            "Or convert it where it loads, with `python -m tf2onnx.convert`, and pass the .onnx file."
        ) from None


def _convert(source: Any, inputs: Any, outputs: Sequence[str]) -> onnx.ModelProto:

    if isinstance(source, Path):
        return _from_session(source)
    if isinstance(source, tf.Graph):
        source = source.as_graph_def()
    if isinstance(source, tf.compat.v1.GraphDef):
        return _from_graph(source, inputs, outputs)
    if hasattr(source, "structured_input_signature"):
        specs = tf.nest.flatten(source.structured_input_signature)

        def call(*tensors: Any) -> Any:
            args, kwargs = tf.nest.pack_sequence_as(source.structured_input_signature, list(tensors))
            return source(*args, **kwargs)

        return _from_function(call, specs)
    if hasattr(source, "get_config"):
        return _from_keras(source, inputs)
    if hasattr(source, "get_concrete_function"):
        raise NnperfError("A tf.function has no fixed inputs. Pass its get_concrete_function(tf.TensorSpec(...)).")
    return _from_saved_model(source)


def _unconverted(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """The nodes that tf2onnx could not convert. It leaves them in the graph under their TensorFlow op types."""
    for node in graph.node:
        if node.domain in ("", "ai.onnx.converters.tensorflow") and not onnx.defs.has(node.op_type):
            yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _unconverted(attribute.g)


def _expand_erfc(graph: onnx.GraphProto) -> None:
    """Replaces each Erfc with 1 - Erf. Keras writes GELU with Erfc, which tf2onnx does not support."""
    make = onnx.helper.make_node
    for position, node in reversed(list(enumerate(graph.node))):
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _expand_erfc(attribute.g)
        if node.op_type == "Erfc":
            one, cast, erf = (f"{node.name}/{part}" for part in ("one", "CastLike", "Erf"))
            pieces = [
                make("Constant", [], [one], one, value_float=1.0),
                make("CastLike", [one, node.input[0]], [cast], cast),
                make("Erf", node.input, [erf], erf),
                make("Sub", [cast, erf], node.output, node.name),
            ]
            del graph.node[position]
            for piece in reversed(pieces):
                graph.node.insert(position, piece)


def _scope_added_nodes(graph: onnx.GraphProto) -> None:
    """Gives each node that tf2onnx added without a scope, as for an Einsum, the scope of the node that it feeds."""
    scopes: dict[str, str] = {}
    for node in reversed(graph.node):
        if re.fullmatch(r"[^/]+__[0-9]+", node.name):
            known = (name.rpartition("/")[0] or scopes.get(name) for name in node.output)
            node.name = "/".join(filter(None, (next(filter(None, known), None), node.name)))
        scopes.update(dict.fromkeys(node.input, node.name.rpartition("/")[0]))


def _name_batch_axes(proto: onnx.ModelProto) -> None:
    """Gives dynamic axes stable names for `dims`. tf2onnx numbers them with a counter shared by all conversions."""
    names = {}
    for info in proto.graph.input:
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if dim.dim_param.startswith("unk__"):
                names[dim.dim_param] = f"{info.name}[{axis}]" if axis else "batch"
    for info in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_param in names:
                dim.dim_param = names[dim.dim_param]
            elif dim.dim_param.startswith("unk__"):
                dim.ClearField("dim_param")


def convert(source: Any, inputs: Any, outputs: Sequence[str], root: Path) -> tuple[onnx.ModelProto, str]:
    """Converts a TensorFlow or Keras model, and returns the ONNX model and its name."""
    name = str(getattr(source, "name", None) or type(source).__name__)
    if isinstance(inputs, str | os.PathLike):
        inputs = read_npz(inputs, root)
    with _quietly():
        tf2onnx.utils.INTERNAL_NAME = 1  # Its counter for new nodes, so that names repeat from one run to the next.
        try:
            source = _load(source) if isinstance(source, Path) else source
            if not getattr(source, "built", True):  # It makes its variables when it is first called.
                _convert(source, inputs, outputs)
            with _nudging_untrained(source):
                proto = _convert(source, inputs, outputs)
        except NnperfError:
            raise
        except Exception as error:
            raise NnperfError(
                f"{name} could not be converted from TensorFlow: {type(error).__name__}: {brief(error)}\n"
                "Check that the file is whole, and the names and shapes of its inputs and outputs."
            ) from None
    _expand_erfc(proto.graph)
    if left := list(_unconverted(proto.graph)):
        kinds = Counter(node.op_type for node in left)
        listed = ", ".join(f"{kind} (at {next(node.name for node in left if node.op_type == kind)})" for kind in kinds)
        recurrent = " For a Keras LSTM or GRU, set use_cudnn=False." if any("Cudnn" in kind for kind in kinds) else ""
        raise NnperfError(
            f"tf2onnx left these ops of {name} unconverted, and onnxruntime cannot run them: {listed}. "
            f"Replace those layers, or cut the model before them.{recurrent}"
        )
    _scope_added_nodes(proto.graph)
    _name_batch_axes(proto)
    return proto, name
