"""From a trace to kernel times on ops, the timeline and the diff. No device is needed."""

import json
import pickle
from dataclasses import replace

import pytest

from pytest_nnperf.core.checks import Check, Comparison
from pytest_nnperf.core.results import Op, Result
from pytest_nnperf.core.timings import Timing, summarize
from pytest_nnperf.gate.diff.changes import op_diff
from pytest_nnperf.subjects.call.profiler import with_op_times
from pytest_nnperf.subjects.call.tracing import OTHER_PYTHON, Timeline, Trace
from pytest_nnperf.subjects.frameworks.torch import kineto
from tests.gpu import traces

OPS = {"addmm": "fc.addmm", "add": "add", "mm": "fc.backward.mm", "_local_scalar_dense": "_local_scalar_dense"}


def profiled(folder, call_s=1e-3, **step):
    ops = tuple(Op(name, op_type, "aten", device="cuda", output_shapes=((4,),)) for op_type, name in OPS.items())
    start, end = traces.BASE_NS, traces.BASE_NS + 1_000_000
    recorded = {op_type: [name] for op_type, name in OPS.items()}
    run = Timeline([(start, 0)], kineto.read(traces.step(**step), OPS), recorded).run(start, end, with_spans=True)
    rows = {op.name: op for op in (*ops, Op.extra_row("python", OTHER_PYTHON, "Python"))}
    (folder / "trace").write_bytes(pickle.dumps(Trace(rows, [[run]])))
    timing = Timing("cuda", "torch", 1, 0, 0, 0, **summarize([call_s]))
    return with_op_times(Result("step", 0, 0, 0, 0, 0, ops, timing=timing), folder / "trace")


def test_each_kernel_is_its_ops_or_has_a_row_of_its_own(tmp_path):
    rows = {op.name: op for op in profiled(tmp_path).rows}
    assert {name: (op.kernel, round(op.accelerator_time_s * 1e6)) for name, op in rows.items() if op.kernel} == {
        "fc.addmm": (traces.GEMM, 100),
        "add": ("vectorized_elementwise_kernel<CUDAFunctor_add>", 80),
        "fc.backward.mm": (traces.GEMM, 100),
        "_local_scalar_dense": ("Memcpy DtoH", 2),
        "swish": ("swish", 40),
        "triton_poi_fused_gelu_0": ("triton_poi_fused_gelu_0", 20),
    }
    assert (rows["swish"].kind, rows["swish"].device) == ("kernel", "cuda")
    assert rows["_local_scalar_dense"].cpu_time_s == pytest.approx(13e-6), "its wait is not work"


def test_device_time_is_the_union_of_the_streams_and_the_rest_is_the_hosts(tmp_path):
    result = profiled(tmp_path)
    assert result.timing.device_s == pytest.approx((130 + 60 + 100 + 2) * 1e-6)
    assert "The device is idle 71% of the time" in result.view(width=200)


def test_the_timeline_has_each_kernel_on_its_stream_at_its_own_time(tmp_path):
    events = json.loads(profiled(tmp_path).view(format="trace"))["traceEvents"]
    tracks = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    drawn = {(each["name"], tracks[each["tid"]], each["ts"]) for each in events if each["ph"] == "X"}
    assert {("add", "host thread 0", 45), ("add", "stream 13", 100), ("swish", "stream 7", 200)} <= drawn
    assert ("fc.backward.mm", "host thread 1", 85) in drawn


def test_the_diff_says_when_an_op_got_another_kernel(tmp_path):
    old, new = profiled(tmp_path), profiled(tmp_path, 2e-3, gemm="ampere_sgemm_128x64_tn", gemm_us=600)
    checks = (Check("latency", "baseline", "fail", 1e-3, 2e-3, 2.0, 0.05),)
    text = " ".join(Comparison(new, old, checks, op_diff(old, new, checks)).view(width=200).split())
    assert f"fc.addmm +500 us kernel {traces.GEMM} -> ampere_sgemm_128x64_tn" in text


def test_a_trace_with_no_kernel_leaves_device_time_unknown():
    trace = traces.step()
    on_host = [each for each in trace["traceEvents"] if each.get("cat") == "cpu_op"]
    found = kineto.read(trace | {"traceEvents": on_host}, OPS)
    assert replace(found, ops=len(found.ops)) == type(found)(4, [], False)


@pytest.mark.parametrize(
    ("api", "name", "blocked_us", "host_us"),
    [
        ("cudaMemcpyAsync", "Memcpy DtoH (Device -> Pageable)", 126_000, 20),
        ("cudaMemcpyAsync", "Memcpy HtoD (Pageable -> Device)", 3600, 20),
        ("hipMemcpyWithStream", "Memcpy DtoH (Device -> Host)", 94_000, 20),
        ("cudaMemcpyAsync", "Memcpy HtoD (Pinned -> Device)", 12, 32),
        ("cudaMemcpyAsync", "Memcpy DtoD (Device -> Device)", 12, 32),
    ],
)
@pytest.mark.parametrize("external", [2, 900], ids=["its op's id", "an id of its own"])
def test_a_copy_that_blocks_is_not_charged_for_earlier_kernels(api, name, blocked_us, host_us, external):
    found = kineto.read(traces.copy(api, name, blocked_us, external), ["_to_copy"])
    (span,), (kernel,) = found.ops, found.kernels
    assert (span.end_ns - span.start_ns - span.waited_ns, kernel.op) == (1000 * host_us, span)


def test_short_names_tell_kernels_apart():
    gemm = "cutlass_80_tensorop_bf16_s16816gemm_relu_bf16_128x64_64x6_tn_align{}"
    for alignment in (2, 8):
        name = gemm.format(alignment)
        assert kineto.short_name(f"void cutlass::Kernel2<{name}>({name}::Params)") == name
    tuned = [kineto.short_name(f"Cijk_Alik_Bljk_{'SN_' * 40}GRVWA{width}_{'LPM0_' * 40}") for width in (2, 8)]
    assert len(set(tuned)) == 2 and all(each.startswith("Cijk_Alik") and len(each) <= 80 for each in tuned)
