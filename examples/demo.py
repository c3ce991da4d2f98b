"""Records a transformer, passes it with new weights, then widens one layer and shows the failure."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import networks
import onnx

TEST = """\
def test_encoder(nnperf):
    nnperf("encoder.onnx", dims={"batch": 2, "sequence": 64})
"""
STEPS = [
    ("Record the baseline", networks.transformer(), "--nnperf-update", 0),
    ("Retrain: new weights, same graph", networks.transformer(seed=1), "--nnperf", 0),
    ("Make one feed-forward layer twice as wide", networks.transformer(widths=(512, 1024)), "--nnperf", 1),
]


def main():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_encoder.py").write_text(TEST)
        for title, model, flag, expected in STEPS:
            print(f"\n# {title}\n$ pytest {flag}", flush=True)
            onnx.save(model, Path(folder, "encoder.onnx"))
            command = [sys.executable, "-m", "pytest", "-q", "-rN", flag]
            environment = {name: value for name, value in os.environ.items() if not name.startswith("GITHUB_")}
            code = subprocess.run(command, cwd=folder, env=environment | {"ORT_DISABLE_TELEMETRY": "1"}).returncode
            if code != expected:
                sys.exit(f"pytest exited with {code}, not {expected}.")
    print("\nThe last run failed, as it should have.")


if __name__ == "__main__":
    main()
