"""Record, pass, regress, fail."""

import json

import pytest

from tests import models

pytestmark = pytest.mark.quick
WIDER = (32, 4096, 16)
COUNTS = ("flops", "elementwise_flops", "params", "weight_bytes", "peak_activation_bytes")


def test_plain_pytest_counts_but_neither_times_nor_reads_baselines(project):
    project.baseline.parent.mkdir(parents=True)
    project.baseline.write_text("not json")
    project.test("""
        def test_model(nnperf):
            result = nnperf("model.onnx")
            assert (result.macs, result.timing) == (12288, None)
    """)
    result = project.run()
    result.assert_outcomes(passed=1)
    assert "passed test_it.py::test_model: 24.6 kFLOPs" in result.text


def test_a_missing_baseline_fails_with_the_command_that_records_it(project):
    result = project.check()
    result.assert_outcomes(failed=1)
    assert set(result.verdicts.values()) == {"missing"}
    assert "pytest --nnperf-update test_it.py::test_model" in result.text
    assert not (project.path / "baselines").exists()


def test_a_recorded_model_passes_with_new_weights(project):
    assert "recorded baselines/test_it/test_model.json: new" in project.record().text
    project.save(models.mlp(seed=5))
    result = project.check()
    result.assert_outcomes(passed=1, warnings=0)
    assert result.verdicts == dict.fromkeys((*COUNTS, "latency", "mean_latency", "startup", "finite"), "pass")
    assert result.tests[0]["op_diff"] == []


def test_a_regression_has_a_sentence_then_the_checks_then_the_edits_then_the_command(project):
    project.record_or_copy()
    project.save(models.mlp(WIDER, source="net.py"))
    result = project.check()
    result.assert_outcomes(failed=1, errors=0)
    assert result.verdicts.items() >= dict.fromkeys((*COUNTS, "latency"), "fail").items()
    result.stdout.fnmatch_lines(
        [
            "test_model regressed against baselines/test_it/test_model.json: latency +*",
            "*mostly from net/layer.0/MatMul.",
            "  flops *24.6 k *1.57 M *+6300.0% *+1% *FAIL",
            "  latency *FAIL",
            "  Passed: startup, finite.*",
            "  ~  net/layer.0/MatMul *",
            "*32x64 -> 32x4096  net.py:10: x = self.layer0(x)",
            "*pytest --nnperf-update test_it.py::test_model",
        ]
    )
    table = result.text[result.text.index("test_model regressed") : result.text.index("= nnperf =")]
    assert max(map(len, table.splitlines())) <= 80
    project.check("-vv").stdout.fnmatch_lines(["  finite *ok", "  ~  net/layer.0/Relu *", "Change by op type"])


def test_the_machine_being_slower_today_is_no_regression(project, clock):
    project.record_or_copy()
    project.save(models.mlp(seed=1))
    clock.factor = 3
    project.check().assert_outcomes(passed=1)


def test_a_slowdown_that_no_count_shows_fails_and_names_its_op(project, clock):
    clock.slow_down_powers()
    project.save(models.power(2))
    project.record()
    project.save(models.power(2.5))
    result = project.check()
    result.assert_outcomes(failed=1)
    assert result.tests[0]["op_diff"][0]["name"] == "power"


def test_a_smaller_batch_cannot_hide_a_larger_model(project):
    project.record_or_copy()
    project.save(models.mlp((32, 128, 16), batch=1))
    result = project.check("--nnperf-tolerance=params=off,weight_bytes=off")
    assert (result.ret, result.verdicts["inputs"], result.verdicts["flops"]) == (1, "fail", "improved")
    assert "were x float32[4, 32]. Now they are x float32[1, 32]" in result.words


def test_an_improvement_passes_unless_fail_on_says_otherwise(project):
    project.record_or_copy()
    project.save(models.mlp((32, 32, 16)))
    result = project.check()
    assert (result.ret, result.verdicts["flops"]) == (0, "improved")
    assert "improved: update to lock it in" in result.text
    project.run("--nnperf", "--nnperf-fail-on=improved").assert_outcomes(failed=1)


def test_an_inconclusive_verdict_warns_and_fails_only_on_request(project):
    project.record_or_copy()
    project.save(models.mlp(seed=1))
    result = project.check("--nnperf-max-time=1us", "-Werror")
    result.assert_outcomes(passed=1, warnings=1)
    assert result.verdicts["latency"] == "inconclusive" and "Raise it" in result.text
    project.run("--nnperf", "--nnperf-max-time=1us", "--nnperf-fail-on=inconclusive").assert_outcomes(failed=1)


def test_a_run_that_measured_no_model_warns(project):
    project.test("def test_other(): pass")
    result = project.run("--nnperf", "-Werror")
    assert result.ret == 1 and "No test measured a model" in result.text


def test_the_tests_own_failure_is_shown_with_the_gates(project):
    project.record_or_copy()
    project.save(models.mlp(WIDER))
    project.test("def test_model(nnperf):\n    assert nnperf('model.onnx').params < 10")
    result = project.run("--nnperf")
    result.assert_outcomes(failed=1)
    assert "AssertionError" in result.text and "test_model regressed" in result.text


def test_a_failure_measured_in_a_fixture_belongs_to_the_call_phase(project):
    project.test("""
        @pytest.fixture
        def measured(nnperf):
            return nnperf("model.onnx")
        def test_model(measured): pass
    """)
    project.run("--nnperf").assert_outcomes(failed=1, errors=0)


def test_a_second_call_needs_a_name_and_gets_its_own_baseline(project):
    source = "def test_model(nnperf):\n    nnperf('model.onnx')\n    nnperf('model.onnx'{})"
    project.test(source.format(""))
    assert "needs a name of its own" in project.run().text
    project.test(source.format(", name='decoder'"))
    project.record()
    assert project.baseline.with_name("test_model@decoder.json").exists()
    assert [test["name"] for test in project.check().tests] == [None, "decoder"]


def test_a_reference_model_stands_in_for_the_baseline(project):
    project.save(models.mlp(WIDER), "wide.onnx")
    project.test("""
        def test_same(nnperf): nnperf("model.onnx", reference="model.onnx")
        def test_wider(nnperf): nnperf("wide.onnx", reference="model.onnx")
    """)
    result = project.run("--nnperf")
    result.assert_outcomes(passed=1, failed=1)
    assert "test_wider regressed against model.onnx" in result.text
    project.record()
    assert not project.files()


def test_a_newly_uncounted_op_fails_unless_it_is_allowed(project):
    project.save(models.make([models.node("Identity", ["x"], ["y"])], {"x": [3]}))
    project.record()
    project.save(models.make([models.node("SampleOp", ["x"], ["y"], domain=models.MICROSOFT)], {"x": [3]}))
    assert project.check().verdicts["uncounted"] == "fail"
    assert project.check("--nnperf-allow-uncounted=SampleOp").ret == 0


@pytest.mark.parametrize(("widths", "verdict"), [((32, 64, 16), "pass"), ((32, 80, 16), "fail")])
def test_a_corrected_formula_is_not_the_users_regression(project, widths, verdict):
    def count_as_an_older_release_did(data):
        data["revisions"]["MatMul"] = 0
        data["counts"]["flops"] //= 2

    project.record()
    project.edit_baseline(count_as_an_older_release_did)
    project.save(models.mlp(widths))
    result = project.check()
    assert result.verdicts["flops"] == verdict
    assert result.tests[0]["checks"][0]["baseline"] == 2 * models.mlp_macs()


def test_a_model_is_found_from_the_working_directory_and_then_from_the_root(project, monkeypatch):
    project.record_or_copy()
    (project.path / "elsewhere").mkdir()
    monkeypatch.chdir(project.path / "elsewhere")
    project.run("--nnperf", "../test_it.py").assert_outcomes(passed=1)
    project.save(models.mlp(WIDER), "elsewhere/model.onnx")
    assert "pytest --nnperf-update ../test_it.py::test_model" in project.run("--nnperf", "../test_it.py").text


def test_a_mistake_gets_its_message_and_reaches_the_report(project):
    (project.path / "model.onnx").write_bytes(b"")
    result = project.check()
    result.assert_outcomes(failed=1)
    assert "model.onnx is empty" in result.text and "NnperfError" not in result.text
    assert "is empty" in result.report["errors"][0]["message"]


def test_a_call_beats_a_marker_beats_a_flag_beats_the_project_file(project):
    project.configure("runs = 3\nwarmup = 3\nthreads = 2\ntolerance = { flops = '7%' }")
    project.test("""
        @pytest.mark.nnperf(runs=5, threads=1, tolerance={"params": "9%"})
        def test_model(nnperf, nnperf_device):
            timing = nnperf("model.onnx", runs=6).timing
            assert (timing.count, timing.threads, timing.warmup_runs, nnperf_device) == (6, 1, 4, "cpu")
    """)
    flags = "--nnperf-runs=4", "--nnperf-warmup=4", "--nnperf-threads=3", "--nnperf-baseline-dir=my baselines"
    project.record(*flags)
    checks = project.check(*flags).tests[0]["checks"]
    assert [check["tolerance"] for check in checks[:3]] == [0.07, 0.01, 0.09]
    assert json.loads((project.path / "my baselines/test_it/test_model.json").read_text())["settings"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--nnperf-threads=many", "threads"),
        ("--nnperf-tolerance=5%", "KEY=VALUE"),
        ("--nnperf-report=out.txt", ".json, .md, .html"),
    ],
)
def test_a_wrong_flag_stops_the_run_before_any_test(project, flag, message):
    result = project.run(flag)
    assert result.ret == pytest.ExitCode.USAGE_ERROR and message in result.text


def test_a_call_in_a_teardown_is_refused_because_it_could_not_fail_the_test(project):
    project.test("@pytest.fixture\ndef late(nnperf):\n yield\n nnperf('model.onnx')\ndef test_model(late): pass")
    result = project.run("--nnperf-update")
    assert result.ret == 1 and "called in a teardown" in result.text and not project.files()
