import numpy as np
import pytest

from pytest_nnperf import NnperfError, sweep
from pytest_nnperf.subjects.onnx import subject
from tests import decoders, needs
from tests.models import make, node, rand

TEST = "def test_model(nnperf): nnperf.sweep('model.onnx', dims={{'length': {sizes}}})"


def linear(width=256, seed=0):
    """2 * 8 * width MACs for each row."""
    nodes = [node("MatMul", ["x", "up"], ["t"], "up"), node("MatMul", ["t", "down"], ["y"], "down")]
    return make(nodes, {"x": ["length", 8]}, {"up": rand(8, width, seed=seed), "down": rand(width, 8)})


def quadratic():
    """2 * 8 * length MACs for each row."""
    nodes = [node("Transpose", ["x"], ["keys"], "turn"), node("MatMul", ["x", "keys"], ["t"], "scores")]
    return make([*nodes, node("MatMul", ["t", "x"], ["y"], "mix")], {"x": ["length", 8]})


@pytest.fixture
def swept(project):
    project.save(linear())
    project.test(TEST.format(sizes=[4, 16, 64]))
    return project


def test_the_model_is_loaded_once_for_all_sizes(monkeypatch, clock):
    loads, real = [], subject.open_model
    monkeypatch.setattr(subject, "open_model", lambda *arguments: loads.append(1) or real(*arguments))
    results = sweep(linear(), dims={"length": [4, 16]}, device="cpu")
    assert ([each.macs for each in results], len(loads)) == ([4 * 4096, 16 * 4096], 1)
    assert all(each.timing for each in results)
    assert "FLOPs are linear in length" in results.view()


def test_each_combination_of_two_axes_is_measured():
    model = make([node("MatMul", ["x", "w"], ["y"])], {"x": ["batch", "length", 8]}, {"w": rand(8, 2)})
    results = sweep(model, dims={"batch": (1, 3), "length": range(2, 5, 2)}, timing=False)
    assert [each.macs // 16 for each in results] == [2, 4, 6, 12]


def test_a_swept_axis_that_the_model_lacks_is_refused_beside_one_that_it_has():
    with pytest.raises(NnperfError, match="same inputs at every size of sequence"):
        sweep(linear(), dims={"length": [1, 2], "sequence": [32, 512]}, timing=False)


@pytest.mark.parametrize(("window", "power"), [(12, 1), (4096, 1), (65536, 1), (-1, 2)])
def test_a_window_far_beyond_the_sweep_makes_attention_linear(window, power):
    dims = {"batch_size": 1, "past_sequence_length": 0, "sequence_length": [16, 32]}
    assert sweep(decoders.fused(local_window_size=window), dims=dims, timing=False).growth == {"sequence_length": power}


def test_one_baseline_and_one_twin_give_a_verdict_for_each_size(swept):
    swept.record_or_copy()
    swept.save(linear(seed=1))
    result = swept.check()
    latencies = {each["part"]: each["verdict"] for each in result.tests[0]["checks"] if each["metric"] == "latency"}
    assert (len(swept.files()), latencies) == (2, dict.fromkeys(("length=4", "length=16", "length=64"), "pass"))


def test_one_slower_size_fails_alone(swept, clock, monkeypatch):
    swept.record_or_copy()
    swept.configure("optimization = 'none'")

    def seconds(spec):
        is_middle = len(next(iter(clock.calls[-1].values().values())).numpy()) == 16
        return 2e-3 if spec.optimization == "none" and is_middle else 1e-3

    clock.seconds = seconds
    failed = {each["part"] for each in swept.check().tests[0]["checks"] if each["verdict"] == "fail"}
    assert failed == {"length=16"}


@pytest.mark.quick
def test_turning_quadratic_fails_though_every_size_is_cheaper(swept):
    swept.record_or_copy()
    swept.save(quadratic())
    result = swept.check()
    assert [each["metric"] for each in result.tests[0]["checks"] if each["verdict"] == "fail"] == ["growth"]
    assert "now quadratic, in scores" in result.words and "overtake the old model's at length=257" in result.words
    swept.record()
    assert swept.check().ret == 0


def test_growth_can_be_switched_off(swept):
    swept.record_or_copy()
    swept.save(quadratic())
    assert swept.check("--nnperf-tolerance=growth=off").ret == 0


@pytest.mark.parametrize("sizes", [[4, 16], [4, 16, 32, 64]])
def test_other_sizes_need_an_update(swept, sizes):
    swept.record_or_copy()
    swept.test(TEST.format(sizes=sizes))
    result = swept.check()
    assert result.ret == 1 and f"length={32 if 32 in sizes else 64}" in result.words
    swept.record()
    assert swept.check().ret == 0


def test_a_budget_says_the_largest_size_that_fits(swept):
    swept.test(f"@pytest.mark.flops_budget({2 * 4096 * 40})\n" + TEST.format(sizes=[4, 16, 64]))
    result = swept.run()
    assert result.ret == 1
    assert "fits the flops budget is length=16. By exact counts, it holds up to length=40." in result.words


def test_a_call_sweeps_through_its_inputs(project):
    project.test("""
        import numpy as np
        def test_model(nnperf):
            results = nnperf.sweep(np.sort, lambda n: (np.arange(n),), dims={"n": [10, 20]})
            assert [each.inputs[0].shape for each in results] == [(10,), (20,)]
    """)
    project.record()
    assert project.check().ret == 0


@pytest.mark.frameworks
@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"])
def test_a_torch_module_sweeps_through_its_inputs(exporter, runtime):
    import torch

    class Attend(torch.nn.Module):
        def forward(self, x):
            return x @ x.T @ x

    results = sweep(Attend(), lambda n: torch.ones(n, 8), dims={"n": [4, 20]}, timing=False, runtime=runtime)
    assert [each.macs for each in results] == [16 * 4 * 4, 16 * 20 * 20]
    assert "quadratic in n" in results.view()


@pytest.mark.parametrize(
    ("model", "dims", "message"),
    [
        (linear, {"length": 4}, "sweeps nothing"),
        (linear, {"length": []}, "list of whole numbers"),
        (linear, {"length": [4, 4]}, "twice"),
        (linear, {"length": [4, 2.5]}, "list of whole numbers"),
        (linear, {"lenght": [4, 8]}, "length"),
        (lambda: np.sort, {"n": [4, 8]}, "inputs=lambda n"),
    ],
)
def test_bad_input_is_refused_with_the_fix(model, dims, message):
    with pytest.raises(NnperfError, match=message):
        sweep(model(), dims=dims, timing=False)


def test_the_commands_take_lists(swept, cli):
    code, out, _ = cli("profile", "model.onnx", "--dim", "length=4,16")
    assert code == 0 and "length=4 " in out and "length=16" in out
    swept.save(quadratic(), "new.onnx")
    code, out, _ = cli("diff", "model.onnx", "new.onnx", "--dim", "length=4,16")
    assert code == 1 and "quadratic" in out


def test_the_page_draws_cost_against_size_old_and_new(swept):
    swept.record_or_copy()
    swept.save(linear(512))
    swept.check("--nnperf-report=page.html")
    page = (swept.path / "page.html").read_text()
    assert all(words in page for words in ("FLOPs against length", "Latency against length", "old, length=16"))


@pytest.mark.frameworks
@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"])
def test_strides_do_not_raise_the_power(exporter, runtime):
    import torch

    model = torch.nn.Sequential(*[torch.nn.Conv2d(3, 3, 3, 2, 1) for _ in range(4)], torch.nn.MaxPool2d(2))
    for sizes in ([32, 64], [48], [96, 160], [100], [128, 224])[: 5 if runtime == "torch" else 1]:
        results = sweep(model, lambda n: torch.ones(1, 3, n, n), dims={"n": sizes}, timing=False, runtime=runtime)
        assert results.growth["n"] == 2, sizes


@pytest.mark.frameworks
@pytest.mark.parametrize("block", [7, 16, 24, 32])
@pytest.mark.parametrize("sizes", [[16, 32], [50], [16, 32, 64], [100, 200]])
def test_padding_and_chunks_are_linear_and_attention_over_them_is_quadratic(block, sizes):
    needs.packages("torch")
    import torch

    def padded(x):
        return torch.nn.functional.pad(x, (0, 0, 0, -len(x) % block))

    def power(function):
        return sweep(function, lambda n: torch.ones(n, 4), dims={"n": sizes}, timing=False).growth["n"]

    assert power(lambda x: padded(x) @ x[:4]) == 1
    assert power(lambda x: [each @ each.T for each in x.split(block)]) == 1
    assert power(lambda x: x[::3] @ x[::3].T) == 2


@pytest.mark.frameworks
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x @ x.T @ x if x.shape[0] <= 8 else x + 1,
        lambda self, x: x.exp() if x.shape[0] <= 8 else x,
        lambda self, x: sum(each.sum() for each in x.split(8)),
    ],
    ids=["products", "elementwise", "loop"],
)
def test_one_export_does_not_stand_for_a_size_that_takes_another_path(exporter, forward):
    import torch

    module = type("Paths", (torch.nn.Module,), {"forward": forward})()
    with pytest.raises(NnperfError, match=r'another path for inputs of 8x4 .* at test_sweeps.py:.*runtime="torch"'):
        sweep(module, lambda n: torch.ones(n, 4), dims={"n": [8, 16]}, timing=False)


@pytest.mark.parametrize("inputs", [lambda k: np.ones(k), lambda k: np.ones(2 * k), lambda dims: dims["k"], max])
def test_a_function_that_does_not_name_the_axes_is_told_how(inputs):
    with pytest.raises(NnperfError, match="lambda n: "):
        sweep(np.sort, inputs, dims={"n": [4, 8]}, timing=False)
