"""Opening a model from a path, bytes, a ModelProto, or a torch, TensorFlow or Keras object."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import json
import os
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto

from ....core.errors import NnperfError, brief
from ....core.files import LFS_POINTER_START
from ....core.settings import Settings
from ....core.units import some_of
from ...paths import find_file, holds_saved_model
from ...subject_arguments import TENSORFLOW_PACKAGES, packages_of
from .build import build
from .graph import Model
from .skim import TruncatedError, skim_file, skim_proto

_IR_VERSION_KEY = 8
"""The first byte of an ONNX file."""
_EXPORT_HINT = "Load it into its model and pass that, or export it to ONNX."
_SIGNATURES = (
    (0, LFS_POINTER_START, "is a Git LFS pointer. Run `git lfs pull`, or set `lfs: true` in CI."),
    (0, b"PK\x03\x04", f"is a zip archive such as a PyTorch checkpoint, not an ONNX model. {_EXPORT_HINT}"),
    *((0, bytes([0x80, n]), f"is a pickled checkpoint, not an ONNX model. {_EXPORT_HINT}") for n in range(2, 6)),
    (0, b"\x89HDF", f"is an HDF5 checkpoint, not an ONNX model. {_EXPORT_HINT}"),
    (0, b"GGUF", "is a GGUF checkpoint, not an ONNX model. Export the model to ONNX."),
    (0, b"\x1f\x8b", "is compressed with gzip. Unpack it first."),
    (0, b"\x93NUMPY", "is a numpy array, not a model. Pass the .onnx file."),
    (4, b"ORTM", "is in onnxruntime's .ort format. Pass the .onnx file that it was made from."),
    (4, b"TFL3", "is a TensorFlow Lite model. Convert it with `python -m tf2onnx.convert --tflite`."),
    (6, b'\x00\x00{"', f"is a safetensors checkpoint, not an ONNX model. {_EXPORT_HINT}"),
)  # fmt: skip
_START_PATTERNS = {
    "onnxtxt": re.compile(
        rb"<\s*(ir_version|opset_import|producer_\w+|domain|model_version|doc_string|metadata_props)\s*:"
    ),
    "page": re.compile(rb"<"),
    "json": re.compile(rb'\{\s*"'),
    "textproto": re.compile(rb"#[ -~]|(ir_version|producer_name)\s*:|(graph|opset_import|node)\s*:?\s*[{<]"),
}
_COMMENTS = re.compile(rb"\A(\s*#.*\n)+")
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def _text_form(head: bytes) -> str | None:
    """The text format, judged by the first bytes since a file may have any name. None for a binary file."""
    start = head.removeprefix(_BYTE_ORDER_MARK).lstrip()
    return next((form for form, pattern in _START_PATTERNS.items() if pattern.match(start)), None)


def _refuse_other_json(content: bytes, name: str) -> None:
    keys: set[str] = set()
    with contextlib.suppress(ValueError, RecursionError):
        keys = set(json.loads(content))
    if {"schema_version", "ops"} <= keys:
        raise NnperfError(f"{name} is a baseline, not a model. Pass the model, or two baselines to `nnperf diff`.")
    if {"schema_version", "tests"} <= keys:
        raise NnperfError(f"{name} is a report, not a model. Read it with `nnperf report`.")
    if keys and "graph" not in keys:
        raise NnperfError(f"{name} is JSON with no graph, such as a model's config. Pass the .onnx file.")


def _parse_text(content: bytes, form: str, name: str) -> ModelProto:
    if form == "page" and re.search(rb"<net\b", content[:1024]):
        raise NnperfError(
            f"{name} is a model in OpenVINO's own format. Pass the .onnx file that it was made from, with "
            'device="openvino" to run it there, or gate a function that calls the compiled model.'
        )
    if form == "page":
        raise NnperfError(f"{name} is a web page or other markup, not an ONNX model. Download the raw file.")
    if form == "textproto" and _text_form(_COMMENTS.sub(b"", content)) == "onnxtxt":  # Both may start with comments.
        form = "onnxtxt"
    if form == "json":
        _refuse_other_json(content, name)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # onnx calls one of its forms experimental.
            proto = onnx.load_model_from_string(content.removeprefix(_BYTE_ORDER_MARK), format=form)
    except Exception as error:  # Each form's parser has exceptions of its own.
        raise NnperfError(
            f"{name} is text, and not an ONNX model in the form {form}: {brief(error, width=200)} Save it again."
        ) from None
    if not proto.graph.output:
        raise NnperfError(f"{name} is text that holds no ONNX graph with outputs. Pass the .onnx file.")
    return proto


def _read(reopen: Callable[[], BinaryIO], name: str, path: Path | None) -> Model:
    try:
        with reopen() as file:
            head = file.read(64)
        if not head:
            raise NnperfError(f"{name} is empty. Export or download the model again.")
        if name.endswith(".twin") and head.startswith(b"\x1f\x8b"):
            raise NnperfError(
                f"{name} is a baseline's twin, not a model. `nnperf diff` takes the .json file beside it."
            )
        if form := _text_form(head):
            with reopen() as file:
                proto, sources = skim_proto(_parse_text(file.read(), form, name))
            return build(proto, name, sources, path and path.parent)
        for offset, signature, problem in _SIGNATURES:
            if head.startswith(signature, offset) and (offset or head[0] != _IR_VERSION_KEY):
                raise NnperfError(f"{name} {problem}")
        proto, sources = skim_file(reopen, path)
    except OSError as error:
        raise NnperfError(f"Could not read {name}: {error.strerror}. Check its permissions.") from None
    except DecodeError as error:
        is_truncated = isinstance(error, TruncatedError) and head[0] == _IR_VERSION_KEY
        problem = "is truncated" if is_truncated else "is damaged or is not an ONNX model"
        raise NnperfError(f"{name} {problem}. Export or download it again.") from None
    if not proto.graph.output:
        raise NnperfError(
            f"{name} holds no graph with outputs: it is truncated or is not an ONNX model. Export it again."
        )
    return replace(build(proto, name, sources, path and path.parent), file=path)


def read_file(path: Path) -> Model:
    return _read(lambda: path.open("rb"), path.name, path)


def _from_proto(proto: ModelProto, name: str) -> Model:
    if not proto.graph.output:
        raise NnperfError("The ModelProto has no graph with outputs. Pass a whole model.")
    skeleton, sources = skim_proto(proto)
    return build(skeleton, name, sources)


def _require(extra: str, converter: str) -> None:
    for package in (extra, converter):
        if importlib.util.find_spec(package) is None:
            raise NnperfError(
                f"A {extra} model needs {package}. Run: pip install {package}, or install our extra '{extra}'."
            )


def _is_tensorflow(source: object) -> bool:
    if not isinstance(source, Path):
        return bool(packages_of(source) & TENSORFLOW_PACKAGES)
    if source.is_dir():
        return holds_saved_model(source)
    if source.suffix == ".pb":  # ONNX files are sometimes named so too. A GraphDef starts with its first node.
        with source.open("rb") as file:
            return file.read(1) == b"\n" or source.name == "saved_model.pb"
    return source.suffix == ".keras"


def _is_torch(source: object) -> bool:
    return "torch" in packages_of(source) or (isinstance(source, str | os.PathLike) and Path(source).suffix == ".pt2")


def as_graph_inputs(source: Any, inputs: Any, root: Path) -> Any:
    if not _is_torch(source):
        return inputs
    from .pytorch import input_tensors

    return input_tensors(source, inputs, root)


def _fix_for_a_folder(folder: Path, given: str | os.PathLike[str]) -> str:
    files = sorted(folder.glob("*.onnx")) or sorted(folder.glob("*/*.onnx"))
    paths = [repr(Path(given, each.relative_to(folder)).as_posix()) for each in files]
    generate = "For a language model, pass the folder to nnperf.generate, or give --prompt-tokens and --new-tokens."
    if len(paths) == 1:
        fix = f"Pass the model file in it, {paths[0]}."
    elif paths:
        fix = f"Pass one of the model files in it: {some_of(paths)}."
    elif (folder / "config.json").is_file():
        return f"It holds no .onnx file. Pass transformers.AutoModel.from_pretrained({str(given)!r}) in its place."
    else:
        return "It holds no .onnx file. Pass a model file."
    return f"{fix} {generate}" if any(folder.glob("gen*_config.json")) else fix


def open_model(source: Any, examples: Sequence[Any], settings: Settings, root: Path) -> tuple[Model, list[Any]]:
    """The model cut down to `settings.outputs`, and the `examples` of inputs in the form that it takes them."""
    inputs, given = list(examples), source
    if isinstance(source, str | os.PathLike):
        source = find_file(source, root, "model")
    if _is_tensorflow(source):
        _require("tensorflow", "tf2onnx")
        from .tensorflow import convert

        proto, name = convert(source, inputs[0] if len(inputs) == 1 else None, settings.outputs, root)
        model = _from_proto(proto, name)
    elif _is_torch(source):
        _require("torch", "onnxscript")
        from .pytorch import export

        proto, name, inputs, parameters = export(source, inputs, settings, root)
        model = replace(_from_proto(proto, name), own_params=parameters)
    elif isinstance(source, Path):
        if source.is_dir():
            raise NnperfError(f"{source} is a folder. {_fix_for_a_folder(source, given)}")
        model = read_file(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        model = _read(partial(io.BytesIO, bytes(source)), "model", None)
    elif isinstance(source, ModelProto):
        model = _from_proto(source, source.graph.name or "model")
    else:
        raise NnperfError(
            f"A value of type {type(source).__name__} is not a model. Pass a path, bytes, an onnx.ModelProto, an "
            "InferenceSession, a torch module or exported program, or a TensorFlow or Keras model. Pass a function "
            "uncalled, with its arguments after it: nnperf(function, (x,))."
        )
    return model.with_outputs(settings.outputs), inputs
