"""No argument or result can break counting a call, whatever its own methods do."""

import dataclasses
import itertools
import numbers
import random
import weakref
from collections import Counter, UserDict, UserList, namedtuple
from collections.abc import Mapping, MutableMapping

import numpy as np
import pytest

from pytest_nnperf import analyze
from pytest_nnperf.subjects.call import values

METHODS = [f"__{name}__" for name in ("len", "iter", "getitem", "bool", "eq", "repr", "format", "array", "getattr")]
METHODS += ["keys", "values", "items", "_asdict"]
PROPERTIES = ("shape", "size", "dtype", "__class__", "__dict__")
Point = dataclasses.make_dataclass("Point", ["x"])
Pair = namedtuple("Pair", ["a", "b"])


def broken(*arguments, **keywords):
    raise RuntimeError("not supported")


def fails_midway(*arguments):
    yield "first"
    raise KeyError("second")


BEHAVIOURS = (
    broken,
    broken,
    fails_midway,
    lambda *_: None,
    lambda *_: -1,
    lambda *_: itertools.count(),
    lambda x, *_: x,
)


def odd_object(draw, depth=0):
    inner = odd_object(draw, depth + 1) if depth < 2 else np.ones(2)
    base, arguments = draw.choice(
        [
            *((kind, [{"a": inner, 2: "text"}]) for kind in (dict, UserDict, Counter)),
            *((kind, [[inner, 1.0]]) for kind in (list, tuple, UserList)),
            *((object, []), (set, [[1]]), (int, [3]), (float, [1.5]), (str, ["text"])),
            *((Point, [inner]), (Pair, [inner, 1])),
        ]
    )
    odd = type("Odd", (base,), {})(*arguments)
    members = {name: draw.choice(BEHAVIOURS) for name in draw.sample(METHODS, draw.randrange(4))}
    members |= {name: property(draw.choice(BEHAVIOURS)) for name in draw.sample(PROPERTIES, draw.randrange(2))}
    kind = type("Odd", (type(odd),), members | {"__hash__": object.__hash__})
    odd.__class__ = kind
    if base is object:
        draw.choice([Mapping, MutableMapping, numbers.Integral]).register(kind)
    return draw.choice([odd, odd, [odd, inner], {odd: inner}, {"a": odd}])


@pytest.mark.parametrize("seed", range(4))
def test_odd_arguments_and_results_are_counted(seed, monkeypatch):
    monkeypatch.setattr(values, "_MAX_ITEMS", 100)
    draw = random.Random(seed)
    for _ in range(40):
        value = odd_object(draw)
        assert analyze(lambda given, named: given, {"given": value, "named": [value]}).flops == 0
        assert all(values.is_finite(leaf) for _, leaf in values.result_leaves(value))
        values.is_plain_data(value)


def test_a_table_whose_length_is_that_of_its_rows_is_read_by_its_columns():
    class Table(Mapping):
        columns = {"a": np.ones(1000), "b": np.ones((1000, 2))}  # noqa: RUF012
        keys, values, __getitem__ = columns.keys, columns.values, columns.__getitem__
        __len__, __iter__ = lambda self: 1000, lambda self: iter(range(1000))

    assert [(x.name, x.shape) for x in analyze(lambda: Table()).outputs] == [
        ("output.a", (1000,)),
        ("output.b", (1000, 2)),
    ]


def test_a_container_is_read_as_far_as_it_can_be():
    class Partial(list):
        def __iter__(self):
            yield np.ones(3)
            raise OSError("closed")

    found = analyze(lambda: Partial([1, 2])).outputs
    assert [(each.name, each.dtype) for each in found] == [("output[0]", "float64"), ("output", "Partial")]


def test_a_field_is_read_only_if_it_is_stored():
    reads = []
    computed = dataclasses.make_dataclass("Computed", ["x"], init=False, namespace={"__getattr__": reads.append})
    slotted = dataclasses.make_dataclass("Slotted", ["x"], slots=True)
    found = analyze(lambda: (computed(), slotted(np.ones(2)))).outputs
    assert [each.dtype for each in found] == ["Computed", "float64"] and "x" not in reads


def test_a_dead_proxy_is_opaque():
    proxy = weakref.proxy(Point(1))
    assert [each.dtype for each in analyze(lambda given: [given], (proxy,)).outputs] == ["Opaque"]
