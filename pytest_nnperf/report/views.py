"""The op, scope, code and graph views, of one model or of the change between two."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from ..core.errors import NnperfError
from ..core.results import Result
from ..gate.diff.align import Pair
from . import op_groups
from .op_groups import Group
from .options import FIGURES, Figure, Options
from .tables import Block, Column, Narrow, Row, Table, Text, percent

NO_TRACES = (
    "This model carries no Python stack traces. To get them, pass the torch module itself, or export with "
    "torch.onnx.export(..., dynamo=True); the legacy exporter records them only with verbose=True."
)
NO_MATCH = "No op matches op_types and devices. Names must match in full and in case, such as Relu and cuda."
_TITLES = {"op": "By op type", "scope": "By scope", "code": "By line of code", "graph": "In run order"}
_NAMES = {"op": "op type", "scope": "scope", "code": "code", "graph": "op"}
# A column with a question mark is dropped if the terminal is too narrow for it.
_TIMED_COLUMNS = {
    "op": "occurrences time flops device params? bytes?",
    "scope": "time flops params? bytes? occurrences?",
    "code": "time flops params? bytes?",
    "graph": "type start first average bytes calls flops? kernel?",
}
_UNTIMED_COLUMNS = {
    "op": "occurrences flops elementwise_flops? params bytes",
    "scope": "flops params bytes? occurrences?",
    "code": "flops params bytes?",
    "graph": "type flops params? bytes calls? elementwise_flops?",
}


def has_times(*results: Result | None) -> bool:
    return all(any(op.time_s for op in result.rows) for result in results if result)


class View:
    def __init__(
        self, kind: str, result: Result, old: Result | None, options: Options, pairs: Sequence[Pair] | None = None
    ) -> None:
        self.kind, self.options, self.is_diff = kind, options, old is not None
        self.is_tree = kind in ("scope", "code")
        self._check_timing(result)
        if pairs is None:
            pairs = op_groups.accounted_pairs(result, old, options)
        if kind == "graph":
            self.root = op_groups.run_order(pairs)
        else:
            by_line = partial(op_groups.code_path, all_frames=options.all_frames)
            self.root = op_groups.tree(
                pairs, {"op": op_groups.type_path, "scope": op_groups.scope_path}.get(kind, by_line)
            )
        timed = has_times(result, old) and FIGURES["time"].of(self.root.new) is not None
        self.chosen = self._choose(timed, on_accelerator=bool(result.timing and result.timing.device != "cpu"))
        ordering = FIGURES.get(options.order_by or "")
        fallback = "flops" if result.macs else "elementwise_flops"
        self.main = ordering if ordering and ordering.adds_up else FIGURES["time" if timed else fallback]
        if self.main.key == "time" and kind == "graph" and not (options.select or options.order_by or self.is_diff):
            self.main = FIGURES["average"]
        if not options.select:
            self.chosen |= {key: "drop" for key in self.chosen if key != "type" and self.is_diff}
            self.chosen[self.main.key] = "keep"
        self.whole = self.main.of(self.root.new)

    def _check_timing(self, result: Result) -> None:
        options = self.options
        wanted = [key for key in (*options.select, options.order_by) if key in FIGURES and FIGURES[key].needs_timing]
        wanted += [name for name in ("min_time", "devices") if getattr(options, name)]
        if wanted and not result.profile:
            raise NnperfError(
                f"{wanted[0]!r} needs times, and this model was only counted. Use profile(), or pytest --nnperf."
            )

    def _choose(self, timed: bool, on_accelerator: bool) -> dict[str, Narrow]:
        """The figures to show, and what becomes of each in a narrow terminal."""
        if self.options.select:
            return {key: FIGURES[key].narrow for key in self.options.select if key != "name"}
        words = (_TIMED_COLUMNS if timed else _UNTIMED_COLUMNS)[self.kind].split()
        if self.is_diff and "average" in words:  # The verdict's tables have the undisturbed time.
            words = ["time" if word == "average" else word for word in words if word != "first"]
        if on_accelerator:
            words += ["accelerator_time?"] if self.is_tree else ["accelerator_time", "cpu_time?", "device"]
        return {word.rstrip("?"): "drop" if word.endswith("?") else "keep" for word in words}

    def columns(self) -> list[Column]:
        columns = [Column("name", _NAMES[self.kind])]
        for key, narrow in self.chosen.items():
            figure, is_main = FIGURES[key], key == self.main.key
            columns.append(figure.column(narrow))
            if figure.adds_up and self.is_diff:
                is_kept = is_main or key == "flops" or self.options.select
                columns.append(figure.delta_column("keep" if is_kept else "drop"))
            elif figure.adds_up and self.is_tree and key != "occurrences":
                columns.append(figure.self_column("keep" if is_main else "drop"))
            if is_main and not self.is_diff:
                columns.append(Column("share", "share", percent, True))
                if not self.is_tree:
                    columns.append(Column("cumulative", "cumul.", percent, True))
        if self.kind == "code":
            columns.append(Column("text", "source text", narrow="wrap"))
        return columns

    def _delta(self, figure: Figure, group: Group) -> float | None:
        old, new = figure.of(group.old), figure.of(group.new)
        return None if old is None or new is None else new - old

    def _row(self, group: Group) -> dict[str, Any]:
        row: dict[str, Any] = {"name": group.name}
        new = group.new
        for figure in (*(FIGURES[key] for key in self.chosen), self.main):
            value = figure.of(new)
            if value is not None or figure.adds_up:
                row[figure.key] = value
            if figure.adds_up and self.is_diff:
                row[f"delta_{figure.key}"] = self._delta(figure, group)
            if figure.adds_up and self.is_tree:
                row[f"self_{figure.key}"] = figure.of([op for _, op in group.own if op])
        row["share"] = None if row[self.main.key] is None else row[self.main.key] / (self.whole or 1)
        return row

    def _ordered(self, group: Group) -> list[Group]:
        groups, key = list(group.children.values()), self.options.order_by
        if key == "name":
            return sorted(groups, key=lambda each: each.name)
        if key and not FIGURES[key].adds_up:
            # Only a start can be unknown, and those rows go last.
            return sorted(groups, key=lambda x: math.inf if (value := FIGURES[key].of(x.new)) is None else value)
        if key is None and self.kind == "graph":
            return groups

        def size(each: Group) -> tuple[float, float]:
            return abs(self._delta(self.main, each) or 0) if self.is_diff else 0, self.main.of(each.new) or 0

        return sorted(groups, key=size, reverse=True)

    def _flat_rows(self) -> Iterator[Row]:
        cumulative, started = 0.0, False
        for group in self._ordered(self.root):
            row = self._row(group)
            cumulative += row["share"] or 0
            started = self.options.starts_at(group.name) or (started and self.kind == "graph")
            if started and self.options.shows(group.name, group.new, group.old):
                yield row | {"cumulative": cumulative}

    def _tree_rows(
        self, group: Group, level: int | None, indent: int, skipped_parent: bool = False, above: str = ""
    ) -> list[Row]:
        """A subtree's rows. `level` is the depth from the view's start, or None above it. Hidden rows keep children."""
        options = self.options
        if level is None and options.starts_at(group.name):
            level = 0
        if level is not None and options.depth is not None and level > options.depth:
            return []
        is_root = group is self.root
        shown = level is not None and (is_root or options.shows(group.name, group.new, group.old))
        rows: list[Row] = []
        path = f"{above} > {group.label}" if above and self.kind == "code" else "" if is_root else group.name
        if shown:
            label = group.name if skipped_parent else group.label
            rows.append(self._row(group) | {"depth": indent, "label": label, "text": group.text, "path": path})
        below = (
            self._tree_rows(child, None if level is None else level + 1, indent + shown, not shown, path)
            for child in self._ordered(group)
        )
        branches = [branch for branch in below if branch][: options.top if level is not None else None]
        return rows + [row for branch in branches for row in branch]

    def table(self) -> Table:
        title = f"{_TITLES[self.kind]}, with the change from the old model" if self.is_diff else _TITLES[self.kind]
        if self.is_tree:
            return Table(self.kind, title, self.columns(), self._tree_rows(self.root, None, 0))
        unsummed = {key for key, figure in FIGURES.items() if not figure.adds_up}
        total = {key: value for key, value in self._row(self.root).items() if key not in unsummed} | {"name": "total"}
        table = Table(self.kind, title, self.columns(), list(self._flat_rows()), total)
        return table.first(self.options.top, ", included in the total")


def caveats(result: Result) -> list[Text]:
    """Notes on what the totals leave out or assume."""
    notes = list(result.notes)
    if result.uncounted:
        reasons = {f"{op.op_type} ({op.uncounted})": None for op in result.ops if op.uncounted}
        notes.insert(0, f"Uncounted, so missing from the totals: {', '.join(reasons)}.")
    return [Text(note) for note in notes]


def view(kind: str, result: Result, old: Result | None, options: Options) -> list[Block]:
    if kind == "code" and not any(op.stack or op.source for op in result.rows):
        return [Text(NO_TRACES)]
    shown = View(kind, result, old, options)
    unmatched = [Text(NO_MATCH)] if not shown.root.pairs and (options.op_types or options.devices) else []
    return [shown.table(), *unmatched, *caveats(result)]
