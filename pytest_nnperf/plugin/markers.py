"""The budget markers and the settings marker."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pytest

from ..core.errors import NnperfError
from ..core.metrics import BUDGETS, Budget
from ..core.settings import Settings, SettingSource
from .flags import MODE


def register(config: pytest.Config) -> None:
    for name, budget in BUDGETS.items():
        config.addinivalue_line("markers", f"{name}(limit): {budget.help}")
    config.addinivalue_line("markers", "nnperf(**settings): settings for the nnperf fixture")


def _closest_first(item: pytest.Item, name: str) -> list[pytest.Mark]:
    """The marks of this name, most specific first. pytest's own order has a function's before its `pytest.param`'s."""
    of_parameter = getattr(getattr(item, "callspec", None), "marks", ())
    return sorted(item.iter_markers(name), key=lambda mark: not any(mark is each for each in of_parameter))


def _budget(name: str, mark: pytest.Mark) -> Budget:
    named = dict(mark.kwargs)
    percentile = named.pop("percentile", None) if name == "latency_budget" else None
    values = [*mark.args, *named.values()]
    if len(values) != 1 or set(named) - {"limit"}:
        raise NnperfError(f"@pytest.mark.{name} takes one value: the {BUDGETS[name].help}.")
    if percentile is not None and not (isinstance(percentile, numbers.Real) and 1 < float(percentile) < 100):
        raise NnperfError(f"{name}: percentile={percentile!r} is not between 1 and 100. Write it like 99 or 99.9.")
    return Budget(name, BUDGETS[name].parse(values[0], name), None if percentile is None else float(percentile))


def budgets_for(item: pytest.Item) -> tuple[Budget, ...]:
    """The test's budgets, from the closest marker of each kind. Each latency percentile is a kind of its own."""
    budgets: dict[object, Budget] = {}
    for name in BUDGETS:
        for mark in _closest_first(item, name):
            kind = name, str(mark.kwargs.get("percentile"))
            if kind not in budgets:
                budgets[kind] = _budget(name, mark)
    return tuple(budgets.values())


def settings_for(item: pytest.Item) -> Settings:
    settings = item.config.stash[MODE].settings
    for mark in reversed(_closest_first(item, "nnperf")):
        if mark.args:
            raise NnperfError("@pytest.mark.nnperf takes settings by name only, as in nnperf(threads=2).")
        settings = settings.merged(mark.kwargs, "@pytest.mark.nnperf")
    return settings


def chosen_in_call(item: pytest.Item, given: Mapping[str, Any]) -> Settings:
    settings = settings_for(item).merged(given, "nnperf()", SettingSource.CALL)
    if settings.cache_dir is None:
        return settings
    return replace(settings, cache_dir=str(item.config.rootpath / settings.cache_dir))
