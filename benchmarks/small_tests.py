"""What gating 20 tests of small torch modules costs, as a multiple of plain pytest on the same tests.

    python -m benchmarks.small_tests [--repeats 3] [--folder FOLDER]

All models are in one module, and all tests in one file. Each gated run takes turns with a plain run, in which the
fixture only counts. Both are whole pytest processes with this plugin and no other.
"""

import argparse
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from . import project

TESTS = 20
SHARED = "import torch\n\n\ndef activate(x):\n    return torch.relu(x)\n"
MODEL = """

class Model{number}(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(64, {width}), torch.nn.Linear({width}, 10)

    def forward(self, x):
        return self.last(activate(self.first(x)))  # {number}
"""
TEST = """

def test_model_{number}(nnperf):
    nnperf(models.Model{number}(), torch.randn(32, 64), runtime="torch")
"""
# Each edit is harmless, since a pass takes more rounds to show than a large slowdown.
EDITS = {
    "a comment": ("import torch\n", "import torch  # A comment.\n"),
    "an edit to one model": (
        "return self.last(activate(self.first(x)))  # 7\n",
        "y = self.last(activate(self.first(x)))\n        return y\n",
    ),
    "an edit to shared code": ("return torch.relu(x)", "y = torch.relu(x)\n    return y"),
}
TARGETS = {"recording": 5, "a comment": 2.5, "an edit to one model": 4, "an edit to shared code": 8}
ENVIRONMENT = {name: text for name, text in project.ENVIRONMENT.items() if name != "PYTHONDONTWRITEBYTECODE"}


def timed(folder, *flags):
    started = time.perf_counter()
    done = subprocess.run([*project.PYTEST, *flags], cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    return time.perf_counter() - started


def git(folder, *arguments):
    who = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.com"]
    subprocess.run(["git", *who, *arguments], cwd=folder, check=True, capture_output=True)


def run(folder, repeats):
    source = SHARED + "".join(MODEL.format(number=each, width=128 + 16 * each) for each in range(TESTS))
    tests = "import torch\n\nimport models\n" + "".join(TEST.format(number=each) for each in range(TESTS))
    for name, text in {"test_models.py": tests, "pytest.ini": "[pytest]\n", ".gitignore": "__pycache__\n"}.items():
        (folder / name).write_text(text)
    git(folder, "init")
    figures = {name: [] for name in TARGETS}
    for _ in range(repeats):
        (folder / "models.py").write_text(source)
        shutil.rmtree(folder / "baselines", ignore_errors=True)
        for name in TARGETS:
            (folder / "models.py").write_text(source.replace(*EDITS[name]) if name in EDITS else source)
            plain_s = timed(folder)
            gated_s = timed(folder, "--nnperf" if name in EDITS else "--nnperf-update")
            figures[name].append((gated_s / plain_s, gated_s, plain_s))
            if name not in EDITS:
                git(folder, "add", "--all")
                git(folder, "commit", "--allow-empty", "--message=Record")
    print("| Run | Multiple of plain pytest | Target | Seconds | Plain seconds |\n|---|---|---|---|---|")
    for name, rows in figures.items():
        ratio, gated_s, plain_s = map(statistics.median, zip(*rows, strict=True))
        print(f"| {name} | {ratio:.1f} | {TARGETS[name]} | {gated_s:.1f} | {plain_s:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (arguments.folder or Path(temporary)).mkdir(exist_ok=True)
        run(arguments.folder or Path(temporary), arguments.repeats)
