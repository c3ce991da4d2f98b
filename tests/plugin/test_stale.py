import pytest

TWO = """
def test_first(nnperf): nnperf("model.onnx")
@pytest.mark.parametrize("x", {ids})
def test_second(nnperf, x): nnperf("model.onnx")
"""
FIRST = "def test_first(nnperf): nnperf('model.onnx')\n"


@pytest.fixture
def suite(project):
    project.test(TWO.format(ids=[1, 2]))
    project.test(FIRST, "more/test_more.py")
    project.record_or_copy()
    return project


def test_stale_baselines_are_listed_and_only_pruning_removes_them(suite):
    before = suite.files()
    (suite.path / "baselines" / "notes.json").write_text("{}")
    suite.test(TWO.format(ids=[1]))
    (suite.path / "more" / "test_more.py").unlink()
    stale = ["baselines/more/test_more/test_first.json", "baselines/test_it/test_second[2].json"]
    result = suite.check()
    assert (result.ret, result.report["stale"]) == (0, stale) and stale[0] in result.text
    suite.record()
    assert before.items() <= suite.files().items()
    assert suite.run("--nnperf", "--nnperf-fail-on=stale").ret == 1
    assert f"pruned {stale[1]}" in suite.run("--nnperf", "--nnperf-prune").text
    assert len(suite.files()) == 5 and not (suite.path / "baselines" / "more").exists()
    assert suite.run("--nnperf", "--nnperf-fail-on=stale").ret == 0


def test_a_name_that_a_passing_test_no_longer_uses_is_stale(suite):
    suite.test("def test_first(nnperf): nnperf('model.onnx', name='renamed')", "more/test_more.py")
    assert "pruned baselines/more/test_more/test_first.json" in suite.record("--nnperf-prune").text


@pytest.mark.parametrize(
    "arguments",
    [
        ("-k", "first"),
        ("-m", "none"),
        ("test_it.py",),
        ("more",),
        ("test_it.py::test_first",),
        ("--deselect", "test_it.py::test_second"),
        ("--ignore=more",),
        ("--co",),
    ],
    ids=" ".join,
)
def test_selecting_some_tests_makes_nothing_stale(suite, arguments):
    before = suite.files()
    assert "stale baseline" not in suite.run("--nnperf", *arguments).text
    suite.run("--nnperf-prune", *arguments)
    assert suite.files() == before


@pytest.mark.parametrize(
    "source",
    [
        "pytest.skip('no GPU', allow_module_level=True)",
        "import not_installed",
        "def broken(:",
        "pytestmark = pytest.mark.skip\n" + TWO.format(ids=[1, 2]),
        FIRST + TWO.format(ids=[]),
        "@pytest.fixture(autouse=True)\ndef broken(): 1 / 0\n" + TWO.format(ids=[1, 2]),
        TWO.format(ids=[1, 2]).replace('nnperf("model.onnx")', "assert False"),
        TWO.format(ids=[1, 2]).replace("model.onnx", "absent.onnx"),
        TWO.format(ids=[1, 2]).replace('nnperf("model.onnx")', "raise KeyboardInterrupt"),
    ],
    ids=[
        "module skip",
        "import error",
        "syntax error",
        "skip",
        "no parameters",
        "fixture error",
        "failure",
        "no model",
        "interrupt",
    ],
)
def test_skips_errors_and_collection_failures_make_nothing_stale(suite, source):
    before = suite.files()
    suite.test(source)
    for arguments in [(), ("-x",), ("--lf",), ("--continue-on-collection-errors",)]:
        try:
            suite.run("--nnperf-prune", *arguments)
        except KeyboardInterrupt:
            assert "KeyboardInterrupt" in source
        assert suite.files() == before


def test_a_run_with_baselines_off_prunes_nothing(suite):
    before = suite.files()
    assert "nothing was pruned" in suite.run("--nnperf", "--nnperf-prune", "--nnperf-baseline=false").text
    assert suite.files() == before


@pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="subtests came with pytest 9")
def test_a_skipped_subtest_keeps_its_baseline(project):
    source = "def test_all(nnperf, subtests):\n for name in 'ab':\n  with subtests.test(name):\n   {}\n   {}"
    call = "nnperf('model.onnx', name=name)"
    project.test(source.format("", call))
    project.record()
    before = project.files()
    project.test(source.format("name == 'a' and pytest.skip()", call))
    project.run("--nnperf", "--nnperf-prune")
    assert project.files() == before and len(before) == 4


def test_a_baseline_that_was_renamed_belongs_to_the_test_of_its_new_name(project):
    project.record_or_copy()
    for path in list(project.baseline.parent.iterdir()):
        for name in ("test_new", "test_nobody"):
            path.with_name(path.name.replace("test_model", name)).write_bytes(path.read_bytes())
    project.test("def test_model(nnperf): nnperf('model.onnx')\ndef test_new(): pytest.skip()")
    assert project.check().report["stale"] == ["baselines/test_it/test_nobody.json"]
    project.test("def test_new(nnperf): nnperf('model.onnx')")
    assert "recorded baselines/test_it/test_new.json" in project.record().text


@pytest.fixture
def package(project, monkeypatch):
    """Makes a package that keeps its baselines in the outer project's folder, and goes there."""

    def enter(name, source, file="test_it.py"):
        project.test(source.replace("model.onnx", "../model.onnx"), f"{name}/{file}")
        settings = "[tool.pytest.ini_options]\n[tool.nnperf]\nbaseline_dir = '../baselines'\ndevice = 'cpu'"
        (project.path / name / "pyproject.toml").write_text(settings)
        monkeypatch.chdir(project.path / name)

    return enter


@pytest.mark.parametrize("file", ["test_it.py", "test_other.py"])
def test_a_package_prunes_only_its_own_baselines_from_a_shared_folder(project, package, file, monkeypatch):
    project.record_or_copy()
    package("a", FIRST, file)
    project.record()
    others = project.files()
    package("b", TWO.format(ids=[1]).replace("first", "third"))
    project.record()
    package("b", "def test_nothing(): pass")
    assert project.run("--nnperf", "--nnperf-prune").text.count("pruned ") == 2
    monkeypatch.chdir(project.path)
    project.run("--nnperf", "--nnperf-prune", "--ignore=a", "--ignore=b")
    assert project.files() == others


def test_a_package_does_not_take_the_baseline_of_a_like_named_test_in_another(project, package):
    package("a", FIRST)
    project.record()
    before = project.files()
    package("b", FIRST)
    result = project.run("--nnperf-update")
    assert result.ret == 1 and "in the project ../a" in result.words and project.files() == before
