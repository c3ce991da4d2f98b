"""A made-up team opens pull requests at the same time, and merges them in each of git's ways. The clock is fake."""

import json
import os
import random
import subprocess

import pytest

from tests.repos import WORK

SEEDS = range(int(os.environ.get("NNPERF_HISTORIES", "1")))
KINDS = ("readme", "refactor", "rename", "laptop", "gain", "slowdown", "by trailer", "by baseline")
TEST = "import {0}\ndef test_{0}(nnperf):\n    nnperf({0}.work)\n"


def edit(repo, kind, module):
    source, (test,) = (repo.path / f"{module}.py").read_text(), repo.path.glob(f"test_{module}*.py")
    if kind == "readme":
        repo.write("README.md", source)
    elif kind == "refactor":
        repo.write(f"{module}.py", f"UNUSED = 1\n{source}")
    elif kind == "rename":
        test.rename(test.with_stem(f"{test.stem}_2"))
    elif kind != "laptop":
        factor = {"gain": 0.4, "slowdown": 2.5, "by trailer": 2.6, "by baseline": 2.7}[kind]
        repo.write(f"{module}.py", source.replace("size * ", f"size * {factor} * "))
    if kind in ("laptop", "by baseline"):
        repo.project.record(test.name, "--nnperf-machine=laptop")
    if kind == "laptop":
        (path,) = (repo.path / "baselines" / test.stem).glob("*.json")
        baseline = json.loads(path.read_text())
        baseline["environment"]["packages"]["numpy"] = "1.0"
        path.write_text(json.dumps(baseline))
    repo.commit(message=f"{kind}\n\nNnperf-Accept: ::test_{module}" if kind == "by trailer" else kind)


def bring_up_to_date(repo, name, way):
    """Leaves HEAD at what CI checks, and main would become. False if git finds a conflict."""
    repo.git("switch", "--quiet", "--detach", name if way == "rebase" else "main")
    who = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    command = ["rebase", "main"] if way == "rebase" else ["merge", "--no-ff", "--no-edit", name]
    if subprocess.run(["git", *who, *command], cwd=repo.path, capture_output=True).returncode:
        repo.git(command[0], "--abort")
        return False
    return True


@pytest.mark.parametrize("seed", SEEDS)
def test_a_pull_request_is_red_only_for_its_own_regression(repo, seed):
    draw, verdicts = random.Random(seed), []
    repo.of_work(test="")
    for module in ("encoder", "decoder"):
        repo.write(f"{module}.py", WORK.format(1))
        repo.write(f"test_{module}.py", TEST.format(module))
    repo.record()
    kinds = draw.sample(KINDS, len(KINDS))
    for together in (kinds[:4], kinds[4:]):
        for kind in together:
            repo.git("switch", "--quiet", "--create", kind.replace(" ", "-"), "main")
            edit(repo, kind, draw.choice(("encoder", "decoder")))
        for kind in together:
            if not bring_up_to_date(repo, kind.replace(" ", "-"), way := draw.choice(("merge", "squash", "rebase"))):
                continue
            result = repo.check("--nnperf-against=main", "--nnperf-machine=ci")
            accepts = any(each["accepted"] for each in result.tests)
            verdicts.append(kind)
            assert (result.ret, accepts) == (kind == "slowdown", kind.startswith("by ")), (
                f"{kind}, {way}\n{result.text}"
            )
            if way == "squash":
                messages = repo.git("log", "--format=%B", "main..HEAD")
                repo.git("reset", "--soft", "main")
                repo.commit(message=messages)
            if kind != "slowdown":
                repo.git("branch", "--force", "main")
    assert len(verdicts) >= 5
