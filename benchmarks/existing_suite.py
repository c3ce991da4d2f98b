"""The time and the verdicts of the gate on a pytest-benchmark suite, beside those of pytest-benchmark's two runs.

    python -m benchmarks.existing_suite CHECKOUT OLD NEW [--condition "two burners"] -- [PYTEST ARGUMENTS]

OLD must be an ancestor of NEW. Each is checked out in CHECKOUT in turn, so that both use its ignored build products,
and it is put back afterwards. pytest-benchmark's verdict is that the median rose by more than the tolerance. Between
two revisions of equal speed, each test that a tool calls slower is a false alarm.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from . import load


def git(checkout, *arguments):
    return subprocess.run(
        ["git", *arguments], cwd=checkout, check=True, stdout=subprocess.PIPE, text=True
    ).stdout.strip()


def timed_pytest(checkout, revision, arguments, flag, output):
    """Runs pytest at a revision. Returns its seconds, and the JSON file that `flag` has it write."""
    git(checkout, "checkout", "--quiet", "--detach", revision)
    command = [sys.executable, "-m", "pytest", *arguments, "--benchmark-only", f"{flag}={output}"]
    with output.with_suffix(".log").open("w") as log:
        started = time.perf_counter()
        subprocess.run(command, cwd=checkout, stdout=log, stderr=subprocess.STDOUT)
        seconds = time.perf_counter() - started
    if not (output.exists() and output.stat().st_size):
        sys.exit(f"pytest measured nothing. See {log.name}.")
    return seconds, json.loads(output.read_text())


def two_runs(checkout, revisions, arguments, folder):
    """pytest-benchmark's seconds, and for each test its new median over its old."""
    seconds, medians = 0.0, []
    for name, revision in zip(("old", "new"), revisions, strict=True):
        run_s, data = timed_pytest(
            checkout, revision, [*arguments, "-pno:nnperf"], "--benchmark-json", folder / f"{name}.json"
        )
        seconds += run_s
        medians.append({each["fullname"]: each["stats"]["median"] for each in data["benchmarks"]})
    old, new = medians
    return seconds, {test: new[test] / old[test] for test in new if test in old}


def gate(checkout, revisions, arguments, folder, tolerance):
    """The gate's seconds, and for each test its verdict and its ratio."""
    flags = ["--nnperf-benchmarks", f"--nnperf-against={revisions[0]}", f"--nnperf-tolerance=latency={tolerance}"]
    seconds, report = timed_pytest(
        checkout, revisions[1], [*arguments, *flags], "--nnperf-report", folder / "gate.json"
    )
    verdicts = {each["nodeid"]: ("error", None) for each in report["errors"]}
    for test in report["tests"]:
        latency = next((check for check in test["checks"] if check["metric"] == "latency"), {})
        verdict = "not compared" if not latency or latency["unmeasured"] else latency["verdict"]
        if test["outcome"] == "failed" and verdict not in ("fail", "not compared"):
            verdict = "another check failed"
        verdicts[test["nodeid"]] = verdict, latency.get("ratio")
    return seconds, verdicts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("old")
    parser.add_argument("new")
    parser.add_argument("--condition", choices=load.REPORTED, default="quiet", help="the load beside both tools")
    parser.add_argument("--tolerance", type=float, default=0.05)
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options, arguments = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    checkout, folder = options.checkout, Path(tempfile.mkdtemp(prefix="existing-suite-"))
    if git(checkout, "status", "--porcelain", "--untracked-files=no"):
        sys.exit(f"{checkout} has uncommitted changes. Commit or stash them.")
    revisions = [git(checkout, "rev-parse", f"{each}^{{commit}}") for each in (options.old, options.new)]
    if git(checkout, "merge-base", *revisions) != revisions[0]:
        sys.exit(f"{options.old} is not an ancestor of {options.new}. Give their merge base.")
    before = git(checkout, "branch", "--show-current") or git(checkout, "rev-parse", "HEAD")
    try:
        with load.under(options.condition, seconds=86_400):
            their_s, ratios = two_runs(checkout, revisions, arguments, folder)
            our_s, verdicts = gate(checkout, revisions, arguments, folder, options.tolerance)
    finally:
        git(checkout, "checkout", "--quiet", before)

    slower = {test for test, ratio in ratios.items() if ratio > 1 + options.tolerance}
    print("| Test | pytest-benchmark | The gate | Its verdict |\n|---|---|---|---|")
    for test in sorted({*ratios, *verdicts}):
        verdict, ratio = verdicts.get(test, ("absent", None))
        if test in slower or verdict != "pass":
            changes = (f"{each - 1:+.1%}" if each else "" for each in (ratios.get(test), ratio))
            print(f"| {test} | {' | '.join(changes)} | {verdict} |")
    counts = ", ".join(
        f"{count} {verdict}" for verdict, count in Counter(x for x, _ in verdicts.values()).most_common()
    )
    print(
        f"\npytest-benchmark, run twice: {their_s:.0f} s; {len(slower)} of {len(ratios)} over +{options.tolerance:.0%}"
    )
    print(f"The gate: {our_s:.0f} s, {our_s / their_s:.2f} of that; {counts}")
    print(f"The logs and the JSON files are in {folder}.")


if __name__ == "__main__":
    main()
