"""The gate's ratio beside that of plain processes, on edits that a special measuring process would hide.

    python -m benchmarks.plain_processes FOLDER [--cases WORD] [--repeats 3]

Each case is a module whose `work` changes with the constant NEW. The truth is the ratio of the mean wall times of
plain Python processes, which take turns and have none of the plugin's code or settings. For work that is rare, the
gate's figure is that of `mean_latency`, and otherwise that of `latency`.
"""

import argparse
import json
import math
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from . import project
from .calls import commit, git, pytest_in

SPIN = "def spin(n):\n    return sum(range(10_000 * n))\n"
COUNTING = "import itertools\nCALLS = itertools.count(1)\n"
TORCH = "import torch\ntorch.set_num_threads(1)\n"
NUMPY = "import os\nos.environ['OMP_NUM_THREADS'] = '1'\nimport numpy as np\n"
CASES = {
    "allocation: new buffers": NUMPY + """
KEPT = [np.empty(400_000) for _ in range(8)]
def work():
    for each in [np.empty(400_000) for _ in range(8)] if NEW else KEPT:
        each.fill(1)""",
    "allocation: a 40 MB temporary": NUMPY + """
X, OUT = np.ones(5_000_000), np.ones(5_000_000)
def work():
    return (X * 2 if NEW else np.multiply(X, 2, out=OUT))[0]""",
    "allocation: torch out= dropped": TORCH + """
X, OUTS = torch.ones(512, 1024), [torch.ones(512, 1024) for _ in range(6)]
def work():
    return len([torch.add(X, 1) if NEW else torch.add(X, 1, out=each) for each in OUTS])""",
    "allocation: growing by concatenation": NUMPY + """
ROWS = [np.ones(4000) for _ in range(60)]
def work():
    table = ROWS[0]
    for each in ROWS[1:] if NEW else ():
        table = np.concatenate([table, each])
    return table if NEW else np.concatenate(ROWS)""",
    "allocation: malloc_trim in each call": """
import ctypes
LIBC = ctypes.CDLL(None)
def work():
    blocks = [bytearray(50_000) for _ in range(40)]
    del blocks[:-1]
    NEW and LIBC.malloc_trim(0)""",
    "collection: a full one in each call": SPIN + """
import gc
INDEX = [{"id": [i]} for i in range(400_000)]
def work():
    NEW and gc.collect()
    return spin(100)""",
    "collection: a lower threshold": """
import gc
gc.set_threshold(*((5, 2, 10_000) if NEW else (700, 10, 10_000)))
def work():
    return len([[i] for i in range(500)])""",
    "collection: the collector turned on": """
import gc
NEW or gc.disable()
def work():
    return len([{"id": [i]} for i in range(5000)])""",
    "threads: 16 of torch's": """
import torch
torch.set_num_threads(16 if NEW else 1)
X = torch.ones(300, 300)
def work():
    return X.exp()""",
    "threads: a pool for each call": SPIN + """
from concurrent.futures import ThreadPoolExecutor
def work():
    if not NEW:
        return spin(1)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(spin, 1).result()""",
    "threads: one that holds the GIL": SPIN + """
import threading
def poll():
    while True:
        spin(1)
NEW and threading.Thread(target=poll, daemon=True).start()
def work():
    return [spin(1) for _ in range(300)]""",
    "imports: a variable set before one": """
import os
NEW and os.environ.update(PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION="python")
from google.protobuf import struct_pb2
record = struct_pb2.Struct()
record.update({f"k{i}": i for i in range(200)})
DATA = record.SerializeToString()
def work():
    return len(struct_pb2.Struct.FromString(DATA).fields)""",
    "imports: a library patched": """
import json.scanner
if NEW:
    json._default_decoder.scan_once = json.scanner.py_make_scanner(json._default_decoder)
TEXT = json.dumps([{"a": i} for i in range(200)])
def work():
    return json.loads(TEXT)""",
    "imports: one that fails in each call": SPIN + """
def work():
    try:
        NEW and __import__("an_optional_accelerator")
    except ImportError:
        pass
    return spin(1)""",
    "imports: anomaly detection turned on": TORCH + """
torch.autograd.set_detect_anomaly(NEW)
W = torch.ones(16, 16, requires_grad=True)
def work():
    (W @ W).tanh().sum().backward()""",
    "rare: a flush in every 128th call": SPIN + COUNTING + """
def work():
    next(CALLS) % 128 or spin(400 if NEW else 10)
    return spin(1)""",
    "rare: a slow call in every 10": SPIN + COUNTING + """
def work():
    return spin(12 if NEW and next(CALLS) % 10 == 0 else 1)""",
    "rare: a cache that is cleared": SPIN + COUNTING + """
import functools
table = functools.cache(spin)
def work():
    NEW and next(CALLS) % 50 == 0 and table.cache_clear()
    return table(100) + spin(1)""",
    "late: slower after 150 calls": SPIN + COUNTING + """
def work():
    return spin(4 if next(CALLS) > 150 and NEW else 1)""",
    "short: 0.1 us": "SIZE = 40 if NEW else 10\ndef work():\n    return sum(range(SIZE))",
    "short: a numpy scalar": NUMPY + """
import math
ROOT = np.sqrt if NEW else math.sqrt
def work():
    return ROOT(2.0)""",
    "short: a torch view": TORCH + "X = torch.ones(4, 4)\ndef work():\n    return X.t().contiguous() if NEW else X.t()",
}  # fmt: skip
PLAIN_LOOP = """
import gc, time, timeit, app
timer = timeit.Timer(app.work, gc.enable if gc.isenabled() else "pass")  # It would turn the collector off.
calls, elapsed_s = 1, 0.0
for _ in range(2):
    end = time.perf_counter() + 0.3
    while time.perf_counter() < end:
        calls *= 2 if (elapsed_s := timer.timeit(calls)) < 0.2 else 1
print(timer.timeit(calls) / calls)
"""


def plain_s(folder):
    done = subprocess.run([sys.executable, "-Bc", PLAIN_LOOP], cwd=folder, capture_output=True, text=True, check=True)
    return float(done.stdout)


def trial(folder, name, repeats):
    """The true ratio, the gate's ratio, and whether the test failed."""
    shutil.rmtree(folder, ignore_errors=True)
    sources = {side: f"NEW = {side == 'new'}\n{CASES[name]}\n" for side in ("old", "new")}
    for side, source in sources.items():
        (folder / side).mkdir(parents=True)
        (folder / side / "app.py").write_text(source)
    truth = statistics.median(1 / plain_s(folder / "old") * plain_s(folder / "new") for _ in range(repeats))
    (repo := folder / "repo").mkdir()
    git(repo, "init")
    (repo / ".gitignore").write_text("__pycache__\n")
    (repo / "pytest.ini").write_text("[pytest]\n")
    commit(repo, {"app": sources["old"], "test_app": "import app\ndef test_app(nnperf):\n    nnperf(app.work)\n"})
    commit(repo, {"app": sources["new"]})
    pytest_in(repo, "--nnperf-against=HEAD~", f"--nnperf-report={folder / 'report.json'}")
    (test,) = json.loads((folder / "report.json").read_text())["tests"]
    ratios = {check["metric"]: check["ratio"] for check in test["checks"]}
    fails = {"latency", "mean_latency"} & set(project.checks_with(test, "fail"))
    return truth, ratios.get("mean_latency" if name.startswith("rare") else "latency") or math.nan, bool(fails)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", default="", help="only those whose name has this in it")
    parser.add_argument("--repeats", type=int, default=3)
    arguments, rows = parser.parse_args(), []
    print("| Edit | Plain processes | The gate | Verdict on time |\n|---|---|---|---|")
    for number, name in enumerate(CASES):
        if arguments.cases in name:
            rows.append(row := trial(arguments.folder.resolve() / str(number), name, arguments.repeats))
            print(f"| {name} | {row[0]:.2f} | {row[1]:.2f} | {'fails' if row[2] else 'passes'} |", flush=True)
    close, missed = sum(abs(x[1] / x[0] - 1) <= 0.15 for x in rows), sum(x[0] > 1.5 and not x[2] for x in rows)
    print(f"\n{close} of {len(rows)} are within 15% of the truth. {missed} of those over 1.5x passed.")


if __name__ == "__main__":
    main()
