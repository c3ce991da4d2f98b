"""The tutorial, followed step by step in an empty folder, with real processes and the real clock."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests import needs
from tests.conftest import ONLY_OUR_PLUGIN

ROOT = Path(__file__).parents[2]
TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", TUTORIAL, re.S)
FOR_ANY_LOAD = "--nnperf-device=cpu --nnperf-max-time=1s --nnperf-tolerance=latency=100%,mean_latency=off"
"""Its slow call takes about ten times as long, which two rounds decide. Noise cannot fail the other steps."""
IDENTITY = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in (("NAME", "Test"), ("EMAIL", "test@example.com"))
}
FIXED_TEXT = re.compile(r"^(recorded .*|.* since main|passed .*?FLOPs|  [+~]  \w+ \(.*?\)| {7}\w.*)", re.M)
"""The parts of the shown output that hold no time."""


def apply(path, diff):
    old, new = ("".join(re.findall(f"^{sign}(.*\n)", diff, re.M)) for sign in ("-", r"\+"))
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.slow
def test_each_step_does_what_the_tutorial_says(tmp_path):
    needs.release("onnx", "1.18", "its text form has no names for nodes")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | ONLY_OUR_PLUGIN | IDENTITY | {"PATH": path}
    exit_codes = []
    for language, block in BLOCKS:
        file = tmp_path / block.partition("\n")[0].removeprefix("# ")
        if language == "diff":
            apply(file, block)
        elif language != "console":
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(block)
        for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
            command += f" {FOR_ANY_LOAD}" * command.startswith("pytest")
            done = subprocess.run(command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert done.returncode == (" regressed against" in shown), done.stdout + done.stderr
            assert [each for each in FIXED_TEXT.findall(shown) if each.strip() not in done.stdout] == [], done.stdout
            exit_codes.append(done.returncode)
    assert sum(exit_codes) == 2


def test_its_workflow_is_a_part_of_the_example_whose_commands_we_run():
    (workflow,) = (yaml.safe_load(block) for language, block in BLOCKS if language == "yaml")
    example = (ROOT / "examples" / "ci" / "github.yml").read_text()
    steps = workflow["jobs"]["nnperf"]["steps"]
    words = [word for step in steps for word in step.get("run", step.get("uses")).split()]
    assert [word for word in words if word not in example] == []


def test_the_readme_and_the_tutorial_are_under_two_thousand_words():
    assert len(((ROOT / "README.md").read_text("utf-8") + TUTORIAL).split()) < 2000
