"""The budget markers and the settings marker."""

from __future__ import annotations

import pytest

from ..core.errors import NnperfError
from ..core.metrics import BUDGETS, Budget
from ..core.settings import Settings
from .flags import MODE


def register(config: pytest.Config) -> None:
    for name, budget in BUDGETS.items():
        config.addinivalue_line("markers", f"{name}(limit): {budget.help}")
    config.addinivalue_line("markers", "nnperf(**settings): settings for the nnperf fixture")


def _closest_first(item: pytest.Item, name: str) -> list[pytest.Mark]:
    """pytest puts a function's marks before those of its `pytest.param`, which are the more specific."""
    of_parameter = getattr(getattr(item, "callspec", None), "marks", ())
    return sorted(item.iter_markers(name), key=lambda mark: not any(mark is each for each in of_parameter))


def budgets_for(item: pytest.Item) -> tuple[Budget, ...]:
    budgets = []
    for name, budget in BUDGETS.items():
        for mark in _closest_first(item, name)[:1]:
            values = [*mark.args, *mark.kwargs.values()]
            if len(values) != 1 or set(mark.kwargs) - {"limit"}:
                raise NnperfError(f"@pytest.mark.{name} takes one value: the {budget.help}.")
            budgets.append(Budget(name, budget.parse(values[0], name)))
    return tuple(budgets)


def settings_for(item: pytest.Item) -> Settings:
    settings = item.config.stash[MODE].settings
    for mark in reversed(_closest_first(item, "nnperf")):
        if mark.args:
            raise NnperfError("@pytest.mark.nnperf takes settings by name only, as in nnperf(threads=2).")
        settings = settings.merged(mark.kwargs, "@pytest.mark.nnperf")
    return settings
