"""The time of each feature through each interface, beside a plain process that does the work which it wraps.

    python -m benchmarks.features FOLDER [--sizes small,large] [--only WORD]

Each time is that of a whole new process, with its imports, taken once. A plain process runs each model ten times.
The fixture's rows compare a commit that has other weights and an edited module with its parent.
"""

import argparse
import compileall
import shutil
import subprocess
import sys
import time
from pathlib import Path

import onnx

from examples import networks
from tests import decoders

from . import project
from .calls import ONE_THREAD, commit, git

SIZES = {"small": (64, 1, 64), "large": (512, 8, 100_000)}
"""The width and the depth of the encoders, and the width of the decoder's MLP. The large graphs have 100 and 77 MB."""
IN_TORCH = """
import torch
LAYER = torch.nn.TransformerEncoderLayer({width}, 4, 4 * {width}, batch_first=True)
MODEL, X = torch.nn.Sequential(*[LAYER] * {depth}).eval(), torch.ones(1, 32, {width})
call = torch.no_grad()(lambda: MODEL(X))
REVISION = {revision}
"""
IN_JAX = """
import jax, jax.numpy as jnp
WEIGHTS, X = [jnp.ones(({width}, {width})) / {width}] * 12 * {depth}, jnp.ones((32, {width}))
@jax.jit
def encode(weights, x):
    for weight in weights:
        x = jnp.tanh(x @ weight)
    return x
call = lambda: encode(WEIGHTS, X).block_until_ready()
REVISION = {revision}
"""
PLAIN = """
import numpy, onnxruntime
from concurrent.futures import ThreadPoolExecutor
def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)
def run(path, lengths=(32,), count=10, clients=1):
    model = session(path)
    feeds = [{"x": numpy.ones((1, length, model.get_inputs()[0].shape[2]), "f4")} for length in lengths]
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda each: model.run(None, each), feeds * count))
def generate():
    model = session("decoder.onnx")
    names = [each.name for each in model.get_inputs() if "past" in each.name]
    for _ in range(10):
        cache = [numpy.zeros((1, 2, 0, 16), "f4")] * len(names)
        for step, new in enumerate([32] + [1] * 7):
            tokens = {"input_ids": numpy.ones((1, new), "i8"), "attention_mask": numpy.ones((1, 32 + step), "i8")}
            _, *cache = model.run(None, tokens | dict(zip(names, cache)))
"""
DIMS, FLAGS = "dims={'batch': 1, 'sequence': 32}", "--dim batch=1 --dim sequence=32"
ARGUMENTS = {
    "graph": f"('new.onnx', {DIMS})",
    "sweep": "('new.onnx', dims={'batch': 1, 'sequence': [8, 16, 32]})",
    "generate": "('decoder.onnx', prompt_tokens=32, new_tokens=8)",
    "serve": "('new.onnx', [{'batch': 1, 'sequence': 8}, {'batch': 1, 'sequence': 32}])",
    "torch": "(in_torch.call)",
    "jax": "(in_jax.call)",
}


def python(statement, imports="plain"):
    return [sys.executable, "-c", f"import {imports}; {statement}"]


def library(statement, module="sys"):
    return python(f"pytest_nnperf.{statement}", f"pytest_nnperf, {module}")


def command(words):
    return [sys.executable, "-m", "pytest_nnperf", *words.split()]


def fixture(test, flags="--nnperf-against=HEAD~"):
    return [*project.PYTEST, f"test_{test}.py", *flags.split()]


def calls_of(module):
    return python(f"[{module}.call() for _ in range(10)]", module)


READ = python("onnx.shape_inference.infer_shapes(onnx.load('new.onnx'))", "onnx")
RUN, BOTH = python("plain.run('new.onnx')"), python("plain.run('old.onnx'); plain.run('new.onnx')")
SWEEP, GENERATE = python("plain.run('new.onnx', (8, 16, 32))"), python("plain.generate()")
SERVE = python("plain.run('new.onnx', (8, 32), 100, 4)")
LOAD = python("json.load(open('report.json'))", "json")
FEATURES = [
    ("Count a graph", "library", READ, library(f"analyze{ARGUMENTS['graph']}")),
    ("Count a graph", "command", READ, command(f"profile new.onnx --no-timing {FLAGS}")),
    ("Count a graph", "fixture", READ, fixture("graph", "")),
    ("Inspect a graph", "command", READ, command("inspect new.onnx")),
    ("Profile a graph", "library", RUN, library(f"profile{ARGUMENTS['graph']}")),
    ("Profile a graph, as a page", "command", RUN, command(f"profile new.onnx -o page.html {FLAGS}")),
    ("Compare two graphs", "library", BOTH, library(f"compare('old.onnx', 'new.onnx', {DIMS})")),
    ("Compare two graphs", "command", BOTH, command(f"diff old.onnx new.onnx {FLAGS}")),
    ("Compare two graphs", "fixture", BOTH, fixture("graph", "--nnperf-against=HEAD~ --nnperf-report=report.json")),
    ("Render a report", "command", LOAD, command("report report.json -o page.html")),
    ("Sweep three sizes", "library", SWEEP, library(f"sweep{ARGUMENTS['sweep']}")),
    ("Sweep three sizes, old and new", "fixture", SWEEP, fixture("sweep")),
    ("Generate 8 tokens", "library", GENERATE, library(f"generate{ARGUMENTS['generate']}")),
    ("Generate 8 tokens", "command", GENERATE, command("profile decoder.onnx --prompt-tokens 32 --new-tokens 8")),
    ("Generate 8 tokens, old and new", "fixture", GENERATE, fixture("generate")),
    ("Serve four clients", "library", SERVE, library(f"serve{ARGUMENTS['serve']}")),
    ("Serve four clients, old and new", "fixture", SERVE, fixture("serve")),
    ("Tune two settings", "command", SERVE, command(f"tune new.onnx --clients 1,4 {FLAGS}")),
    ("Count a torch call", "fixture", calls_of("in_torch"), fixture("torch", "")),
    ("Profile a torch call", "library", calls_of("in_torch"), library("profile(in_torch.call)", "in_torch")),
    ("Compare a torch call", "fixture", calls_of("in_torch"), fixture("torch")),
    ("Profile a JAX call", "library", calls_of("in_jax"), library("profile(in_jax.call)", "in_jax")),
    ("Compare a JAX call", "fixture", calls_of("in_jax"), fixture("jax")),
]  # fmt: skip
"""Each feature, its interface, the plain process and ours."""


def prepare(repo, size):
    width, depth, decoder_width = SIZES[size]
    shutil.rmtree(repo, ignore_errors=True)
    repo.mkdir(parents=True)
    git(repo, "init")
    (repo / "pytest.ini").write_text("[pytest]\n")
    (repo / ".gitignore").write_text("__pycache__\nold.onnx\n*.html\n*.json\n")
    sources = {"plain": PLAIN}
    for name, arguments in ARGUMENTS.items():
        method, imports = ("", f"import in_{name}") if name in ("torch", "jax") else (f".{name}", "")
        sources[f"test_{name}"] = f"{imports}\ndef test_it(nnperf): nnperf{method.removeprefix('.graph')}{arguments}\n"
    for revision in (0, 1):
        encoder = networks.transformer([4 * width] * depth, width, seed=revision)
        for name in ("old", "new")[revision:]:
            onnx.save(encoder, repo / f"{name}.onnx")
        onnx.save(decoders.fused(revision, decoder_width), repo / "decoder.onnx")
        values = {"width": width, "depth": depth, "revision": revision}
        commit(repo, sources | {"in_torch": IN_TORCH.format(**values), "in_jax": IN_JAX.format(**values)})


def seconds(words, repo):
    started = time.perf_counter()
    done = subprocess.run(words, cwd=repo, env=project.ENVIRONMENT | ONE_THREAD, capture_output=True, text=True)
    assert done.returncode == 0, f"{words}\n{done.stdout}{done.stderr}"
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sizes", default=",".join(SIZES))
    parser.add_argument("--only", default="", help="only the features whose name has this in it")
    arguments = parser.parse_args()
    compileall.compile_dir(Path(__file__).parents[1] / "pytest_nnperf", quiet=1)  # As pip does when it installs.
    repos = {size: arguments.folder.resolve() / size for size in arguments.sizes.split(",")}
    for size, repo in repos.items():
        prepare(repo, size)
    print(f"| Feature | Interface | {' | '.join(map(str.title, repos))} |\n" + "|---" * (2 + len(repos)) + "|")
    for name, interface, plain, ours in FEATURES:
        if arguments.only in name:
            times = ((seconds(plain, repo), seconds(ours, repo)) for repo in repos.values())
            cells = (f"{ours_s:.1f} s, {ours_s / plain_s:.1f}x" for plain_s, ours_s in times)
            print(f"| {name} | {interface} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
