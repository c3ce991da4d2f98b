import pytest

from pytest_nnperf import analyze
from tests import models
from tests.conftest import per_session

pytestmark = pytest.mark.quick
COUNTS = analyze(models.mlp())
BUDGETED = "@pytest.mark.{}\ndef test_model(nnperf):\n    nnperf('model.onnx', baseline=False)"


@pytest.mark.parametrize(
    ("marker", "exact"),
    [
        ("flops", COUNTS.flops),
        ("params", COUNTS.params),
        ("memory", COUNTS.weight_bytes + COUNTS.peak_activation_bytes),
    ],
)
def test_a_budget_is_inclusive_and_a_broken_one_lists_the_costliest_ops(project, marker, exact):
    project.test(BUDGETED.format(f"{marker}_budget({exact})"))
    project.run().assert_outcomes(passed=1)
    project.test(BUDGETED.format(f"{marker}_budget({exact - 1})"))
    result = project.run()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        [f"  {marker} budget *{exact - 1:,} *{exact:,} *FAIL", "Costliest ops*", "  op *", "  net/layer.0/MatMul*"],
        consecutive=False,
    )
    assert ("Alive at the peak" in result.text) == (marker == "memory")


def test_the_closest_budget_wins_among_module_class_function_and_parameter(project):
    project.test("""
        pytestmark = pytest.mark.flops_budget(1)
        def test_module(nnperf): nnperf("model.onnx")
        @pytest.mark.flops_budget("1 GFLOPs")
        class TestClass:
            def test_class(self, nnperf): nnperf("model.onnx")
            @pytest.mark.flops_budget(2)
            @pytest.mark.parametrize("x", ["function", pytest.param("param", marks=pytest.mark.flops_budget("1M"))])
            def test_it(self, nnperf, x): nnperf("model.onnx")
    """)
    project.run("-v", "--strict-markers").stdout.fnmatch_lines(
        ["*test_module FAILED*", "*test_class PASSED*", "*function? FAILED*", "*param? PASSED*"]
    )


def test_a_budget_on_a_test_that_measured_nothing_fails(project):
    project.test("@pytest.mark.params_budget('1M')\ndef test_model(): pass")
    result = project.run()
    result.assert_outcomes(failed=1)
    assert "has a params_budget, but measured no model" in result.text


@pytest.mark.parametrize(
    ("marker", "message"),
    [("flops_budget('1,500 G')", "flops_budget: '1,500 G' is ambiguous"), ("flops_budget", "takes one value")],
)
def test_a_wrong_budget(project, marker, message):
    project.test(BUDGETED.format(marker))
    result = project.run()
    assert result.ret == 1 and message in result.text


def test_a_latency_budget_is_checked_only_when_timing(project):
    project.test(BUDGETED.format("latency_budget('0.5 ms')"))
    result = project.run()
    assert result.ret == 0 and "latency budget was not checked" in result.text
    result = project.check()
    assert (result.ret, result.verdicts) == (1, {"latency": "fail"})
    assert "Costliest ops for the latency budget" in result.text


def test_a_latency_budget_measures_again_before_it_fails(project, clock):
    slow_at_first = iter([0.05])
    clock.seconds = per_session(lambda spec: next(slow_at_first, 0.001))
    project.test(BUDGETED.format("latency_budget('5 ms')"))
    assert project.check().verdicts == {"latency": "pass"}


@pytest.mark.parametrize(
    ("marker", "passes"), [("flops_budget", False), ("memory_budget", False), ("params_budget", True)]
)
def test_an_uncounted_op_fails_the_budgets_that_it_could_hide_in(project, marker, passes):
    project.save(models.with_unknown_op(value_info=[models.info("m", [3, 5])]))
    project.test(BUDGETED.format(f"{marker}(1e9)"))
    result = project.run()
    assert (result.ret == 0) == passes and "uncounted: Mystery" in result.text
    assert passes or "allow_uncounted=['Mystery']" in result.words
    assert project.run("--nnperf-allow-uncounted=Mystery").ret == 0
