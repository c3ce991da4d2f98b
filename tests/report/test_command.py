import json
import os
import subprocess
import sys

import numpy as np
import pytest

from examples import networks
from tests import models

pytestmark = pytest.mark.quick


def test_help_loads_neither_onnx_nor_the_runtime():
    done = subprocess.run(
        [sys.executable, "-Ximporttime", "-m", "pytest_nnperf", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "profile" in done.stdout
    assert "onnx" not in done.stderr and "numpy" not in done.stderr


def test_profile_takes_dims_shapes_and_an_inputs_file(project, cli):
    project.save(models.mlp(batch="N"))
    np.savez(project.path / "inputs.npz", x=models.rand(5, 32))
    for given in (("--dim", "N=5"), ("--shape", "x=5,32"), ("--inputs", "inputs.npz")):
        code, out, _ = cli("profile", "model.onnx", *given, "--format", "json")
        assert (code, json.loads(out)["macs"], json.loads(out)["timing"]["device"]) == (
            0,
            models.mlp_macs(batch=5),
            "cpu",
        )


def test_the_output_files_suffix_picks_the_format(project, cli):
    assert cli(
        "profile", "model.onnx", "--no-timing", "--view", "op", "--output-name", "net/layer.0/Add:0", "-o", "ops.csv"
    )[:2] == (0, "")
    assert (project.path / "ops.csv").read_text().splitlines()[1].startswith("MatMul,1,16384,")


def test_diff_exits_with_one_for_a_regression(project, cli):
    project.save(models.mlp((32, 128, 16)), "wider.onnx")
    code, out, _ = cli("diff", "model.onnx", "wider.onnx")
    assert code == 1 and "wider.onnx regressed against model.onnx" in out and "32x64 -> 32x128" in out
    assert cli("diff", "wider.onnx", "model.onnx", "--view", "scope")[0] == 0
    assert cli("diff", "model.onnx", "wider.onnx", "--no-timing", "--tolerance", "flops=off")[1].count(" flops") == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.onnx"], "was not found"),
        (["model.onnx", "--dim", "N"], "not of the form batch=2"),
        (["model.onnx", "--shape", "x=1,-1"], "not of the form"),
        (["model.onnx", "--output-name", "z"], "has no output 'z'"),
        (["model.onnx", "--threads", "0"], "--threads"),
        (["model.onnx", "--no-timing", "-o", "model.onnx/out.txt"], "Could not write"),
    ],
)
def test_an_error_exits_with_two(project, cli, arguments, message):
    code, out, err = cli("profile", *arguments)
    assert (code, out) == (2, "") and message in err


def test_inspect_needs_no_sizes_and_prints_a_test_that_runs(project, cli):
    project.save(networks.transformer(), "my encoder.onnx")
    code, out, _ = cli("inspect", "my encoder.onnx")
    assert code == 0
    assert all(each in out for each in ("batch x sequence x 128", "ai.onnx 20", "396,544", "LayerNormalization"))
    project.test(out[out.index("def test_") :])
    project.run().assert_outcomes(passed=1)


def test_a_diff_takes_filters_and_its_csv_holds_raw_numbers(project, cli):
    project.save(models.mlp((32, 128, 16)), "wider.onnx")
    arguments = ("diff", "model.onnx", "wider.onnx", "--no-timing", "--format", "csv")
    code, out, _ = cli(*arguments, "--op-types", "MatMul", "--hide", "layer.0")
    assert code == 1 and "flops,24576,49152,1.0,0.01,fail" in out
    assert [line.split(",")[1] for line in out.splitlines() if line.startswith("changed")] == ["net/layer.1/MatMul"]
    assert "MACs,12288,24576,1.0" in cli(*arguments, "--view", "summary")[1]
    assert "No op matches" in cli("profile", "model.onnx", "--view", "op", "--op-types", "relu")[1]


def test_inspect_refuses_an_axis_that_the_model_lacks(project, cli):
    code, _, err = cli("inspect", "model.onnx", "--dim", "batch=2")
    assert code == 2 and "no dynamic axis 'batch'" in err


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="it needs a named pipe")
def test_output_goes_through_a_pipe_or_a_link_and_keeps_a_files_permissions(project, cli):
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDWR | os.O_NONBLOCK)
    target, link = project.path / "target.txt", project.path / "link.txt"
    target.touch(0o600)
    link.symlink_to(target)
    for name in ("pipe", link):
        assert cli("profile", "model.onnx", "--no-timing", "--output", name)[0] == 0
    assert (project.path / "pipe").is_fifo() and b"MatMul" in os.read(reader, 9999)
    assert link.is_symlink() and "MatMul" in target.read_text() and target.stat().st_mode & 0o777 == 0o600
    os.close(reader)
