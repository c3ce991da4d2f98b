"""What only a CUDA GPU can show. These tests skip without one, and have not yet run on one."""

import pytest

from pytest_nnperf import analyze, profile
from tests import needs

needs.packages("torch")
import torch  # noqa: E402

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a CUDA GPU")


@pytest.fixture
def x():
    return torch.ones(4096, 4096, device="cuda")


def test_a_call_is_waited_for_and_its_kernels_have_their_op(x):
    result = profile(lambda: x @ x, runs=5)
    (product,) = result.ops
    assert result.timing.device == "cuda" and result.timing.min_s > result.flops / 5e15
    assert 0 < product.accelerator_time_s <= 1.01 * result.timing.device_s and product.kernel != "mm"
    assert result.peak_device_bytes >= 2 * x.nbytes


def test_a_captured_graph_is_waited_for_and_has_rows_for_its_kernels(x):
    graph = torch.cuda.CUDAGraph()
    x @ x
    with torch.cuda.graph(graph):
        x @ x
    result = profile(graph.replay, runs=5)
    assert result.timing.device == "cuda" and result.timing.min_s > 2 * 4096**3 / 5e15
    assert any(row.kind == "kernel" and row.time_s for row in result.rows)


def test_the_devices_random_state_is_restored(x):
    before = torch.cuda.get_rng_state()
    assert analyze(lambda: torch.rand_like(x).sum().item()).host_syncs == 1
    assert torch.equal(before, torch.cuda.get_rng_state())
