"""Real upgrades of packages, gated on a "machine" with no stored time, beside the truth from two plain environments.

    python -m benchmarks.upgrade FOLDER [--only lrn]

Each case has an old and a new environment, which take whatever they do not pin from this one. The baseline is recorded
in the old one. The new one gates it, first with the defaults and then with install_old_packages. The truth is the
ratio of the two environments' best medians, over plain processes that take turns. FOLDER keeps the environments.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from . import project

LRN = """
import numpy, onnxruntime
from examples.networks import Builder
b = Builder()
model = b.model("lrn", [2, 64, 56, 56], b.op("LRN", "norm", "x", size=5))
options, feeds = onnxruntime.SessionOptions(), {"x": numpy.random.rand(2, 64, 56, 56).astype("f4")}
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(model.SerializeToString(), options)
def call(): return session.run(None, feeds)
"""
GPT2 = """
import torch, transformers
torch.set_num_threads(1)
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=4, n_embd=64, n_head=2, vocab_size=1000)).eval()
ids = torch.ones(1, 16, dtype=torch.long)
@torch.no_grad()
def call(): return model(ids).logits
"""
SORT = """
import numpy
scores = numpy.random.default_rng(0).random((64, 2000), "f4")
def call(): return numpy.sort(scores)[:, -10:].mean()
"""
RUNTIMES = "onnxruntime==1.20.1", "onnxruntime==1.21.0"
CASES = {
    "lrn as a graph": (LRN, "model", *RUNTIMES),
    "lrn as a call": (LRN, "call", *RUNTIMES),
    "gpt-2": (GPT2, "call", "transformers==4.57.1", "transformers>=5,<6"),
    "sort": (SORT, "call", "numpy==1.26.4", "numpy==2.2.6"),
    "sort, patch release": (SORT, "call", "numpy==2.2.5", "numpy==2.2.6"),
}
TRUTH = """
import statistics, time, work
def once():
    started = time.thread_time()
    work.call()
    return time.thread_time() - started
times, started = [], time.time()
while time.time() < started + 1:
    times.append(once())
print(statistics.median(times[3:]))
"""
TURNS = 5


def environment(folder, pin):
    python = folder / pin.replace("<", "").replace(">", "") / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", python.parents[1]], check=True)
        (site,) = python.parents[1].glob("lib/*/site-packages")
        (site / "rest.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
        unconstrained = os.environ | {"PIP_CONSTRAINT": os.devnull}
        subprocess.run([python, "-m", "pip", "install", "-q", pin], env=unconstrained, capture_output=True, check=True)
    return python


def run_case(folder, name, source, subject, *pins):
    old, new = (environment(folder, pin) for pin in pins)
    root, variables = folder / "project", project.ENVIRONMENT | {"XDG_CACHE_HOME": str(folder / "cache")}
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    (root / "work.py").write_text(source)
    (root / "pytest.ini").write_text("[pytest]\n")
    (root / "test_it.py").write_text(f"import work\ndef test_it(nnperf):\n    nnperf(work.{subject})\n")

    def run(python, *words):
        return subprocess.run([python, *words], cwd=root, env=variables, capture_output=True, text=True).stdout

    def gated(*flags):
        started = time.perf_counter()
        output = run(
            new, *project.PYTEST[1:], "--nnperf", "--nnperf-machine=other", f"--nnperf-report={folder}/r.json", *flags
        )
        (folder / f"{name}{len(flags)}.txt").write_text(output)
        (test,) = json.loads((folder / "r.json").read_text())["tests"]
        check = next(each for each in test["checks"] if each["metric"] == "latency")
        ratio = f" {check['ratio']:.2f}" if check["ratio"] else ""
        verdict = "not compared" if check["unmeasured"] else check["verdict"]
        return f"{verdict}{ratio}, in {time.perf_counter() - started:.0f} s"

    run(old, *project.PYTEST[1:], "--nnperf-update")
    olds, news = zip(*([float(run(each, "-c", TRUTH)) for each in (old, new)] for _ in range(TURNS)), strict=True)
    row = name, " to ".join(pins), f"{min(news) / min(olds):.2f}", gated(), gated("--nnperf-install-old-packages=true")
    print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    print("| Case | Upgrade | True ratio | By default | With install_old_packages |\n|---|---|---|---|---|")
    for name, case in CASES.items():
        if arguments.only in name:
            run_case(arguments.folder.resolve(), name, *case)
