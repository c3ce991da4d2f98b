"""What the gate decided."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .results import Measurement, Op
from .serial import to_plain

PASS, FAIL, IMPROVED, INCONCLUSIVE, MISSING = "pass", "fail", "improved", "inconclusive", "missing"


@dataclass(frozen=True)
class Check:
    """One metric against its baseline or its budget. For a budget, `baseline` is the limit."""

    metric: str
    kind: str
    verdict: str
    baseline: float | str | None = None
    current: float | str | None = None
    ratio: float | None = None
    tolerance: float | None = None
    interval: tuple[float, ...] | None = None
    """The 95% interval of a paired latency ratio."""
    note: str = ""


@dataclass(frozen=True)
class OpChange:
    name: str
    op_type: str
    change: str
    """One of "added", "removed" and "changed"."""
    old: Op | None = None
    new: Op | None = None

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
            "old": self.old and self.old.to_dict(),
            "new": self.new and self.new.to_dict(),
        }


@dataclass(frozen=True)
class Judgement:
    """A model, what it was compared with, and every check."""

    result: Measurement
    reference: Measurement | None = None
    checks: tuple[Check, ...] = ()
    op_diff: tuple[OpChange, ...] = field(default=(), repr=False)
    notes: tuple[str, ...] = ()
    fail_on: tuple[str, ...] = ()

    @property
    def failures(self) -> tuple[Check, ...]:
        return tuple(check for check in self.checks if check.verdict in (FAIL, MISSING, *self.fail_on))

    @property
    def passed(self) -> bool:
        return not self.failures

    def to_dict(self) -> dict[str, Any]:
        return {
            "result": self.result.to_dict(),
            "reference": self.reference and self.reference.to_dict(),
            "checks": to_plain(self.checks),
            "op_diff": [change.to_dict() for change in self.op_diff],
            "notes": list(self.notes),
            "fail_on": list(self.fail_on),
        }


@dataclass(frozen=True)
class Record(Judgement):
    """One entry of a report: one model in one test."""

    nodeid: str = ""
    name: str | None = None
    outcome: str = "passed"
    against: str = ""
    """The baseline's path, or the reference model's name."""
    accept: str = ""
    """The command that records the current state, where one would help."""
    location: str = ""
    """The test's file and line."""

    @property
    def title(self) -> str:
        return self.nodeid if self.name is None else f"{self.nodeid} ({self.name})"

    def to_dict(self) -> dict[str, Any]:
        own = ("nodeid", "name", "outcome", "against", "accept", "location")
        return {name: getattr(self, name) for name in own} | super().to_dict()
