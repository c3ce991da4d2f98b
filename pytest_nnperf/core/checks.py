"""What the gate decided."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final, Literal, NamedTuple

from .metrics import LATENCIES, METRICS, SERVICE_METRICS
from .results import Op, Result
from .serial import from_plain, to_plain
from .units import title_of

# Released fields hold plain strings, so these are literals and not enums.
Verdict = Literal["pass", "fail", "improved", "inconclusive", "missing"]
PASS: Final = "pass"
FAIL: Final = "fail"
IMPROVED: Final = "improved"
INCONCLUSIVE: Final = "inconclusive"
MISSING: Final = "missing"
UNMEASURED: Final = "unmeasured"
"""A value of `fail_on`. It is no verdict: it selects the inconclusive checks that have `Check.unmeasured` set."""
Outcome = Literal["passed", "failed", "skipped", "xfailed", "xpassed", "error"]


@dataclass(frozen=True)
class Check:
    """One metric compared with its baseline or its budget. For a budget, `baseline` is the limit.

    Example: `{check.metric: check.verdict for check in comparison.checks}`
    """

    metric: str
    kind: Literal["baseline", "budget"]
    verdict: Verdict
    baseline: float | str | None = None
    current: float | str | None = None
    ratio: float | None = None
    tolerance: float | None = None
    interval: tuple[float, ...] | None = None
    """The 95% interval of a paired latency ratio."""
    note: str = ""
    part: str = ""
    """The size of a sweep, or the phase of a generation, that it is about."""
    unmeasured: str = ""
    """Why the check could not see a change, such as "onnxruntime 1.20.1 -> 1.21.0". Empty if it could."""

    @classmethod
    def not_compared(cls, metric: str, reason: str, fix: str, current: float | None = None) -> Check:
        """An inconclusive check with no ratio. `fix` is one or more sentences that say how to have it compared."""
        note = f"{metric} was not compared: {reason}. {fix}".strip()
        return cls(metric, "baseline", INCONCLUSIVE, current=current, note=note, unmeasured=reason)

    @property
    def is_latency(self) -> bool:
        """Whether it compares `latency`, or what a generation has in its place."""
        return self.kind == "baseline" and self.metric in LATENCIES

    @property
    def is_speed(self) -> bool:
        """Whether it compares latency or, for a service, throughput."""
        return self.is_latency or (self.kind, self.metric) == ("baseline", "throughput")

    @property
    def is_unchanged(self) -> bool:
        """Whether a time passed with no replay, since both sides were shown to be the same."""
        is_time = self.is_latency or (self.kind == "baseline" and self.metric in SERVICE_METRICS)
        return is_time and self.verdict == PASS and self.tolerance is not None and self.ratio is None

    @property
    def moved(self) -> bool:
        """Whether the metric was seen to differ from its baseline by more than its tolerance."""
        return self.kind == "baseline" and self.verdict in (FAIL, IMPROVED)

    @property
    def op_field(self) -> str | None:
        """The field of `Op` that explains a change in this metric, if one does."""
        metric = METRICS.get(self.metric)
        return (metric.quantity.op_field or None) if metric and metric.quantity else None


@dataclass(frozen=True)
class OpChange:
    """An op that was added, removed or changed between the old and the new model.

    Example: `[(change.name, change.delta("flops")) for change in comparison.op_diff]`
    """

    name: str
    op_type: str
    change: Literal["added", "removed", "changed"]
    old: Op | None = None
    new: Op | None = None
    error_added: float | None = None
    """When `parity` fails: the relative error that enters here. Its time includes the ops that could not be aligned."""
    time_saved_s: float | None = None
    edit: str = ""
    """The words for the edit that it is part of, which all the ops of that edit and of its repeats share."""
    is_minor: bool = False
    """Whether it is a constant, arithmetic on shapes, or the same op written another way."""

    @property
    def op(self) -> Op:
        """The op as it is now, or as it was if it is gone."""
        op = self.new or self.old
        assert op is not None
        return op

    def delta(self, op_field: str) -> float | None:
        """New minus old for a field of `Op`; None if either is unknown."""
        old, new = (0 if op is None else getattr(op, op_field) for op in (self.old, self.new))
        return None if old is None or new is None else new - old

    def to_dict(self) -> dict[str, Any]:
        deltas = ("flops", "elementwise_flops", "params", "weight_bytes", "activation_bytes", "time_s")
        return {
            "name": self.name,
            "op_type": self.op_type,
            "change": self.change,
            "scope": self.op.scope,
            "source": self.op.source,
            **{f"delta_{name}": self.delta(name) for name in deltas},
            "error_added": self.error_added,
            "time_saved_s": self.time_saved_s,
            "edit": self.edit,
            "is_minor": self.is_minor,
            "old": self.old and self.old.to_dict(),
            "new": self.new and self.new.to_dict(),
        }


class ChangedFile(NamedTuple):
    """A file that the test uses, and that differs between the old and the new side."""

    path: str
    """Relative to pytest's rootdir, as in `Op.source`."""
    lines: tuple[int, ...] = ()
    """The added or changed lines of today's file. A deletion is marked by the line after it."""


@dataclass(frozen=True)
class Part:
    """One size of a sweep, or one phase of a generation."""

    label: str
    comparison: Comparison
    sizes: dict[str, int] = field(default_factory=dict)
    """The size of each swept axis."""

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"comparison": self.comparison.to_dict()}


@dataclass(frozen=True)
class Comparison:
    """A model, what it was compared with, every check, and the ops that changed, largest cause first.

    Example: `print(comparison.view() if comparison.failures else "no worse")`
    """

    result: Result
    reference: Result | None = None
    checks: tuple[Check, ...] = ()
    op_diff: tuple[OpChange, ...] = field(default=(), repr=False)
    notes: tuple[str, ...] = ()
    fail_on: tuple[str, ...] = ()
    parts: tuple[Part, ...] = field(default=(), repr=False)
    """Its sizes or phases. `checks` has all of theirs too, and `op_diff` is that of the part that did worst."""
    changed_settings: tuple[str, ...] = ()
    """The names of the settings in which the two sides differ."""
    warnings: tuple[str, ...] = ()
    """Those of `notes` that are also issued as warnings."""
    changed_files: tuple[ChangedFile, ...] = ()
    changed_packages: tuple[str, ...] = ()
    """Texts such as "somelib 1.0 -> 1.1"."""

    @property
    def is_sweep(self) -> bool:
        return any(part.sizes for part in self.parts)

    def with_own_checks(self, part: Part) -> Part:
        """The part, with those of `checks` that are about it."""
        checks = tuple(check for check in self.checks if check.part == part.label)
        return replace(part, comparison=replace(part.comparison, checks=checks))

    def result_for(self, check: Check) -> Result:
        return next((part.comparison.result for part in self.parts if part.label == check.part), self.result)

    @property
    def has_reference(self) -> bool:
        return bool(self.reference or any(part.comparison.reference for part in self.parts))

    @property
    def old(self) -> Result:
        assert self.reference
        return self.reference

    @property
    def new(self) -> Result:
        return self.result

    @property
    def failures(self) -> tuple[Check, ...]:
        return tuple(
            check
            for check in self.checks
            if check.verdict in (FAIL, MISSING, *self.fail_on) or (check.unmeasured and UNMEASURED in self.fail_on)
        )

    @property
    def passed(self) -> bool:
        return not self.failures

    def view(self, kind: str = "diff", *, format: str = "text", **options: Any) -> str:
        """The checks and the changed ops, or any view of `Result` with the change beside each figure."""
        from ..report.render import view

        return view(self, kind, format, options)

    def to_dict(self) -> dict[str, Any]:
        lists = ("notes", "fail_on", "changed_settings", "changed_files", "changed_packages", "warnings")
        return {
            "result": replace(self.result, prefill=None, decode=None).to_dict(),  # `parts` has those.
            "reference": self.reference and self.reference.to_dict(),
            "checks": to_plain(self.checks),
            "op_diff": [change.to_dict() for change in self.op_diff],
            **{name: to_plain(getattr(self, name)) for name in lists},
            "passed": self.passed,
            "parts": [part.to_dict() for part in self.parts],
        }

    def __str__(self) -> str:
        return self.view("diff" if self.has_reference else "summary")


class Sweep(Sequence[Result]):
    """A result for each size, in the order of the sizes.

    Example: `[each.flops for each in sweep("models/encoder.onnx", dims={"batch": [1, 2], "sequence": 16})]`
    """

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison

    def __len__(self) -> int:
        return len(self._comparison.parts)

    def __getitem__(self, index: Any) -> Any:
        return [part.comparison.result for part in self._comparison.parts][index]

    @property
    def sizes(self) -> list[dict[str, int]]:
        """For each result, the size of each swept axis."""
        return [dict(part.sizes) for part in self._comparison.parts]

    @property
    def growth(self) -> dict[str, int | None]:
        """The power of each swept axis in the FLOPs. None if it is unknown."""
        known = {each.axis: each.power for each in self._comparison.result.curves if each.quantity == "flops"}
        return {axis: known.get(axis) for axis in self.sizes[0]}

    def view(self, kind: str = "summary", *, format: str = "text", **options: Any) -> str:
        """One table of all sizes, or any other view of `Result` for each size."""
        return self._comparison.view(kind, format=format, **options)

    def __repr__(self) -> str:
        return f"Sweep({self._comparison.result.model!r}, sizes={self.sizes}, growth={self.growth})"


@dataclass(frozen=True)
class Base:
    """A test at the merge base with the revision in `against`."""

    revision: str
    commit: str
    test: str = ""
    """What it was called there."""
    comparison: Comparison | None = None
    is_new: bool = False
    note: str = ""

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"comparison": self.comparison and self.comparison.to_dict()}


@dataclass(frozen=True)
class Record:
    """One entry of a report: the comparison of one model in one test."""

    comparison: Comparison
    nodeid: str = ""
    name: str | None = None
    outcome: Outcome = "passed"
    against: str = ""
    """The baseline's path, or the reference model's name."""
    accept: str = ""
    """The command that records the current state, where one would help."""
    location: str = ""
    """The test's file and line."""
    base: Base | None = None
    accepted: tuple[Check, ...] = ()
    """The checks that fail against `base`, and that the test's own baseline has accepted."""
    own_failure: str = ""
    """Why the test failed, if not for a check. Its first note says the same."""
    group: str = ""
    """The group of a test that uses the `benchmark` fixture or marker."""

    @property
    def title(self) -> str:
        return title_of(self.nodeid, self.name)

    def results(self) -> dict[str, Result]:
        """Its result, or that of each size or phase, by title."""
        parts = {f"{self.title} {part.label}": part.comparison.result for part in self.comparison.parts}
        return parts or {self.title: self.comparison.result}

    @property
    def failed(self) -> bool:
        return self.outcome in ("failed", "error")

    def to_dict(self) -> dict[str, Any]:
        own = ("nodeid", "name", "outcome", "against", "accept", "location", "own_failure", "group")
        entry = {name: getattr(self, name) for name in own} | self.comparison.to_dict()
        del entry["passed"]  # `outcome` says that, and an update passes what its checks fail.
        return entry | {"accepted": to_plain(self.accepted), "base": self.base and self.base.to_dict()}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Record:
        """Reads one entry of a report. Raises TypeError for data of the wrong form."""
        return from_plain(cls, data | {"comparison": data})
