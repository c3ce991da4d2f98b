"""Verdicts on a CUDA GPU: 14 ordinary edits, and false alarms beside `triton.testing.do_bench`.

    python -m benchmarks.gpu FOLDER {edits,alarms} [NAME ...] [--jobs 7] [--trials 50]

It needs torch with CUDA, transformers, Triton, JAX and CuPy. Several jobs take turns on the GPU while they time, and
start up side by side. It exits with 1 if a verdict is wrong.
"""

import argparse
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import project
from .gpu_cases import CASES

TEST = "import model\ndef test_it(nnperf): model.gate(nnperf)\n"
PRODUCTS = """
import pytest, torch
def work(x):
    for _ in range({}):
        y = x @ x
    return y
def inputs(): return torch.ones(2048, 2048, device="cuda", dtype=torch.bfloat16)
@pytest.mark.parametrize("copy", range({}))
def test_it(nnperf, copy): nnperf(work, inputs(), tolerance=dict(flops="off", latency="3%", peak_rss_bytes="off"))
"""
PEER = "import test_it as t, triton.testing as b; x = t.inputs(); "
PEER += "print([b.do_bench(lambda: t.work(x), return_mode='median') for _ in range({})])"


def pytest_in(folder, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "pytest_nnperf.plugin", *arguments]
    return subprocess.run(command, cwd=folder, env=project.ENVIRONMENT, capture_output=True, text=True)


def recorded(folder, files):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name, text in (files | {"pytest.ini": "[pytest]\n", ".gitignore": "__pycache__\nreport.json\n*.log\n"}).items():
        (folder / name).write_text(text)
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    done = pytest_in(folder, "--nnperf-update")
    assert done.returncode == 0, done.stdout
    for words in ("add .", "-c user.name=Benchmark -c user.email=benchmark@example.com commit -qm Record"):
        subprocess.run(["git", *words.split()], cwd=folder, check=True)


def gate(folder, *options):
    output = pytest_in(folder, "--nnperf", "--nnperf-report=report.json", *options).stdout
    (folder / "gate.log").write_text(output)
    return json.loads((folder / "report.json").read_text())["tests"], output


def is_right(folder, name):
    source, old, new, cause = CASES[name]
    assert old in source
    recorded(folder / name, {"model.py": source, "test_it.py": TEST})
    (folder / name / "model.py").write_text(source.replace(old, new, 1))
    tests, output = gate(folder / name)
    failed = [metric for test in tests for metric in project.checks_with(test, "fail")]
    right = bool(tests) and (not failed if cause is None else bool(failed) and cause in output)
    print(f"| {name} | {project.describe(tests[0] if tests else None)} | {right} |", flush=True)
    return right


def edits(arguments):
    print("| Edit | Verdict | Right, and explained |\n|---|---|---|")
    with ThreadPoolExecutor(arguments.jobs) as pool:
        return all(list(pool.map(lambda name: is_right(arguments.folder, name), arguments.names or CASES)))


def alarms(arguments):
    """One more product in 20 is 5% more work. Both tools fail a change of over 3%."""
    folder, trials = arguments.folder / "alarms", arguments.trials

    def peer():
        return json.loads(subprocess.check_output([sys.executable, "-c", PEER.format(trials)], cwd=folder))

    recorded(folder, {"test_it.py": PRODUCTS.format(20, trials)})
    stored, failures = peer(), []
    print("| Products | nnperf fails | Inconclusive | do_bench fails |\n|---|---|---|---|")
    for products, count in ((20, trials), (21, max(trials // 10, 1))):
        (folder / "test_it.py").write_text(PRODUCTS.format(products, count) + "UNUSED = 1\n")
        tests = gate(folder)[0]
        failed, unsure = (
            sum(bool(project.checks_with(x, verdict)) for x in tests) for verdict in ("fail", "inconclusive")
        )
        slower = sum(now > 1.03 * then for now, then in zip(peer()[:count], stored, strict=False))
        print(f"| {products} | {failed} of {len(tests)} | {unsure} | {slower} of {count} |", flush=True)
        failures.append(failed / count)
    return failures == [0, 1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("part", choices=("edits", "alarms"))
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--jobs", type=int, default=7)
    parser.add_argument("--trials", type=int, default=50)
    arguments = parser.parse_args()
    sys.exit(not {"edits": edits, "alarms": alarms}[arguments.part](arguments))


if __name__ == "__main__":
    main()
