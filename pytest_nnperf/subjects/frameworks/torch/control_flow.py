"""torch's higher-order ops for control flow as plain Python, so that the ops inside them are recorded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch


def _cond(condition: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
    return (if_true if condition else if_false)(*operands)


def _while_loop(goes_on: Any, body: Any, carried: Sequence[Any], fixed: Sequence[Any]) -> Any:
    while goes_on(*carried, *fixed):
        carried = body(*carried, *fixed)
    return carried


def _stacked(rows: Sequence[Sequence[Any]]) -> list[Any]:
    return [None if column[0] is None else torch.stack(column) for column in zip(*rows, strict=True)]


def _scan(step: Any, carried: Sequence[Any], sequences: Sequence[Any], fixed: Sequence[Any]) -> list[Any]:
    rows: list[Sequence[Any]] = []
    for items in zip(*(each.unbind() for each in sequences), strict=True):
        made = step(*carried, *items, *fixed)
        carried, rows = made[: len(carried)], [*rows, made[len(carried) :]]
    return [*carried, *_stacked(rows)]


def _map(step: Any, sequences: Sequence[Any], fixed: Sequence[Any]) -> list[Any]:
    return _scan(step, (), sequences, fixed)


CONTROL_FLOW: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
}
