"""How long the whole gate takes on suites of small calls, beside pytest-benchmark or another checkout of this plugin.

    python -m benchmarks.suite_time FOLDER mixed       # 60 calls, beside pytest-benchmark's run of each side
    python -m benchmarks.suite_time FOLDER growth      # 600 calls beside 60, in time and in memory
    python -m benchmarks.suite_time FOLDER single --peer CHECKOUT
    python -m benchmarks.suite_time FOLDER shared --peer CHECKOUT

Each edit is to code that every test uses, so nothing is skipped. In `mixed` and `growth`, it also makes one call in
fifteen twice as slow. `single` gates one torch test, and `shared` 8 tests of a model that takes 5 s to set up, against
baselines. Memory is the peak of the sum of all processes' proportional set sizes.
"""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

from . import project
from .calls import ONE_THREAD, commit, git

LIBRARY = """
import numpy as np, torch
def repeats(number):
    return {repeats}
def build(number):
    size, count = 32 + 8 * (number % 20), repeats(number)
    if number % 3 == 0:
        layers, x = torch.nn.Sequential(torch.nn.Linear(size, size), torch.nn.GELU()), torch.randn(16, size)
        step = torch.no_grad()(lambda: layers(x))
    elif number % 3 == 1:
        table = np.random.default_rng(0).random((size, size))
        step = lambda: np.sort(table, axis=1).sum()
    else:
        words = [str(each * each) for each in range(10 * size)]
        step = lambda: len({{word[::-1] for word in words}})
    return lambda: [step() for _ in range(count)]
"""
OLD, NEW = LIBRARY.format(repeats=1), LIBRARY.format(repeats="1 + (number % 15 == 7 + number // 15 % 3)")
TESTS = """
import pytest, library
@pytest.mark.parametrize("number", range({count}))
def test_call({fixture}, number):
    {fixture}(library.build(number))
"""
MODEL = """
import time, torch
def activate(x):
    return torch.relu(x)
def load():
    time.sleep({setup_s})
    layer = torch.nn.Linear(64, 128)
    return torch.no_grad()(lambda x: activate(layer(x)))
"""
TESTS_OF_A_MODEL = """
import pytest, torch, library
@pytest.fixture(scope="session")
def model():
    return library.load()
@pytest.mark.parametrize("number", range({count}))
def test_call(nnperf, model, number):
    nnperf(model, torch.randn(32 + number, 64))
"""


def new_repository(folder, sources):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    git(folder, "init")
    (folder / ".gitignore").write_text("__pycache__\n")
    (folder / "pytest.ini").write_text("[pytest]\n")
    commit(folder, sources)


def _bytes_of(process):
    with contextlib.suppress(psutil.Error):
        return sum(each.memory_full_info().pss for each in (process, *process.children(recursive=True)))
    return 0


def run(folder, *arguments, checkout=None, watches_memory=False):
    """The seconds and the peak bytes of one pytest process. Watching its memory takes time."""
    variables = project.WITH_ALL_PLUGINS | ONE_THREAD | ({"PYTHONPATH": str(checkout)} if checkout else {})
    started, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "pytest", "-q", *arguments]
    with open(folder.with_suffix(".log"), "w") as log:
        process = psutil.Popen(command, cwd=folder, env=variables, stdout=log, stderr=subprocess.STDOUT)
    while watches_memory and process.poll() is None:
        peak = max(peak, _bytes_of(process))
        time.sleep(1)
    assert process.wait() in (0, 1), f"see {folder.with_suffix('.log')}"
    return time.perf_counter() - started, peak


def gate(folder, count, **options):
    new_repository(folder, {"library": OLD, "test_it": TESTS.format(count=count, fixture="nnperf")})
    commit(folder, {"library": NEW})
    seconds, peak = run(folder, "--nnperf-against=HEAD~", f"--nnperf-report={folder}.json", **options)
    tests = json.loads(folder.with_suffix(".json").read_text())["tests"]
    failed = {int(test["nodeid"][:-1].partition("[")[2]) for test in tests if test["outcome"] != "passed"}
    slower = {number for number in range(count) if number % 15 == 7 + number // 15 % 3}
    undecided = sum(bool(project.checks_with(test, "inconclusive")) for test in tests)
    print(
        f"{len(tests)} tests took {seconds:.1f} s. {len(failed & slower)} of {len(slower)} slower ones failed, "
        f"{len(failed - slower)} others failed, and {undecided} were inconclusive."
    )
    return seconds, peak


def mixed(folder, _):
    ours_s, _ = gate(folder / "mixed", 60)
    new_repository(repo := folder / "peer", {"library": OLD, "test_it": TESTS.format(count=60, fixture="benchmark")})
    peer_s = run(repo, "--benchmark-save=old")[0]
    commit(repo, {"library": NEW})
    peer_s += run(repo, "--benchmark-compare")[0]
    print(f"pytest-benchmark's two runs took {peer_s:.1f} s. The gate took {ours_s / peer_s:.2f} of that.")


def growth(folder, _):
    (few_s, few_bytes), (many_s, many_bytes) = (gate(folder / f"of{x}", x, watches_memory=True) for x in (60, 600))
    print(f"Time grew {many_s / few_s:.1f}x, and memory {many_bytes / few_bytes:.1f}x, to {many_bytes >> 20} MiB.")


def beside_checkout(folder, peer, count, setup_s):
    seconds, source, repo = [], MODEL.format(setup_s=setup_s), folder / "small"
    for checkout in (None, peer):
        new_repository(repo, {"library": source, "test_it": TESTS_OF_A_MODEL.format(count=count)})
        run(repo, "--nnperf-update", checkout=checkout)
        commit(repo, {})
        commit(repo, {"library": source.replace("return torch.relu(x)", "y = torch.relu(x)\n    return y")})
        seconds.append(run(repo, "--nnperf", checkout=checkout)[0])
    ours_s, peer_s = seconds
    print(f"{count} with {setup_s} s of set-up: {ours_s:.1f} s, {ours_s / peer_s:.2f} of {peer_s:.1f} s.")


def single(folder, peer):
    beside_checkout(folder, peer, 1, 0)


def shared(folder, peer):
    beside_checkout(folder, peer, 8, 5)


if __name__ == "__main__":
    parts = {each.__name__: each for each in (mixed, growth, single, shared)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--peer", type=Path, help="a checkout of another release of this plugin")
    arguments = parser.parse_args()
    parts[arguments.part](arguments.folder.resolve(), arguments.peer)
