"""Counts of less common ways to use torch and onnxruntime."""

import itertools
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

from pytest_nnperf import NnperfError, analyze, profile
from tests import models, needs
from tests.calls.test_without_hardware import MACS, PARAMS, mlp

needs.packages("torch")
import torch  # noqa: E402

X = torch.ones(4, 16)


def test_a_grouped_product_counts_only_the_rows_in_its_groups():
    needs.release("torch", "2.9", "this op has no CPU kernel")
    rows, experts = torch.ones(64, 16).bfloat16(), torch.ones(2, 16, 32).bfloat16()
    ends = torch.tensor([8, 24], dtype=torch.int32)
    assert analyze(lambda: torch._grouped_mm(rows, experts, offs=ends)).macs == 24 * 16 * 32


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_functional_call_has_the_params_that_it_is_given(device):
    given, outline = {name: each.detach() for name, each in mlp().named_parameters()}, mlp().to(device)
    assert analyze(lambda weights: torch.func.functional_call(outline, weights, X), (given,)).params == PARAMS
    stacked, _ = torch.func.stack_module_state([mlp(), mlp()])
    ensemble = torch.vmap(lambda weights: torch.func.functional_call(outline, weights, X))
    assert analyze(lambda: ensemble(stacked)).params == 2 * PARAMS


def test_forward_mode_differentiation_is_counted_and_timed():
    model = mlp()
    result = profile(lambda: torch.func.jvp(model, (X,), (X,)), runs=1)
    assert (result.uncounted, result.macs) == ((), 3 * 4 * MACS)  # torch does multiply by the weights' zero tangents.


def test_a_tensor_may_be_moved_under_vmap():
    assert analyze(torch.vmap(lambda row: row.to("cpu") @ X.T), X).macs == 4 * 16 * 4


def test_scan_and_map():
    from torch._higher_order_ops.map import map as mapped
    from torch._higher_order_ops.scan import scan

    w, xs = torch.ones(16, 16), torch.ones(5, 4, 16)
    for call in (lambda: scan(lambda state, x: (state @ w + x, x + 1), X, xs), lambda: mapped(lambda x: x @ w, xs)):
        result = analyze(call)
        assert (result.macs, result.uncounted) == (5 * 4 * 16 * 16, ())


@pytest.mark.parametrize("name", ["qr", "svd", "eigh", "eig", "eigvals", "pinv", "lu", "svdvals"])
def test_decompositions_grow_with_the_cube(name):
    small, large = (analyze(getattr(torch.linalg, name), torch.eye(side)) for side in (30, 60))
    assert small.uncounted == () and large.elementwise_flops == pytest.approx(8 * small.elementwise_flops, rel=0.02)


@pytest.mark.slow
def test_flex_attention_in_a_process_that_has_not_compiled_yet():
    script = "import torch, pytest_nnperf\nfrom torch.nn.attention.flex_attention import flex_attention as attend\n"
    script += "q = torch.ones(1, 2, 128, 16)\nprint(pytest_nnperf.analyze(lambda: attend(q, q, q)).macs)"
    assert int(subprocess.check_output([sys.executable, "-Wignore", "-c", script])) == 2 * 128 * 128 * 32


def test_gradient_accumulation_gets_a_note():
    model, steps = mlp(), itertools.count(1)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)

    def step(every):
        model(X).sum().backward()
        if next(steps) % every == 0:
            optimiser.step()

    assert ["Not every call" in " ".join(analyze(step, every).notes) for every in (4, 1)] == [True, False]


def test_a_lazy_result_of_another_library_is_refused():
    with pytest.raises(NnperfError, match=r"returns a dask Array in output.*Return result.compute\(\)"):
        analyze(type("Array", (), {"__module__": "dask.array.core"}))


@pytest.mark.parametrize("how", ["bound numpy", "bound values", "values", "a vector"])
def test_onnxruntime_runs_with_an_earlier_binding_or_with_values(how):
    nodes = [models.node("MatMul", ["x", "w"], ["y"])]
    model = models.make(nodes, {"x": ["rows", 16]}, stored={"w": models.rand(16, 16)})
    session, x = onnxruntime.InferenceSession(model.SerializeToString()), np.ones((4, 16), "f4")
    binding, value = session.io_binding(), onnxruntime.OrtValue.ortvalue_from_numpy(x)
    binding.bind_cpu_input("x", x) if how == "bound numpy" else binding.bind_ortvalue_input("x", value)
    binding.bind_output("y")
    vector, native = onnxruntime.capi._pybind_state.OrtValueVector, onnxruntime.capi._pybind_state
    (feeds := vector()).push_back(value._get_c_value())
    cpu = native.OrtDevice(native.OrtDevice.cpu(), native.OrtDevice.default_memory(), 0)
    call = {
        "values": lambda: session.run_with_ort_values(None, {"x": value}),
        "a vector": lambda: session.run_with_ortvaluevector(
            onnxruntime.RunOptions(), ["x"], feeds, ["y"], vector(), [cpu]
        ),
    }.get(how, lambda: session.run_with_iobinding(binding))
    result = analyze(call)
    assert (result.macs, result.uncounted) == (4 * 16 * 16, ())
