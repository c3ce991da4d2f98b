from pathlib import Path

import pytest

from pytest_nnperf import analyze
from pytest_nnperf.subjects.onnx.model.provenance import portable_path
from tests import models
from tests.models import make, node, rand


def test_the_source_is_the_innermost_frame_outside_torch():
    op = analyze(models.mlp(source=str(Path.cwd() / "src" / "net.py"))).ops[3]
    assert (op.scope, op.source, op.stack[1].text) == ("net/layer.1", "src/net.py:11", "x = self.layer1(x)")


def test_the_legacy_exporters_doc_string_gives_the_source():
    trace = "/env/site-packages/torch/nn/modules/conv.py(543): forward\n/home/me/net.py(12): forward\n"
    assert analyze(make([node("Relu", ["x"], ["y"], "/a/b/Relu", trace)], {"x": [1]})).ops[0].source == "net.py:12"


def test_a_conv_with_a_folded_batch_norm_takes_its_scope_from_its_weight():
    conv = node("Conv", ["x", "block.conv.weight"], ["y"], "node_Conv_3")
    conv.metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'block', 'block.bn', 'batch_norm']")
    conv.metadata_props.add(key="pkg.onnxscript.rewriter.rule_name", value="FuseBatchNormIntoConv")
    assert (
        analyze(make([conv], {"x": [1, 1, 2, 2]}, {"block.conv.weight": rand(1, 1, 1, 1)})).ops[0].scope == "block.conv"
    )


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/project/src/net.py", "src/net.py"),
        ("/project/.venv/lib/python3.11/site-packages/transformers/bert.py", "transformers/bert.py"),
        ("C:\\Users\\me\\env\\Lib\\site-packages\\torch\\nn\\linear.py", "torch/nn/linear.py"),
        ("C:\\Users\\me\\net.py", "net.py"),
        ("/home/me/net.py", "net.py"),
    ],
)
def test_no_path_names_a_machine(path, expected):
    assert portable_path(path, Path("/project")) == expected
