"""A user's git repository, for the tests of calls and of history."""

import subprocess
import textwrap

from tests import models

ANSWER = "def answer():\n    return {}\n"
BY_VALUE = "runs = 2\nparity = { atol = 0 }\ntolerance = { latency = 'off', peak_rss_bytes = 'off', finite = 'off' }"
"""Comparing values shows what code each side ran, with two workers and no timing."""
TWO_ROUNDS = "max_time = 0.1\nruns = 4"
"""For a slowdown of ten times or more. It fails after two rounds, which are taken however little time is left.

`runs` fixes the length of the profiles, which would otherwise be cut short too.
"""
FAKE_CLOCK = """
import sys
from pytest_nnperf.core import clocks

spent_s = [0.0]
if sys.argv[2:3] == ["worker"]:
    clocks.has_fine_cpu_clock()
    clocks.wall_s = clocks.thread_cpu_s = clocks.process_cpu_s = lambda: spent_s[0]

def spend(milliseconds):
    spent_s[0] += milliseconds / 1000
"""
"""A module for a project. In a side's session, time passes only where the code calls `spend`."""
WORK = "from fake_clock import spend\ndef work(size=1):\n    spend(size * {})\n"
TEST_OF_WORK = "import lib\ndef test_model(nnperf):\n    nnperf(lib.work)\n"
TEST_OF_ANSWER = """
from lib import answer
def test_model(nnperf):
    nnperf(answer)
"""


class Repo:
    """It has a test of a call, until `of_a_graph` puts a model in its place."""

    def __init__(self, project):
        self.project, self.path = project, project.path
        (self.path / "model.onnx").unlink()
        self.git("init", "--quiet", "--initial-branch=main")
        self.write(".gitignore", "__pycache__/\n.pytest_cache/\nreport.json\nstdout\nstderr\nrunpytest-*\n")
        self.write("lib.py", ANSWER.format(1))
        project.test(TEST_OF_ANSWER)
        project.configure(BY_VALUE)

    def of_a_graph(self):
        self.project.save(models.mlp())
        self.project.test("def test_model(nnperf):\n    nnperf('model.onnx')")
        self.project.configure("")
        return self

    def of_work(self, source=None, test=TEST_OF_WORK):
        """Puts a call that is timed on a fake clock in the place of the first."""
        self.write("fake_clock.py", FAKE_CLOCK)
        self.write("lib.py", source or WORK.format(1))
        self.project.test(test)
        self.project.configure("")
        return self

    def git(self, *arguments, folder="."):
        who = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "protocol.file.allow=always"]
        done = subprocess.run(["git", *who, *arguments], cwd=self.path / folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(textwrap.dedent(text))

    def commit(self, folder=".", message="A change"):
        self.git("add", "--all", folder=folder)
        self.git("commit", "--quiet", "--allow-empty", f"--message={message}", folder=folder)
        return self.git("rev-parse", "HEAD", folder=folder)

    def record(self, *arguments, **options):
        self.project.record(*arguments, **options)
        return self.commit()

    def record_or_copy(self):
        self.project.record_or_copy()
        return self.commit()

    def check(self, *arguments, **options):
        return self.project.check(*arguments, **options)
