import numpy as np
import pytest

from pytest_nnperf import analyze
from tests import models
from tests.models import graph, info, loop_body, make, node, rand

START = {"start": np.array(True), "w": rand(5, 5)}


@pytest.mark.parametrize(("sign", "macs"), [(1, 3 * 7 * 5), (-1, 3 * 11 * (7 + 5))])
def test_only_the_branch_taken_costs_anything_but_both_hold_weights(sign, macs):
    result = analyze(models.branching(), np.full((3, 7), sign, "f4"))
    assert (result.macs, result.params, result.uncounted) == (macs, 35 + 77 + 55, ())
    assert result.depends_on_values


def test_a_fixed_number_of_trips_is_known_without_a_run_however_large():
    result = analyze(models.looping(10**12))
    assert (result.macs, result.ops[1].calls, result.depends_on_values) == (10**12 * 75, 10**12, False)


def test_a_loop_that_never_runs_costs_nothing():
    result = analyze(models.looping(0))
    assert (result.macs, result.params, result.uncounted) == (0, 25, ())


def test_a_state_that_grows_is_counted_trip_by_trip():
    body = loop_body([node("Concat", ["h", "x"], ["longer"], axis=0), node("MatMul", ["longer", "w"], ["next"])])
    model = make(
        [node("Loop", ["trips", "start", "x"], ["y"], body=body)], {"x": [1, 5]}, START | {"trips": np.int64(3)}
    )
    assert analyze(model).macs == (2 + 3 + 4) * 25


def test_shapes_that_follow_the_trip_number():
    steps = [node("Unsqueeze", ["i", "zero"], ["end"]), node("Slice", ["x", "zero", "end"], ["rows"])]
    body = loop_body([*steps, node("MatMul", ["rows", "w"], ["unused"]), node("Identity", ["h"], ["next"])])
    model = make(
        [node("Loop", ["trips", "start", "x"], ["y"], body=body)],
        {"x": [9, 5]},
        START | {"trips": np.int64(4), "zero": [0]},
    )
    assert analyze(model).macs == (0 + 1 + 2 + 3) * 25


@pytest.mark.parametrize(("first", "trips"), [(1.0, 3), (8.0, 1)])
def test_a_loop_that_stops_on_its_data_counts_its_real_trips(first, trips):
    stop = [node("ReduceSum", ["next"], ["sum"], keepdims=0), node("Less", ["sum", "limit"], ["again"])]
    body = loop_body([node("MatMul", ["h", "w"], ["next"]), node("Relu", ["next"], ["each"])], ["next", "each"], stop)
    stored = START | {"w": 2 * np.eye(5, dtype="f4"), "limit": np.float32(30)}
    result = analyze(
        make([node("Loop", ["", "start", "x"], ["y", "all"], body=body)], {"x": [1, 5]}, stored, ["y", "all"]),
        np.full((1, 5), first, "f4"),
    )
    assert (result.macs, result.outputs[1].shape, result.depends_on_values) == (trips * 25, (trips, 1, 5), True)


def test_a_branch_on_data_inside_a_loop_inside_a_loop():
    double = graph([node("MatMul", ["h", "w"], ["p"])], outputs=[info("p")])
    keep = graph([node("Identity", ["h"], ["q"])], outputs=[info("q")])
    test = [node("ReduceSum", ["h"], ["sum"], keepdims=0), node("Less", ["sum", "limit"], ["small"])]
    inner = loop_body([*test, node("If", ["small"], ["next"], then_branch=double, else_branch=keep)])
    inputs = [info("j", [], "i8"), info("on", [], "?"), info("state")]
    steps = [node("Loop", ["trips", "start", "state"], ["after"], body=inner), node("Identity", ["on"], ["still"])]
    outer = graph(steps, inputs, [info("still", [], "?"), info("after")])
    stored = START | {"w": 2 * np.eye(5, dtype="f4"), "limit": np.float32(70), "trips": np.int64(3)}
    result = analyze(
        make([node("Loop", ["trips", "start", "x"], ["y"], body=outer)], {"x": [1, 5]}, stored), np.ones((1, 5), "f4")
    )
    calls = {op.op_type: op.calls for op in result.ops}
    assert (result.macs, calls["If"], calls["MatMul"], result.uncounted) == (4 * 25, 9, 4, ())


def test_scan_runs_once_for_each_position_along_its_axis():
    steps = [node("MatMul", ["row", "w"], ["p"]), node("Add", ["h", "p"], ["next"])]
    body = graph(steps, [info("h"), info("row")], [info("next"), info("p")])
    scan = node(
        "Scan", ["h0", "x"], ["y", "all"], body=body, num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[-1]
    )
    result = analyze(make([scan], {"h0": [2, 5], "x": [2, 7, 3]}, {"w": rand(3, 5)}, ["y", "all"]))
    assert (result.macs, result.outputs[1].shape) == (7 * 30, (2, 5, 7))


def test_shapes_that_depend_on_values_come_from_a_run():
    nodes = [node("Softmax", ["x"], ["p"], axis=0), node("Greater", ["p", "least"], ["keep"])]
    nodes += [node("Compress", ["rows", "keep"], ["t"], axis=0), node("MatMul", ["t", "w"], ["y"])]
    model = make(nodes, {"x": [6], "rows": [6, 5]}, {"w": rand(5, 5), "least": np.float32(0.1)})
    result = analyze(model, {"x": np.array([9, 0, 9, 9, 0, 9], "f4")})
    assert result.macs == 4 * 25
    assert [op.depends_on_values for op in result.ops] == [False, False, True, True]
    assert "depend on input values" in result.view("op")


def test_random_ops_are_seeded_so_that_counts_repeat():
    nodes = [node("RandomNormalLike", ["x"], ["r"]), node("Relu", ["r"], ["p"]), node("NonZero", ["p"], ["y"])]
    assert len({analyze(make(nodes, {"x": [4000]})).outputs[0].shape for _ in range(3)}) == 1
