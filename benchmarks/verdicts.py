"""False alarms and caught regressions under four kinds of load, beside pytest-benchmark.

    python -m benchmarks.verdicts [--scale 0.2] [--models mlp,convnet] [--folder DIR]

Baselines are recorded by an earlier pytest process. Every trial uses weights other than the recorded ones. Count checks
are off, and the latency verdict is scored. A trial is timed from the model's file to its finished judgement.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import onnx

from benchmarks import gating, load, workloads
from benchmarks.workloads import with_branch

# Each variant's edit, size and tolerance, and its trials per condition on a small model and on ResNet-50.
VARIANTS = {
    "unchanged": (None, 0, "5%", 50, 7),
    "matmul+5": ("matmul", 0.05, "3%", 8, 2),
    "matmul+10": ("matmul", 0.10, "5%", 6, 2),
    "exponent+10": ("exponent", 0.10, "5%", 6, 2),
    "tan+20": ("tan", 0.20, "5%", 3, 2),
}
GATE_TEST = """
import pytest
@pytest.mark.parametrize("name", {names})
def test_model(nnperf, name):
    nnperf(f"{{name}}.recorded.onnx")
"""
PEER_TEST = """
import os, pytest
from benchmarks.workloads import runner
@pytest.mark.parametrize("name", {names})
def test_model(benchmark, name):
    call = runner(f"{{name}}.{{os.environ['VARIANT']}}.onnx")
    call(), call()
    benchmark(call)
"""


def pytest_in(folder, *arguments, variant="recorded"):
    environment = os.environ | {"VARIANT": variant, "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:randomly", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def build(folder, name, variants):
    """Writes every variant of a model. Returns each one's true slowdown, measured while the machine is quiet."""
    first, second = (workloads.MODELS[name](seed) for seed in (0, 1))
    power = partial(with_branch, second, "power", "Pow")
    power_rows = workloads.calibrate(lambda rows: (power(rows), power(rows, 2.5)), 0.10)
    onnx.save(with_branch(first, "power", "Pow", power_rows), folder / f"{name}.recorded.onnx")
    base, truth = power(power_rows), {}
    for variant in variants:
        edit, size, *_ = VARIANTS[variant]
        if edit in ("matmul", "tan"):
            added = partial(with_branch, base, "added", {"matmul": "MatMul", "tan": "Tan"}[edit])
            model = added(workloads.calibrate(lambda rows, added=added: (base, added(rows)), size))
        else:
            model = power(power_rows, 2.5) if edit else base
        onnx.save(model, folder / f"{name}.{variant}.onnx")
        truth[variant] = workloads.true_change(base, model, 3, pairs=80)
    return truth


def trial(folder, name, variant, settings):
    edit, _, tolerance, *_ = VARIANTS[variant]
    test = f"test_gate.py::test_model[{name}]"
    found = gating.trial(folder / f"{name}.{variant}.onnx", folder, test, {"latency": tolerance}, **settings)
    return found | {"blamed": found["first"] == workloads.CULPRITS.get(edit)}


def peer_trials(folder, names, variant):
    options = ["--benchmark-compare=0001", "--benchmark-compare-fail=median:5%", "--benchmark-max-time=0.5"]
    done = pytest_in(folder, "test_peer.py", *options, variant=variant)
    assert "Comparing against" in done.stdout + done.stderr, done.stdout
    flagged = re.findall(r"test_model\[(\w+)\].*has failed", done.stdout + done.stderr)
    return [{"model": name, "verdict": "fail" if name in flagged else "pass"} for name in names]


def share(trials, test):
    hits = sum(map(test, trials))
    return f"{hits} of {len(trials)} ({hits / len(trials):.1%})" if trials else "-"


def report(trials, truth):
    def pick(tool="nnperf", variants=VARIANTS, **wanted):
        chosen = (each for each in trials if each["tool"] == tool and each["variant"] in variants)
        return [each for each in chosen if all(value in (None, each[key]) for key, value in wanted.items())]

    def failed(each):
        return each["verdict"] == "fail"

    tens = ["matmul+10", "exponent+10"]
    print("| Load | False alarms | Inconclusive | +5% caught at 3% | +10% caught | +20% caught |", end="")
    print(" pytest-benchmark: false alarms | +10% caught |\n" + "|---" * 8 + "|")
    for condition in [*load.REPORTED, None]:
        of = partial(pick, condition=condition)
        cells = [
            share(of(variants=["unchanged"]), failed),
            share(of(variants=["unchanged"]), lambda each: each["verdict"] == "inconclusive"),
            *(share(of(variants=variants), failed) for variants in (["matmul+5"], tens, ["tan+20"])),
            *(share(of("peer", variants), failed) for variants in (["unchanged"], tens)),
        ]
        print(f"| {condition or 'all'} | {' | '.join(cells)} |")
    for title, variants in (
        ("all failures", list(VARIANTS)[1:]),
        ("those with no added FLOPs", ["exponent+10", "tan+20"]),
    ):
        print(
            f"\nCulprit ranked first, {title}:",
            share(list(filter(failed, pick(variants=variants))), lambda e: e["blamed"]),
        )
    print(
        "\nThe other checks, unchanged: not passed in",
        share(pick(variants=["unchanged"]), lambda e: bool(e["new_checks"])),
    )
    print(
        "\n| Model | Latency | True size of each edit | Quiet: median time to pass | to fail | to either |\n"
        + "|---" * 6
        + "|"
    )
    for name, changes in truth.items():
        latency, quiet = changes["unchanged"][1], pick(condition="quiet", model=name)
        times = []
        for verdicts in (["pass"], ["fail"], ["pass", "fail"]):
            seconds = statistics.median([each["s"] for each in quiet if each["verdict"] in verdicts] or [float("nan")])
            times.append(f"{seconds:.2f} s" + f" ({seconds / latency:.0f}x)" * (latency > 0.01))
        sizes = ", ".join(f"{change:+.1%}" for change, _ in list(changes.values())[1:])
        print(f"| {name} | {latency * 1e3:.3g} ms | {sizes} | {' | '.join(times)} |")


def run(folder, names, variants, scale, conditions, settings):
    truth_path = folder / "truth.json"
    truth = json.loads(truth_path.read_text()) if truth_path.exists() else {}
    truth |= {name: build(folder, name, variants) for name in names if list(truth.get(name, ())) != variants}
    truth_path.write_text(json.dumps(truth))
    (folder / "test_gate.py").write_text(GATE_TEST.format(names=names))
    (folder / "test_peer.py").write_text(PEER_TEST.format(names=names))
    for earlier in ("baselines", ".benchmarks"):
        shutil.rmtree(folder / earlier, ignore_errors=True)
    (folder / "pyproject.toml").write_text(f"[tool.nnperf]\nthreads = {settings['threads']}\n")
    pytest_in(folder, "test_gate.py", "--nnperf-update", "--nnperf-device=cpu").check_returncode()
    pytest_in(folder, "test_peer.py", "--benchmark-save=recorded").check_returncode()
    trials = []
    for condition in conditions:
        with load.under(condition):
            for variant in variants:
                *_, small, large = VARIANTS[variant]
                common = {"condition": condition, "variant": variant}
                for name in names:
                    for _ in range(max(round(scale * (large if name == "resnet50" else small)), 1)):
                        found = trial(folder, name, variant, settings)
                        trials.append(common | {"tool": "nnperf", "model": name} | found)
                        print(json.dumps(trials[-1]), file=sys.stderr, flush=True)
                for _ in range(round(scale * {"unchanged": 5, "matmul+10": 2}.get(variant, 0))):
                    trials += [common | {"tool": "peer"} | each for each in peer_trials(folder, names, variant)]
    report(trials, {name: truth[name] for name in names})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of trials")
    parser.add_argument("--models", default=",".join(workloads.MODELS))
    parser.add_argument("--edits", default=",".join(list(VARIANTS)[1:]))
    parser.add_argument("--conditions", default=",".join(load.CONDITIONS))
    parser.add_argument("--max-time", default="30 s", help="a short one leaves only the rule for large slowdowns")
    parser.add_argument("--threads", type=int, default=1, help="more than one is timed on the wall clock")
    parser.add_argument("--folder", type=Path, help="keeps the built models for another run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch)).resolve()
        folder.mkdir(exist_ok=True)
        run(
            folder,
            arguments.models.split(","),
            ["unchanged", *arguments.edits.split(",")],
            arguments.scale,
            arguments.conditions.split(","),
            {"max_time": arguments.max_time, "threads": arguments.threads},
        )


if __name__ == "__main__":
    main()
