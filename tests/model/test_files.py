"""Reading models: without their weights, and with a clear message for anything that is not a model."""

import contextlib
import gzip
import pickle
import random
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from pytest_nnperf import NnperfError, analyze, profile
from pytest_nnperf.subjects.onnx.model import load, write
from pytest_nnperf.subjects.onnx.model.inputs import resolve
from tests import models
from tests.models import make, node, rand

WIDTHS = (64, 512, 32)
CONTENT = models.mlp(WIDTHS).SerializeToString()


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "folder with spaces" / "model.onnx"
    path.parent.mkdir()
    onnx.save(models.mlp(WIDTHS), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def test_a_path_bytes_and_a_proto_give_the_same_counts(tmp_path, external):
    (tmp_path / "model.pb").write_bytes(CONTENT)
    proto = models.mlp(WIDTHS)
    results = [analyze(each) for each in (tmp_path / "model.pb", str(external), CONTENT, proto)]
    assert all(each.ops == results[0].ops and each.macs == models.mlp_macs(WIDTHS) for each in results)
    assert proto.SerializeToString() == CONTENT


def test_counting_does_not_load_weights(tmp_path):
    big = onnx.numpy_helper.from_array(np.zeros((2048, 2048), "f4"))
    nodes = [
        node("Constant", [], ["c"], value=big),
        node("MatMul", ["x", "c"], ["t"]),
        node("MatMul", ["t", "w"], ["y"]),
    ]
    onnx.save(make(nodes, {"x": [1, 2048]}, {"w": np.zeros((2048, 2048), "f4")}), tmp_path / "big.onnx")
    tracemalloc.start()
    result, (_, peak) = analyze(tmp_path / "big.onnx"), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result.weight_bytes == 32 << 20
    assert peak < 2 << 20


def test_a_model_over_2_gb_counts_without_its_data():
    model = make([node("MatMul", ["x", "w"], ["y"])], {"x": [1, 40000]})
    weight = model.graph.initializer.add(
        name="w", dims=[40000, 40000], data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL
    )
    weight.external_data.add(key="location", value="absent.bin")
    assert analyze(model).weight_bytes == 6_400_000_000


@pytest.mark.parametrize("external_data", [False, True])
def test_the_working_copy_computes_what_the_model_does(tmp_path, external_data):
    import onnxruntime as ort

    model = models.mlp(WIDTHS)
    weight = onnx.numpy_helper.to_array(model.graph.initializer[0])
    model.graph.initializer[0].CopyFrom(helper.make_tensor("w0", TensorProto.FLOAT, weight.shape, weight.ravel()))
    onnx.save(model, tmp_path / "model.onnx")
    write.write_copy(load.read_file(tmp_path / "model.onnx"), tmp_path / "copy.onnx", external_data=external_data)
    feeds = {"x": rand(4, 64)}
    copied = ort.InferenceSession(tmp_path / "copy.onnx", providers=["CPUExecutionProvider"]).run(None, feeds)
    np.testing.assert_allclose(copied[0], models.run(model, feeds)[0], atol=1e-5)
    assert (tmp_path / "copy.data").exists() == external_data


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "'weights.bin' is missing from .* Put it beside"),
        (b"1234", "truncated"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_faulty_external_data_still_counts_but_cannot_be_timed(external, content, message):
    data = external.with_name("weights.bin")
    data.unlink() if content is None else data.write_bytes(content)
    assert analyze(external).macs == models.mlp_macs(WIDTHS)
    with pytest.raises(NnperfError, match=message):
        profile(external, device="cpu")


def test_external_data_outside_the_models_folder_is_never_read(external):
    model = onnx.load(external, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights.bin"
    external.write_bytes(model.SerializeToString())
    with pytest.raises(NnperfError, match="outside the model's folder"):
        profile(external, device="cpu")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n", "Git LFS pointer.*git lfs pull"),
        (b"", "is empty"),
        (CONTENT[: len(CONTENT) // 2], "is truncated"),
        (CONTENT[:2], "truncated"),
        (CONTENT[:-6], "truncated"),
        (pickle.dumps({"state": 1}), "checkpoint"),
        (b"\x10" + bytes(7) + b'{"weight":{}}', "safetensors checkpoint"),
        (gzip.compress(CONTENT), "Unpack it"),
        (b"<!DOCTYPE html>", "web page"),
        (b'<?xml version="1.0"?>\n<net name="m" version="11"/>', "OpenVINO's own format"),
        (b"just some text\n", "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(NnperfError, match=f"model.onnx .*{message}"):
        analyze(tmp_path / "model.onnx")


def test_a_torch_checkpoint(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("data.pkl", "")
    with pytest.raises(NnperfError, match="PyTorch checkpoint.*export it to ONNX"):
        analyze(tmp_path / "model.pt")


def test_a_frameworks_model_without_the_framework_names_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(NnperfError, match="pip install tensorflow"):
        analyze(tmp_path)


def test_a_wrong_path_a_folder_and_a_wrong_object(external):
    with pytest.raises(NnperfError, match="was not found.*Did you mean 'model.onnx'"):
        analyze(external.with_name("modle.onnx"))
    with pytest.raises(NnperfError, match="is a folder. Pass the model file in it, '.*/model.onnx'.$"):
        analyze(external.parent)
    with pytest.raises(NnperfError, match="type dict is not a model"):
        analyze({})


@pytest.mark.parametrize("field", ["opset", "ir"])
def test_a_model_newer_than_the_runtime_counts_but_cannot_be_timed(field):
    model = models.mlp()
    model.opset_import[0].version, model.ir_version = (99, 10) if field == "opset" else (20, 99)
    assert analyze(model).macs == models.mlp_macs()
    with pytest.raises(NnperfError, match="is newer than onnxruntime .* Upgrade onnxruntime"):
        profile(model, device="cpu")


def test_a_model_that_fails_at_run_time_names_the_users_node():
    model = make(
        [node("Gather", ["table", "ids"], ["y"], "embed/lookup")], {"ids": np.array([0])}, {"table": rand(4, 2)}
    )
    with pytest.raises(NnperfError, match="failed at run time.*embed/lookup.*out of") as caught:
        profile(model, np.array([9]), device="cpu")
    assert len(str(caught.value)) < 500


def test_a_cycle_and_a_function_that_calls_itself_are_refused():
    with pytest.raises(NnperfError, match="depends on itself"):
        analyze(make([node("Relu", ["y"], ["t"]), node("Add", ["x", "t"], ["y"])], {"x": [1]}))
    call = node("Again", ["x"], ["y"], domain="local")
    function = helper.make_function("local", "Again", ["x"], ["y"], [call], [helper.make_opsetid("local", 1)])
    with pytest.raises(NnperfError, match="nested deeper than the limit"):
        analyze(make([call], {"x": [1]}, functions=[function]))


@pytest.mark.parametrize(
    "model", [models.mlp((4, 300, 4), source="net.py"), models.looping(), models.branching()], ids=["mlp", "loop", "if"]
)
def test_a_mutated_file_is_counted_or_refused_and_never_crashes(model):
    from pathlib import Path

    from pytest_nnperf.core.settings import Settings
    from pytest_nnperf.subjects.onnx.counting.count import count

    rng, original, counted = random.Random(0), model.SerializeToString(), 0
    for _ in range(600):
        content = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            content[rng.randrange(-150, min(len(content) - 150, 2500))] = rng.randrange(256)
        with contextlib.suppress(NnperfError):
            opened, _ = load.open_model(content, [None], Settings(), Path())
            count(opened, resolve(opened), "input", Path()).to_dict()
            counted += 1
    assert 0 < counted < 600


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "Qwen/Qwen2.5-0.5B", "gpt2"])
def test_a_model_id_gets_the_way_to_download_it(name):
    with pytest.raises(NnperfError, match=f"Hugging Face model id.*hf_hub_download\\('{name}'"):
        analyze(name)


def test_a_missing_file_is_not_taken_for_a_model_id():
    with pytest.raises(NnperfError, match="Check the path"):
        analyze("absent/model.onnx")
