"""Twins, baseline sizes and kernel attribution on a set of real models.

    python -m benchmarks.real_models FOLDER

FOLDER has a subfolder for each model, holding model.onnx and inputs.npz.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

TEST = """
import pathlib, pytest
@pytest.mark.parametrize("folder", sorted(pathlib.Path({!r}).glob("*/")), ids=lambda folder: folder.name)
def test_model(nnperf, folder):
    nnperf(folder / "model.onnx", folder / "inputs.npz")
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "test_real.py").write_text(TEST.format(str(Path(sys.argv[1]).resolve())))
        for flag in ("--nnperf-update", "--nnperf"):
            command = [sys.executable, "-m", "pytest", flag, "--nnperf-report=report.json"]
            subprocess.run(command, cwd=scratch, stdout=subprocess.DEVNULL)
        print("| Model | Outcome | Baseline | Twin | Kernel time attributed |\n" + "|---" * 5 + "|")
        for test in json.loads(Path(scratch, "report.json").read_text())["tests"]:
            baseline = Path(scratch, test["against"])
            files = [path for path in baseline.parent.iterdir() if path.name.startswith(baseline.stem)]
            size = sum(path.stat().st_size for path in files)
            twin = "kept" if any(path.suffix == ".twin" for path in files) else "none"
            name, attributed = test["nodeid"].partition("[")[2][:-1], test["result"]["profile"]["attributed"]
            print(f"| {name} | {test['outcome']} | {size / 1e3:.0f} kB | {twin} | {attributed:.1%} |")
