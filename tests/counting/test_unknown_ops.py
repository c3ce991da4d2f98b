import numpy as np
import pytest

from pytest_nnperf import Cost, NnperfError, analyze, register_formula
from pytest_nnperf.subjects.onnx.counting import registry
from tests.models import info, make, node, rand, with_unknown_op


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "FORMULAS", dict(registry.FORMULAS))
    monkeypatch.setattr(registry, "SHAPE_RULES", dict(registry.SHAPE_RULES))


def test_an_unknown_op_is_named_and_is_never_zero():
    result = analyze(with_unknown_op())
    assert result.uncounted == ("Mystery", "MatMul")
    assert [op.macs for op in result.ops] == [75, None, None]
    assert result.macs == 75
    assert all("Mystery" in result.view(kind).split("Uncounted")[1] for kind in ("op", "scope", "graph", "summary"))


def test_ops_after_it_are_counted_if_the_file_declares_its_shape():
    result = analyze(with_unknown_op(shape=["N", 5], value_info=[info("m", ["N", 5])]), dims={"N": 4})
    assert (result.uncounted, result.macs) == (("Mystery",), 200)


@pytest.mark.parametrize(
    "stale",
    [dict(shape=["N", 5], value_info=[info("m", [1, 5])]), dict(value_info=[info("t", [1, 5]), info("m", [1, 5])])],
)
def test_a_declared_shape_that_looks_stale_is_not_trusted(stale):
    assert analyze(with_unknown_op(**stale), (3, 5)).ops[2].macs is None


def test_a_reshape_to_a_fixed_size_makes_shapes_known_again():
    nodes = [
        node("Mystery", ["x"], ["m"], domain="com.example"),
        node("Reshape", ["m", "to"], ["t"]),
        node("MatMul", ["t", "w"], ["y"]),
    ]
    assert analyze(make(nodes, {"x": [15]}, {"to": [3, 5], "w": rand(5, 5)})).macs == 75


def test_the_rest_of_the_model_is_still_run_for_its_shapes():
    nodes = [
        node("Mystery", ["x"], ["m"], domain="com.example"),
        node("Relu", ["x"], ["r"]),
        node("NonZero", ["r"], ["y"]),
    ]
    result = analyze(make(nodes, {"x": [4]}, outputs=["m", "y"]), np.array([1, -1, 1, 1], "f4"))
    assert (result.uncounted, result.outputs[1].shape) == (("Mystery",), (1, 3))


@pytest.mark.parametrize("domain", ["com.example", None])
def test_a_registered_formula_and_shape_rule_count_it(domain):
    @register_formula("Mystery", domain=domain, shapes=lambda op: [op.shape(0)])
    def mystery(op):
        return Cost(macs=np.prod(op.output_shape()), elementwise_flops=op.attr("absent", 7))

    result = analyze(with_unknown_op())
    assert (result.macs, result.elementwise_flops, result.uncounted) == (75 + 15 + 75, 7, ())
    assert type(result.macs) is int


def test_an_op_that_only_the_runtime_knows_gets_its_shapes_from_a_run():
    nodes = [node("SampleOp", ["x"], ["t"], domain="com.microsoft"), node("MatMul", ["t", "w"], ["y"])]
    model = make(nodes, {"x": [3, 5]}, {"w": rand(5, 5)})
    assert (analyze(model).uncounted, analyze(model).macs) == (("SampleOp",), 75)
    register_formula("SampleOp", lambda op: op.output_size(), domain="com.microsoft")
    assert (analyze(model).uncounted, analyze(model).macs) == ((), 90)


@pytest.mark.parametrize("cost", [lambda op: 1 / 0, lambda op: -1, lambda op: 1.5, lambda op: None])
def test_a_faulty_formula_is_an_error_that_names_it(cost):
    register_formula("Mystery", cost)
    with pytest.raises(NnperfError, match="formula for Mystery failed on 'odd'"):
        analyze(with_unknown_op())


def test_registering_an_op_twice_is_an_error():
    with pytest.raises(NnperfError, match="already has a formula"):
        register_formula("Conv", lambda op: 0)


def test_a_missing_custom_op_library_is_named():
    with pytest.raises(NnperfError, match="custom-op library 'libmine.so' was not found"):
        analyze(with_unknown_op(), custom_op_libraries=["libmine.so"])


def test_ops_that_only_lack_a_shape_are_not_offered_to_allow_uncounted(project):
    project.save(with_unknown_op())
    project.test(
        "@pytest.mark.flops_budget(1e9)\ndef test_model(nnperf): nnperf('model.onnx', allow_uncounted='Mystery')"
    )
    result = project.run()
    assert result.ret == 1 and "Shapes are unknown after Mystery" in result.words
