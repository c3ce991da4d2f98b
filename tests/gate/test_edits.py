"""What a failure says of the ops to blame."""

import itertools
import re
from dataclasses import replace

import numpy as np
import onnx
import pytest

from pytest_nnperf import analyze, compare
from pytest_nnperf.core.checks import Check
from pytest_nnperf.gate.diff.changes import op_diff
from pytest_nnperf.gate.diff.likeness import DEFAULTS
from pytest_nnperf.report.verdict import lead
from tests import models
from tests.conftest import per_session
from tests.models import MICROSOFT, make, node, rand


def blocks(count, *steps):
    """Each block has a MatMul, and then the nodes that `steps` make from its scope, its input and its output."""
    nodes, stored, x = [], {"half": np.float32(0.5), "scale": np.float32(0.1), "shape": np.array([4, 16])}, "x"
    for index in range(count):
        scope = f"net/block.{index}"
        stored |= {f"w{index}": rand(16, 16, seed=index), f"q{index}": rand(16, 16, dtype="i1")}
        for at, step in enumerate(steps):
            nodes += step(scope, x, x := f"t{index}.{at}")
    used = {name for each in nodes for name in each.input}
    return make(nodes, {"x": [4, 16]}, {name: stored[name] for name in stored if name in used}, [x])


def dense(scope, x, y):
    return [node("MatMul", [x, f"w{scope.partition('.')[2]}"], [y], f"{scope}/dense/MatMul")]


def int8_dense(scope, x, y):
    return [
        node("DynamicQuantizeLinear", [x], [f"{y}q", f"{y}s", f"{y}z"], f"q{y}"),
        node("MatMulInteger", [f"{y}q", f"q{scope.partition('.')[2]}", f"{y}z"], [f"{y}i"], f"{scope}/dense/int8"),
        node("Cast", [f"{y}i"], [f"{y}f"], f"c{y}", to=1),
        node("Mul", [f"{y}f", f"{y}s"], [y], f"m{y}"),
    ]


def relu(scope, x, y):
    return [node("Relu", [x], [y], f"{scope}/activation/Relu")]


def silu(scope, x, y):
    steps = (("Sigmoid", [x], f"{y}s"), ("Mul", [x, f"{y}s"], y))
    return [node(kind, inputs, [output], f"{scope}/activation/{kind}") for kind, inputs, output in steps]


def titles(found):
    return list(dict.fromkeys(change.edit for change in found.op_diff if not change.is_minor))


def counted(old, new):
    return compare(old, new, timing=False)


def test_a_repeated_edit_is_told_once_and_every_op_is_kept():
    found = counted(blocks(22, dense, relu), blocks(22, dense, silu))
    assert (titles(found), len(found.op_diff)) == (["22x Relu -> Sigmoid, Mul in net/block.*/activation"], 66)
    assert found.view(width=120).count("Relu") == 2 and found.view(top=99).count("activation/Relu") == 22


def test_a_quantised_op_belongs_with_the_one_it_replaces():
    found = counted(blocks(5, dense, relu), blocks(5, int8_dense, relu))
    assert titles(found) == ["5x MatMul -> MatMulInteger in net/block.*/dense"]
    assert all(change.delta("flops") == 0 for change in found.op_diff)


def test_a_lost_fusion_leads_with_the_fused_op():
    def fused(scope, x, y):
        return [node("MultiHeadAttention", [x, x, x], [y], f"Attention_{y}", domain=MICROSOFT, num_heads=1)]

    def apart(scope, x, y):
        steps = [("Transpose", [x], {"perm": [0, 2, 1]}), ("MatMul", [x, f"{y}0"], {}), ("Softmax", [f"{y}1"], {})]
        nodes = [
            node(kind, ins, [f"{y}{at}"], f"{scope}/self/{at}", **more) for at, (kind, ins, more) in enumerate(steps)
        ]
        return [*nodes, node("MatMul", [f"{y}2", x], [y], f"{scope}/self/mix")]

    old, new = (blocks(6, dense, attention) for attention in (fused, apart))
    for model in (old, new):
        model.graph.input[0].CopyFrom(models.info("x", [1, 4, 16]))
    assert titles(counted(old, new)) == ["6x MultiHeadAttention -> Transpose, MatMul, Softmax in net/block.*/self"]


def test_another_exporters_spelling_shows_nothing():
    def legacy(scope, x, y):
        shape = [node("Shape", [x], [f"{y}n"], f"{scope}/Shape"), node("Identity", [f"{y}n"], [f"{y}m"])]
        return [*shape, node("Reshape", [x, f"{y}m"], [y], f"{scope}/Reshape")]

    def dynamo(scope, x, y):
        return [node("Reshape", [x, "shape"], [y], f"node_view_{y}", allowzero=1)]

    found = counted(blocks(4, dense, legacy), blocks(4, dense, dynamo))
    assert titles(found) == [] and "12 ops changed only in constants, shape arithmetic or spelling" in found.view()


@pytest.fixture
def slower(project, clock):
    """Gates SiLU in place of ReLU, which is 30% slower. `noise` adds microseconds to a MatMul of the new side."""

    def is_new(spec):
        return b"Sigmoid" in onnx.load(spec.model, load_external_data=False).SerializeToString()

    def gate(noise, sigmoid_us):
        project.configure("optimization = 'none'")
        project.save(blocks(10, dense, relu))
        clock.seconds = lambda spec: 13e-3 if is_new(spec) else 10e-3
        project.record()
        project.save(blocks(10, dense, silu))
        numbers = itertools.count()
        side = per_session(lambda spec: (is_new(spec), next(numbers)))

        def kernel_us(spec, op_type):
            new, session = side(spec)
            return {"MatMul": 1000 + new * noise(session), "Sigmoid": sigmoid_us}.get(op_type, 0)

        clock.kernel_us = kernel_us
        return project.check()

    return gate


def listed_types(result):
    return {change["op_type"] for change in result.tests[0]["op_diff"]}


def test_once_the_edit_explains_the_change_no_other_op_is_blamed(slower):
    result = slower(lambda session: 400, sigmoid_us=270)
    assert "MatMul" not in listed_types(result) and "That explains 90% of the change in time." in result.words


def test_one_sessions_luck_is_not_blamed(slower):
    assert "MatMul" not in listed_types(slower(lambda session: 400 * (session < 2), sigmoid_us=30))


def test_an_unedited_op_whose_change_repeats_is_blamed(slower):
    assert "mostly from 10x MatMul in net/block.*/dense" in slower(lambda session: 270, sigmoid_us=30).words


def test_many_small_additions_outrank_one_larger_op(project, clock):
    def gather(scope, x, y):
        return [node("Gather", [x, "rows"], [y], f"{scope}/Gather")]

    new = blocks(60, gather)
    new.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(4), "rows"))
    new.graph.node.append(node("Erf", [new.graph.output[0].name], ["y"], "last"))
    new.graph.output[0].name = "y"
    clock.kernel_us = lambda spec, op_type: {"Gather": 200, "Erf": 3000}.get(op_type, 1)
    found = compare(make([node("Identity", ["x"], ["y"])], {"x": [4, 16]}), new, device="cpu", optimization="none")
    assert [re.search("Gather|Erf", title)[0] for title in titles(found)[:2]] == ["Gather", "Erf"]


def test_a_failure_with_one_kind_of_edit_takes_at_most_25_lines(project):
    project.save(models.mlp(source="net.py"))
    project.record()
    project.save(models.mlp((32, 4096, 16), source="net.py"))
    failure = re.search(r"_ test_model _+\n(.*?)\n=+ nnperf", project.check().text, re.S)[1]
    assert len(failure.splitlines()) <= 25


def test_a_busy_machine_is_named_and_tables_keep_the_undisturbed_time(project, clock):
    project.record_or_copy()
    project.configure("optimization = 'none'")
    clock.seconds = lambda spec: 2e-3 if spec.optimization == "none" else 1e-3
    clock.waiting = lambda spec: 14e-3
    result = project.check("--nnperf-report=page.html")
    assert "latency 1.00 ms 2.00 ms +100.0%" in result.words and "after a change of optimization" in result.words
    assert "The machine was busy: the median wall time was 16.0 ms." in result.words
    assert next(each for each in result.tests[0]["checks"] if each["metric"] == "latency")["current"] == 16e-3
    assert "old: 1.00 ms" in (project.path / "page.html").read_text()


@pytest.mark.parametrize(("width", "asks"), [(63, False), (48, True)])
def test_only_a_real_gain_asks_for_an_update(project, width, asks):
    project.record_or_copy()
    project.save(models.mlp((32, width, 16)))
    result = project.check()
    assert (result.verdicts["flops"], "lock it in" in result.words) == ("improved", asks)


def forest(trees, depth):
    at = list(itertools.product(range(trees), range(2 ** (depth + 1) - 1)))
    leaves = [each for each in at if each[1] >= 2**depth - 1]
    ensemble = node(
        "TreeEnsembleRegressor", ["x"], ["y"], "forest", domain="ai.onnx.ml", n_targets=1,
        nodes_treeids=[tree for tree, _ in at], nodes_nodeids=[n for _, n in at], nodes_featureids=[0] * len(at),
        nodes_modes=["LEAF" if each in leaves else "BRANCH_LEQ" for each in at], nodes_values=[0.5] * len(at),
        nodes_truenodeids=[2 * n + 1 for _, n in at], nodes_falsenodeids=[2 * n + 2 for _, n in at],
        target_treeids=[tree for tree, _ in leaves], target_nodeids=[n for _, n in leaves],
        target_ids=[0] * len(leaves), target_weights=[1.0] * len(leaves),
    )  # fmt: skip
    return make([ensemble], {"x": [4, 2]})


def test_a_tree_ensemble_is_told_in_trees_nodes_and_depth(project):
    assert analyze(forest(5, 3)).trees == (5, 75, 3)
    project.save(forest(5, 3))
    assert "test_model: 5 trees, 75 nodes, depth 3," in project.record().text
    project.save(forest(9, 4))
    result = project.check()
    assert "5 trees, 75 nodes, depth 3 -> 9 trees, 279 nodes, depth 4" in result.words and "=#" not in result.words


SOURCE = "def forward(self, x):\n    x = self.convolution(x)\n    x = self.normalization(x)\n"


@pytest.mark.parametrize(("source", "line"), [(SOURCE, 2), ("# Edited since.\n" + SOURCE, 3), (None, 3)])
def test_a_conv_with_a_folded_norm_has_its_own_line_or_says_that_it_shares_one(tmp_path, source, line):
    if source:
        (tmp_path / "net.py").write_text(source)
    conv = node("Conv", ["x", "block.convolution.weight"], ["y"], "node_Conv_1")
    metadata = {
        "pkg.onnxscript.rewriter.rule_name": "FuseBatchNormIntoConv",
        "pkg.torch.onnx.name_scopes": "['', 'block', 'block.normalization', 'batch_norm']",
        "pkg.torch.onnx.stack_trace": f'File "{tmp_path}/net.py", line 3, in forward\n    x = self.normalization(x)',
    }
    for key, value in metadata.items():
        conv.metadata_props.add(key=key, value=value)
    result = analyze(make([conv], {"x": [1, 2, 4, 4]}, {"block.convolution.weight": rand(2, 2, 1, 1)}))
    assert result.ops[0].source.endswith(f"net.py:{line}")
    assert ("stands for both" in result.view("code", width=200)) == (line == 3)


def convs(stride=1, pool=False):
    nodes = [node("Conv", ["x", "stem"], ["a"], "stem", strides=[stride] * 2), node("Relu", ["a"], ["b"], "act")]
    nodes += [node("MaxPool", ["b"], ["c"], "pool", kernel_shape=[2, 2], strides=[2, 2])] if pool else []
    nodes += [node("Conv", ["c" if pool else "b", "w"], ["y"], "body")]
    return make(nodes, {"x": [1, 1, 16, 16]}, {"stem": rand(8, 1, 1, 1), "w": rand(256, 8, 1, 1)})


@pytest.mark.parametrize(("old", "edit"), [({"stride": 2}, "stem (Conv)"), ({"pool": True}, "removing pool (MaxPool)")])
def test_the_edit_that_gave_later_ops_larger_inputs_is_named_first(old, edit):
    words = " ".join(counted(convs(**old), convs()).view(width=200).split())
    assert f"mostly from {edit}, and so other shapes for body (Conv)" in words


def test_a_loop_with_more_trips_is_named():
    found = counted(models.looping(3), models.looping(6))
    (loop,) = (op for op in found.result.ops if op.op_type == "Loop")
    assert re.search(rf"mostly from {re.escape(loop.label)} running .* more often", found.view(width=200))


def test_an_edit_that_offsets_the_cause_is_shown():
    def towers(*widths):
        nodes = [node("MatMul", ["x", f"w{at}"], [f"y{at}"], name) for at, name in enumerate(("a", "b", "c"))]
        return make(nodes, {"x": [4, 16]}, {f"w{at}": rand(16, widths[at]) for at in range(3)}, ["y0", "y1", "y2"])

    text = counted(towers(100, 500, 50), towers(600, 90, 51)).view(width=200)
    assert "b (MatMul)" in text and "c (MatMul)" not in text


def test_an_appended_block_is_the_last_though_constants_were_renumbered():
    def with_aliases(model, first):
        aliases = [node("Identity", ["x"], [f"alias{at}"], f"Identity_{first + at}") for at in range(12)]
        for at, alias in enumerate(aliases):
            model.graph.node.insert(at, alias)
        return model

    found = counted(with_aliases(blocks(3, dense, relu), 0), with_aliases(blocks(4, dense, relu), 6))
    assert titles(found) == ["MatMul, Relu in net/block.3"]


def embedding(words, tanhs):
    nodes = [node("ArgMax", ["x"], ["rows"], "pick"), node("Gather", ["table", "rows"], ["t0"], "embed")]
    nodes += [node("Tanh", [f"t{at}"], [f"t{at + 1}"], f"act.{at}/Tanh") for at in range(tanhs)]
    return make(nodes, {"x": [4, 16]}, {"table": rand(words, 16)}, [f"t{tanhs}"])


@pytest.mark.parametrize(
    ("words", "check", "cause", "noun"),
    [(102, "elementwise_flops", "adding 2x Tanh", "elementwise FLOPs"), (900, "params", "embed (Gather)", "params")],
)
def test_the_sentence_gives_the_cause_of_the_check_that_it_names(words, check, cause, noun):
    found = counted(embedding(100, 1), embedding(words, 3))
    assert lead(found).startswith(check) and f"checks, mostly from {cause}" in lead(found)
    assert titles(found)[0].startswith(cause.removeprefix("adding "))
    assert f"That explains all of the change in {noun}." in found.view(width=200)


def test_a_cause_that_only_explains_another_check_says_which():
    found = counted(models.mlp(), models.mlp((32, 128, 16)))
    checks = (*found.checks, Check("latency", "baseline", "fail", 1.0, 2.0, 2.0))
    found = replace(found, checks=checks, op_diff=op_diff(found.old, found.new, checks))
    assert lead(found) == "latency +100.0% and 5 more checks; the change in flops is mostly from net/layer.0/MatMul"


def alone(op_type, *operands, **attributes):
    stored = {"rows": np.arange(8), "scales": np.float32([1, 1, 0.5, 0.5]), "w": rand(8, 8, 1, 1)}
    nodes = [node(op_type, ["x", *operands], ["y"], "head", **attributes)]
    model = make(nodes, {"x": [8, 8, 8, 8]}, {name: stored[name] for name in operands if name})
    model.opset_import[0].version = 18
    return model


@pytest.mark.parametrize(
    ("op", "attributes", "is_an_edit"),
    [
        (("Gather", "rows"), {"axis": 1}, True),
        (("Gather", "rows"), {"axis": 0}, False),
        (("Softmax",), {"axis": 0}, True),
        (("Softmax",), {"axis": 1}, True),
        (("Softmax",), {"axis": -1}, False),
        (("Softmax",), {"axis": 3}, False),
        (("Resize", "", "scales"), {"exclude_outside": 1}, True),
        (("Resize", "", "scales"), {"antialias": 0, "mode": "nearest"}, False),
        (("Trilu",), {"upper": 0}, True),
        (("Conv", "w"), {"pads": [0] * 4, "strides": [1, 1], "kernel_shape": [1, 1], "group": 1}, False),
    ],
)
def test_an_attribute_is_spelling_only_if_it_is_that_ops_default(op, attributes, is_an_edit):
    plain, spelt = alone(*op), alone(*op, **attributes)
    expected = [f"head ({op[0]})"] if is_an_edit else []
    assert titles(counted(plain, spelt)) == titles(counted(spelt, plain)) == expected


def test_the_defaults_are_those_of_onnx():
    declared = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        for name, attribute in schema.attributes.items():
            if attribute.default_value.name and not schema.domain:
                value = onnx.helper.get_attribute_value(attribute.default_value)
                text = value.decode() if isinstance(value, bytes) else f"{value:g}" if np.isscalar(value) else ""
                declared.setdefault((schema.name, name), set()).add(text)
    ours = [(op_type, *text.split("=")) for op_type, texts in DEFAULTS.items() for text in texts]
    assert [each for each in ours if each[2] not in declared.get(each[:2], [each[2]])] == []


def chain(*op_types):
    def step(scope, x, y):
        names = [x, *(f"{y}.{at}" for at in range(len(op_types) - 1)), y]
        operands = {"MatMul": [f"w{scope.partition('.')[2]}"]}
        return [
            node(kind, [names[at], *operands.get(kind, [])], [names[at + 1]], f"{scope}/activation/{kind}")
            for at, kind in enumerate(op_types)
        ]

    return step


def in_block(index, special, usual):
    return lambda scope, x, y: (special if scope.endswith(f".{index}") else usual)(scope, x, y)


USUAL = ("Softplus", "Tanh", "Neg", "Abs")


@pytest.mark.parametrize("odd", [("MatMul", *USUAL), ("Erf", "Tanh", "Exp")])
def test_unlike_replacements_of_one_op_are_told_apart(odd):
    found = counted(blocks(4, dense, relu), blocks(4, dense, in_block(2, chain(*odd), chain(*USUAL))))
    assert {title.partition(" in ")[2] for title in titles(found)} == {
        "net/block.2/activation",
        "net/block.{0,1,3}/activation",
    }


def test_a_replacement_that_varies_a_little_is_told_once():
    found = counted(blocks(4, dense, relu), blocks(4, dense, in_block(0, chain(*USUAL, "Exp"), chain(*USUAL))))
    assert [title[:11] for title in titles(found)] == ["4x Relu -> "]


def layers(widths, *, quantised=False):
    """Named as onnxruntime's quantiser names them."""
    nodes, stored = [], {}
    for at, shape in enumerate(itertools.pairwise(widths)):
        x, y, name = f"t{at - 1}" if at else "x", f"t{at}", f"layer.{at}/MatMul"
        stored[f"w{at}"] = rand(*shape, dtype="i1" if quantised else "f4", seed=at)
        int8 = [
            node("DynamicQuantizeLinear", [x], [f"{y}q", f"{y}s", f"{y}z"], f"{x}_QuantizeLinear"),
            node("MatMulInteger", [f"{y}q", f"w{at}", f"{y}z"], [f"{y}i"], f"{name}_quant"),
            node("Cast", [f"{y}i"], [f"{y}f"], f"{name}_output_quantized_cast", to=1),
            node("Mul", [f"{y}f", f"{y}s"], [y], f"{name}_quant_output_scale_mul"),
        ]
        nodes += int8 if quantised else [node("MatMul", [x, f"w{at}"], [y], name)]
    return make(nodes, {"x": [4, widths[0]]}, stored, [y])


def test_a_layer_that_was_widened_as_all_were_quantised_is_named():
    found = counted(layers([16] * 7), layers([16, 16, 16, 256, 16, 16, 16], quantised=True))
    assert titles(found) == [
        "2x MatMul -> larger MatMulInteger in layer.{2,3}",
        "4x MatMul -> MatMulInteger in layer.*",
    ]
    assert "16x16 -> 16x256" in found.view(width=200)


def test_an_added_quantised_layer_is_no_part_of_the_quantisation():
    found = counted(layers([16] * 4), layers([16] * 5, quantised=True))
    assert titles(found)[0] == "layer.3/MatMul_quant (MatMulInteger)"


@pytest.mark.parametrize(("op_type", "operands"), [("Conv", ["w"]), ("Relu", [])])
def test_an_op_that_moved_keeps_its_old_shape(op_type, operands):
    def pool(x, y):
        return node("MaxPool", [x], [y], "net/MaxPool", kernel_shape=[4, 4], strides=[4, 4])

    def other(x, y):
        return node(op_type, [x, *operands], [y], f"net/{op_type}")

    stored = {name: rand(2, 2, 1, 1) for name in operands}
    old, new = (
        make([a("x", "t"), b("t", "y")], {"x": [1, 2, 8, 8]}, stored) for a, b in [(pool, other), (other, pool)]
    )
    assert "1x2x2x2 -> 1x2x8x8" in counted(old, new).view(width=200)


def test_rows_that_exceed_the_change_say_by_how_much():
    def towers(*widths):
        nodes = [node("MatMul", ["x", f"w{at}"], [f"y{at}"], name) for at, name in enumerate("abc")]
        return make(nodes, {"x": [4, 16]}, {f"w{at}": rand(16, widths[at]) for at in range(3)}, ["y0", "y1", "y2"])

    found = counted(towers(100, 200, 300), towers(220, 190, 290))
    assert "That is 120% of the change in FLOPs. Smaller changes: 2 (--top lists them)." in found.view(width=200)
    assert "--top" not in found.view(width=200, top=1)


def test_a_tree_ensemble_that_passes_is_told_in_trees_when_no_report_is_asked_for(project):
    project.save(forest(5, 3))
    project.record()
    assert "test_model: 5 trees, 75 nodes, depth 3," in project.run("--nnperf").text
