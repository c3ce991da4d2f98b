"""What a bisection found."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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

    @property
    def _shown(self) -> Comparison:
        return self.total if self.is_spread else self.own

    def facts(self) -> dict[str, Any]:
        return {
            "good": self.good.id,
            "first_bad": self.commit and self.commit.id,
            "is_spread": self.is_spread,
            "skipped_before": [commit.id for commit in self.skipped],
            "unmeasured": self.steps[0].unmeasured,
            **self._shown.to_dict(),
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
        change = Column("change", f"against {self.good.short}", narrow="wrap")
        columns = [Column("name", "commit"), Column("verdict", ""), change, Column("subject", "subject", narrow="drop")]
        return [Table("steps", "Commits tried", columns, rows), *self._findings(), *verdict_blocks(self._shown, limit)]

    def _findings(self) -> Iterator[Text]:
        bad, good = self.steps[0].commit.short, self.good.short
        if reason := self.steps[0].unmeasured:
            yield Text(f"{bad} was not compared with {good}: {reason}", "heading")
            return
        if self.commit is None:
            yield Text(f"{bad} does not fail against {good}", "heading")
            return
        yield Text(f"The first commit that fails is {self.commit.short}: {self.commit.subject}", "heading")
        if self.skipped:
            names = some_of([commit.short for commit in self.skipped])
            yield Text(f"The cause may also be in {plural(len(self.skipped), 'skipped commit')} before it: {names}.")
        yield Text(
            "The rise is spread over several commits. This one adds too little to fail by itself "
            f"({moved_text(self.own) or 'no check moved'}). Below is the whole change since {good}."
            if self.is_spread
            else f"Below is its change against {self.before.short}."
        )
