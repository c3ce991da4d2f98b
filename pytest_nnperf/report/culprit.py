"""What a bisection found."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core.checks import Comparison
from ..core.units import plural, some_of
from ..references.code.git import Commit
from .phrases import moved_text
from .tables import Block, Column, Table, Text
from .verdict import verdict_blocks


class BisectStep(NamedTuple):
    commit: Commit
    comparison: Comparison | None
    """Against the good revision. None if the commit was skipped."""
    fails: bool = False
    why_skipped: str = ""
    unmeasured: str = ""
    """Why a commit that does not fail is not known to be good."""

    @property
    def is_good(self) -> bool:
        return self.verdict == "good"

    @property
    def verdict(self) -> str:
        if self.comparison is None:
            return "skipped"
        return "bad" if self.fails else "not compared" if self.unmeasured else "good"


@dataclass(frozen=True)
class Culprit:
    good: Commit
    steps: Sequence[BisectStep]
    commit: Commit | None
    """The first that fails. None if the bad revision passes."""
    before: Commit
    """The last that passes."""
    total: Comparison
    """Against the good revision."""
    own: Comparison
    """Against `before`."""
    is_spread: bool = False
    """Whether the commit would not fail by itself."""
    skipped: tuple[Commit, ...] = ()
    """The commits just before it that did not run, or were not compared. Any of them may be the first bad one."""

    def facts(self) -> dict[str, Any]:
        shown = self.total if self.is_spread else self.own
        return {
            "good": self.good.id,
            "first_bad": self.commit and self.commit.id,
            "is_spread": self.is_spread,
            "skipped_before": [each.id for each in self.skipped],
            "unmeasured": self.steps[0].unmeasured,
            **shown.to_dict(),
        }

    def blocks(self, limit: int | None) -> list[Block]:
        rows = [
            {
                "name": step.commit.short,
                "verdict": step.verdict,
                "change": step.unmeasured or (moved_text(step.comparison) if step.comparison else step.why_skipped),
                "subject": step.commit.subject,
            }
            for step in self.steps
        ]
        columns = [
            Column("name", "commit"),
            Column("verdict", ""),
            Column("change", f"against {self.good.short}", narrow="wrap"),
        ]
        steps = Table("steps", "Commits tried", [*columns, Column("subject", "subject", narrow="drop")], rows)
        shown = self.total if self.is_spread else self.own
        return [steps, *self._findings(), *verdict_blocks(shown, limit)]

    def _findings(self) -> list[Text]:
        if reason := self.steps[0].unmeasured:
            return [Text(f"{self.steps[0].commit.short} was not compared with {self.good.short}: {reason}", "heading")]
        if self.commit is None:
            return [Text(f"{self.steps[0].commit.short} does not fail against {self.good.short}", "heading")]
        found = [Text(f"The first commit that fails is {self.commit.short}: {self.commit.subject}", "heading")]
        if self.skipped:
            names = some_of([each.short for each in self.skipped])
            found.append(
                Text(f"The cause may also be in {plural(len(self.skipped), 'skipped commit')} before it: {names}.")
            )
        if self.is_spread:
            text = (
                f"The rise is spread over several commits. This one adds too little to fail by itself "
                f"({moved_text(self.own) or 'no check moved'}). Below is the whole change since {self.good.short}."
            )
            return [*found, Text(text)]
        return [*found, Text(f"Below is its change against {self.before.short}.")]
