"""A change of Python, the base image or a conda package is not compared with itself."""

import platform
import sys
from types import SimpleNamespace

import pytest

from pytest_nnperf.references.packages.toolchain import Toolchain
from tests.repos import ANSWER

WORKFLOW = ".github/workflows/ci.yml"
TODAY = {
    "Python": ["3.12.4"],
    "torch": ["2.3.0 (conda)"],
    "the base image": ["debian12", "bookworm"],
    "cuda": ["12.4.1"],
}
ON_GITHUB = {"GITHUB_WORKFLOW_REF": f"a/b/{WORKFLOW}@main", "GITHUB_JOB": "perf"}
JOBS = "on: push\njobs:\n  lint:\n    python-version: {}\n\n  perf:\n\n    python-version: {}\n"
CHANNEL = "https://conda.example/main"


@pytest.fixture
def conda(tmp_path, monkeypatch):
    (tmp_path / "conda-meta").mkdir()
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))


def lacking(path, old, new, other=None, environment=None):
    revisions = SimpleNamespace(
        edits_since=lambda commit: [path],
        text=lambda commit, path: old if commit else new,
        environment=environment or {},
    )
    return list(map(str, Toolchain(revisions, "old").changes(TODAY, other).lacking))


@pytest.mark.parametrize(
    ("path", "text", "name", "old", "new"),
    [
        (".python-version", "\n{}", "Python", "3.11", "3.12"),
        (".python-version", "\n{}", "Python", "3.12.3", "3.12.4"),
        (WORKFLOW, "with:\n  python-version: '{}' # not 3.12", "Python", "3.11", "3.12"),
        (WORKFLOW, "matrix:\n  python-version:\n    - '3.9'\n    - '{}'", "Python", "3.11", "3.12"),
        (".gitlab-ci.yml", "test:\n  image: python:{}", "Python", "3.11", "3.12"),
        ("Dockerfile", "\nFROM --platform=linux/amd64 python:{}-slim AS base", "Python", "3.11", "3.12"),
        ("Dockerfile", "\nARG PYTHON_VERSION={}\nFROM python:$PYTHON_VERSION", "Python", "3.11", "3.12"),
        ("Dockerfile", "\nFROM python:3.12-{}", "the base image", "alpine", "bookworm"),
        ("Dockerfile", "\nFROM {}", "the base image", "ubuntu:22.04", "debian:12"),
        ("Dockerfile.gpu", "\nFROM nvidia/cuda:{}-runtime", "cuda", "12.1.0", "12.4.1"),
        ("Dockerfile", "\nFROM pytorch/pytorch:{}-cuda12.4-runtime", "torch", "2.2.0", "2.3.0"),
        ("environment.yml", "dependencies:\n  - python={}", "Python", "3.11", "3.12"),
        ("environment.yml", "dependencies:\n  - pytorch::pytorch ={}=cpu_0", "torch", "2.2.0", "2.3.0"),
        ("ci/env.yaml", "dependencies:\n    - 'torch[a]=={}'", "torch", "2.2", "2.3"),
        ("pixi.lock", f"\n- conda: {CHANNEL}/noarch/pytorch-{{}}-cpu_0.conda", "torch", "2.2.0", "2.3.0"),
        ("pixi.lock", "\n- pypi: https://index.example/torch-{}-py3-none-any.whl", "torch", "2.2.0", "2.3.0"),
        ("conda-lock.yml", f"\n  url: {CHANNEL}/noarch/pytorch-{{}}-0.tar.bz2", "torch", "2.2.0", "2.3.0"),
    ],
)
def test_a_line_counts_only_if_today_matches_the_new_version(conda, path, text, name, old, new):
    before, after = text.format(old), text.format(new)
    assert lacking(path, before, after) == [f"{name} {old} -> {new} ({path}:2)"]
    assert not lacking(path, after, before)


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        (".python-version", "3.10", "3.11"),
        (".python-version", "3.12", "3.12.4"),
        (".python-version", "3.11", "3.1"),
        (".python-version", "", "3.12"),
        (WORKFLOW, "python-version: [3.11]", "python-version: [3.11, 3.12]"),
        (WORKFLOW, "python-version: [3.11, 3.12]", "python-version: [3.12, 3.13]"),
        (WORKFLOW, JOBS.format(3.11, 3.12), JOBS.format(3.12, 3.12)),
        (".github/workflows/docs.yml", "python-version: 3.11", "python-version: 3.12"),
        ("Dockerfile", "FROM python:3.12-slim", "FROM python:3.12-slim-bookworm"),
        ("Dockerfile", "FROM debian:bookworm", "FROM debian:12"),
        ("environment.yml", "dependencies:\n- unused=1", "dependencies:\n- unused=2"),
        ("pixi.lock", f"{CHANNEL}/zos-z/pytorch-2.2.0-0.conda", f"{CHANNEL}/zos-z/pytorch-2.3.0-0.conda"),
    ],
)
def test_a_harmless_edit_does_not_count(conda, path, old, new):
    assert not lacking(path, old, new, environment=ON_GITHUB)


def test_the_running_job_counts_whatever_another_has():
    lines = lacking(WORKFLOW, JOBS.format(3.12, 3.11), JOBS.format(3.12, 3.12), environment=ON_GITHUB)
    assert lines == [f"Python 3.11 -> 3.12 ({WORKFLOW}:8)"]


@pytest.mark.parametrize("name", ["default", "gpu"])
def test_only_the_running_environment_of_pixi_counts(conda, name):
    package = f"    - conda: {CHANNEL}/noarch/pytorch-{{}}-0.conda"
    text = f"version: 6\nenvironments:\n  default:\n{package}\n  gpu:\n{package}\npackages:"
    old, new = text.format("2.3.0", "2.2.0"), text.format("2.3.0", "2.3.0")
    assert bool(lacking("pixi.lock", old, new, environment={"PIXI_ENVIRONMENT_NAME": name})) == (name == "gpu")


def test_condas_files_count_only_in_a_conda_environment(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    assert not lacking("environment.yml", "dependencies:\n- python=3.11", "dependencies:\n- python=3.12")


@pytest.mark.parametrize(("python", "is_measured"), [("3.11", True), ("3.12", False)])
def test_baseline_python_must_have_the_old_version(python, is_measured):
    assert bool(lacking(".python-version", "3.11.9", "3.12.4", SimpleNamespace(python=python))) != is_measured


@pytest.mark.parametrize("is_call", [True, False])
def test_a_new_python_leaves_a_call_unmeasured_and_not_a_graph(repo, is_call):
    repo.of_work() if is_call else repo.of_a_graph()
    repo.write(".python-version", "3.0")
    base = repo.commit()
    repo.write(".python-version", platform.python_version())
    result = repo.check(f"--nnperf-against={base}")
    assert result.ret == is_call, result.text
    assert ("(.python-version:1). Name an interpreter" in result.words) == is_call


def test_baseline_python_measures_a_conda_package(repo, packages, conda):
    packages.install("somelib", "2.0", ANSWER.format(2), INSTALLER="conda")
    python, site = packages.environment("old")
    packages.install("somelib", "1.0", ANSWER.format(1), site=site, INSTALLER="conda")
    repo.write("lib.py", "from somelib import answer")
    repo.write("environment.yml", "dependencies:\n- somelib=1.0")
    base = repo.commit()
    repo.write("environment.yml", "dependencies:\n- somelib=2.0")
    result = repo.check(f"--nnperf-against={base}")
    assert result.ret == 1 and "not compared: somelib 1.0 -> 2.0 (environment.yml:2)" in result.words
    assert repo.check(f"--nnperf-against={base}", f"--nnperf-baseline-python={python}").verdicts["parity"] == "fail"
