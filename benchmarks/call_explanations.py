"""How well the failures of calls are explained, on twelve edits, under load.

    python -m benchmarks.call_explanations FOLDER [--passes 2] [--conditions "two burners,bursts,memory hog"]

For each failure: whether the first row is the edit, the new side's rows over its time, and the change in the rows over
the change that the verdict found. It needs fastapi and httpx.
"""

import argparse
import json
import shutil
from pathlib import Path

from . import load
from .calls import commit, git, pytest_in

COMMON = """
import copy, json, re, time, numpy, torch
from torch import nn
X = torch.ones(64, 256)
def mlp(): return nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256))
"""
INFERENCE = """
model = mlp().eval()
def prepare(x):
    x = x / 2
    # edit
    return x
@torch.no_grad()
def call(): return model(model(prepare(X)))
"""
TRAINING = """
from torch.utils.checkpoint import checkpoint
layers = nn.ModuleList(nn.TransformerEncoderLayer(64, 2, 256, 0.0, batch_first=True) for _ in range(2))
optimiser = torch.optim.SGD(layers.parameters(), 0.001)
def call():
    x = torch.ones(2, 64, 64)
    for layer in layers:
        x = layer(x)
    x.mean().backward()
    optimiser.step()
    optimiser.zero_grad()
"""
DATASET = """
class Rows(torch.utils.data.Dataset):
    def __len__(self): return 32
    def __getitem__(self, index):
        # edit
        return X[index]
model, loader = mlp(), torch.utils.data.DataLoader(Rows(), batch_size=16)
@torch.no_grad()
def call(): return [model(batch) for batch in loader]
"""
SERVER = """
from fastapi import FastAPI
from fastapi.testclient import TestClient
app, model = FastAPI(), mlp()
@app.get("/")
@torch.no_grad()
def root():
    # edit
    return model(X).sum().item()
client = TestClient(app)
def call(): return client.get("/").json()
"""
TEXT = """
WORDS = ["word%d" % (index % 500) for index in range(20000)]
def call():
    words = [word.upper() for word in WORDS]
    known = set(words[:40])
    found = [word for word in words if word in known]
    return len(found)
"""
EDITS = {
    "checkpointing": (TRAINING, "x = layer(x)", "x = checkpoint(layer, x, use_reentrant=False)", "checkpoint"),
    "another optimiser": (TRAINING, "SGD(", "AdamW(", "optimiser_step|optimiser.step"),
    "a slow loop": (INFERENCE, "# edit", "total = sum(index * index for index in range(20000))", "total = sum"),
    "a copy of tensors": (INFERENCE, "# edit", "x = x.repeat(64, 1).t().contiguous().t()[:64]", "x.repeat"),
    "a copy of the model": (INFERENCE, "# edit", "copy.deepcopy(model)", "deepcopy"),
    "a sleep": (INFERENCE, "# edit", "time.sleep(0.001)", "time.sleep"),
    "a wider layer": (INFERENCE, "512", "1024", "addmm"),
    "another activation": (INFERENCE, "nn.ReLU()", "nn.Mish()", "mish"),
    "a dataset": (DATASET, "# edit", "json.loads(json.dumps(list(range(400))))", "json.loads"),
    "a server thread": (SERVER, "# edit", "sorted(str(index) for index in range(20000))", "sorted"),
    "a package": (INFERENCE, "# edit", "numpy.percentile(x.numpy().repeat(4), [1, 50, 99])", "numpy.percentile"),
    "a list for a set": (TEXT, "set(words[:40])", "list(words[:40])", "word in known"),
}
"""The workload, the old and the new text, and alternatives of which the first row must hold one."""
SETTINGS = "[tool.pytest.ini_options]\n[tool.nnperf]\ntolerance = { peak_rss_bytes = 'off', finite = 'off' }\n"


def prepared(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    git(folder, "init")
    (folder / ".gitignore").write_text("__pycache__/\n*.txt\nreport.json\n")
    (folder / "pyproject.toml").write_text(SETTINGS)
    tests = {f"test_{at}": f"import app{at}\ndef test_it(nnperf): nnperf(app{at}.call)" for at in range(len(EDITS))}
    commit(folder, tests | {f"app{at}": COMMON + each[0] for at, each in enumerate(EDITS.values())})
    pytest_in(folder, "--nnperf-update").check_returncode()
    commit(folder, {})
    commit(folder, {f"app{at}": (COMMON + x[0]).replace(x[1], x[2]) for at, x in enumerate(EDITS.values())})


def rows_s(result):
    return sum(row["time_s"] or 0 for row in result["ops"] + result["profile"]["glue"])


def marks(test, expected):
    first, new = test["op_diff"][0] if test["op_diff"] else {}, test["result"]
    stack = (first.get("new") or first.get("old") or {}).get("stack", ())
    told = " ".join([first.get("name", ""), first.get("edit", ""), *(frame["text"] for frame in stack)])
    ratio = next(check["ratio"] for check in test["checks"] if check["metric"] == "latency")
    samples = new["timing"]["own_samples_s"] or new["timing"]["samples_s"]
    call_s = samples[len(samples) // 4]
    change = (rows_s(new) - rows_s(test["reference"])) / (call_s - call_s / ratio)
    return any(each in told for each in expected.split("|")), rows_s(new) / call_s, change, ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--passes", type=int, default=2)
    parser.add_argument("--conditions", default="two burners,bursts,memory hog", help=f"or {load.BESIDE!r}")
    arguments = parser.parse_args()
    folder, conditions, found = arguments.folder.resolve(), arguments.conditions.split(","), []
    prepared(folder)
    print("| Edit | Latency | First row is the edit | Rows over the call | Over the change |\n" + "|---" * 5 + "|")
    for number in range(arguments.passes):
        with load.under(conditions[number % len(conditions)]):
            (folder / f"{number}.txt").write_text(pytest_in(folder, "--nnperf", "--nnperf-report=report.json").stdout)
        tests = {test["nodeid"]: test for test in json.loads((folder / "report.json").read_text())["tests"]}
        for at, (name, edit) in enumerate(EDITS.items()):
            test = tests[f"test_{at}.py::test_it"]
            if test["outcome"] != "failed":
                print(f"| {name} | did not fail | | | |")
                continue
            found.append(is_first := marks(test, edit[3]))
            print(
                f"| {name} | {is_first[3] - 1:+.0%} | {is_first[0]} | {is_first[1]:.2f} | {is_first[2]:.2f} |",
                flush=True,
            )
    firsts, wholes, changes, _ = zip(*found, strict=True)
    within = [sum(0.75 <= each <= 1.25 for each in ratios) for ratios in (wholes, changes)]
    print(f"\nOf {len(found)} failures: the edit first in {sum(firsts)}; within 25% of the call in {within[0]}, and of")
    print(f"its change in {within[1]}.")


if __name__ == "__main__":
    main()
