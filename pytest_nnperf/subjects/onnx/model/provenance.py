"""Where a node came from: its module scope and its Python stack, as exporters record them."""

from __future__ import annotations

import re
from pathlib import Path

from ....core.results import Frame
from ...paths import portable_path, source_of
from .graph import Model, Node

SCOPES_KEY = "pkg.torch.onnx.name_scopes"
STACK_KEY = "pkg.torch.onnx.stack_trace"
REWRITE_KEY = "pkg.onnxscript.rewriter.rule_name"

_QUOTED = re.compile(r"'([^']*)'")
_TRACEBACK_FRAME = re.compile(
    r'^ *File "([^"\n]+)", line ([0-9]{1,9}), in ([^\n]+)(?:\n {4,}(?!File ")([^\n]*))?', re.M
)
_LEGACY_FRAME = re.compile(r"^([^\n]{1,1000}\.py)\(([0-9]{1,9})\): ([^\n]+)$", re.M)


def locate(model: Model, node: Node, root: Path) -> tuple[str, str | None, tuple[Frame, ...]]:
    """The scope, the `file:line` to blame, and the stack with its outermost frame first."""
    origin = node.origin
    metadata = {entry.key: str(entry.value) for entry in origin.metadata_props[:]}
    if STACK_KEY in metadata:
        frames = _TRACEBACK_FRAME.findall(metadata[STACK_KEY])
    elif origin.doc_string:
        frames = [(*frame, "") for frame in reversed(_LEGACY_FRAME.findall(str(origin.doc_string)))]
    else:
        frames = []
    stack = tuple(Frame(portable_path(file, root), int(line), name, text.strip()) for file, line, name, text in frames)
    return _scope(model, node, metadata), source_of(stack), stack


def _scope(model: Model, node: Node, metadata: dict[str, str]) -> str:
    if "BatchNorm" in metadata.get(REWRITE_KEY, "") and len(node.inputs) > 1:
        # A layer with a BatchNorm folded in carries the BatchNorm's scope. Its weight's name shows its own.
        weight = model.names[node.inputs[1]]
        if weight.endswith(".weight"):
            return weight.removesuffix(".weight")
    if SCOPES_KEY in metadata:
        modules: list[str] = _QUOTED.findall(metadata[SCOPES_KEY])[:-1]
        return modules[-1] if modules else ""
    return node.name.strip("/").rpartition("/" if "/" in node.name else ".")[0]
