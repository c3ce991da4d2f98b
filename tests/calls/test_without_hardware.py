"""Counting what does not fit here: fake tensors, the meta device, and one rank of many."""

import contextlib

import pytest

from pytest_nnperf import NnperfError, analyze, generate, profile, sweep
from tests import decoders, needs
from tests.conftest import checks

needs.packages("torch", "transformers")
import torch  # noqa: E402
from torch import nn  # noqa: E402
from torch._subclasses import FakeTensorMode  # noqa: E402

MACS, PARAMS = 16 * 32 + 32 * 8, 17 * 32 + 33 * 8
KINDS = {"fake": FakeTensorMode, "meta": lambda: torch.device("meta")}


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8))


def training(model, loss, optimiser=torch.optim.AdamW, set_to_none=True):
    optimiser = optimiser(model.parameters(), lr=0.01)

    def step(x):
        loss(model, x).backward()
        optimiser.step()
        optimiser.zero_grad(set_to_none)

    return step


def summed(model, x):
    return model(x).sum()


@pytest.mark.parametrize("kind", KINDS)
def test_a_training_step_counts_as_it_does_on_real_tensors(kind):
    def counted(context):
        with context:
            model, tokens = decoders.llama().train(), torch.ones(2, 64, dtype=torch.long)
        return analyze(training(model, lambda model, x: model(x, labels=x).loss), tokens)

    real, shapes = counted(contextlib.nullcontext()), counted(KINDS[kind]())
    figures = ("macs", "params", "trainable_params", "state_bytes", "gradient_bytes", "uncounted")
    assert [getattr(shapes, name) for name in figures] == [getattr(real, name) for name in figures]
    assert shapes.state_bytes == 8 * real.params == 2 * real.gradient_bytes
    assert shapes.peak_activation_bytes == pytest.approx(real.peak_activation_bytes, rel=0.1)


@pytest.mark.parametrize("kind", KINDS)
def test_sweeps_and_generation_are_counted_and_not_timed(kind):
    with (context := KINDS[kind]()):
        model, language_model = mlp(), decoders.llama()

    def inputs(rows):
        with context:
            return torch.ones(rows, 16)

    assert [each.macs for each in sweep(model, inputs, dims={"rows": [1, 8]}, runtime="torch")] == [MACS, 8 * MACS]
    real, shapes = (
        generate(x, prompt_tokens=9, new_tokens=3, timing=x is language_model)
        for x in (decoders.llama(), language_model)
    )
    assert (shapes.macs, shapes.kv_cache_bytes, shapes.timing) == (real.macs, real.kv_cache_bytes, None)
    with pytest.raises(NnperfError, match="can be counted and not timed: its tensors are fake or on the meta device"):
        profile(model, inputs(1), runtime="torch")


def test_state_gradients_and_frozen_weights():
    model, x = mlp(), torch.ones(4, 16)
    model[0].requires_grad_(False)
    step = training(model, summed, set_to_none=False)
    first, warm = analyze(step, x), analyze(step, x)
    assert (first.trainable_params, first.state_bytes, warm.state_bytes) == (33 * 8, 33 * 64, 33 * 64)
    assert first.memory_bytes == 4 * PARAMS + 3 * 33 * 32 + first.peak_activation_bytes
    assert all(name in first.view() for name in ("state", "gradients", "trainable parameters", "memory in all"))
    table = {}
    assert analyze(lambda: table.setdefault("mask", torch.ones(100)) + 1).state_bytes == 400


def test_a_baseline_of_counts_alone_records_and_gates(project):
    source = """
        import torch
        @pytest.mark.memory_budget("20 GiB")
        def test_model(nnperf):
            model, x = torch.nn.Linear(32768, 32768, device="meta"), torch.ones(8, 32768, device="meta")
            optimiser = torch.optim.{}(model.parameters(), 0.1)
            nnperf(lambda: (model(x).sum().backward(), optimiser.step(), optimiser.zero_grad()))
    """
    project.test(source.format("SGD"))
    assert "counts alone" in project.record().words
    assert project.check("--nnperf-fail-on=unmeasured").ret == 0
    assert "no baseline was changed" in project.record().words
    project.test(source.format("Adam"))
    result = project.check()
    assert (result.verdicts["state_bytes"], result.verdicts["memory"]) == ("fail", "fail")
    assert "The memory is 4.00 GiB of weights, 8.00 GiB of state and" in result.words


@pytest.fixture
def mesh():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield init_device_mesh("cpu", (2,))
    torch.distributed.destroy_process_group()


def collectives(result):
    return sorted(op.collective_bytes for op in result.ops if op.collective_bytes)


def test_tensor_parallelism(mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = parallelize_module(mlp(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    result = analyze(model, torch.ones(4, 16), runtime="torch")
    assert (result.macs, result.params, result.uncounted) == (2 * MACS, PARAMS // 2 + 4, ())
    assert collectives(result) == [4 * 8 * 4]


def test_fsdp(mesh):
    from torch.distributed.fsdp import fully_shard

    result = analyze(training(fully_shard(mlp(), mesh=mesh), summed), torch.ones(4, 16))
    assert (result.params, result.state_bytes, result.uncounted) == (PARAMS // 2, 4 * PARAMS, ())
    assert (result.macs, collectives(result)) == (4 * (3 * MACS - 16 * 32), [2 * PARAMS, 4 * PARAMS])


def test_ddp_and_its_collectives_are_gated_and_a_real_group_is_not_timed(mesh, project):
    result = analyze(training(nn.parallel.DistributedDataParallel(mlp()), summed), torch.ones(4, 16))
    assert (result.params, result.collective_bytes) == (PARAMS, 4 * PARAMS)
    source = """
        import torch
        from torch.testing._internal.distributed.fake_pg import FakeStore
        def test_model(nnperf, monkeypatch):
            if not torch.distributed.is_initialized():
                torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
            monkeypatch.setattr(torch.distributed, "get_backend", lambda: {!r})
            nnperf(lambda: torch.distributed.all_reduce(torch.ones({})))
    """
    project.test(source.format("fake", 100))
    project.record()
    project.test(source.format("gloo", 200))
    result = project.check()
    assert result.verdicts["collective_bytes"] == "fail" and "allreduce_" in result.words
    assert "job of several processes" in checks(result)["latency"]["unmeasured"]
