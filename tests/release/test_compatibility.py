"""What was released stays. Add to these lists; never remove or rename an entry."""

import dataclasses
import inspect
import json
import shutil
import sys
from pathlib import Path

import pytest

import pytest_nnperf
from pytest_nnperf.cli.arguments import parser
from pytest_nnperf.core.settings import HELP
from pytest_nnperf.plugin.fixture import Gate
from pytest_nnperf.references.baseline import document
from pytest_nnperf.report import options, whole_run
from pytest_nnperf.report.options import FIGURES
from tests import decoders, models

V1, V2 = (Path(__file__).parent / name for name in ("v1", "v2"))
MEMBERS = {
    "Result": "model macs flops elementwise_flops params weight_bytes peak_activation_bytes memory_bytes ops uncounted "
    "depends_on_values inputs outputs peak_tensors notes timing profile view to_dict peak_rss_bytes graph_breaks "
    "curves kv_cache_bytes first_token_s per_token_s tokens_per_s prefill decode exported_params trees "
    "host_syncs peak_device_bytes state_bytes collective_bytes trainable_params gradient_bytes requests_per_s "
    "cpu_s_per_request service",
    "Op": "name op_type domain scope source stack attributes dtype input_shapes output_shapes macs flops "
    "elementwise_flops params weight_bytes output_bytes workspace_bytes live_bytes calls parent producers "
    "depends_on_values uncounted time_s cpu_time_s accelerator_time_s mean_time_s first_time_s start_s device kernel "
    "fused_into trees host_syncs collective_bytes phase",
    "Timing": "device runtime threads session_start_s first_run_s warmup_runs count min_s median_s mean_s p95_s max_s "
    "stdev_s samples_s transfer_s p99_s own_samples_s undisturbed_s device_s",
    "Comparison": "passed checks op_diff old new notes failures view to_dict parts",
    "Check": "metric kind verdict baseline current ratio tolerance interval note part unmeasured",
    "OpChange": "name op_type change old new delta error_added time_saved_s edit is_minor",
    "Sweep": "view sizes growth",
    "Cost": "macs elementwise_flops workspace_bytes",
    "OpCall": "attr has shape size output_shape output_size input_shapes output_shapes",
}
SETTINGS = (
    "baseline_dir baseline baseline_python tolerance device threads optimization provider_options max_time runs warmup "
    "delay outputs machine fail_on allow_unmeasured allow_uncounted conv_transpose custom_op_libraries cache_dir "
    "twin session_options parity runtime against genai_config install_old_packages prepare target "
    "benchmarks time_budget"
)
VIEW_OPTIONS = (
    "select order_by depth top min_time min_flops min_bytes min_params start show hide op_types devices step "
    "all_frames width"
)
COLUMNS = (
    "time cpu_time accelerator_time first average start flops elementwise_flops params weight_bytes bytes occurrences "
    "calls type kernel device shapes source resident"
)


def test_the_public_names():
    functions = {"analyze", "profile", "compare", "register_formula", "NnperfError", "NnperfWarning"}
    functions |= {"sweep", "generate", "serve"}
    assert set(pytest_nnperf.__all__) == functions | set(MEMBERS)
    assert all(getattr(pytest_nnperf, name) for name in pytest_nnperf.__all__)


@pytest.mark.parametrize("name", MEMBERS)
def test_the_public_members(name):
    kind = getattr(pytest_nnperf, name)
    fields = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    assert set(MEMBERS[name].split()) <= {*fields, *dir(kind)}


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (pytest_nnperf.analyze, "model inputs dims setup settings"),
        (pytest_nnperf.profile, "model inputs dims setup settings"),
        (pytest_nnperf.compare, "old new inputs dims timing setup settings"),
        (pytest_nnperf.sweep, "model inputs dims timing setup settings"),
        (pytest_nnperf.generate, "model inputs prompt_tokens new_tokens batch dims timing settings"),
        (pytest_nnperf.serve, "model requests clients rate expected_statuses settings"),
        (Gate.serve, "self model requests clients rate expected_statuses name reference settings"),
        (Gate.sweep, "self model inputs dims name reference setup settings"),
        (Gate.generate, "self model inputs prompt_tokens new_tokens batch dims name reference settings"),
        (pytest_nnperf.register_formula, "op_type function domain shapes revision"),
        (pytest_nnperf.Result.view, "self kind format options"),
        (Gate.__call__, "self model inputs name dims reference setup settings"),
    ],
)
def test_the_signatures(function, parameters):
    assert list(inspect.signature(function).parameters) == parameters.split()


def test_settings_flags_markers_fixtures_and_commands(project):
    assert (list(HELP), list(options.HELP), list(FIGURES)) == (SETTINGS.split(), VIEW_OPTIONS.split(), COLUMNS.split())
    flags = project.run("--help").text
    assert all(f"--nnperf-{name.replace('_', '-')}" in flags for name in ("update", "prune", "report", *HELP))
    markers = project.run("--markers").text
    budgets = ("flops", "params", "memory", "latency", "rss", "device_memory", "throughput")
    assert all(f"mark.{name}(" in markers for name in ("nnperf", *(f"{each}_budget" for each in budgets)))
    commands = ("profile", "diff", "inspect", "report", "devices", "log", "bisect", "tune")
    assert all(name in parser().format_help() for name in commands)


def opens_whole(content):
    """Whether all that a baseline holds survives its migration, but for what today's format has no use for."""
    stored, written = json.loads(content), json.loads(document.dump(document.parse(content)))
    for part in (stored, *stored.get("parts", ())):
        part.pop("schema_version", None), part.pop("inputs_sha256", None)
    if code := stored.get("code"):
        del code["is_complete"]
        code["modules"] = {path: module["syntax"] for path, module in code.get("modules", {}).items()}
    return holds(written, stored)


def test_a_version_1_baseline_opens_whole_and_still_gates(project):
    shutil.copytree(V1 / "baselines", project.path / "baselines")
    content = project.baseline.read_bytes()
    assert opens_whole(content)
    result = project.check()
    assert (result.ret, result.verdicts["flops"], result.verdicts["latency"]) == (0, "pass", "pass")
    project.save(models.mlp((32, 4096, 16)))
    assert project.check().verdicts["latency"] == "fail"


def test_a_version_2_baseline_opens_whole_and_still_gates(project, clock):
    shutil.copytree(V2 / "baselines", project.path / "baselines")
    content = project.baseline.read_bytes()
    assert opens_whole(content)
    clock.seconds = lambda spec: 1e-3 if spec.optimization == "extended" else 2e-3
    assert project.check().verdicts["latency"] == "fail"
    project.configure('optimization = "extended"')
    for seed in (0, 1):
        project.save(models.mlp(seed=seed))
        assert project.check().ret == 0


def test_a_version_2_baseline_of_a_call_opens_whole_and_still_gates(project):
    shutil.copytree(V2.with_name("v2-call"), project.path, dirs_exist_ok=True)
    (project.path / "test_it.py.txt").replace(project.path / "test_it.py")
    content = project.baseline.read_bytes()
    assert opens_whole(content)
    is_the_recorded_python = sys.version_info[:2] == (3, 11)
    assert project.check().verdicts["latency"] == ("pass" if is_the_recorded_python else "inconclusive")
    project.test("def test_model(nnperf): nnperf(sorted, [1, 2, 3])")
    assert project.check().verdicts["latency"] == "missing"


def test_the_rows_of_an_older_report_that_are_not_ops_get_their_kind():
    data = json.loads((V1 / "report.json").read_text())
    data["tests"][0]["result"]["profile"]["glue"] = [{"name": "(runtime Cast)", "op_type": "Cast", "domain": "runtime"}]
    assert whole_run.parse(json.dumps(data).encode()).records[0].comparison.result.rows[-1].kind == "runtime"


def holds(larger, smaller):
    if isinstance(smaller, dict):
        return all(key in larger and holds(larger[key], value) for key, value in smaller.items())
    if isinstance(smaller, list):
        return len(larger) == len(smaller) and all(map(holds, larger, smaller))
    return larger == smaller


def test_a_version_1_report_opens_whole(cli):
    assert holds(
        json.loads(whole_run.to_json(whole_run.read([V1 / "report.json"]))),
        json.loads((V1 / "report.json").read_text()),
    )
    code, out, _ = cli("report", V1 / "report.json")
    assert code == 1 and "32x64 -> 32x128" in out


def test_version_2_baselines_of_a_sweep_and_a_generation_open_whole_and_still_gate(project):
    shutil.copytree(V2.with_name("v2-parts"), project.path, dirs_exist_ok=True)
    (project.path / "test_it.py.txt").replace(project.path / "test_it.py")
    for content in (content for name, content in project.files().items() if name.endswith(".json")):
        assert opens_whole(content)
    for width, failed in ((decoders.WIDE, 0), (2 * decoders.WIDE, 2)):
        project.save(decoders.fused(seed=1, wide=width))
        project.check("--nnperf-tolerance=latency=off,drift=off").assert_outcomes(passed=2 - failed, failed=failed)


@pytest.mark.parametrize("version", ["v3", "v4"])
def test_later_baselines_of_a_graph_a_call_and_a_service_open_whole_and_still_gate(project, version):
    shutil.copytree(V2.with_name(version), project.path, dirs_exist_ok=True)
    (project.path / "test_it.py.txt").replace(project.path / "test_it.py")
    contents = [content for name, content in project.files().items() if name.endswith(".json")]
    assert len(contents) == 3
    assert all(opens_whole(x) if version == "v3" else document.dump(document.parse(x)) == x for x in contents)
    off = "--nnperf-tolerance=latency=off,drift=off,peak_rss_bytes=off,finite=off"
    for width, failed in ((64, 0), (128, 2)):
        project.save(models.mlp((32, width, 16)))
        project.check(off).assert_outcomes(passed=3 - failed, failed=failed)
