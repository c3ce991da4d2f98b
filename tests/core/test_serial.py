from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import pytest

from pytest_nnperf.core.serial import from_plain, to_plain


class Point(NamedTuple):
    x: int
    y: float


@dataclass(frozen=True)
class Drawing:
    points: tuple[Point, ...]
    style: Literal["line", "dots"] = "line"
    extra: dict[str, Any] = field(default_factory=dict)
    scratch: int = field(default=0, metadata={"stored": False})


def test_records_become_objects_and_come_back_without_their_unstored_fields():
    extra = {"anything": [1, {"nested": None}, True]}
    plain = to_plain(Drawing((Point(1, 2.5),), "dots", extra, scratch=7))
    assert plain == {"points": [{"x": 1, "y": 2.5}], "style": "dots", "extra": extra}
    assert from_plain(Drawing, plain | {"scratch": 7, "unknown": 1}) == Drawing((Point(1, 2.5),), "dots", extra)


@pytest.mark.parametrize(
    ("kind", "data"), [(Any, [1]), (float, 1), (float | str | None, 1), (float | str | None, None), (int | None, None)]
)
def test_data_of_the_right_form_is_kept(kind, data):
    assert from_plain(kind, data) == data


@pytest.mark.parametrize(
    ("kind", "data", "cause"),
    [
        (int, "5", "expected int, found '5'"),
        (int, True, "expected int"),
        (int, 10**50, "out of range"),
        (float, float("nan"), "out of range"),
        (float | str, True, "expected float"),
        (Literal[1], True, "expected one of 1"),
        (dict[str, Any], [], "expected dict"),
        (Point, [1, 2.5], "expected dict"),
        (Point, {"x": 1}, "missing.*'y'"),
        (Drawing, {"points": [], "style": "bars"}, "expected one of line, dots"),
    ],
)
def test_data_of_the_wrong_form_is_refused_with_the_cause(kind, data, cause):
    with pytest.raises(TypeError, match=cause):
        from_plain(kind, data)
