"""How often the first sentence of a failure names a changed line, on 30 edits, under load.

    python -m benchmarks.blame FOLDER [--condition "two burners"] [--only NAME] [--cost]

With --cost, every verdict is reached before any is explained, and all the time after that counts as explaining.
Each edit has its own test in one project. 20 are in numpy or plain Python, and 10 of those are in calls under 50 us.
"""

import argparse
import re
import shutil
import time
from pathlib import Path

from pytest_nnperf.report import whole_run
from pytest_nnperf.report.headline import lead

from . import load
from .calls import commit, git, pytest_in

SMALL = """import copy, json, re, numpy
WORDS = [f"Word{at}" for at in range(100)]
KNOWN = set(WORDS)
VECTOR = numpy.ones(64)
REPEATS = 2
def check(value):
    return isinstance(value, str)
def work():
    table = {word: 1 for word in WORDS[:30]}
    is_known = "other" in KNOWN
    first = WORDS[:2]
    scaled = VECTOR * 2
    options = dict(table)
    text = str(len(first))
    for word in WORDS[:3]:
        check(word)
    for _ in range(REPEATS):
        "-".join(first)
    return is_known, scaled, options, text
"""
LARGE = """import json, re, time, numpy
MATRIX = numpy.ones((200, 200))
ROWS = numpy.arange(40_000) % 200
ITEMS = list(range(20_000))
SIZE = 5_000
def score(size):
    return sum(range(size))
def items():
    yield ITEMS[0]
def work():
    product = MATRIX * 2
    corner = product[:2, :2]
    is_there = 0 in ITEMS
    scores = [score(SIZE) for _ in range(2)]
    top = max(ITEMS[:100])
    total = 0
    for item in ITEMS[:1000]:
        total += item
    return float(corner.sum()), is_there, scores, top, total, list(items())
"""
TORCH = """import torch
from torch import nn
X = torch.ones(64, 256)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        width = 256
        self.up, self.down = nn.Linear(256, width), nn.Linear(width, 256)
    def forward(self, x):
        x = self.up(x)
        x = torch.relu(x)
        return self.down(x)
NET = Net().eval()
def prepare(x):
    return x + 1
@torch.no_grad()
def work():
    x = prepare(X)
    for _ in range(1):
        x = NET(x)
    best = x.argmax(1)
    return best
"""
EDITS = {
    "longer_comprehension": (SMALL, "WORDS[:30]", "WORDS[:100]"),
    "list_for_set": (SMALL, "in KNOWN", "in WORDS * 5"),
    "sorted_slice": (SMALL, "first = WORDS[:2]", "first = sorted(WORDS, key=str.lower)[:2]"),
    "small_outer_product": (SMALL, "VECTOR * 2", "VECTOR[:, None] * VECTOR"),
    "deep_copy": (SMALL, "dict(table)", "copy.deepcopy(table)"),
    "serialising": (SMALL, "str(len(first))", "json.dumps(table)"),
    "more_checks": (SMALL, "in WORDS[:3]:", "in WORDS[:90]:"),
    "slower_check": (SMALL, "isinstance(value, str)", "re.fullmatch('(?i)[a-z]+[0-9]+', value * 20)"),
    "small_constant": (SMALL, "REPEATS = 2", "REPEATS = 90"),
    "added_line": (SMALL, "    return is_known", "    numpy.unique(VECTOR)\n    return is_known"),
    "operator": (LARGE, "MATRIX * 2", "MATRIX @ MATRIX"),
    "power": (LARGE, "MATRIX * 2", "(MATRIX + 1) ** 2.5"),
    "subscript": (LARGE, "product[:2, :2]", "product[ROWS, ROWS]"),
    "membership": (LARGE, "0 in ITEMS", "-1 in ITEMS"),
    "callers_loop": (LARGE, "range(2)", "range(9)"),
    "callee": (LARGE, "sum(range(size))", "sum(list(map(abs, range(size))))"),
    "constant": (LARGE, "SIZE = 5_000", "SIZE = 20_000"),
    "loop_body": (LARGE, "total += item", "total += len(str(item).zfill(9))"),
    "generator": (LARGE, "yield ITEMS[0]", "yield min(ITEMS)"),
    "sleep": (LARGE, "    total = 0", "    time.sleep(0.001)\n    total = 0"),
    "wider": (TORCH, "width = 256", "width = 512"),
    "layer_twice": (TORCH, "x = self.up(x)", "x = self.up(self.up(x))"),
    "activation": (TORCH, "torch.relu(x)", "torch.erfinv(x.tanh() / 2)"),
    "more_steps": (TORCH, "range(1)", "range(3)"),
    "sort_for_argmax": (TORCH, "x.argmax(1)", "x.argsort(1)[:, -1]"),
    "rows_in_python": (TORCH, "x.argmax(1)", "torch.stack([row.argmax() for row in x])"),
    "through_a_list": (TORCH, "return x + 1", "return torch.tensor(x.tolist()) + 1"),
    "larger_batch": (TORCH, "prepare(X)", "prepare(X.repeat(3, 1))"),
    "added_product": (TORCH, "return self.down(x)", "return self.down(x @ x.T @ x)"),
    "added_norm": (TORCH, "    return best", "    torch.linalg.svdvals(x)\n    return best"),
}

VERDICTS_FIRST = """
import pathlib, time
from greenlet import getcurrent
from pytest_nnperf.gate import measuring
from pytest_nnperf.measure.scheduler import Scheduler
explaining, explain, choose = set(), measuring._with_both_profiles, Scheduler._next_company
def noting(*arguments):
    explaining.add(getcurrent())
    return explain(*arguments)
def undecided_first(scheduler):
    waiting, mark = scheduler._waiting, pathlib.Path("decided_at")
    undecided = [each for each in waiting if each.job not in explaining]
    if not (undecided or mark.exists()):
        mark.write_text(str(time.time()))
    scheduler._waiting = undecided or waiting
    try:
        return choose(scheduler)
    finally:
        scheduler._waiting = waiting
measuring._with_both_profiles, Scheduler._next_company = noting, undecided_first
"""


def prepared(folder, edits):
    """Records each test, and then makes its edit. Returns the place of each changed line."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "pytest.ini").write_text("[pytest]\npythonpath = .\n")
    (folder / "verdicts_first.py").write_text(VERDICTS_FIRST)
    (folder / ".gitignore").write_text("__pycache__\n.pytest_cache\nreport.json\ndecided_at\n")
    for name, (source, _, _) in edits.items():
        (folder / f"app_{name}.py").write_text(source)
        (folder / f"test_{name}.py").write_text(f"from app_{name} import work\ndef test_it(nnperf): nnperf(work)\n")
    git(folder, "init", "-q")
    pytest_in(folder, "--nnperf-update")
    commit(folder, {})
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)
    places = {}
    for name, (source, old, new) in edits.items():
        (folder / f"app_{name}.py").write_text(source.replace(old, new, 1))
        places[name] = f"app_{name}.py:{len(source[: source.index(old) + 1].splitlines())}"
    return places


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--condition", default="two burners", choices=load.REPORTED)
    parser.add_argument("--only", action="append", choices=EDITS, metavar="NAME", help="make only this edit")
    parser.add_argument("--cost", action="store_true")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve() / "blame"
    places = prepared(folder, {name: EDITS[name] for name in arguments.only or EDITS})
    with load.under(arguments.condition):
        started = time.time()
        pytest_in(folder, "--nnperf", "--nnperf-report=report.json", *["-p", "verdicts_first"] * arguments.cost)
    if arguments.cost:
        ended, decided = time.time(), float((folder / "decided_at").read_text())
        print(f"The verdicts took {decided - started:.1f} s, and explaining them {ended - decided:.1f} s more.\n")
    records, named = {each.nodeid: each for each in whole_run.read([folder / "report.json"]).records}, 0
    print("| Edit | Names the changed line first | First sentence |\n|---|---|---|")
    for name, place in places.items():
        record = records.get(f"test_{name}.py::test_it")
        sentence = lead(record.comparison) if record and record.failed else "did not fail"
        named += (is_named := re.findall(r"\w+\.py:\d+", sentence)[:1] == [place])
        print(f"| {name} | {is_named} | {sentence} |")
    print(f"\nThe changed line is named first in {named} of {len(places)}.")


if __name__ == "__main__":
    main()
