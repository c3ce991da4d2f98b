"""What a CPU run shows of torch code that is meant for a GPU: host syncs, leaks and compile time."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from pytest_nnperf import analyze, compare
from pytest_nnperf.measure.worker import start_worker
from tests import needs
from tests.calls.test_leaks import leak_check

needs.packages("torch")
import torch  # noqa: E402

from pytest_nnperf.subjects.frameworks.torch import breaks, devices, framework, limits, syncs  # noqa: E402
from pytest_nnperf.subjects.frameworks.torch.costs import TorchCall, cost_of, find_rule  # noqa: E402

DEVICE = "cpu"
SYNCS = {
    "item": (lambda x: x.sum().item(), 1),
    "bool": (lambda x: 1 if x.isnan().any() else 0, 1),
    "float in a loop": (lambda x: [float(each) for each in x[0]], 4),
    "tolist": (lambda x: x.tolist(), 1),
    "cpu, and then more on the host": (lambda x: (x + 1).cpu().abs().numpy().tolist(), 1),
    "to the cpu by name": (lambda x: (x + 1).to("cpu").sum().item(), 1),
    "to the host and back": (lambda x: (x + 1).cpu().to(DEVICE).sum().item(), 2),
    "nonzero": (lambda x: x.nonzero(), 1),
    "a mask": (lambda x: x[x > 0], 1),
    "assigning through a mask": (lambda x: x.clone().__setitem__(x > 0, x.flatten()), 1),
    "unique": (lambda x: x.unique(), 1),
    "equal": (lambda x: torch.equal(x, x), 1),
    "repeat_interleave": (lambda x: x.repeat_interleave(torch.tensor([1, 2, 3, 4]), 0), 1),
    "inv": (lambda x: torch.linalg.inv(x + torch.eye(4)), 1),
    "to a device or a type": (lambda x: x.to(DEVICE).to(torch.float16) + 1, 0),
    "indices": (lambda x: x[torch.tensor([0, 1])], 0),
    "filling through a mask": (lambda x: x.clone().__setitem__(x > 0, 0), 0),
    "where": (lambda x: torch.where(x > 0, x, 0), 0),
    "a known size": (lambda x: x.repeat_interleave(torch.tensor([1, 2, 3, 4]), 0, output_size=10), 0),
}


class OnDevice(torch.Tensor):
    """It only says that it is on a GPU."""

    device = torch.device("cuda")


@pytest.mark.parametrize("name", SYNCS)
def test_each_host_sync_is_counted_with_its_line(name):
    call, expected = SYNCS[name]
    result = analyze(call, torch.ones(4, 4))
    assert result.host_syncs == expected
    assert all(name in op.stack[-1].text or op.stack[-1].in_framework for op in result.ops if op.host_syncs)
    assert "cpu" not in vars(torch.Tensor)


def test_an_explicit_wait_is_a_sync(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", waits := lambda: None)
    result = analyze(lambda x: (x + 1, torch.cuda.synchronize()), torch.ones(2))
    assert result.host_syncs == 1 and "torch.cuda.synchronize()" in result.ops[-1].stack[-1].text
    assert torch.cuda.synchronize is waits


def test_a_blocking_copy_in_either_direction_is_a_sync():
    def is_sync(op, *args, result, **kwargs):
        return syncs.is_sync(TorchCall(op.default if hasattr(op, "default") else op, args, kwargs, result, None))

    aten, host = torch.ops.aten, torch.zeros(2, dtype=torch.long)
    device = torch.Tensor._make_subclass(OnDevice, host)
    assert is_sync(aten._to_copy, host, result=device) and is_sync(aten._to_copy, device, result=host)
    assert is_sync(aten.copy_, device, host, result=device) and is_sync(
        aten.index.Tensor, device, [host], result=device
    )
    assert not is_sync(aten._to_copy, host, result=device, non_blocking=True)
    assert not is_sync(aten.copy_, device, device, result=device)
    assert not is_sync(aten.index.Tensor, device, [device], result=device)


def test_an_optimisers_step_count_is_no_sync_and_other_calls_have_no_figure():
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    assert analyze(lambda: (model(torch.ones(4)).sum().backward(), optimizer.step())).host_syncs == 0
    assert analyze(sorted, [2, 1]).host_syncs is None


def test_a_new_sync_fails_only_for_a_gpu(repo):
    repo.project.configure("runs = 1\ntolerance = { latency = 'off', peak_rss_bytes = 'off', finite = 'off' }")
    source = "import torch\ndef answer():\n    x = torch.ones(4)\n    {}\n    return x"
    repo.write("lib.py", source.format("pass"))
    repo.record()
    repo.write("lib.py", source.format("x.tolist()"))
    assert repo.check().ret == 0
    result = repo.check("--nnperf-target=cuda")
    assert result.verdicts["host_syncs"] == "fail" and "lib.py:4" in result.words
    assert "host_syncs from 0 to 1" in result.words and "adding tolist" in result.words


def test_a_loss_that_is_kept_with_its_graph_is_a_leak(monkeypatch):
    monkeypatch.setattr("pytest_nnperf.subjects.call.leaks._MAX_CALLS", 200)
    model, x, losses = torch.nn.Linear(64, 256), torch.ones(64, 64), []

    def evaluate():
        hidden = model(x).tanh()
        losses.append(hidden.sum())

    check = leak_check(lambda: model(x).tanh().sum(), evaluate)
    assert check.verdict == "fail" and "hidden = model(x).tanh()" in check.note


def test_reaching_the_limit_on_recompiles_is_a_break():
    compiled = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
    (row,) = (op for op in analyze(lambda: [compiled(torch.ones(n)) for n in range(2, 14)]).ops if op.graph_breaks)
    assert "reached the limit" in row.name and row.source.startswith("tests/calls/test_for_gpus.py")


@pytest.mark.parametrize("renamed", ["", "_BREAKS_LOG", "_RECOMPILES_LOG", "_LIMIT_LOG", "total_wall_time"])
def test_what_an_untested_release_has_renamed_is_unknown(monkeypatch, request, renamed):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    framework._reads_the_compiler.cache_clear(), request.addfinalizer(framework._reads_the_compiler.cache_clear)
    monkeypatch.setattr(framework.Torch, "version", lambda self: "9.0.0")
    if renamed.endswith("_LOG"):
        monkeypatch.setattr(breaks, renamed, "renamed")
    elif renamed:
        monkeypatch.setattr(torch._dynamo.utils, "calculate_time_spent", lambda: {"renamed": 1.0})
    result = analyze(compiled, torch.ones(2))
    assert result.graph_breaks == (None if renamed else 0)
    assert ("graph_breaks and compile_time are unknown" in " ".join(result.notes)) == bool(renamed)


def test_a_slower_compilation_fails_although_a_cache_would_hide_it(repo):
    source = """
        import os, pathlib, time, torch
        def backend(graph, inputs):
            cached = pathlib.Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], "ours")
            if "nnperf-" in str(cached) and not cached.exists():
                time.sleep({})
            return graph.forward
        answer = torch.compile(lambda: torch.ones(4) + 1, backend=backend)
    """
    repo.project.configure("runs = 1\ntolerance = { latency = 'off', peak_rss_bytes = 'off', compile_time = '50%' }")
    repo.write("lib.py", source.format(0))
    repo.record()
    repo.write("lib.py", source.format(4))
    assert repo.check().verdicts["compile_time"] == "fail"


def test_a_formula_in_torchs_own_registry_counts():
    from torch.utils.flop_counter import register_flop_formula

    @torch.library.custom_op("ours::mix", mutates_args=())
    def mix(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    assert analyze(mix, torch.ones(3, 5)).uncounted == ("mix",)
    register_flop_formula(torch.ops.ours.mix)(lambda shape, out_shape: 20 * shape[0] * shape[1])
    assert analyze(mix, torch.ones(3, 5)).flops == 300


def test_kernels_that_only_a_gpu_has_count_on_the_meta_device():
    query, aten = torch.empty(2, 4, 16, 8, device="meta", dtype=torch.half), torch.ops.aten
    packed, dense = (torch.empty(shape, device="meta", dtype=torch.half) for shape in ((64, 72), (128, 32)))
    assert analyze(lambda: aten._cslt_sparse_mm(packed, dense)).macs == 64 * 128 * 32 // 2
    op = aten._cudnn_attention_forward.default
    call = TorchCall(op, (query, query, query, None, None, None, 16, 16, False), {}, query, None)
    assert cost_of(call, find_rule(op)).macs == 2 * 4 * 16 * 16 * 16


def test_the_tensors_on_a_device_are_named_by_what_holds_them():
    class Server:
        def __init__(self):
            self.cache = torch.empty(1 << 20, device="meta")
            self.model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, device="meta") for _ in range(2)))

    server, overwritten = Server(), torch.empty(8, device="meta")
    overwritten.untyped_storage = Mock(side_effect=RuntimeError("a later run of its CUDA graph has overwritten it"))
    found = {each.name: each.bytes for each in devices.resident_tensors("meta")}
    assert (found["Server.cache"], found["Linear.weight"]) == (server.cache.nbytes, 2 * 64 * 64 * 4)


def test_a_composite_op_with_a_kernel_of_its_own_counts_as_that_kernel():
    """On CUDA, `_fused_rms_norm` is one. On a CPU, `silu_backward` is."""
    x = torch.ones(4, requires_grad=True)
    ops = analyze(lambda: torch.nn.functional.silu(x).backward(x.detach())).ops
    assert "silu_backward" in {op.op_type for op in ops} and "sigmoid" not in {op.op_type for op in ops}


def test_cudnn_has_its_own_setting_for_tf32(monkeypatch):
    assert [limits.may_use_tf32("cuda", each) for each in ("convolution", "_cudnn_rnn", "mm")] == [True, True, False]
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert not limits.may_use_tf32("cuda", "convolution")


@pytest.mark.parametrize(("allocated", "started"), [(0, []), (512, ["mps"])])
def test_mps_has_started_once_it_holds_memory(monkeypatch, allocated, started):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: SimpleNamespace(type="mps"))
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: allocated)
    monkeypatch.setattr(torch.mps, "manual_seed", (seeds := []).append)
    (found := framework.Torch()).seed(7)
    assert (found.started_devices(), found.allocated_bytes("mps"), found.device_memory("mps")) == (
        started,
        allocated,
        None,
    )
    assert seeds == [7] * len(started)


@pytest.mark.slow
def test_a_devices_limits_are_for_the_type_in_use():
    assert min(limits.measure("cpu", "float32", start_worker)) > 1e8
    assert limits.measure("cpu", "bool", start_worker) is None


def test_a_new_host_sync_fails_a_comparison():
    found = compare(lambda x: x + 0, lambda x: (x + 0).tolist(), torch.ones(2), timing=False, target="cuda")
    assert [check.metric for check in found.failures] == ["host_syncs"]
