"""The gate on the published all-MiniLM-L6-v2: widen two blocks on a branch, and print the README's failure.

python -m benchmarks.minilm [FOLDER]
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks import corpus
from benchmarks.calls import commit, git

TEST = f"""
def test_minilm(nnperf):
    nnperf("minilm.onnx", dims={json.dumps(corpus.MINILM_DIMS)})
"""


def widened(model, blocks=(2, 4)):
    """Doubles the feed-forward width of some blocks by repeating their weights."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    axes = {"intermediate/dense/MatMul": 1, "intermediate/dense/Add": 0, "output/dense/MatMul": 0}
    wanted = {f"/encoder/layer.{block}/{name}": axis for block in blocks for name, axis in axes.items()}
    for node in (node for node in model.graph.node if node.name in wanted):
        (tensor,) = (stored[name] for name in node.input if name in stored)
        doubled = np.concatenate([numpy_helper.to_array(tensor)] * 2, wanted[node.name])
        tensor.CopyFrom(numpy_helper.from_array(doubled, tensor.name))
    del model.graph.value_info[:]
    return model


def main(folder):
    def pytest(*flags):
        command = [sys.executable, "-m", "pytest", "-q", "-rN", "-p", "no:randomly", *flags]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, env=os.environ | {"COLUMNS": "100"})

    (folder / "test_models.py").write_text(TEST)
    shutil.copyfile(corpus.minilm(), folder / "minilm.onnx")
    git(folder, "init", "--initial-branch=main")
    commit(folder, {})
    git(folder, "checkout", "-b", "wider")
    onnx.save(widened(onnx.load(corpus.minilm())), folder / "minilm.onnx")
    print(pytest("--nnperf-against=main", "--nnperf-report=report.html").stdout)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        kept = Path(sys.argv[1] if sys.argv[1:] else scratch)
        kept.mkdir(exist_ok=True)
        main(kept)
