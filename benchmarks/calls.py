"""False alarms and caught regressions of calls, in a real git repository, beside pytest-benchmark.

    python -m benchmarks.calls FOLDER [--passes 5] [--minutes 60] [--models plain,pipeline,training,convolution,...]

Each edit is a commit, which a whole pytest process judges against the first. That has several copies of each test, and
their trials share its sessions. Checks of arithmetic and size are off, and all others are on. A harmless edit adds
comments and a function that nothing calls. Each pass visits every load. FOLDER keeps every trial in trials.jsonl, and
the tables cover all of those. The model `pipeline` needs tokenizers, and downloads all-MiniLM-L6-v2.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from huggingface_hub import hf_hub_download

from . import gating, load, project
from .verdicts import share

SOURCES = Path(__file__).with_name("call_project")
EDITED = {
    "plain": "stem",
    "pipeline": "pool",
    "training": "loss_of",
    "convolution": "loss_of",
    "resnet": "classify",
    "jitted": "encode",
}
"""The function of each workload that an edit goes into."""
COPIES = {"plain": 6, "pipeline": 4, "training": 5, "convolution": 5, "resnet": 1, "jitted": 4}
ONE_THREAD = {"OMP_NUM_THREADS": "1", "PJRT_NPROC": "1"}
"""The user's own choice, which every process here starts with."""
STILL_ON = ("host_syncs", "state_bytes", "collective_bytes", "graph_breaks")
# Each edit's statement, and the size that its cost is measured at.
EDITS = {
    "op": ("torch.ones({}, 256).lgamma_()", 200),
    "python": ("sum([index * index for index in range({})])", 20_000),
    "sleep": ("time.sleep({} / 1e6)", 1000),
}
TEST = """
import pytest, {name}
@pytest.mark.parametrize("copy", range({copies}))
def test_{name}(nnperf, copy):
    call, inputs, setup = {name}.build()
    nnperf(call, inputs, setup=setup)

def test_peer_{name}(benchmark):
    call, inputs, setup = {name}.build()
    call(*inputs), call(*inputs)
    benchmark(lambda: (setup and setup(), getattr(call(*inputs), "block_until_ready", object)()))
"""
TRUTH = """
import statistics, sys, time, torch
space = {"EDITED": False}
exec(sys.argv[1], space)
call, inputs, setup = space["build"]()
def once(is_edited):
    space["EDITED"] = is_edited
    setup and setup()
    began = time.perf_counter()
    getattr(call(*inputs), "block_until_ready", bool)()
    return time.perf_counter() - began
pairs, end = [], time.monotonic() + 3
while time.monotonic() < end:
    pairs.append((once(False), once(True)))
print(statistics.median(new / old for old, new in pairs) - 1, statistics.median(old for old, _ in pairs))
"""


def source(name, statement="# edit"):
    return (SOURCES / f"{name}.py").read_text().replace("# edit", statement)


def true_change(repo, name, statement):
    """The slowdown and the old time, by switching the edit on and off in one process that has none of our code."""
    command = [sys.executable, "-c", TRUTH, source(name, f"EDITED and {statement}")]
    return tuple(map(float, subprocess.check_output(command, cwd=repo, env=os.environ | ONE_THREAD).split()))


def sized(repo, name, edit):
    statement, size = ("extra({}, x).block_until_ready()", 50) if (name, edit) == ("jitted", "op") else EDITS[edit]
    for _ in range(4):
        change, latency = true_change(repo, name, statement.format(size))
        if 0.095 <= change <= 0.11:
            break
        tried, size = size, max(round(size * 0.102 / max(change, 0.01)), 1)
    else:
        size = tried
    return {"statement": statement.format(size), "change": change, "latency": latency}


def git(repo, *arguments):
    who = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.com"]
    subprocess.run(["git", *who, *arguments], cwd=repo, check=True, capture_output=True)


def commit(repo, sources):
    for name, text in sources.items():
        (repo / f"{name}.py").write_text(text)
    git(repo, "add", "--all")
    git(repo, "commit", "--message=An edit")


def pytest_in(repo, *arguments, variables=None):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:randomly", *arguments]
    environment = project.WITH_ALL_PLUGINS | (variables or {})
    return subprocess.run(command, cwd=repo, env=environment, capture_output=True, text=True)


def prepare(folder):
    repo, path = folder / "repo", folder / "truth.json"
    if not path.exists():
        shutil.rmtree(repo, ignore_errors=True)
        (repo / "weights").mkdir(parents=True)
        for file in ("tokenizer.json", "onnx/model.onnx") if "pipeline" in EDITED else ():
            shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", file), repo / "weights" / Path(file).name)
        git(repo, "init")
        (repo / ".gitignore").write_text("weights/\n__pycache__/\n.benchmarks/\n")
        off = ", ".join(f'{name} = "off"' for name in gating.COUNTS_OFF if name not in STILL_ON)
        (repo / "pyproject.toml").write_text(
            f"[tool.pytest.ini_options]\n[tool.nnperf]\ntarget = 'cuda'\ntolerance = {{ {off} }}\n"
        )
        tests = {
            f"test_{name}": TEST.format(name=name, copies=copies) for name, copies in COPIES.items() if name in EDITED
        }
        commit(repo, tests | {name: source(name) for name in EDITED})
        git(repo, "tag", "first")
        pytest_in(
            repo, "-k", "peer", "--benchmark-save=recorded", "--benchmark-max-time=0.5", variables=ONE_THREAD
        ).check_returncode()
        path.write_text("{}")
    return repo


def truth_of(repo, edit):
    """Sizes an edit for each workload, the first time that it is needed. Call it with no load on the machine."""
    path = repo.parent / "truth.json"
    truth = json.loads(path.read_text())
    for name in EDITED if edit else ():
        if f"{name}-{edit}" not in truth and (name, edit) != ("plain", "op"):
            truth[f"{name}-{edit}"] = sized(repo, name, edit)
    path.write_text(json.dumps(truth))
    return truth


def gate(repo, edit, selection):
    report = repo.parent / "report.json"
    done = pytest_in(repo, "--nnperf-against=first", f"--nnperf-report={report}", "-k", selection, variables=ONE_THREAD)
    for test in json.loads(report.read_text())["tests"]:
        title, checks = test["nodeid"].partition("::")[2], {each["metric"]: each for each in test["checks"]}
        name, first = title.removeprefix("test_").partition("[")[0], next(iter(test["op_diff"]), {}).get("name", "")
        assert checks["latency"]["ratio"] or checks["latency"]["verdict"] == "missing", done.stdout
        yield {
            "tool": "nnperf",
            "model": name,
            "verdict": checks["latency"]["verdict"],
            "ratio": checks["latency"]["ratio"],
            "others": [
                metric for metric, check in checks.items() if metric != "latency" and check["verdict"] == "fail"
            ],
            "first": first,
            "blamed": ("lgamma" if edit == "op" and name != "jitted" else f"{EDITED[name]} (") in first,
        }


def peer(repo, names):
    options = ["--benchmark-compare=0001", "--benchmark-compare-fail=median:5%", "--benchmark-max-time=0.5"]
    done = pytest_in(repo, "-k", f"peer and ({' or '.join(names)})", *options, variables=ONE_THREAD)
    assert "Comparing against" in done.stdout + done.stderr, done.stdout
    flagged = re.findall(r"test_peer_(\w+).*has failed", done.stdout + done.stderr)
    return [{"tool": "peer", "model": name, "verdict": "fail" if name in flagged else "pass"} for name in names]


def trials_of(repo, truth, edit):
    names = [name for name in EDITED if edit == "harmless" or f"{name}-{edit}" in truth]
    if edit == "harmless":
        unused = f"\n\ndef unused():\n    return {[random.random() for _ in range(random.randrange(1, 50))]}\n"
        commit(repo, {name: "# A comment.\n" * random.randrange(1, 9) + source(name) + unused for name in names})
    else:
        commit(repo, {name: source(name, truth[f"{name}-{edit}"]["statement"]) for name in names})
    selection = "not peer" if edit == "harmless" else f"(0 or 1) and not peer and ({' or '.join(names)})"
    return [*gate(repo, edit, selection), *peer(repo, names)]


def report(trials, truth):
    def pick(tool="nnperf", harmless=True, **wanted):
        chosen = (each for each in trials if each["tool"] == tool and (each["edit"] == "harmless") == harmless)
        return [each for each in chosen if all(value in (None, each[key]) for key, value in wanted.items())]

    def failed(each):
        return each["verdict"] == "fail"

    def cells(**wanted):
        same, slower = pick(**wanted), pick(harmless=False, **wanted)
        return [
            share(same, lambda each: each["verdict"] in ("fail", "improved", "missing") or bool(each["others"])),
            share(same, lambda each: each["verdict"] == "inconclusive"),
            share(slower, failed),
            share(list(filter(failed, slower)), lambda each: each["blamed"]),
            share(pick("peer", **wanted), failed),
            share(pick("peer", False, **wanted), failed),
        ]

    heading = "False alarms | Inconclusive | +10% caught | Cause first | pytest-benchmark: false alarms | +10% caught"
    for key, values in (("condition", [*load.REPORTED, None]), ("model", EDITED)):
        print(f"| {key} | {heading} |\n" + "|---" * 7 + "|")
        for value in values:
            print(f"| {value or 'all'} | {' | '.join(cells(**{key: value}))} |")
        print()
    print("| Call | Latency | True size of each edit |\n|---|---|---|")
    for name in EDITED:
        own = [each for key, each in truth.items() if key.startswith(name)]
        sizes = ", ".join(f"{each['change']:+.1%}" for each in own)
        print(f"| {name} | {own[0]['latency'] * 1e3:.3g} ms | {sizes} |" if own else f"| {name} | | |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--conditions", default=",".join(load.CONDITIONS))
    parser.add_argument("--harmless-only", action="store_true", help="a rate of false alarms needs the most trials")
    parser.add_argument("--passes", type=int, default=5)
    parser.add_argument("--minutes", type=float, default=600, help="starts no further load after this long")
    parser.add_argument("--models", default=",".join(EDITED))
    arguments = parser.parse_args()
    for name in set(EDITED) - set(arguments.models.split(",")):
        del EDITED[name]
    folder, deadline = arguments.folder.resolve(), time.monotonic() + 60 * arguments.minutes
    repo, log = prepare(folder), folder / "trials.jsonl"
    log.touch()
    done = max((json.loads(line)["turn"] + 1 for line in log.read_text().splitlines()), default=0)
    for turn in range(done, done + arguments.passes):
        for condition in arguments.conditions.split(","):
            if time.monotonic() > deadline:
                break
            slower = list(EDITS)[(turn + load.REPORTED.index(condition)) % len(EDITS)]
            truth = truth_of(repo, None if arguments.harmless_only else slower)
            with load.under(condition), log.open("a") as file:
                for edit in ["harmless"] if arguments.harmless_only else ["harmless", slower]:
                    for trial in trials_of(repo, truth, edit):
                        print(
                            json.dumps({"turn": turn, "condition": condition, "edit": edit} | trial),
                            file=file,
                            flush=True,
                        )
    report([json.loads(line) for line in log.read_text().splitlines()], truth_of(repo, None))


if __name__ == "__main__":
    main()
