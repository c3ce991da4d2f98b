"""A user's project with one model test, run by a pytest that has this plugin and no other."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

WITH_ALL_PLUGINS = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTHONDONTWRITEBYTECODE": ""}
ENVIRONMENT = WITH_ALL_PLUGINS | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "pytest_nnperf.plugin", "--nnperf-device=cpu"]


def write(folder, *paths, **settings):
    """Writes the test, over any earlier one. `paths` are the model and, if it has them, its inputs."""
    arguments = [repr(str(path)) for path in paths] + [f"{name}={value!r}" for name, value in settings.items()]
    folder.mkdir(exist_ok=True)
    # Python would take cached bytecode for a test that was rewritten within a second, at the same length.
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)
    (folder / "pytest.ini").write_text("[pytest]\n")
    (folder / "test_model.py").write_text(f"def test_model(nnperf):\n    nnperf({', '.join(arguments)})\n")


def run(folder, flag):
    """Runs pytest. Returns the test's entry in the JSON report, or None if it has none, and what pytest printed."""
    report = folder / "report.json"
    report.unlink(missing_ok=True)
    command = [*PYTEST, flag, f"--nnperf-report={report}"]
    done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    tests = json.loads(report.read_text())["tests"] if report.exists() else []
    return (tests[0] if tests else None), done.stdout + done.stderr


def checks_with(test, verdict):
    """The metrics of the checks that gave this verdict."""
    return [check["metric"] for check in test["checks"] if check["verdict"] == verdict]


def describe(test):
    """The outcome, with every check that did not simply pass."""
    if test is None:
        return "error"
    groups = {verdict: checks_with(test, verdict) for verdict in ("fail", "missing", "inconclusive", "improved")}
    details = "; ".join(f"{verdict}: {', '.join(metrics)}" for verdict, metrics in groups.items() if metrics)
    return f"{test['outcome']} ({details})" if details else test["outcome"]
