"""Whether a pull request is worse, by a measurement that uses none of the plugin's code.

Each round opens the two sides in fresh processes on one core, and they take turns. Times are CPU times, on one thread.
A figure's noise is the 95% interval of its rounds, of which there are up to 15 while the median is near its limit.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

import onnx
from onnx import numpy_helper

from benchmarks import truth_worker, variants

ROUNDS, MAX_ROUNDS = 5, 15
STUDENT_T = {5: 2.78, 10: 2.26, 15: 2.14}  # For a 95% interval, by the number of rounds.
TIMING_S = 0.4  # For each round.
CALLS_PER_TURN = 3


class Limit(NamedTuple):
    """A figure is worse when it has grown by more than both of these."""

    share: float
    amount: float = 0

    def above(self, old):
        return max(old * (1 + self.share), old + self.amount)


LIMITS = {
    "median": Limit(0.05),
    "mean": Limit(0.25),
    "memory": Limit(0.10, 8 << 20),
    "start-up": Limit(0.50, 0.050),
    "weights": Limit(0.01),
}


class Figure(NamedTuple):
    old: float
    new: float
    change: float
    is_worse: bool
    is_near_limit: bool


def needs_more(rounds):
    return not rounds or (len(rounds) < MAX_ROUNDS and "median" in near_limits(rounds))


def measure(folder, pull_request):
    """For each of five rounds, what the old and the new side gave. Plain data, fit for JSON."""
    sides = {"old": pull_request.old, "new": pull_request.new}
    weights = {key: _weight_bytes(onnx.load(variants.model_file(folder, sides[key].variant)).graph) for key in sides}
    rounds = []
    for index in range(ROUNDS):
        order = dict(reversed(sides.items())) if index % 2 else sides
        found = _round(folder, order, pull_request.calls)
        rounds.append({key: found[key] | {"weights": weights[key]} for key in sides})
    return rounds


def figure(rounds, name):
    # The median of rounds would hide the rare slow calls that the mean is there to show.
    centre = statistics.fmean if name == "mean" else statistics.median
    olds, news = ([each[side][name] for each in rounds] for side in ("old", "new"))
    pairs = list(zip(olds, news, strict=True))
    excesses = [new / LIMITS[name].above(old) - 1 for old, new in pairs]
    excess, noise = centre(excesses), STUDENT_T[len(rounds)] * statistics.stdev(excesses) / len(excesses) ** 0.5
    change = centre(new / old - 1 for old, new in pairs)
    return Figure(centre(olds), centre(news), change, is_worse=excess > 0, is_near_limit=abs(excess) < noise)


def reasons(rounds):
    """The ways in which the new side is worse. There are none if it is no worse."""
    found = [name for name in LIMITS if figure(rounds, name).is_worse]
    if any(each["old"]["finite"] and not each["new"]["finite"] for each in rounds):
        found.append("not finite")
    if any(set(each["old"]["outputs"]) - set(each["new"]["outputs"]) for each in rounds):
        found.append("an output is gone")
    return found


def near_limits(rounds):
    return [name for name in LIMITS if figure(rounds, name).is_near_limit]


def _round(folder, sides, calls):
    with contextlib.ExitStack() as stack:
        workers, opened = {}, {}
        for key, side in sides.items():
            workers[key] = stack.enter_context(_start(folder, side))
            opened[key] = _answer(workers[key])
        times, memory, end = {key: [] for key in sides}, {}, time.monotonic() + TIMING_S
        while time.monotonic() < end or len(times["old"]) < calls:
            for key, worker in workers.items():
                print(CALLS_PER_TURN, file=worker.stdin, flush=True)
                answer = _answer(worker)
                times[key] += answer["times_s"]
                memory[key] = answer["memory_bytes"]
    return {
        key: {
            "median": statistics.median(times[key]),
            "mean": statistics.fmean(times[key]),
            "memory": memory[key],
            "start-up": opened[key]["startup_s"],
            "finite": opened[key]["finite"],
            "outputs": opened[key]["outputs"],
        }
        for key in sides
    }


def _start(folder, side):
    files = variants.model_file(folder, side.variant), variants.inputs_file(folder, side.variant)
    command = [sys.executable, "-I", truth_worker.__file__, *files, json.dumps(side.settings)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # Or numpy's idle threads would add to the CPU time.
    worker = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    os.sched_setaffinity(worker.pid, {max(os.sched_getaffinity(0))})
    return worker


def _answer(worker):
    line = worker.stdout.readline()
    assert line, f"The worker stopped: {worker.args}"
    return json.loads(line)


def _weight_bytes(graph):
    """The bytes of every tensor in the file: initializers and constants, in subgraphs too."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    tensors = [*graph.initializer, *(each.t for each in attributes if each.HasField("t"))]
    inner = sum(_weight_bytes(each.g) for each in attributes if each.HasField("g"))
    return inner + sum(numpy_helper.to_array(tensor).nbytes for tensor in tensors)
