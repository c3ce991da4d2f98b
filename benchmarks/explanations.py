"""How well failures are explained, on the pull requests to real models, under load.

    python -m benchmarks.explanations FOLDER [--passes 3] [--conditions "two burners,bursts,memory hog"]

It takes those of benchmarks/cases.py that can fail by an edit of ops or of a setting, some of them backwards. Latency
gets a tolerance of 1%, so that small edits fail too: they are the ones that noise can hide. FOLDER is that of
benchmarks.pull_requests.
"""

import argparse
import itertools
import re
import tempfile
from pathlib import Path

from benchmarks import load, project, variants
from benchmarks.cases import PULL_REQUESTS

FORWARDS = {
    "resnet-silu": "Relu -> Sigmoid, Mul",
    "resnet-transposes": "Transpose",
    "resnet-large-head": "classifier",
    "resnet-unoptimised": None,
    "minilm-table": "table",
    "minilm-rare": "refine",
    "minilm-fp16": "float32 -> float16",
    "minilm-sdpa": "attention/self",
}
BACKWARDS = {
    "minilm-relu": "Relu -> ",
    "minilm-int8": "MatMulInteger -> MatMul",
    "minilm-opset": "LayerNormalization -> ",
    "resnet-qdq": "quantised Conv -> Conv",
}
"""What the first row must say. None is for a changed setting, which the first sentence must name."""
SETTINGS = {"tolerance": {"latency": "1%"}, "max_time": 15}


def run(folder, checkout, side, flag):
    files = variants.model_file(folder, side.variant), variants.inputs_file(folder, side.variant)
    project.write(checkout, *files, **side.settings, **SETTINGS)
    return project.run(checkout, flag)


def is_unedited(change):
    old, new = change["old"], change["new"]
    fields = ("op_type", "attributes", "dtype", "input_shapes", "output_shapes", "weight_bytes", "calls")
    return old and new and new["kind"] == "op" and all(old[field] == new[field] for field in fields)


def marks(test, output, expected):
    """Whether the first row is the edit, whether an unedited op is listed, and the lines that the failure takes."""
    failure = re.search(r"^_+ test_model _+\n(.*?)^=+ ", output, re.S | re.M)[1]
    lines = len(failure.splitlines())
    if expected is None:
        return "after a change of optimization" in " ".join(failure.split()), False, lines
    first = next(iter(test["op_diff"]), {"edit": ""})["edit"]
    return expected in first, any(map(is_unedited, test["op_diff"])), lines


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--conditions", default="two burners,bursts,memory hog", help=f"or {load.BESIDE!r}")
    arguments = parser.parse_args()
    folder, conditions = arguments.folder.resolve(), arguments.conditions.split(",")
    project.ENVIRONMENT["COLUMNS"] = "100"
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    print("| Pull request | Load | Failed | First row is the edit | Unedited op listed | Lines |\n" + "|---" * 6 + "|")
    failures, cases = [], list((FORWARDS | BACKWARDS).items())
    with tempfile.TemporaryDirectory() as scratch:
        for number, (place, (name, expected)) in itertools.product(range(arguments.passes), enumerate(cases)):
            sides = PULL_REQUESTS[name].old, PULL_REQUESTS[name].new
            old, new = sides if name in FORWARDS else reversed(sides)
            checkout, condition = Path(scratch, old.variant), conditions[(number + place) % len(conditions)]
            if not checkout.exists():
                run(folder, checkout, old, "--nnperf-update")
            with load.under(condition):
                test, output = run(folder, checkout, new, "--nnperf")
            (folder / "logs" / f"explained-{name}-{number}.txt").write_text(output)
            failed = project.checks_with(test, "fail")
            failures += [marks(test, output, expected)] if failed else []
            cells = [name, condition, ", ".join(failed), *(failures[-1] if failed else "---")]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    firsts, unedited, lines = zip(*failures, strict=True)
    print(f"\nOf {len(failures)} failures: the edit first in {sum(firsts)}, an unedited op in {sum(unedited)}.")
    print(f"The longest took {max(lines)} lines of 100 columns.")


if __name__ == "__main__":
    main()
