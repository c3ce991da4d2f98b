"""Modules in torch itself, training steps and compiled calls."""

import onnxruntime
import pytest

from pytest_nnperf import NnperfError, analyze, compare, profile
from pytest_nnperf.subjects.call.line_timer import LineChooser, LineTimer
from tests import models, needs
from tests.repos import TWO_ROUNDS

needs.packages("torch")
import torch  # noqa: E402
from torch import nn  # noqa: E402

from pytest_nnperf.subjects.frameworks.torch import devices  # noqa: E402

X = torch.ones(3, 4)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))


def snapshot(module):
    hooks = [dict(part._forward_hooks) | part._forward_pre_hooks for part in module.modules()]
    gradients = [
        each.grad if each.grad is None else (id(each.grad), each.grad.tolist()) for each in module.parameters()
    ]
    shared = torch.get_rng_state().tolist(), torch.get_num_threads(), dict(nn.modules.module._global_forward_hooks)
    return [part.training for part in module.modules()], hooks, gradients, shared, torch.is_grad_enabled()


def test_a_module_runs_in_eval_mode_on_the_threads_asked_for_and_is_left_as_it_was():
    module, seen = network(), set()
    module[2].eval()
    module.register_forward_hook(
        lambda *_: seen.add((module.training, torch.is_grad_enabled(), torch.get_num_threads()))
    )
    before = snapshot(module)
    result = profile(module, X, runtime="torch", threads=3, runs=2, device="cpu")
    assert (False, False, 3) in seen and {each[:2] for each in seen} == {(False, False)}
    assert (snapshot(module), module[1].num_batches_tracked) == (before, 0)
    assert (result.timing.runtime, result.timing.threads) == (f"torch {torch.__version__.partition('+')[0]}", 3)
    assert [op.name for op in result.ops if op.macs and op.time_s] == ["0.addmm", "3.addmm"]


def test_comparing_two_calls_leaves_the_thread_count_as_it_was():
    before = torch.get_num_threads()
    compare(lambda: X + 1, lambda: X + 2, threads=before + 1, runs=2, max_time=0.5)
    assert torch.get_num_threads() == before


@pytest.mark.parametrize("fails", [False, True])
def test_a_training_step_trains_and_leaves_mode_and_gradients_as_they_were(fails):
    module = network().eval()
    module[0](X).sum().backward()
    optimiser, weight, before = torch.optim.SGD(module.parameters(), 0.1), module[3].bias.clone(), snapshot(module)

    def step():
        module.train()(X).sum().backward()
        optimiser.step()
        assert not fails

    if fails:
        with pytest.raises(NnperfError):
            profile(step)
    else:
        profile(step, setup=lambda: optimiser.zero_grad(set_to_none=False), runs=2)
    assert snapshot(module) == before
    assert not torch.equal(module[3].bias, weight)


def test_a_flops_budget_holds_a_training_step_under_plain_pytest(project):
    project.test("""
        import torch
        @pytest.mark.flops_budget(300)
        def test_it(nnperf):
            model = torch.nn.Sequential(torch.nn.Linear(4, 8))
            nnperf(lambda x: model(x).sum().backward(), torch.ones(3, 4))
    """)
    result = project.run()
    assert result.ret == 1
    assert "flops budget 300 384" in result.words
    assert "0.backward.mm" in result.words


def test_an_edited_module_fails_against_its_old_code_and_names_the_op_and_line(repo):
    source = (
        "import torch\nclass Net(torch.nn.Linear):\n    def forward(self, x):\n        return super().forward({})\n"
    )
    repo.write("lib.py", source.format("x"))
    repo.project.configure(TWO_ROUNDS + "\nruntime = 'torch'\ntolerance = { peak_rss_bytes = 'off' }")
    repo.project.test("import torch, lib\ndef test_model(nnperf): nnperf(lib.Net(768, 1), torch.ones(768, 768))")
    repo.record()
    repo.write("lib.py", source.format("x @ x"))
    result = repo.check()
    assert (result.verdicts["flops"], result.verdicts["latency"]) == ("fail", "fail")
    cause = result.tests[0]["op_diff"][0]
    assert (cause["op_type"], cause["change"], cause["source"]) == ("mm", "added", "lib.py:4")
    assert cause["delta_time_s"] > 0


class Branching(nn.Module):
    def forward(self, x):
        return x + 1 if x.sum() > 0 else x


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("make", [Branching, lambda: needs.scripted(Branching())])
def test_a_failed_export_suggests_torch_itself(exporter, make):
    needs.release("torch", "2.9", "the exporter takes the branch of the example")
    with pytest.raises(NnperfError, match='runtime="torch"'):
        analyze(make(), X)
    assert analyze(make(), X, runtime="torch").elementwise_flops == 12 + 1 + 12


def test_an_exported_program_runs_on_its_own_examples():
    assert analyze(torch.export.export(network().eval(), (X,)), runtime="torch").macs == 3 * (32 + 16)


def test_a_device_that_torch_lacks_is_refused_but_does_not_stop_counting():
    assert analyze(network(), X, runtime="torch", device="webgpu").macs
    with pytest.raises(NnperfError, match="torch cannot run on the device 'webgpu'"):
        profile(network(), X, runtime="torch", device="webgpu")


def test_on_an_accelerator_a_copy_runs_and_each_call_waits_for_it(monkeypatch):
    """torch's meta device stands in for one."""
    module, steps = nn.Linear(4, 2), []
    module.register_forward_hook(lambda _, inputs, output: steps.append(output.device.type))
    monkeypatch.setattr(devices, "choose", lambda wanted, module: "meta")
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: steps.append("wait"))
    assert profile(module, X, runtime="torch", runs=2).timing.device == "meta"
    assert steps[:7] == ["cpu", *["wait", "meta", "wait"] * 2]
    assert module.weight.device.type == "cpu"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs torch on CUDA")
def test_on_cuda():
    module, x = nn.Linear(4096, 4096), torch.ones(4096, 4096)
    result = profile(module, x, runtime="torch", device="cuda")
    assert result.flops / result.timing.min_s < 5e15, "it did not wait"
    assert result.ops[0].accelerator_time_s > 0


def whole(x):
    for _ in range(2):
        x = x @ x.T @ x
    return x


def broken(x):
    for _ in range(2):
        x = x @ x.T @ x
        print(end="")
    return x


def test_a_new_graph_break_fails_and_names_its_line():
    found = compare(*(torch.compile(each, backend="eager") for each in (whole, broken)), X, timing=False)
    assert (found.old.graph_breaks, found.new.graph_breaks) == (0, 1)
    assert found.old.macs == found.new.macs == analyze(whole, X).macs == 144
    assert [check.metric for check in found.failures] == ["graph_breaks"]
    assert found.op_diff[0].op.source.endswith(f"test_torch_runtime.py:{broken.__code__.co_firstlineno + 3}")
    assert "graph break: Failed to trace builtin" in str(found)


def test_a_recompile_after_warm_up_counts_as_a_break():
    compiled, names = torch.compile(lambda x, name: x + len(name), backend="eager"), iter("abcdefghijklmnop")
    result = analyze(lambda: compiled(X, next(names)))
    assert (result.graph_breaks, result.ops[-1].op_type) == (1, "Recompile")


def test_a_compiled_module_is_timed_compiled_and_only_once_it_has_settled():
    runs = []

    def backend(graph, inputs):
        runs.append("compiled")
        return lambda *arguments: runs.append("ran") or graph(*arguments)

    result = profile(torch.compile(network(), backend=backend), X, runtime="torch", device="cpu", runs=5, warmup=1)
    assert runs[:8] == ["compiled", *["ran"] * 7] and runs.count("compiled") == 1
    assert (result.model, result.graph_breaks, result.ops[0].scope) == ("Sequential", 0, "0")


def test_the_gradients_of_plain_tensors_and_those_in_a_flat_buffer_are_put_back():
    plain, bucketed, flat = torch.ones(4, requires_grad=True), torch.nn.Parameter(torch.ones(4)), torch.zeros(8)
    bucketed.grad = flat[4:]

    def step():
        (plain * bucketed).sum().backward()

    analyze(step)
    assert plain.grad is None and not flat.any()
    step()
    assert flat.tolist() == [0] * 4 + [1] * 4


def test_a_session_with_every_available_provider_runs_on_the_cpu():
    providers = ["AzureExecutionProvider", "CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(models.mlp().SerializeToString(), providers=providers)

    def call():
        return torch.from_numpy(session.run(None, {"x": torch.ones(4, 32).numpy()})[0]).softmax(0)

    assert profile(call, runs=1).timing.device == "cpu"


def test_torch_is_not_asked_to_wait_for_a_device_that_only_onnxruntime_used(monkeypatch):
    session = onnxruntime.InferenceSession(models.mlp().SerializeToString(), providers=["CPUExecutionProvider"])
    monkeypatch.setattr("pytest_nnperf.subjects.frameworks.onnx_sessions.OnnxRuntime.device_of", lambda *_: "openvino")
    assert profile(lambda: session.run(None, {"x": torch.ones(4, 32).numpy()}), runs=1).timing.device == "openvino"


def test_the_line_timer_is_not_compiled_with_the_call_that_it_traces():
    class Step(torch.nn.Module):
        def forward(self, x):
            return x + 1

    compiled, x = torch.compile(Step(), backend="eager", fullgraph=True), torch.ones(4)
    torch.compiler.reset()
    compiled(x)
    with LineTimer(LineChooser()) as timer:
        timer.start()
        compiled(x)
        timer.stop()
    seen = [reference() for reference in torch._dynamo.convert_frame.input_codes.seen]
    assert [code.co_name for code in seen if code and code.co_filename.endswith("line_timer.py")] == []
