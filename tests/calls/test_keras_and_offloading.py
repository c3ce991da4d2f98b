"""Models that set themselves up in their own way: Keras on JAX or torch, offloading, and compiling on first use."""

import functools
import os
import subprocess
import sys
import tempfile

import pytest

from pytest_nnperf import NnperfError, analyze, profile
from tests import needs

needs.packages("torch", "accelerate")
import accelerate  # noqa: E402
import torch  # noqa: E402

KERAS = """
import keras, numpy as np
from pytest_nnperf import analyze

model, x = keras.Sequential([keras.Input((16,)), keras.layers.Dense(4)]), np.ones((8, 16), "f4")
model.compile("adam", "mse")
forward, step = analyze(model, x), analyze(model.train_on_batch, (x, x[:, :4]))
print(forward.macs, forward.params, step.params, step.state_bytes // step.weight_bytes)
"""
FIRST_USE = """
import functools, torch, pytest_nnperf
compiled = functools.cache(lambda: torch.compile(lambda x: x @ x, backend="eager", fullgraph=True))
result = pytest_nnperf.analyze(lambda x: compiled()(x), torch.ones(2, 2))
print(result.macs, result.graph_breaks)
"""


@functools.cache
def in_a_new_process(backend):
    """Keras takes its backend at import. torch's compiler is slow to import, so two tests share a process."""
    needs.packages("keras", backend)
    script = "import sys; sys.modules['tensorflow'] = None" + FIRST_USE * (backend == "torch") + KERAS
    with tempfile.TemporaryDirectory() as home:
        env = os.environ | {"KERAS_BACKEND": backend, "KERAS_HOME": home}
        done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_a_keras_model_is_a_call_and_its_optimisers_slots_are_state(backend):
    assert in_a_new_process(backend)[-1] == f"{8 * 16 * 4} 68 68 2"


@pytest.mark.slow
def test_a_whole_graph_that_is_compiled_on_first_use_is_counted():
    assert in_a_new_process("torch")[0] == "8 0"


def layers():
    return torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.LayerNorm(16))


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_an_offloaded_model_counts_as_it_does_in_memory_and_is_timed(place, tmp_path):
    def figures(model):
        result = analyze(lambda: model(model(x)))
        rows = [(row.name, row.params, row.live_bytes) for row in result.rows]  # Loading from a disk adds copies.
        return result.params, result.weight_bytes, result.macs, rows if place == "cpu" else None

    cpu, x = torch.device("cpu"), torch.ones(2, 16)
    model = (
        accelerate.cpu_offload(layers(), cpu) if place == "cpu" else accelerate.disk_offload(layers(), tmp_path, cpu)
    )
    assert figures(model) == figures(layers())
    assert profile(lambda: model(x), runs=2).timing.device == "cpu"
    assert profile(model, x, runtime="torch", runs=2).timing.device == "cpu"
    with pytest.raises(NnperfError, match="offloaded, and runs on cpu"):
        profile(model, x, runtime="torch", device="cuda")


def test_tied_weights_that_are_offloaded_count_once():
    model = torch.nn.Sequential(torch.nn.Linear(16, 16, bias=False), torch.nn.Linear(16, 16, bias=False))
    model[1].weight = model[0].weight
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert analyze(lambda: model(torch.ones(16))).params == 16 * 16
