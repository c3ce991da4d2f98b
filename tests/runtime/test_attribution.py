"""Every kernel's time lands on the user's node, once."""

import onnx
import pytest

from examples import networks
from pytest_nnperf import profile
from pytest_nnperf.subjects.onnx.runtime import trace
from tests import models
from tests.baseline.test_twins import save_quantised
from tests.models import make, node, rand


def timed(model, inputs=None, **settings):
    return profile(model, inputs, device="cpu", runs=3, **settings)


def residual_block():
    def conv(name, x):
        return node("Conv", [x, f"{name}.w"], [f"{name}.out"], name, pads=[1] * 4)

    nodes = [conv("a", "x"), node("Relu", ["a.out"], ["r"], "relu"), conv("b", "r"), conv("skip", "x")]
    nodes += [node("Add", ["b.out", "skip.out"], ["s"], "add"), node("Relu", ["s"], ["y"], "out")]
    return make(
        nodes,
        {"x": [1, 16, 16, 16]},
        {f"{name}.w": rand(16, 16, 3, 3, seed=len(name) + ord(name[0])) for name in ("a", "b", "skip")},
    )


@pytest.mark.parametrize("optimization", ["none", "basic", "extended", "all"])
@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (residual_block(), None),
        (networks.transformer(), (1, 8, 128)),
        (networks.lstm(), (5, 1, 40)),
        (networks.published("shufflenet"), None),
    ],
    ids=["residual", "transformer", "lstm", "shufflenet"],
)
def test_each_contraction_has_a_kernel_of_its_own_and_all_time_is_attributed(model, inputs, optimization):
    result = timed(model, inputs, optimization=optimization)
    assert result.profile.attributed == 1
    assert all(op.kernel for op in result.ops if op.macs)
    assert all(op.domain == "runtime" for op in result.profile.glue)
    for spans, run_s in zip(result.profile.steps, result.profile.run_s, strict=True):
        assert sum(span.cpu_s for span in spans) <= run_s


def test_a_fused_op_names_its_host_and_has_no_time_of_its_own():
    relu = timed(residual_block()).ops[1]
    assert (relu.fused_into, relu.time_s, relu.kernel) == ("a", 0, None)


def test_quantised_kernels_belong_to_the_ops_between_the_q_and_dq_nodes(tmp_path):
    save_quantised(tmp_path / "model.onnx", static=True)
    result = timed(tmp_path / "model.onnx")
    assert [op.kernel for op in result.ops if op.macs] == ["QLinearMatMul"] * 2
    assert result.profile.attributed == 1


def test_a_loop_does_not_count_its_bodys_time_again():
    result = timed(models.looping(50))
    for spans in result.profile.steps:
        loop, *steps = spans
        assert sum(span.op == 1 for span in steps) == 50
        assert loop.cpu_s == pytest.approx(loop.duration_s - sum(span.duration_s for span in steps))


def test_only_the_branch_taken_has_kernels():
    assert {op.name: bool(op.kernel) for op in timed(models.branching()).ops if op.op_type == "MatMul"} == {
        "cheap": True, "costly.0": False, "costly.1": False,
    }  # fmt: skip


def test_the_pieces_of_an_inlined_op_and_odd_names():
    names = ['say "hi"', "twice", "twice", ""]
    ops = ["Tanh", "HardSwish", "Mish", "Sin"]
    nodes = [node(kind, [f"t{i}"], [f"t{i + 1}"], name) for i, (kind, name) in enumerate(zip(ops, names, strict=True))]
    result = timed(make(nodes, {"t0": [64]}, outputs=["t4"]))
    assert all(op.kernel for op in result.ops) and result.profile.attributed == 1


def test_casts_that_the_runtime_adds_are_glue():
    model = make([node("Det", ["x"], ["y"], "det")], {"x": rand(4, 4, dtype="f2")})
    assert [op.name for op in timed(model).profile.glue] == ["(runtime Cast)"]


def test_bfloat16_inputs_and_outputs_can_be_timed():
    declared = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.BFLOAT16, [8])
    nodes = [node("Cast", ["x"], ["f"], to=1), node("Sin", ["f"], ["s"]), node("Cast", ["s"], ["y"], to=16)]
    if onnx.defs.onnx_opset_version() < 24:
        pytest.skip("this onnx has no bfloat16 type for numpy")
    assert timed(make(nodes, {"x": declared})).timing.count == 3


def test_webgpu_events_are_matched_by_name_and_order():
    def event(cat, name, ts, dur):
        return {"cat": cat, "name": name, "ts": ts, "dur": dur, "tid": 1, "args": {}}

    entries = [event("Node", "a_kernel_time", start + 1, 2) for start in (0, 100)]
    entries += [event("Session", "model_run", start, 50) for start in (0, 100)]
    entries += [event("Api", "a&Conv&Program", 0, dur) for dur in (999, 10, 20, 30, 40)]
    assert [run.events[0].device_time for run in trace.parse(entries)] == [30, 70]
