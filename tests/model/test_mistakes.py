"""Inputs, files and settings that were once taken for something else, or passed over."""

import json
import ntpath
import os
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

from pytest_nnperf import NnperfError, NnperfWarning, analyze, profile
from pytest_nnperf.cli import commands
from pytest_nnperf.core.files import relative_to
from tests import models
from tests.models import graph, info, make, node, rand


def by_rate(name):
    branches = {
        f"{side}_branch": graph([node("MatMul", ["x", side], [f"{side}_y"])], outputs=[info(f"{side}_y")])
        for side in ("then", "else")
    }
    nodes = [node("Equal", [name, "rate"], ["is_so"]), node("If", ["is_so"], ["y"], **branches)]
    stored = {"rate": np.int64(8000), "then": rand(8, 32), "else": rand(8, 16)}
    return make(nodes, {"x": [1, 8], name: info(name, [], "i8")}, stored)


@pytest.mark.parametrize("name", ["sr", "mode", "max_len"])
def test_a_generated_setting_is_one_that_the_model_expects_and_is_named(name):
    result = analyze(by_rate(name))
    assert (
        result.macs == 8 * 32
        and f"The input {name!r} decides a branch or a shape, and was generated as 8000" in str(result.notes)
    )
    assert "decides a branch" not in str(analyze(by_rate(name), {name: np.int64(1)}).notes)


def test_a_switch_is_not_taken_for_a_mask_of_the_data():
    assert "The input 'use_mask' decides a branch" in str(analyze(by_rate("use_mask")).notes)


def test_a_generated_size_is_named_in_a_note_or_in_the_error(no_workers):
    words = r"The input 'size' decides a branch or a shape, and was generated as [1, 1]"
    inputs = {"x": [4, 4], "size": info("size", [2], "i8")}
    assert words in str(analyze(make([node("Tile", ["x", "size"], ["y"])], inputs)).notes)
    with pytest.raises(NnperfError, match=re.escape(words)):
        analyze(make([node("Reshape", ["x", "size"], ["y"])], inputs))


def test_generated_indices_stay_in_range_through_a_clamp(no_workers):
    nodes = [node("Cast", ["x"], ["i"], to=7), node("Max", ["i", "zero"], ["j"]), node("Gather", ["t", "j"], ["y"])]
    model = make(nodes, {"x": info("x", [16], "i2")}, {"zero": np.int64(0), "t": rand(10, 8)})
    assert profile(model, device="cpu", runs=1).outputs[0].shape == (16, 8)


def test_a_better_generated_setting_is_no_regression(project, monkeypatch):
    project.save(by_rate("sr"))
    with monkeypatch.context() as earlier:
        earlier.setattr("pytest_nnperf.subjects.onnx.model.generate.setting_for", lambda model, tensor: None)
        project.record()
    assert project.check().ret == 0


def test_a_list_that_may_be_a_shape_is_named():
    relu = [node("Relu", ["x"], ["y"])]
    assert "write (16000,)" in str(analyze(make(relu, {"x": ["n"]}), {"x": [16000]}).notes)
    with pytest.raises(NnperfError, match=r"takes batch x seq x 8.*write \(1, 4, 8\)"):
        analyze(make(relu, {"x": ["batch", "seq", 8]}), {"x": [1, 4, 8]})


def test_an_input_can_be_an_npy_file(project):
    np.save("x.npy", rand(4, 32))
    assert {analyze("model.onnx", each).macs for each in ("x.npy", {"x": "x.npy"}, [project.path / "x.npy"])} == {
        models.mlp_macs()
    }
    (project.path / "x.npy").write_text("no array")
    with pytest.raises(NnperfError, match="numpy.save"):
        analyze("model.onnx", "x.npy")


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("name", ["m.onnxtxt", "m.textproto", "m.json"])
def test_the_text_forms_that_onnx_saves_are_gated(project, cli, name):
    model = make([node("MatMul", ["x", "w"], ["y"])], {"x": [4, 8]}, {"w": rand(8, 8)}, [info("y", [4, 8])])
    onnx.save(model, name)
    project.test(f"def test_model(nnperf): assert nnperf({name!r}).macs == 256")
    project.record()
    assert cli("diff", name, name, "--no-timing")[0] == 0
    (project.path / name).write_bytes((project.path / name).read_bytes()[:-40])
    with pytest.raises(NnperfError, match="is text, and not an ONNX model"):
        analyze(name)


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("start", ["# A remark.\n<", '<producer_version: "1", ', '<metadata_props: ["a": "b"], '])
def test_onnx_text_may_start_in_any_way_that_onnx_reads(start):
    text = start + 'ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) { y = Relu(x) }'
    assert analyze(text.encode()).elementwise_flops == 2


def test_a_path_of_another_kind_is_not_taken_for_a_value(project):
    with pytest.raises(NnperfError, match="is the text 'input_0.pb'. Pass an array"):
        analyze("model.onnx", {"x": "input_0.pb"})


def test_our_own_files_are_called_what_they_are(project):
    project.record("--nnperf-report=report.json")
    (project.path / "config.json").write_text(json.dumps({"layers": 2}))
    files = {
        project.baseline: "a baseline, not",
        project.twin: "twin, not",
        "report.json": "a report",
        "config.json": "config",
    }
    for path, words in files.items():
        with pytest.raises(NnperfError, match=words):
            analyze(path)


@pytest.mark.parametrize(
    ("name", "section"),
    [
        ("tox.ini", "[nnperf]"),
        ("setup.cfg", "[tool:nnperf]"),
        ("pkg/pyproject.toml", "[tool.nnperf]"),
        ("tox.ini", "[nperf]"),
        ("pkg/pyproject.toml", "[tool.nnpref]"),
    ],
)
def test_settings_that_are_not_read_are_named(project, name, section):
    project.test("def test_other(nnperf): nnperf('model.onnx')", "pkg/test_other.py")
    assert "is not read" not in project.run().words
    (project.path / name).write_text(f"{section}\nthreads = 2\n")
    assert f"{section} in {name} is not read. Settings go in [tool.nnperf] of pyproject.toml." in project.run().words


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pkg/pyproject.toml", "[ tool.nnperf ]\nthreads = 2"),
        ("pkg/pyproject.toml", "[tool]\nnnperf.threads = 2"),
        ("pkg/pyproject.toml", "[tool]\nnnperf = { threads = 2 }"),
        ("nnperf.toml", "threads = 2"),
    ],
)
def test_settings_in_other_forms_that_are_not_read_are_named(project, name, text):
    project.test("def test_other(nnperf): nnperf('model.onnx')", "pkg/test_other.py")
    (project.path / name).write_text(text)
    assert f"in {name} is not read" in project.run().words


def test_settings_in_the_file_that_pytest_was_given_are_named(project):
    (project.path / "perf.ini").write_text("[pytest]\n[nnperf]\nthreads = 2\n")
    assert "[nnperf] in perf.ini is not read" in project.run("-c", "perf.ini").words


def test_a_setting_for_comparisons_is_named_where_nothing_is_compared(project, cli):
    with pytest.warns(NnperfWarning, match="ignores parity, which is for comparing"):
        analyze("model.onnx", parity={"cosine": 0.9})
    flags = "--no-timing", "--fail-on", "improved"
    assert "profile ignores fail_on" in cli("profile", "model.onnx", *flags)[2]
    assert "ignores" not in cli("diff", "model.onnx", "model.onnx", *flags)[2]


def test_inspect_refuses_inputs_that_its_test_would(project, cli):
    code, _, errors = cli("inspect", "model.onnx", "--shape", "image=3,4")
    assert code == 2 and "has no input 'image'" in errors


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it needs a full disk")
@pytest.mark.parametrize("model", ["model.onnx", "absent.onnx"])
def test_a_log_that_cannot_be_written_is_no_regression(project, model):
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "pytest_nnperf", "inspect", model]
        assert subprocess.run(command, stdout=full, stderr=full, check=False).returncode == 2


def test_settings_that_a_nearer_pyproject_hides_are_named(project, cli, monkeypatch):
    (project.path / "pkg").mkdir()
    (project.path / "pkg/pyproject.toml").write_text("[project]\nname = 'pkg'\n")
    monkeypatch.chdir("pkg")
    assert "[tool.nnperf] in ../pyproject.toml is not read" in cli("inspect", "../model.onnx")[2]


@pytest.mark.parametrize("setting", [{"against": "main"}, {"twin": "exact"}, {"baseline_dir": "b"}, {"machine": "m"}])
def test_the_library_names_a_setting_that_is_for_baselines(setting):
    with pytest.warns(NnperfWarning, match=f"ignores {next(iter(setting))}") as caught:
        assert analyze(models.mlp(), **setting).macs == models.mlp_macs()
    assert caught[0].filename == __file__


def test_provider_options_on_the_cpu_get_a_note(project):
    assert "provider_options had no effect" not in project.record().words
    assert "provider_options had no effect" in project.check("--nnperf-provider-options=use_tf32=0").words
    assert "had no effect" in profile(models.mlp(), device="cpu", provider_options={"use_tf32": False}).view()


def test_the_command_refuses_a_flag_that_is_not_for_its_model(project, cli):
    code, _, errors = cli("profile", "model.onnx", "--runtime", "torch")
    assert code == 2 and "takes a torch module" in errors


def test_an_axis_that_is_given_twice_gets_a_warning(project, cli):
    project.save(models.mlp(batch="N"))
    code, out, errors = cli("profile", "model.onnx", "--dim", "N=2", "--dim", "N=5", "--no-timing", "--format", "json")
    assert (code, json.loads(out)["macs"]) == (0, models.mlp_macs(batch=5)) and "gives N more than once" in errors


def test_an_unexpected_error_does_not_exit_as_a_regression_does(cli, monkeypatch):
    monkeypatch.setattr(commands, "devices", lambda arguments: 1 / 0)
    code, _, errors = cli("devices")
    assert code == 2 and "ZeroDivisionError" in errors


def test_a_path_on_another_drive_stays_whole(monkeypatch):
    monkeypatch.setattr(os.path, "relpath", ntpath.relpath)
    assert relative_to("D:/tests/test_a.py", "C:/project") == "D:/tests/test_a.py"


def test_github_gets_no_more_annotations_than_it_shows(project, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    project.test(
        "@pytest.mark.flops_budget(1)\n@pytest.mark.parametrize('n', range(12))\n"
        "def test_model(nnperf, n): nnperf('model.onnx')"
    )
    commands = [line for line in project.run().stdout.lines if line.startswith("::error")]
    assert len(commands) == 10 and "3 more models failed" in commands[-1]


def test_inspect_says_so_if_it_finds_no_sizes_that_work(project, cli):
    for sizes, is_told in (((32, 7), True), ((32, 32), False)):
        stored = {"a": models.rand(sizes[0], 2), "b": models.rand(sizes[1], 2)}
        nodes = [models.node("Concat", ["x", name], [f"y{name}"], axis=1) for name in stored]
        project.save(models.make(nodes, {"x": ["n", 2]}, stored, ["ya", "yb"]))
        assert ("No sizes were found" in cli("inspect", "model.onnx")[1]) == is_told
