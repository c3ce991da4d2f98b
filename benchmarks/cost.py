"""What a check costs, beside a plain process that opens the model with onnxruntime and runs it ten times.

    python -m benchmarks.cost [FOLDER] [--models resnet50,stack400,stack2500]

A check is a whole pytest process. It takes turns with the plain process, seven times if unchanged. Memory and
temporary files come from one more run, since sampling them disturbs the time. Memory is the peak of the sum over all
processes. The 2.5 GB model is only recorded and gated, once each. FOLDER keeps the models, 6 GB, for another run.
"""

import argparse
import compileall
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import onnx

from benchmarks import footprint, project, stacks, workloads

PLAIN = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 3
session = onnxruntime.InferenceSession(sys.argv[1], options, providers=["CPUExecutionProvider"])
feeds = {each.name: numpy.random.default_rng(0).random(each.shape, numpy.float32) for each in session.get_inputs()}
for _ in range(10):
    session.run(None, feeds)
"""
# The title and the writer of each model.
MODELS = {
    "resnet50": ("ResNet-50", lambda path, seed: onnx.save(workloads.resnet50(seed), path)),
    "stack1": ("1 MiB of MatMuls", partial(stacks.write, layers=4, width=256)),
    "stack400": ("400 MiB of MatMuls", partial(stacks.write, layers=25)),
    "stack2500": ("2.5 GB of MatMuls, as external data", partial(stacks.write, layers=150, external_data=True)),
}
GATED_ONLY = "stack2500"
# The flag and the weights' seed of each situation. Recording comes first, since the others need its baseline.
SITUATIONS = {"recording": ("--nnperf-update", 0), "unchanged": ("--nnperf", 0), "replaying": ("--nnperf", 1)}


def model_file(folder, name, seed):
    path = folder / f"{name}.{seed}.onnx"
    if not path.exists():
        _, write = MODELS[name]
        write(path, seed)
    return path


def seconds(command, folder):
    """The wall time of a command, and its exit status."""
    started = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=project.ENVIRONMENT, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started, done.returncode


def beside_plain(model, flag, checkout, repeats):
    """The cells of one row of the table."""
    project.write(checkout, model)
    plain, check = [sys.executable, "-c", PLAIN, model], [*project.PYTEST, flag]

    def start_afresh():
        if flag == "--nnperf-update":
            shutil.rmtree(checkout / "baselines", ignore_errors=True)

    plain_runs, check_runs = [], []
    for _ in range(repeats):
        start_afresh()
        plain_runs.append(seconds(plain, checkout))
        check_runs.append(seconds(check, checkout))
    start_afresh()
    plain_status, plain_peak = footprint.measure(plain, checkout, project.ENVIRONMENT)
    check_status, check_peak = footprint.measure(check, checkout, project.ENVIRONMENT)
    assert plain_status == 0, f"{model} does not run in plain onnxruntime"

    plain_s, check_s = (statistics.median(each for each, _ in runs) for runs in (plain_runs, check_runs))
    statuses = [status for _, status in check_runs] + [check_status]
    return [
        f"{plain_s:.2f} s, {plain_peak.pss_bytes / 2**20:.0f} MiB",
        f"{check_s / plain_s:.2f}x",
        f"{check_peak.pss_bytes / plain_peak.pss_bytes:.2f}x",
        f"{check_peak.rss_bytes / plain_peak.rss_bytes:.2f}x",
        f"{check_peak.temporary_bytes / model.stat().st_size:.2f}x",
        f"{statuses.count(0)} of {len(statuses)}",
    ]


def print_costs(folder, names, scratch, unchanged_repeats):
    print("| Model | Situation | Plain process | Time | Memory (Pss) | Memory (sum of RSS) |", end="")
    print(" TMPDIR, in models | Passed |\n" + "|---" * 8 + "|")
    for name in names:
        title, _ = MODELS[name]
        for situation, (flag, seed) in SITUATIONS.items():
            repeats = unchanged_repeats if situation == "unchanged" else 1
            cells = beside_plain(model_file(folder, name, seed), flag, scratch / name, repeats)
            print(f"| {title} | {situation} | {' | '.join(cells)} |", flush=True)


def print_verdicts(folder, name, scratch):
    title, _ = MODELS[name]
    print("\n| Model | Situation | Verdict | Time |\n" + "|---" * 4 + "|")
    for situation, (flag, seed) in SITUATIONS.items():
        project.write(scratch / name, model_file(folder, name, seed))
        started = time.perf_counter()
        test, output = project.run(scratch / name, flag)
        elapsed_s, passed = time.perf_counter() - started, test is not None and test["outcome"] == "passed"
        # A first recording lists every check as missing, which is no news.
        verdict = "recorded" if passed and situation == "recording" else project.describe(test)
        print(f"| {title} | {situation} | {verdict} | {elapsed_s:.1f} s |", flush=True)
        if not passed:
            print(output, file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, help="keeps the built models for another run")
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--repeats", type=int, default=7, help="of an unchanged model")
    arguments = parser.parse_args()
    names = arguments.models.split(",")
    if unknown := set(names) - set(MODELS):
        parser.error(f"unknown models {sorted(unknown)}; choose from {list(MODELS)}")
    compileall.compile_dir(Path(__file__).parents[1] / "pytest_nnperf", quiet=1)  # As pip does when it installs.
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        if compared := [name for name in names if name != GATED_ONLY]:
            print_costs(folder, compared, Path(scratch), arguments.repeats)
        if GATED_ONLY in names:
            print_verdicts(folder, GATED_ONLY, Path(scratch))


if __name__ == "__main__":
    main()
