"""Arranging ops in rows: by type, by scope, by line of code, or one by one."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ..core.results import Op, Result
from ..gate.diff.align import Pair, either
from ..gate.diff.changes import pair_rows
from .options import Options

Step = tuple[str, str, str]
"""One level of the path to an op in a tree: its full name, its short label and its source text."""
_MAX_DEPTH = 64


@dataclass
class Group:
    name: str
    label: str
    text: str = ""
    own: list[Pair] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)
    """Its own ops, and those of every group below it."""
    children: dict[str, Group] = field(default_factory=dict)

    @property
    def new(self) -> list[Op]:
        return [op for _, op in self.pairs if op]

    @property
    def old(self) -> list[Op]:
        return [op for op, _ in self.pairs if op]


def accounted_pairs(result: Result, old: Result | None, options: Options) -> list[Pair]:
    pairs: list[Pair] = pair_rows(old, result) if old else [(None, op) for op in result.rows]
    kept = [tuple(op if op and options.accounts_for(op) else None for op in pair) for pair in pairs]
    return [(before, after) for before, after in kept if before or after]


def tree(pairs: Iterable[Pair], path: Callable[[Op], Sequence[Step]]) -> Group:
    root = Group("(model)", "(model)")
    for pair in pairs:
        group = root
        group.pairs.append(pair)
        for name, label, text in path(either(pair)):
            if name not in group.children:
                group.children[name] = Group(name, label, text)
            group = group.children[name]
            group.pairs.append(pair)
        group.own.append(pair)
    return root


def type_path(op: Op) -> list[Step]:
    name = op.op_type if op.kind == "op" else op.name
    return [(name, name, "")]


def scope_path(op: Op) -> list[Step]:
    """The path of scopes to an op. If the scope is part of the op's name, the op itself is the leaf, as in tfprof."""
    if op.kind == "python":
        return [("(Python)", "(Python)", ""), (op.name, op.name, "")]
    from_name = op.name.strip("/").startswith(op.scope) and op.op_type != "Constant"
    full = op.name.strip("/") if from_name else op.scope
    parts = re.finditer("[^/]+" if "/" in full else "[^.]+", full)
    return [(full[: part.end()], part[0], "") for part in parts][:_MAX_DEPTH]


def code_path(op: Op, all_frames: bool) -> list[Step]:
    stack = op.stack[-1:] if op.kind == "python" else op.stack  # A line's time is summed over all its callers.
    frames = [frame for frame in stack if all_frames or not frame.in_framework][:_MAX_DEPTH]
    if not frames:
        name = op.source or "(no source)"
        return [(name, name, "")]
    return [
        (f"{file}:{line}:{function}", f"{file.rpartition('/')[2]}:{line}:{function}", text)
        for file, line, function, text in frames
    ]


def run_order(pairs: Sequence[Pair]) -> Group:
    """A flat group with one child per op, ordered by start time, or in stored order if there are no times."""
    root, start = Group("(model)", "(model)", pairs=list(pairs)), 0.0
    starts = {op.name: op.start_s for _, op in pairs if op and op.kernel}
    keyed: list[tuple[float, int, Group]] = []
    for pair in pairs:
        op = either(pair)
        start = (pair[1] and starts.get(op.fused_into or op.name)) or start
        keyed.append((start, len(keyed), Group(op.label, op.label, own=[pair], pairs=[pair])))
    root.children = {str(index): group for _, index, group in sorted(keyed, key=lambda entry: entry[:2])}
    return root
