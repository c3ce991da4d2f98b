"""How the parts of one measurement relate: the sizes of a sweep, or the phases of a generation."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..core.checks import Comparison
from ..core.metrics import Budget
from ..core.results import Result
from ..core.settings import Settings


@dataclass(frozen=True)
class Grouping:
    """In this base class the parts are independent, as a sweep's sizes are. It also serves a single subject."""

    main_index: int = -1
    """The position of the part that stands for all where there is room for one: the largest size, or the last phase."""
    count_at: Callable[[Mapping[str, int]], Result | None] | None = None
    """Gives the counts at other sizes, or None for sizes that do not work. It is absent if counting needs a run."""
    needs_full_profile: bool = False
    """Whether the result always shows the device's limits, and times that are not those of a profiled session."""

    def settings_for(self, part: str, settings: Settings) -> Settings:
        return settings

    def budgets_for(self, part: str, budgets: tuple[Budget, ...]) -> tuple[Budget, ...]:
        """The budgets that limit one part."""
        return budgets

    def finish_part(self, part: str, comparison: Comparison) -> Comparison:
        """The comparison of one part as it is reported."""
        return comparison

    def total(self, results: Sequence[Result]) -> Result | None:
        """The result of all parts together, which budgets then limit. None if the parts do not add up to anything."""
        return None
