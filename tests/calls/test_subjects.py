"""What may be passed as a call, and what a call is left like."""

import asyncio
import functools
import itertools
import json
import time
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import threadpoolctl

from pytest_nnperf import NnperfError, analyze, compare, profile
from pytest_nnperf.subjects.call import stopwatch, values
from pytest_nnperf.subjects.runners import Sample
from tests import models


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (None, ((), {})),
        ((1, [2]), ((1, [2]), {})),
        ({"a": 1}, ((), {"a": 1})),
        ([1, 2], (([1, 2],), {})),
        ("text", (("text",), {})),
    ],
)
def test_a_tuple_is_positional_a_dict_is_keywords_and_anything_else_is_one_argument(inputs, expected):
    calls = []
    analyze(lambda *args, **kwargs: calls.append((args, kwargs)), inputs)
    assert calls == [expected]


def test_setup_runs_before_each_call_and_is_not_timed():
    steps = []
    result = profile(lambda: steps.append("call"), setup=lambda: (steps.append("setup"), time.sleep(0.02)), runs=3)
    assert steps == ["setup", "call"] * (len(steps) // 2)
    assert result.timing.min_s < 0.01


def test_generators_and_coroutines_are_run_to_their_end():
    def stream():
        yield from (1, 2, 3)

    async def awaited():
        return np.ones(4)

    assert [analyze(each).outputs[0].shape for each in (stream, awaited)] == [(3,), (4,)]


class Service:
    def handle(self, request):
        return request


@pytest.mark.parametrize(
    ("subject", "name"), [(Service().handle, "Service.handle"), (functools.partial(max, 1), "max"), (abs, "abs")]
)
def test_its_name(subject, name):
    assert analyze(subject, 1).model == name


@pytest.mark.parametrize(
    ("subject", "options", "message"),
    [
        (lambda: 1 / 0, {}, r"raised ZeroDivisionError: division by zero\n .*test_subjects.py:\d+ in <lambda>"),
        (lambda: 1, {"inputs": (1, 2)}, "A tuple of inputs is passed by position"),
        (len, {"inputs": {1: 2}}, r"write \(inputs,\)"),
        (int, {"setup": 3}, "setup=3 cannot be called"),
        (int, {"dims": {"batch": 1}}, "dims applies to a graph"),
        (int, {"optimization": "none"}, "optimization applies to a graph"),
        (models.mlp(), {"setup": int}, "setup applies to a call"),
        (models.mlp(), {"runtime": "torch"}, "takes a torch module"),
        (int, {"runtime": "pytorch"}, "torch"),
    ],
)
def test_a_mistake_gets_its_fix(subject, options, message):
    with pytest.raises(NnperfError, match=message):
        analyze(subject, **options)


def test_a_flops_budget_on_a_call_with_no_counted_op_fails(project):
    project.test(
        "import numpy\n@pytest.mark.flops_budget('1 GFLOPs')\ndef test_it(nnperf): nnperf(numpy.dot, ([1], [2]))"
    )
    result = project.run()
    assert result.ret == 1
    assert "No op was counted" in result.words


def session_of(model):
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])


def test_each_run_of_a_session_counts_at_its_own_shapes_and_its_weights_once():
    session, graph = session_of(models.mlp(batch="n")), analyze(models.mlp(batch=1))
    run = session.run

    def loop():
        return [run(None, {"x": np.ones((batch, 32), "f4")}) for batch in (1, 2, 2, 5)]

    result = analyze(loop)
    assert (result.macs, result.params) == (10 * graph.macs, graph.params)
    assert result.peak_activation_bytes == 5 * graph.peak_activation_bytes
    assert [(op.name, op.calls) for op in result.ops] == [(op.name, 4) for op in graph.ops]
    assert "test_subjects.py" in result.ops[0].source


def test_several_sessions_and_every_way_of_running_one():
    first, second = session_of(models.mlp(batch="n")), session_of(models.mlp((16, 8)))

    def pipeline(x):
        binding = first.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_output("y")
        first.run_with_iobinding(binding)
        return second.run_with_ort_values(["y"], {"x": binding.get_outputs()[0]})

    result = profile(pipeline, np.ones((4, 32), "f4"), runs=2)
    assert result.macs == models.mlp_macs() + models.mlp_macs((16, 8))
    assert len({op.name for op in result.ops}) == len(result.ops) == 9
    assert sum(op.time_s for op in result.ops) > 0
    assert result.profile.attributed == 1


def test_a_run_whose_shapes_cannot_be_seen_is_uncounted():
    session = session_of(models.make([models.node("ReduceSum", ["x"], ["y"])], {"x": ["n", 32]}))
    binding, value = session.io_binding(), onnxruntime.OrtValue.ortvalue_from_numpy(np.ones((4, 32), "f4"))
    binding.bind_ortvalue_input("x", value)
    binding.bind_output("y")
    result = profile(session.run_with_iobinding, binding, runs=2)
    assert result.uncounted == ("InferenceSession",)
    assert any("bound before the call" in note for note in result.notes)


def waits():
    time.sleep(0.02)


def outer():
    return waits(), json.dumps(list(range(10)))


@pytest.mark.parametrize("kind", ["summary", "op", "scope", "code", "graph"])
def test_time_outside_ops_goes_to_the_projects_functions_in_every_view(kind):
    result = profile(outer, runs=2)
    slowest = max(result.rows, key=lambda op: op.time_s)
    assert slowest.name.startswith("waits (") and slowest.name.endswith(
        f"test_subjects.py:{waits.__code__.co_firstlineno + 1})"
    )
    assert not any("json" in op.name for op in result.rows)
    for format in ("text", "html", "json"):
        assert "test_subjects.py" in result.view(kind, format=format)


def test_the_library_compares_two_calls_in_this_process():
    found = compare(lambda: time.sleep(0.001), waits)
    assert "latency" in [check.metric for check in found.failures]
    assert found.op_diff[0].name.startswith("waits")
    assert any("Both sides ran in this process" in note for note in found.notes)


def test_a_graph_may_be_the_reference_of_a_call():
    session, x = session_of(models.mlp()), np.ones((4, 32), "f4")
    found = compare(models.mlp(), lambda x: session.run(None, {"x": x})[0], x, parity={"atol": 1e-6}, timing=False)
    assert {check.metric: check.verdict for check in found.checks}.items() >= {
        "flops": "pass",
        "parity": "pass",
    }.items()
    assert found.passed


@pytest.mark.parametrize(
    ("sample", "own_s"),
    [(Sample(9, 2), 2), (Sample(9, 2, blocked_s=3), 5), (Sample(9, 2, 3, helpers_s=4), 6), (Sample(3, 2, 0, 2), 3)],
)
def test_a_calls_time_has_its_sleep_and_its_helpers_but_not_its_wait_for_a_core(sample, own_s):
    assert sample.own_s == own_s


@pytest.mark.parametrize(("switches", "blocked_s"), [(0, 0), (1, 0.25)])
def test_only_a_thread_that_gave_up_its_core_was_blocked(monkeypatch, switches, blocked_s):
    readings, wall = iter([(0, 0.0), (switches, 0.25)]), itertools.count()
    monkeypatch.setattr(stopwatch, "_switches_and_blocked_s", lambda: next(readings))
    monkeypatch.setattr(
        stopwatch, "clocks", SimpleNamespace(wall_s=wall.__next__, thread_cpu_s=float, has_fine_cpu_clock=bool)
    )
    assert stopwatch.Stopwatch().lap()[:3] == (1, 0, blocked_s)


@pytest.mark.parametrize(
    ("value", "shape"),
    [([[1, 2], [3, 4]], (2, 2)), ([[1], [2, 3]], (3,)), (["a", "b"], (2,)), (1j, (2,)), (object(), None), ([], (0,))],
)
def test_outputs_become_arrays_for_parity(value, shape):
    assert getattr(values.as_array(value), "shape", None) == shape


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("is_compared", [False, True])
def test_threads_reach_blas_in_this_process_and_are_put_back(threads, is_compared):
    blas, seen = threadpoolctl.ThreadpoolController().select(user_api="blas"), []
    if not blas.lib_controllers:
        pytest.skip("this BLAS has no thread count to set")

    def call():
        seen.append({library.num_threads for library in blas.lib_controllers})

    with blas.limit(limits=2):
        if is_compared:
            compare(call, lambda: call(), threads=threads, runs=2, max_time=0.5)
        else:
            profile(call, threads=threads, runs=2)
        call()
    assert seen[-2:] == [{threads}, {2}]


def test_an_error_in_setup_is_not_blamed_on_the_call():
    with pytest.raises(NnperfError, match=r"(?s)The setup of sorted raised TypeError.*with no arguments"):
        analyze(sorted, ([2, 1],), setup=lambda x: 1)


@pytest.mark.parametrize("rows", [(1, 100), (100, 1), (1, 100, 100)])
def test_runs_of_one_shape_count_their_own_work_if_values_decide_it(rows):
    nodes = [models.node("Slice", ["x", "start", "end"], ["part"]), models.node("MatMul", ["part", "w"], ["y"])]
    model = models.make(
        nodes, {"x": [100, 8], "end": np.array([1])}, stored={"w": models.rand(8, 16), "start": np.array([0])}
    )
    session, x = onnxruntime.InferenceSession(model.SerializeToString()), models.rand(100, 8)
    result = analyze(lambda: [session.run(None, {"x": x, "end": np.array([end])}) for end in rows])
    assert result.macs == sum(rows) * 8 * 16


def test_an_iterator_that_the_call_uses_up_is_refused():
    with pytest.raises(NnperfError, match="used up the iterator in arg0"):
        analyze(sum, (iter(range(20)),))
    assert "arg0 is an iterator" in analyze(next, (itertools.count(),)).view()


def test_a_coroutine_inside_a_running_loop_is_refused_with_the_fix():
    async def test():
        analyze(asyncio.sleep, 0)

    with pytest.raises(NnperfError, match="plain `def` test"):
        asyncio.run(test())
