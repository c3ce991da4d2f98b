"""How a run's time and memory grow from 50 to 500 gated models, each with 1 MB of weights.

python -m benchmarks.suite_size
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TEST = """
import os, pytest
from examples.networks import Builder

@pytest.mark.parametrize("index", range(int(os.environ["MODELS"])))
def test_model(nnperf, index):
    b = Builder(index)
    inner = b.op("Relu", "Relu", b.linear("up", "x", 256, 512 + index % 16))
    nnperf(b.model("mlp", [8, 256], b.linear("down", inner, 512 + index % 16, 256)))
"""


def run(folder, models, *flags):
    """Seconds and peak megabytes of one pytest process."""
    environment = os.environ | {"MODELS": str(models), "PYTHONPATH": str(Path(__file__).parents[1])}
    started = time.perf_counter()
    command = [sys.executable, "-m", "pytest", "-q", "--nnperf-device=cpu", *flags]
    process = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"pytest failed on {models} models"
    return time.perf_counter() - started, usage.ru_maxrss / 1000


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "test_many.py").write_text(TEST)
        run(scratch, 500, "--nnperf-update")
        print("| Models | Time | Per model | Peak memory |\n|---|---|---|---|")
        for count in (50, 150, 500):
            seconds, megabytes = run(scratch, count, "--nnperf", "--nnperf-report=report.md")
            print(f"| {count} | {seconds:.1f} s | {seconds / count * 1e3:.0f} ms | {megabytes:.0f} MB |")
