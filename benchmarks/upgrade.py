"""A real regression upstream: LRN became slower between onnxruntime 1.20.1 and 1.21.0. Installs both.

python -m benchmarks.upgrade
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
TEST = """
from benchmarks.workloads import convnet
from examples.networks import Builder

def test_lrn(nnperf):
    b = Builder()
    nnperf(b.model("lrn", [2, 64, 56, 56], b.op("LRN", "norm", "x", size=5)))

def test_convnet(nnperf):
    nnperf(convnet(0))
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_upgrade.py").write_text(TEST)
        old, new = (f"{folder}/.{version}/bin/python" for version in ("1.20.1", "1.21.0"))
        for python, version in ((old, "1.20.1"), (new, "1.21.0")):
            subprocess.run([sys.executable, "-m", "venv", f"{folder}/.{version}"], check=True)
            subprocess.run([python, "-m", "pip", "install", "-q", f"onnxruntime=={version}", ROOT], check=True)
        for python, flag in ((old, "--nnperf-update"), (new, "--nnperf"), (new, f"--nnperf-baseline-python={old}")):
            print(f"\n$ pytest {flag}", flush=True)
            subprocess.run(
                [python, "-m", "pytest", "-q", "-rN", flag], cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)}
            )
