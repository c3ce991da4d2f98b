"""From a file to its counts, beside onnx-tool; and how our time grows with the number of nodes.

    python -m benchmarks.counting [FOLDER]

Each measurement is the first call in a fresh process, after imports. The tools take turns, and medians are shown.
FOLDER keeps the exported models for another run.
"""

import contextlib
import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from benchmarks import corpus
from examples import networks

REPEATS = 7
NODES = (5_000, 15_000, 50_000)


def peak_megabytes():
    line = next(each for each in Path("/proc/self/status").read_text().splitlines() if each.startswith("VmHWM"))
    return int(line.split()[1]) * 1024 / 1e6


def measure_here(tool, path):
    ids = np.ones((2, 64), np.int64)
    is_text = "MiniLM" in path
    inputs = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), ids) if is_text else {}
    inputs = inputs or {"x": np.zeros((1, 3, 224, 224), "f4")}
    if tool == "nnperf":
        from pytest_nnperf import analyze

        def count():
            return analyze(path, inputs).macs
    else:
        import onnx_tool

        def count():
            graph = onnx_tool.Model(path).graph
            graph.shape_infer(inputs)
            graph.profile()
            return int(np.ravel(graph.macs)[0])

    before, started = peak_megabytes(), time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        macs = count()
    print(json.dumps([time.perf_counter() - started, peak_megabytes() - before, macs]))


def beside_onnx_tool(folder):
    print("| Model | nnperf | onnx-tool | Speed-up | Added memory: nnperf | onnx-tool |\n" + "|---" * 6 + "|")
    paths = {"ResNet-50": corpus.exported("resnet50", folder), "MiniLM": corpus.minilm()}
    for name, path in (paths | {"MobileNetV2": corpus.exported("mobilenetv2", folder)}).items():
        samples = {"nnperf": [], "onnx-tool": []}
        for tool in list(samples) * REPEATS:
            output = subprocess.check_output(
                [sys.executable, "-W", "ignore", "-m", __spec__.name, "--one", tool, str(path)]
            )
            samples[tool].append(json.loads(output))
        (ours, our_mb, _), (theirs, their_mb, _) = (
            map(statistics.median, zip(*each, strict=True)) for each in samples.values()
        )
        times = f"{ours * 1e3:.0f} ms | {theirs * 1e3:.0f} ms | {theirs / ours:.1f}x"
        print(f"| {name} | {times} | {our_mb:.0f} MB | {their_mb:.0f} MB |")


def chain(nodes, edit_every=None):
    """Identical blocks, the worst case for alignment. In each stretch, the edit inserts a block and widens another."""
    b, x, number = networks.Builder(), "x", 0
    for index in range(nodes // 5):
        for width in {30: [8, 24], 70: [16]}.get(edit_every and index % edit_every, [8]):
            inner = b.op("Relu", f"block.{number}/Relu", b.linear(f"block.{number}/up", x, 8, width))
            x, number = b.linear(f"block.{number}/down", inner, width, 8), number + 1
    return b.model("chain", [1, 8], x)


def growth(folder):
    from pytest_nnperf import analyze, compare

    def timed(function, *arguments):
        """The fastest of five calls, since noise only adds time, and the last result."""
        times = []
        for _ in range(5):
            started = time.perf_counter()
            result = function(*arguments)
            times.append(time.perf_counter() - started)
        return f"{min(times):.2f} s ({min(times) / nodes * 1e6:.0f} us a node)", result

    print(
        "\n| Nodes | Count | Align, after two edits | Align, after two edits in every 500 nodes |\n" + "|---" * 4 + "|"
    )
    for nodes in NODES:
        onnx.save(chain(nodes), folder / "chain.onnx")
        cell, old = timed(analyze, folder / "chain.onnx")
        cells = [f"{nodes:,}", cell]
        for edit_every in (nodes, 100):
            cell, comparison = timed(compare, old, analyze(chain(nodes, edit_every)))
            cells.append(f"{cell}; {len(comparison.op_diff)} ops differ")
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        measure_here(*sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            kept = Path(sys.argv[1] if sys.argv[1:] else scratch)
            kept.mkdir(exist_ok=True)
            beside_onnx_tool(kept)
            growth(kept)
