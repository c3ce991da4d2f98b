"""Reading ONNX's text formats, and rejecting other text files that are passed as a model by mistake."""

from __future__ import annotations

import contextlib
import json
import re
import warnings

import onnx

from ....core.errors import NnperfError, brief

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
_IR_VERSION_KEY = b"\x08"


def form_of(head: bytes) -> str | None:
    """The text format, judged by the first bytes since a file may have any name. None for a binary file."""
    if head.startswith(_IR_VERSION_KEY):
        return None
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


def parse(content: bytes, form: str, name: str) -> onnx.ModelProto:
    if form == "page" and re.search(rb"<net\b", content[:1024]):
        raise NnperfError(
            f"{name} is a model in OpenVINO's own format. Pass the .onnx file that it was made from, with "
            'device="openvino" to run it there, or gate a function that calls the compiled model.'
        )
    if form == "page":
        raise NnperfError(f"{name} is a web page or other markup, not an ONNX model. Download the raw file.")
    if form == "textproto" and form_of(_COMMENTS.sub(b"", content)) == "onnxtxt":  # Both may start with comments.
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
