"""The gate's verdicts on ordinary pull requests to real models, beside a truth that uses none of the plugin's code.

    python -m benchmarks.pull_requests FOLDER [--only minilm-int8,resnet-qdq] [--truth] [--no-gate]

The old side of each is recorded, and the new side is gated with the default tolerances. The gate is right if it fails
what is worse and passes the rest. A pull request is worse if any of these holds:

    median latency   grew by more than 5%
    mean latency     grew by more than 25%
    memory           the peak that opening and running adds to a process grew by more than 10% and 8 MiB
    start-up         opening plus the first run grew by more than 50% and 50 ms
    weights          the bytes of the tensors in the file grew by more than 1%
    finite           an output that was finite is not
    outputs          an output is no longer computed

A row with a figure within its own noise of a limit is marked "near the limit", and counts like any other.

The inputs are small: 64 tokens for MiniLM, 128x128 for ResNet-50, 112x112 for DINOv2-small, and five seconds of audio
for Whisper-tiny's encoder, whose table of positions is cut to match. FOLDER keeps the models, 2.6 GB, the truth in
truth.json, and what pytest printed in logs/. Building the models needs torch, onnxscript and transformers.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks import project, truth, variants
from benchmarks.cases import PULL_REQUESTS

COLUMNS = ["Model", "Pull request", "Median", "Mean", "Memory", "Start-up", "Weights", "Truth", "Gate", "Verdict"]


def load_truth(folder, names, redo):
    """Each pull request's rounds, measured unless the folder has them."""
    path = folder / "truth.json"
    known = json.loads(path.read_text()) if path.exists() else {}
    for name in names:
        known[name] = [] if redo else known.get(name, [])
        while truth.needs_more(known[name]):
            print(f"Measuring {name}", file=sys.stderr, flush=True)
            known[name] += truth.measure(folder, PULL_REQUESTS[name])
            path.write_text(json.dumps(known))
    return known


class Gate:
    """Records each distinct old side once, and gates every pull request in a copy of that project."""

    def __init__(self, folder, scratch):
        self.folder, self.scratch, self.recorded = folder, scratch, {}
        (folder / "logs").mkdir(exist_ok=True)

    def judge(self, name):
        """The test's entry in the report, or None after an error."""
        pull_request = PULL_REQUESTS[name]
        checkout = shutil.copytree(self._record(pull_request.old), self.scratch / name)
        test, output = self._run(checkout, pull_request.new, "--nnperf")
        (self.folder / "logs" / f"{name}.txt").write_text(output)
        return test

    def _record(self, side):
        if side not in self.recorded:
            checkout = self.scratch / f"recorded{len(self.recorded)}"
            test, output = self._run(checkout, side, "--nnperf-update")
            if test is None or test["outcome"] != "passed":
                print(f"{side.variant} was not recorded:\n{output}", file=sys.stderr)
            self.recorded[side] = checkout
        return self.recorded[side]

    def _run(self, checkout, side, flag):
        files = variants.model_file(self.folder, side.variant), variants.inputs_file(self.folder, side.variant)
        project.write(checkout, *files, **side.settings)
        return project.run(checkout, flag)


def score(test, is_worse):
    """Only a failed check counts as catching something: an error or a missing baseline is never right."""
    if test and test["outcome"] == "passed":
        return "wrong: missed" if is_worse else "right"
    if test and project.checks_with(test, "fail"):
        return "right" if is_worse else "wrong: false alarm"
    return "wrong: no verdict"


def truth_cells(rounds):
    median, mean, memory, startup, weights = (truth.figure(rounds, name) for name in truth.LIMITS)
    reasons, near = truth.reasons(rounds), truth.near_limits(rounds)
    conclusion = f"worse: {', '.join(reasons)}" if reasons else "no worse"
    return [
        f"{median.change:+.1%}",
        f"{mean.change:+.1%}",
        f"{memory.old / 2**20:.0f} to {memory.new / 2**20:.0f} MiB",
        f"{startup.old * 1e3:.0f} to {startup.new * 1e3:.0f} ms",
        f"{weights.change:+.1%}",
        f"{conclusion} (near the limit: {', '.join(near)})" if near else conclusion,
    ]


def print_table(names, known, gate):
    """With no gate, only the truth's columns are filled."""
    print(f"| {' | '.join(COLUMNS)} |\n" + "|---" * len(COLUMNS) + "|")
    scores = []
    for name in names:
        pull_request, gated = PULL_REQUESTS[name], ["-", "-"]
        if gate:
            test = gate.judge(name)
            scores.append(score(test, is_worse=bool(truth.reasons(known[name]))))
            gated = [project.describe(test), scores[-1]]
        cells = [pull_request.model, pull_request.title, *truth_cells(known[name]), *gated]
        print(f"| {' | '.join(cells)} |", flush=True)
    worse = sum(bool(truth.reasons(known[name])) for name in names)
    near = sum(bool(truth.near_limits(known[name])) for name in names)
    print(f"\n{len(names)} pull requests: {worse} worse, {len(names) - worse} no worse, {near} near a limit.")
    if gate:
        print(
            f"Right: {scores.count('right')} of {len(scores)}. False alarms: {scores.count('wrong: false alarm')}.",
            f"Missed: {scores.count('wrong: missed')}. No verdict: {scores.count('wrong: no verdict')}.",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default=",".join(PULL_REQUESTS), help="names from benchmarks/cases.py")
    parser.add_argument("--truth", action="store_true", help="measures the truth again")
    parser.add_argument("--no-gate", action="store_true", help="stops after the truth")
    arguments = parser.parse_args()
    folder, names = arguments.folder.resolve(), list(dict.fromkeys(arguments.only.split(",")))
    if unknown := set(names) - set(PULL_REQUESTS):
        parser.error(f"unknown pull requests {sorted(unknown)}; choose from {list(PULL_REQUESTS)}")
    folder.mkdir(parents=True, exist_ok=True)
    known = load_truth(folder, names, arguments.truth)
    with tempfile.TemporaryDirectory() as scratch:
        print_table(names, known, None if arguments.no_gate else Gate(folder, Path(scratch)))


if __name__ == "__main__":
    main()
