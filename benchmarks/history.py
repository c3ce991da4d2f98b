"""How often `nnperf bisect` finds one slow commit among 64 under load, and how long `nnperf log` takes.

    python -m benchmarks.history bisect graph|call [--tries 20] [--conditions "two burners,bursts,memory hog"]
    python -m benchmarks.history log

The graph's edit is a Pow that gets slower with no change in any count, and its other commits retrain it. The call's is
a loop in Python, and its other commits add comments and unused code. No baseline is recorded.
"""

import argparse
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx

from pytest_nnperf import analyze
from pytest_nnperf.references.baseline import document

from . import calls, corpus, load, project, workloads

COMMITS = 64
REVISIONS = (125, 250, 500, 1000)
NNPERF = [sys.executable, "-m", "pytest_nnperf"]


def graph_history(folder):
    """A function that writes one commit's files, and the true size of the edit."""
    power = partial(workloads.with_branch, workloads.MODELS["mlp"](0), "power", "Pow")
    rows = workloads.calibrate(lambda rows: (power(rows), power(rows, 2.5)), 0.10)

    def write(repo, index, is_slow):
        model = workloads.with_branch(workloads.MODELS["mlp"](index), "power", "Pow", rows, *[2.5] * is_slow)
        onnx.save(model, repo / "model.onnx")
        (repo / "test_it.py").write_text("def test_it(nnperf):\n    nnperf('model.onnx', device='cpu')\n")

    return write, workloads.true_change(power(rows), power(rows, 2.5), 3, pairs=80)[0]


def call_history(folder):
    edit = calls.sized(folder, "plain", "python")

    def write(repo, index, is_slow):
        source = calls.source("plain", edit["statement"] if is_slow else "pass")
        (repo / "plain.py").write_text("# A comment.\n" * index + source + f"\n\ndef unused():\n    return {index}\n")
        (repo / "test_it.py").write_text("import plain\ndef test_it(nnperf):\n    nnperf(*plain.build()[:2])\n")

    return write, edit["change"]


def new_repository(folder):
    repo = Path(tempfile.mkdtemp(dir=folder))
    calls.git(repo, "init")
    (repo / "pytest.ini").write_text("[pytest]\n")
    return repo


def bisect(folder, kind, tries, conditions):
    write, change = (graph_history if kind == "graph" else call_history)(folder)
    print(f"The edit's true size is {change:+.1%}.\n| Load | Slow commit | Found | Steps | Time |\n" + "|---" * 5 + "|")
    for _, condition in zip(range(tries), itertools.cycle(conditions)):
        repo, slow = new_repository(folder), random.randint(1, COMMITS)
        for index in range(COMMITS + 1):
            write(repo, index, index >= slow)
            calls.commit(repo, {})
        wanted = subprocess.check_output(["git", "rev-parse", f"HEAD~{COMMITS - slow}"], cwd=repo, text=True).strip()
        command = [*NNPERF, "bisect", "test_it.py::test_it", f"--good=HEAD~{COMMITS}", "--format=json"]
        with load.under(condition):
            started = time.perf_counter()
            done = subprocess.run(command, cwd=repo, env=project.WITH_ALL_PLUGINS, capture_output=True, text=True)
        assert done.stdout, done.stderr
        found, seconds = json.loads(done.stdout), time.perf_counter() - started
        word = "no" if found["first_bad"] != wanted else "yes, as spread" if found["is_spread"] else "yes"
        if word != "yes":
            print(*found["tables"][0]["rows"], sep="\n", file=sys.stderr)
        print(f"| {condition} | {slow} | {word} | {len(found['tables'][0]['rows'])} | {seconds:.0f} s |", flush=True)


def log(folder):
    """Each revision widens one more of ResNet-50's convolutions, and every tenth renames all its ops."""
    counts, draw = analyze(corpus.exported("resnet50", folder)), random.Random(0)
    repo = new_repository(folder)
    path = repo / "baselines/test_it/test_it.json"
    path.parent.mkdir(parents=True)
    settings = document.CountingSettings("input", ())
    print(f"{len(counts.ops)} ops.\n| Revisions | Time | For each |\n|---|---|---|")
    for revision in range(1, REVISIONS[-1] + 1):
        ops = list(counts.ops)
        index = draw.choice([index for index, op in enumerate(ops) if op.macs])
        ops[index] = replace(ops[index], macs=ops[index].macs + 1000)
        if revision % 10 == 0:
            ops = [replace(op, name=f"node_{op.op_type}_{revision + place}") for place, op in enumerate(ops)]
        counts = replace(counts, ops=tuple(ops), macs=counts.macs + 1000)
        times = {"a machine": document.StoredTime("1.0", 1, 1, {}, tuple(draw.randrange(900) for _ in ops))}
        baseline = document.Baseline(
            "test_it.py::test_it", None, counts, settings, {}, f"{revision:064}", "1.0", times=times
        )
        path.write_bytes(document.dump(baseline))
        calls.commit(repo, {})
        if revision in REVISIONS:
            seconds = statistics.median(timed_log(repo, revision) for _ in range(3))
            print(f"| {revision} | {seconds:.1f} s | {seconds / revision * 1e3:.1f} ms |", flush=True)


def timed_log(repo, revisions):
    started = time.perf_counter()
    output = subprocess.check_output([*NNPERF, "log"], cwd=repo, env=project.WITH_ALL_PLUGINS, text=True)
    assert output.count("(Conv)") + output.count("(Gemm)") == revisions - 1
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["bisect", "log"])
    parser.add_argument("kind", nargs="?", choices=["graph", "call"], default="graph")
    parser.add_argument("--tries", type=int, default=20)
    parser.add_argument("--conditions", default="two burners,bursts,memory hog", help=f"or {load.BESIDE!r}")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.part == "log":
            log(Path(folder))
        else:
            bisect(Path(folder), arguments.kind, arguments.tries, arguments.conditions.split(","))


if __name__ == "__main__":
    main()
