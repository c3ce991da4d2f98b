"""However a run ends, it leaves nothing behind, and its report does not read as a pass."""

import os
import signal
import subprocess
import sys
import time

import pytest

FIRST = "def test_a(nnperf): nnperf('model.onnx', baseline=False)\n"
LAST = "\ndef test_c(nnperf): nnperf('model.onnx', baseline=False)\n"


def heed_interrupts():
    """A shell's background job ignores SIGINT, and its children would inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.skipif(sys.platform == "win32", reason="it needs process groups")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL", "SIGINT"])
def test_a_signal_leaves_no_copy_of_the_weights(project, tmp_path, name):
    project.test("import onnx\ndef test_model(nnperf): nnperf(onnx.load('model.onnx'), runs=10**8)")
    command = [sys.executable, "-m", "pytest", "--nnperf-update"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, start_new_session=True, preexec_fn=heed_interrupts
    ) as run:
        wait_until(lambda: list(tmp_path.rglob("*.onnx")))
        os.killpg(run.pid, getattr(signal, name))
    wait_until(lambda: not list(tmp_path.glob("nnperf-*")))


@pytest.mark.parametrize(
    ("ending", "arguments"),
    [
        ("raise KeyboardInterrupt", []),
        ("pytest.exit('stop')", []),
        ("pytest.exit('stop', returncode=0)", []),
        ("assert False", ["-x"]),
        ("os._exit(1)", []),
        ("os._exit(1)", ["-n1"]),
        ("os._exit(1)", ["-n1", "--max-worker-restart=0"]),
    ],
)
def test_the_report_of_a_run_that_was_cut_short_is_not_a_pass(project, cli, ending, arguments):
    project.test(FIRST + LAST)
    project.run("--nnperf-report=report.json")
    assert cli("report", "report.json")[0] == 0
    project.test(f"import os\n{FIRST}def test_b(): {ending}{LAST}")
    project.run("--nnperf-report=report.json", *arguments, keep=["xdist"], in_subprocess=True)
    code, out, _ = cli("report", "report.json")
    assert code == 1 and ("did not finish" in out or "worker died" in out)
