"""Verdicts, twins and two threads on batch-1 models that are bound by their weights, quiet and under load.

    python -m benchmarks.weight_bound FOLDER [--parts verdicts,twins,threads] [--passes 20] [--minutes 60]

Baselines are recorded by an earlier pytest process. Every trial has other weights than those, so it is replayed. Count
checks are off. Each pass visits every load, so that a run cut short by --minutes is still balanced.
FOLDER keeps the models, 3 GB, and every trial in trials.jsonl; the tables cover all the trials in that file.
It needs transformers and onnxruntime-genai, and downloads SmolLM2-135M-Instruct.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest_nnperf

from . import gating, large, load, project, workloads
from .verdicts import share

THREADED = ["transformer", "convnet", "stack32", "decode"]
PASSES_PER_TRIAL = {"embedding": 3, "stack96": 3, "decode": 4, "stack400": 8}
TEST = """
import pytest
@pytest.mark.parametrize("name, threads", {cases})
def test_model(nnperf, name, threads):
    nnperf(f"{{name}}.recorded.onnx", threads=threads, max_time=120)
"""
TRUTH = """
import sys, time, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = int(sys.argv[2]), 3
options.add_session_config_entry("session.intra_op.allow_spinning", "0")
session = onnxruntime.InferenceSession(sys.argv[1], options, providers=["CPUExecutionProvider"])
feeds = {each.name: numpy.ones(each.shape, "i8" if "int64" in each.type else "f4") for each in session.get_inputs()}
print(flush=True)
for line in sys.stdin:
    end = time.perf_counter() + 0.015
    while time.perf_counter() < end:
        session.run(None, feeds)
    began = time.perf_counter()
    session.run(None, feeds)
    print(time.perf_counter() - began, flush=True)
"""


def true_change(old, new, threads, pairs):
    """The slowdown and the old time, by fresh pairs of plain processes that use none of the plugin's code."""
    ratios, olds = [], []
    for pair in range(pairs):
        command = [sys.executable, "-c", TRUTH]
        paths = [old, new][:: 1 if pair % 2 else -1]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        sides = {path: subprocess.Popen([*command, path, str(threads)], **pipes) for path in paths}
        times = {path: [] for path in paths}
        for side in sides.values():
            side.stdout.readline()
        for path in (paths + paths[::-1]) * 3:
            print(file=sides[path].stdin, flush=True)
            times[path].append(float(sides[path].stdout.readline()))
        for side in sides.values():
            side.communicate()
        olds.append(statistics.median(times[old]))
        ratios.append(statistics.median(times[new]) / olds[-1])
    return statistics.median(ratios) - 1, statistics.median(olds)


def build(folder, name, threads):
    """Writes the recorded, the retrained and the slower model. Returns the true slowdown and the old time."""
    recorded, same, slower = (folder / f"{name}.{each}.onnx" for each in ("recorded", "unchanged", f"slower{threads}"))

    def model(seed):
        return large.build(name, seed, folder) if name in large.NAMES else workloads.MODELS[name](seed)

    large.save(model(0), recorded)
    large.save(model(1), same)

    def change_with(columns, pairs):
        large.save(large.with_added_weights(model(1), columns), slower)
        return true_change(same, slower, threads, pairs)

    if name in large.STACKS:  # A tenth more weights to read.
        width, layers = large.STACKS[name]
        columns = layers * width**2 // 10 // large.ADDED_DEPTH
    else:  # From an edit that is far above the noise.
        columns = round(2048 * 0.1 / change_with(2048, 6)[0])
    for _ in range(3):  # Caches make small edits cost more than their share.
        change, latency = change_with(columns, 8 if name == "stack400" else 16)
        if 0.08 <= change <= 0.125:
            break
        columns = round(columns * (0.1 / max(change, 0.05)) ** 0.8)
    return change, latency


def prepare(folder, models):
    path = folder / "truth.json"
    truth = json.loads(path.read_text()) if path.exists() else {}
    cases = [(name, 1) for name in large.NAMES] + [(name, 2) for name in THREADED]
    cases = [(name, threads) for name, threads in cases if name in models]
    for name, threads in cases:
        if f"{name}-{threads}" not in truth:
            truth[f"{name}-{threads}"] = build(folder, name, threads)
            path.write_text(json.dumps(truth))
    (folder / "pytest.ini").write_text("[pytest]\n")
    (folder / "test_gate.py").write_text(TEST.format(cases=cases))
    subprocess.run([*project.PYTEST, "--nnperf-update"], cwd=folder, env=project.ENVIRONMENT, check=True)
    return truth


def jobs(parts, condition, turn):
    """What one pass does under one load. Trials that are rarer, or slow, take turns among the loads."""
    place = turn + load.REPORTED.index(condition)
    for index, name in enumerate(large.NAMES):
        every = PASSES_PER_TRIAL.get(name, 1)
        if "verdicts" in parts and (place + index) % every == 0:
            yield "unchanged", name, 1
        if "verdicts" in parts and (place + index) % (8 if every == 1 else 15) == 1:
            yield "slower", name, 1
        if "twins" in parts and (place + index) % (3 if every == 1 else 9) == 2:
            yield "twin", name, 1
    for index, name in enumerate(THREADED):
        if "threads" in parts and (turn + index) % 2 == 0 and condition in ("quiet", "two burners"):
            yield "unchanged", name, 2
            if condition == "quiet":
                yield "slower", name, 2


def run_job(folder, condition, kind, name, threads, profiles):
    if kind == "twin":
        path = folder / f"{name}.recorded.onnx"
        if name not in profiles:
            profiles[name] = pytest_nnperf.profile(path, device="cpu", runs=1).profile
        return gating.recording(path, folder, profiles[name], max_time=30 if condition == "quiet" else 8)
    path = folder / f"{name}.{f'slower{threads}' if kind == 'slower' else 'unchanged'}.onnx"
    return gating.trial(path, folder, f"test_gate.py::test_model[{name}-{threads}]", {}, threads=threads)


def report(trials, truth):
    def pick(kind, threads=1, **wanted):
        wanted |= {"kind": kind, "threads": threads}
        return [each for each in trials if all(value in (None, each[key]) for key, value in wanted.items())]

    def verdict_is(*verdicts):
        return lambda each: each["verdict"] in verdicts

    def cells(**wanted):
        same, slower = pick("unchanged", **wanted), pick("slower", **wanted)
        return [
            share(same, verdict_is("fail", "improved")),
            share(same, verdict_is("inconclusive")),
            share(slower, verdict_is("fail")),
        ]

    def median_s(chosen):
        return statistics.median(each["s"] for each in chosen) if chosen else float("nan")

    heading = "Wrong verdicts | Inconclusive | +10% caught"
    print(f"| Load | {heading} | Twins kept |\n" + "|---" * 5 + "|")
    for condition in [*load.REPORTED, None]:
        kept = share(pick("twin", condition=condition), lambda each: each["kept"])
        print(f"| {condition or 'all'} | {' | '.join(cells(condition=condition))} | {kept} |")
    print(
        f"\n| Model | Latency | True size of the edit | {heading} | Quiet: median time to pass |\n" + "|---" * 7 + "|"
    )
    for name in (name for name in large.NAMES if f"{name}-1" in truth):
        change, latency = truth[f"{name}-1"]
        seconds = median_s(pick("unchanged", model=name, condition="quiet"))
        print(
            f"| {name} | {latency * 1e3:.3g} ms | {change:+.1%} | {' | '.join(cells(model=name))} | {seconds:.1f} s |"
        )
    print(f"\n| Two threads | {heading} | Compared on one thread |\n" + "|---" * 5 + "|")
    for condition in ("quiet", "two burners"):
        single = share(pick("unchanged", 2, condition=condition), lambda each: each["on_one_thread"])
        print(f"| {condition} | {' | '.join(cells(threads=2, condition=condition))} | {single} |")
    sizes = (f"{change:+.1%}" for key, (change, _) in truth.items() if key.endswith("-2"))
    print("\nTrue size of the edits with two threads:", ", ".join(sizes))
    same = pick("unchanged", None)
    print("The other checks failed in", share(same, lambda each: "fail" in each["new_checks"].values()), end="")
    print(", and did not simply pass in", share(same, lambda each: bool(each["new_checks"])))
    if not (timed := [each for each in same if "starts_s" in each]):
        return
    shares = [each["starts_s"] / (each["s"] - each["starts_s"]) for each in timed]
    added_s, whole_s = (sum(each[key] for each in timed) for key in ("starts_s", "s"))
    median, total = statistics.median(shares), added_s / (whole_s - added_s)
    print(f"They add {median:.0%} to the median verdict's time, and {total:.0%} to the sum of all.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", default="verdicts,twins,threads")
    parser.add_argument("--conditions", default=",".join(load.CONDITIONS), help=f"or {load.BESIDE!r}")
    parser.add_argument("--models", default=",".join([*large.NAMES, *THREADED]))
    parser.add_argument("--passes", type=int, default=20)
    parser.add_argument("--minutes", type=float, default=600, help="starts no further load after this long")
    arguments = parser.parse_args()
    folder, deadline = arguments.folder.resolve(), time.monotonic() + 60 * arguments.minutes
    folder.mkdir(exist_ok=True)
    truth, log, profiles = prepare(folder, arguments.models.split(",")), folder / "trials.jsonl", {}
    log.touch()
    done = max((json.loads(line)["turn"] + 1 for line in log.read_text().splitlines()), default=0)
    for turn in range(done, done + arguments.passes):
        for condition in arguments.conditions.split(","):
            if time.monotonic() > deadline:
                break
            with load.under(condition):
                for kind, name, threads in jobs(arguments.parts.split(","), condition, turn):
                    if name not in arguments.models.split(","):
                        continue
                    about = {"turn": turn, "condition": condition, "kind": kind, "model": name, "threads": threads}
                    with log.open("a") as file:
                        print(json.dumps(about | run_job(folder, condition, kind, name, threads, profiles)), file=file)
    report([json.loads(line) for line in log.read_text().splitlines()], truth)


if __name__ == "__main__":
    main()
