"""The manual's examples run, on small models that stand in for the files they name."""

import inspect
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import yaml

import pytest_nnperf
from docs import op_table
from examples import networks
from pytest_nnperf import plugin
from pytest_nnperf.core.metrics import BUDGETS, METRICS
from pytest_nnperf.core.settings import HELP
from pytest_nnperf.plugin.fixture_interface import Fixture
from pytest_nnperf.report import options
from pytest_nnperf.subjects.onnx.counting import registry
from tests import decoders, models, needs

ROOT = Path(__file__).parents[2]
CI_EXAMPLES = ("github", "github-comment", "gitlab")
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def frameworks_in(source):
    return [name for name in ("torch", "keras", "jax") if f"import {name}" in source]


def blocks(language):
    found = [
        (page, block)
        for page in PAGES
        if page.stem != "tutorial"  # Its blocks follow on from each other, so test_tutorial.py runs them.
        for block in map(textwrap.dedent, re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.S))
    ]
    return [
        pytest.param(block, id=f"{page.stem}-{index}", marks=[pytest.mark.frameworks] if frameworks_in(block) else [])
        for index, (page, block) in enumerate(found)
    ]


@pytest.fixture
def files(project, monkeypatch):
    monkeypatch.setattr(registry, "FORMULAS", dict(registry.FORMULAS))
    monkeypatch.setattr(registry, "SHAPE_RULES", dict(registry.SHAPE_RULES))
    (project.path / "models").mkdir()
    for name in ("encoder", "encoder_v1"):
        project.save(networks.transformer(), f"models/{name}.onnx")
    minilm = networks.transformer()
    for dim, name in zip(
        minilm.graph.input[0].type.tensor_type.shape.dim, ("batch_size", "sequence_length"), strict=False
    ):
        dim.dim_param = name
    for name in ("minilm", "minilm_wide"):
        project.save(minilm, f"{name}.onnx")
    project.save(models.mlp(source="net.py"), "resnet50.onnx")
    (project.path / "models" / "smollm2").mkdir()
    project.save(decoders.fused(), "models/smollm2/model.onnx")
    return project


@pytest.mark.parametrize("source", blocks("python"))
def test_python_examples(files, source, request):
    needs.packages(*frameworks_in(source))
    if "torch" in frameworks_in(source):
        request.getfixturevalue("exporter")
    if "def test_" not in source:
        exec(source, {"__name__": "example"})
        return
    files.test(source)
    result = files.record("--nnperf-allow-unmeasured=true")  # With no worker, resident memory is unknown.
    assert result.parseoutcomes()["passed"] >= source.count("def test_")


def test_each_public_name_has_an_example_that_runs(files):
    documented = [getattr(pytest_nnperf, name) for name in pytest_nnperf.__all__]
    documented += [
        plugin.nnperf,
        plugin.nnperf_device,
        Fixture.__call__,
        Fixture.sweep,
        Fixture.generate,
        Fixture.serve,
    ]
    examples = [re.search("Example: `(.*)`", inspect.getdoc(each))[1] for each in documented]
    header = """
import warnings
from pytest_nnperf import *
comparison = compare("model.onnx", "model.onnx", timing=False)
result = profile("model.onnx")
"""
    tests = (f"def test_{at}(nnperf, nnperf_device):\n    {each}\n" for at, each in enumerate(examples))
    files.test(header + "".join(tests))
    assert files.run().parseoutcomes()["passed"] == len(documented)


@pytest.mark.parametrize("session", blocks("console"))
def test_commands(files, cli, session):
    commands = re.findall(r"^\$ (nnperf|pytest) (.*)", session, re.M)
    assert commands
    for program, arguments in commands:
        words = shlex.split(arguments, comments=True)
        if program == "pytest":
            files.record()
        assert (files.run(*words).ret if program == "pytest" else cli(*words)[0]) == 0


@pytest.mark.parametrize("text", blocks("toml"))
def test_settings_examples(files, text):
    (files.path / "pyproject.toml").write_text(text)
    files.record("--nnperf-device=cpu")


@pytest.mark.parametrize("service", ["github", "gitlab"])
def test_the_ci_examples_commands_run(project, repo, service):
    repo.of_a_graph()
    config = yaml.safe_load((ROOT / "examples" / "ci" / f"{service}.yml").read_text())
    if service == "github":
        steps, shards = [step.get("run", "") for step in config["jobs"]["nnperf"]["steps"]], [""]
    else:
        steps, shards = (
            config["nnperf"]["script"] + config["nnperf-report"]["script"],
            config["nnperf"]["parallel"]["matrix"][0]["SHARD"],
        )
    project.configure("tolerance = { latency = 'off' }")
    for shard in shards:
        project.test("def test_model(nnperf): nnperf('model.onnx')", f"tests/{shard}/test_{shard}_model.py")
    repo.git("update-ref", "refs/remotes/origin/main", repo.record())
    branches = {"BASE": "origin/main", "ACCEPT": "", "CI_MERGE_REQUEST_TARGET_BRANCH_NAME": "main"}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for step in filter(lambda each: each.startswith(("pytest", "nnperf")), steps):
        for shard in shards:
            subprocess.run(step, shell=True, check=True, env=os.environ | branches | {"SHARD": shard, "PATH": path})
    assert "2 passed" in (project.path / "nnperf.html").read_text(encoding="utf-8")


def test_the_ci_examples_fail_on_what_was_not_compared_and_run_no_forks_code_with_a_token():
    gate, comment, gitlab = ((ROOT / f"examples/ci/{name}.yml").read_text() for name in CI_EXAMPLES)
    assert "allow-unmeasured" not in gate + gitlab
    assert yaml.safe_load(gate)["permissions"] == {"contents": "read"}
    workflow = yaml.safe_load(comment)
    assert workflow[True]["workflow_run"]["workflows"] == [yaml.safe_load(gate)["name"]]
    (step,) = workflow["jobs"]["comment"]["steps"]
    assert set(step) == {"run"} and "${{" not in step["run"]


@pytest.mark.parametrize(
    ("tag", "failed", "expected"),
    [
        ("v1", "t.py::test[a b]", ["--nnperf-against=v1 ", "bisect|t.py::test[a b]|--good|v1|"]),
        ("", "t.py::test", ["--nnperf ", "bisect|t.py::test|--good|recorded|"]),
    ],
)
def test_the_scheduled_workflow_bisects_from_the_last_tag_or_the_baselines(tmp_path, tag, failed, expected):
    steps = yaml.safe_load((ROOT / "examples/ci/github-scheduled.yml").read_text())["jobs"]["nnperf"]["steps"]
    stand_ins = f"""
        git() {{ if [ $1 = log ]; then echo recorded; else echo {tag}; [ -n "{tag}" ]; fi; }}
        pytest() {{ echo "$*"; mkdir -p .pytest_cache/v/cache; echo '{{"{failed}": true}}' > $FAILED; }}
        nnperf() {{ printf '%s|' "$@"; return 1; }}
        python() {{ "{sys.executable}" "$@"; }}
    """
    environment = os.environ | {"FAILED": ".pytest_cache/v/cache/lastfailed", "GITHUB_STEP_SUMMARY": "summary"}
    scripts = [stand_ins + step["run"] for step in steps if "name" in step]
    for script, words in zip(scripts, expected, strict=True):
        assert words in subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=environment, text=True)


@pytest.mark.parametrize(("earlier", "endpoint"), [("", "issues/7/comments"), ("42", "issues/comments/42")])
def test_the_comment_workflow_posts_the_report_or_replaces_its_last(tmp_path, earlier, endpoint):
    job = yaml.safe_load((ROOT / "examples/ci/github-comment.yml").read_text())["jobs"]["comment"]
    gh = f"""gh() {{ case "$*" in
        run*) mkdir report; echo '$(touch ran)' > report/nnperf.md;;
        *pulls*) echo 7;;
        *--paginate*) echo {earlier};;
        *) echo "$*" > posted;;
    esac; }}\n"""
    script = gh + job["steps"][0]["run"]
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=os.environ | job["env"], check=True)
    assert f"{endpoint} -F body=@comment.md" in (tmp_path / "posted").read_text()
    assert (tmp_path / "comment.md").read_text() == "<!-- nnperf -->\n$(touch ran)\n"


def test_the_op_table_is_the_registrys():
    assert op_table.table() in (ROOT / "docs" / "counting.md").read_text("utf-8"), "run: python -m docs.op_table"


def test_every_setting_and_view_option_is_in_the_manual():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    assert [name for name in (*HELP, *options.HELP) if f"`{name}`" not in text] == []


def test_the_table_of_checks_and_the_markers_are_complete():
    table = (ROOT / "docs" / "checks.md").read_text("utf-8").partition("\n## ")[0]
    assert [name for name in METRICS if name != "memory" and f"`{name}`" not in table] == []
    assert [
        name for name in BUDGETS if f"| `{name}` |" not in (ROOT / "docs" / "reference.md").read_text("utf-8")
    ] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def is_broken(file, anchor):
        target = page.parent / file if file else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    assert [link for link in links if is_broken(*link)] == []


def test_each_path_in_the_internals_exists():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs" / "internals.md").read_text("utf-8"))
    assert [path for path in paths if not ((ROOT / path).exists() or any(ROOT.glob(f"pytest_nnperf/**/{path}")))] == []
