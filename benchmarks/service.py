"""Verdicts and figures of `nnperf.serve` on MiniLM with sentences of mixed lengths, and the choice of `nnperf tune`.

    python -m benchmarks.service FOLDER {harmless,regressions,accuracy,tune} [--trials 50] [--conditions quiet,bursts]

The model is served as a graph, and behind FastAPI's test client. A harmless change adds unused code, and gives the
graph other weights. FOLDER keeps the harmless trials in trials.jsonl. It needs tokenizers, fastapi and httpx, and
downloads all-MiniLM-L6-v2.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

import pytest_nnperf

from . import load
from .calls import commit, git, pytest_in

APP = (Path(__file__).with_name("service_project") / "app.py").read_text()
TESTS = """
import app
from fastapi.testclient import TestClient

def test_graph(nnperf):
    nnperf.serve("weights/graph.onnx", [app.feeds_of(text) for text in app.TEXTS], threads=app.THREADS)

def test_fastapi(nnperf):
    with TestClient(app.build()) as client:
        nnperf.serve(lambda text: client.get("/embed", params={"text": text}).json(), app.TEXTS)
"""
REGRESSIONS = {
    "a lock": ("if True:  # edit", "with LOCK:", "fastapi", "with LOCK"),
    "8 threads": ("THREADS = 1", "THREADS = 8", "fastapi", "native threads"),
    "8 threads, as a graph": ("THREADS = 1", "THREADS = 8", "graph", "after a change of threads"),
    "padding to the longest": ("no_padding()", "enable_padding(length=48)", "fastapi", "MatMul"),
    "one slow request in 50": ("if True:  # edit", "if next(COUNTER) % 50 or not time.sleep(0.2):", "fastapi", "sleep"),
}
"""The old and the new text, the test, and what the headline or the first row must say."""


def prepared(folder):
    repo = folder / "repo"
    if not repo.exists():
        (repo / "weights").mkdir(parents=True)
        for file in ("tokenizer.json", "onnx/model.onnx"):
            shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", file), repo / "weights" / Path(file).name)
        shutil.copyfile(repo / "weights/model.onnx", repo / "weights/graph.onnx")
        git(repo, "init")
        (repo / ".gitignore").write_text("weights/\n__pycache__/\n")
        (repo / "pyproject.toml").write_text("[tool.pytest.ini_options]\n")
        commit(repo, {"app": APP, "test_service": TESTS})
        done = pytest_in(repo, "--nnperf-update")
        assert done.returncode == 0, done.stdout
        commit(repo, {})
        model = onnx.load(repo / "weights/graph.onnx")
        largest = max(model.graph.initializer, key=lambda each: len(each.raw_data))
        largest.raw_data = (np.frombuffer(largest.raw_data, "f4") * np.float32(1.01)).tobytes()
        onnx.save(model, repo / "weights/graph.onnx")
    return repo


def gate(repo, source, *options):
    (repo / "app.py").write_text(source)
    output = pytest_in(repo, "--nnperf", f"--nnperf-report={repo.parent / 'report.json'}", *options).stdout
    tests = json.loads((repo.parent / "report.json").read_text())["tests"]
    assert tests, output
    return tests, output


def harmless(repo, arguments):
    log = repo.parent / "trials.jsonl"
    for condition in itertools.islice(itertools.cycle(arguments.conditions.split(",")), arguments.trials // 2):
        with load.under(condition), log.open("a") as file:
            for test in gate(repo, f"{APP}\nUNUSED = {random.random()}\n")[0]:
                checks = {each["metric"]: [each["verdict"], each["ratio"]] for each in test["checks"]}
                assert checks["throughput"][1], "it was not replayed"
                print(json.dumps({"test": test["nodeid"], "quiet": condition == "quiet", "checks": checks}), file=file)
    trials = sorted(map(json.loads, log.read_text().splitlines()), key=lambda each: (each["test"], each["quiet"]))
    print("| Test | Load | Trials | Failed | Improved | Inconclusive |\n" + "|---" * 6 + "|")
    for (test, is_quiet), group in itertools.groupby(trials, lambda each: (each["test"], each["quiet"])):
        verdicts = [{verdict for verdict, _ in each["checks"].values()} for each in group]
        counts = (sum(name in each for each in verdicts) for name in ("fail", "improved", "inconclusive"))
        print(f"| {test} | {not is_quiet} | {len(verdicts)} | {' | '.join(map(str, counts))} |")


def regressions(repo, arguments):
    print("| Change | Fails on | Cause first |\n|---|---|---|")
    for name, (old, new, selection, cause) in REGRESSIONS.items():
        (test,), output = gate(repo, APP.replace(old, new), "-k", selection)
        (repo.parent / f"{name}.txt").write_text(output)
        failed = (f"{x['metric']} {(x['ratio'] or 1) - 1:+.0%}" for x in test["checks"] if x["verdict"] == "fail")
        first = " ".join(output.partition(" regressed ")[2].partition("\n\n")[0].split())
        first += json.dumps(test["op_diff"][:1])
        print(f"| {name} | {', '.join(failed)} | {cause in first} |", flush=True)


def plain_load(call, requests, clients, count):
    """Requests per second and p99, by a loop that has none of our code."""

    def timed(request):
        began = time.perf_counter()
        call(request)
        return time.perf_counter() - began

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(timed, requests[: 2 * clients]))
        began = time.perf_counter()
        latencies = list(pool.map(timed, random.choices(requests, k=count)))
        return count / (time.perf_counter() - began), np.percentile(latencies, 99)


def accuracy(repo, arguments):
    from fastapi.testclient import TestClient

    os.chdir(repo)
    exec(APP, app := {})
    feeds, session = [app["feeds_of"](text) for text in app["TEXTS"]], app["open_session"]()
    with TestClient(app["build"]()) as client:

        def get(text):
            return client.get("/embed", params={"text": text}).json()

        cases = {"graph": ("weights/model.onnx", lambda each: session.run(None, each), feeds)}
        for name, (subject, call, requests) in (cases | {"FastAPI": (get, get, app["TEXTS"])}).items():
            pairs = []
            for _ in range(7):
                ours = pytest_nnperf.serve(subject, requests, clients=4)
                rate, p99 = plain_load(call, requests, 4, ours.timing.count)
                pairs.append((ours.requests_per_s / rate, ours.timing.p99_s / p99, rate, p99 * 1e3))
            medians = map(statistics.median, zip(*pairs, strict=True))
            print(name, "throughput {:.3f}x, p99 {:.3f}x of the plain loop's {:.0f}/s and {:.1f} ms".format(*medians))
    nothing = pytest_nnperf.serve(id, [0], clients=1)
    paced = pytest_nnperf.serve(id, [0], clients=1, rate=500)
    print(f"A request that does nothing takes {1e6 / nothing.requests_per_s:.1f} us.")
    print(f"At a rate, its median latency is {paced.timing.median_s * 1e6:.0f} us.")


def tune(repo, arguments):
    model, limit_s = str(repo / "weights/model.onnx"), 0.04
    lists = "--threads 1,2 --optimization basic,all --clients 1,2,4 --dim batch_size=1,8 --dim sequence_length=16"
    began = time.perf_counter()
    command = [sys.executable, "-m", "pytest_nnperf", "tune", model, *lists.split(), "--p99=40ms", "--format=json"]
    best = json.loads(subprocess.check_output(command))["tables"][0]["rows"][0]
    print(f"tune took {time.perf_counter() - began:.0f} s, and chose {best}")
    found = {}
    for _ in range(5):
        for threads, level in itertools.product((1, 2), ("basic", "all")):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads
            levels = onnxruntime.GraphOptimizationLevel
            options.graph_optimization_level = getattr(levels, f"ORT_ENABLE_{level.upper()}")
            run = onnxruntime.InferenceSession(model, options).run
            for clients, batch in itertools.product((1, 2, 4), (1, 8)):
                feeds = {name: np.ones((batch, 16), "i8") for name in ("input_ids", "attention_mask", "token_type_ids")}
                rate, p99 = plain_load(lambda each, run=run: run(None, each), [feeds] * 8, clients, 24 + 160 // batch)
                found.setdefault((threads, level, clients, batch), []).append((batch * rate, p99))
            del run
    medians = {key: tuple(map(statistics.median, zip(*each, strict=True))) for key, each in found.items()}
    winner = max((key for key in medians if medians[key][1] <= limit_s), key=medians.get)
    chosen = medians[best["threads"], best["optimization"], best["clients"], best["dim_batch_size"]]
    print(f"The plain measurement chose {winner}, with {medians[winner][0]:.0f} items/s.")
    print(
        f"By it, tune's choice has {chosen[0] / medians[winner][0]:.3f} of that, and a p99 of {chosen[1] * 1e3:.1f} ms."
    )


def main():
    parts = {each.__name__: each for each in (harmless, regressions, accuracy, tune)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--conditions", default="quiet,two burners,quiet,bursts", help=f"or {load.BESIDE!r}")
    arguments = parser.parse_args()
    parts[arguments.part](prepared(arguments.folder.resolve()), arguments)


if __name__ == "__main__":
    main()
