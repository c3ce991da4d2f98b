"""Where a node came from: its module scope and its Python stack, as exporters record them."""

from __future__ import annotations

import linecache
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from ....core.results import Frame
from ...paths import portable_path, source_of
from .graph import Model, Node

SCOPES_KEY = "pkg.torch.onnx.name_scopes"
STACK_KEY = "pkg.torch.onnx.stack_trace"
REWRITE_KEY = "pkg.onnxscript.rewriter.rule_name"
SHARED_LINE = "# stands for the layer before it too"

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
    scope = _scope(node, metadata)
    if "BatchNorm" in metadata.get(REWRITE_KEY, "") and len(node.inputs) > 1:
        # A layer with a BatchNorm folded in carries the BatchNorm's scope and stack. Its weight's name shows its own.
        weight = model.names[node.inputs[1]]
        layer = weight.removesuffix(".weight") if weight.endswith(".weight") else None
        stack = _layer_stack(stack, [frame[0] for frame in frames], layer, scope, root)
        scope = layer or scope
    return scope, source_of(stack), stack


def _layer_stack(
    stack: tuple[Frame, ...], files: Sequence[str], layer: str | None, norm: str, root: Path
) -> tuple[Frame, ...]:
    """The stack of a layer, derived from that of the norm after it. A container calls both from one line."""
    at = max((index for index, frame in enumerate(stack) if not frame.in_framework), default=None)
    if at is None:
        return stack
    frame, (layer_name, norm_name) = stack[at], (each.rpartition(".")[2] for each in (layer or "", norm))
    call = f".{layer_name}("
    if call in frame.text or (layer and layer_name.isdecimal() and norm_name.isdecimal()):
        return stack[: at + 1]
    lines = _source_lines(files[at], frame.file, root)[: frame.line]
    if layer and len(lines) == frame.line and lines[-1].strip() == frame.text:
        for number in range(frame.line - 1, 0, -1):
            if (text := lines[number - 1].strip()).startswith("def "):
                break
            if call in text.partition("#")[0]:
                return (*stack[:at], frame._replace(line=number, text=text))
    return (*stack[:at], frame._replace(text=f"{frame.text}  {SHARED_LINE}".strip()))


def _source_lines(recorded: str, portable: str, root: Path) -> list[str]:
    """The lines of a Python file, looked up at its recorded path, then under `root`, then on `sys.path`."""
    for path in (recorded, *(os.path.join(folder, portable) for folder in (str(root), *sys.path))):
        if path.endswith(".py") and os.path.isfile(path):
            linecache.checkcache(path)
            return linecache.getlines(path)
    return []


def _scope(node: Node, metadata: dict[str, str]) -> str:
    if SCOPES_KEY in metadata:
        modules: list[str] = _QUOTED.findall(metadata[SCOPES_KEY])[:-1]
        return modules[-1] if modules else ""
    return node.name.strip("/").rpartition("/" if "/" in node.name else ".")[0]
