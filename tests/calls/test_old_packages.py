"""The old side runs with the recorded packages, or the check says that it was not compared.

Each version of the made-up package returns its own number, so a `parity` that fails means that both versions ran.
"""

import json
import socket
import sys
from pathlib import Path

import pytest

from pytest_nnperf.references.baseline.document import Environment
from pytest_nnperf.references.packages.installed import Installed, changes_since
from pytest_nnperf.references.packages.installer import InstallError, install
from tests.conftest import checks
from tests.repos import ANSWER, TWO_ROUNDS

INSTALL, STRICT = "--nnperf-install-old-packages=true", "--nnperf-fail-on=unmeasured"
ONE, TWO = ANSWER.format(1), ANSWER.format(2)


@pytest.fixture
def upgraded(repo, packages):
    packages.install("somelib", "1.0", ONE)
    repo.write("lib.py", "from somelib import answer")
    repo.record_or_copy()
    packages.install("somelib", "2.0", TWO)
    return repo


def unmeasured(result):
    assert checks(result)["parity"]["ratio"] is None, result.text
    return checks(result)["parity"]["unmeasured"]


def test_an_upgrade_is_not_compared_until_the_old_version_is_installed_and_an_update_accepts_it(upgraded, packages):
    assert json.loads(upgraded.project.baseline.read_text())["environment"]["packages"] == {"somelib": "1.0"}
    result = upgraded.check(STRICT)
    assert (result.ret, unmeasured(result)) == (1, "somelib 1.0 -> 2.0")
    assert "install_old_packages = true" in result.words
    packages.publish("somelib", "1.0", ONE)
    before = sorted(packages.site.rglob("*"))
    result = upgraded.check(INSTALL)
    assert result.verdicts["parity"] == "fail" and "each side ran with its own: somelib 1.0 -> 2.0" in result.words
    assert sorted(packages.site.rglob("*")) == before
    next(packages.index.iterdir()).unlink()
    assert upgraded.check(INSTALL).verdicts["parity"] == "fail", "the cache was not used"
    assert "somelib 1.0 -> 2.0" in upgraded.project.record().words
    assert upgraded.check(STRICT).ret == 0


def test_a_failure_names_the_function_of_the_library_that_got_slower(repo, packages):
    source = "import time\ndef answer(): return parse()\ndef parse(): time.sleep({})"
    packages.install("somelib", "1.0", source.format(0.0005))
    packages.publish("somelib", "1.0", source.format(0.0005))
    repo.write("lib.py", "import somelib\ndef answer(): return somelib.answer()")
    repo.project.configure(f"{TWO_ROUNDS}\ninstall_old_packages = true\ntolerance = {{ peak_rss_bytes = 'off' }}")
    repo.record()
    packages.install("somelib", "2.0", source.format(0.03))
    result = repo.check("--nnperf-machine=elsewhere")
    assert (result.verdicts["latency"], "drift" in result.verdicts) == ("fail", False)
    assert result.tests[0]["op_diff"][0]["name"] == "parse (somelib.py:3)"


def test_an_edit_beside_an_upgrade_fails_if_it_is_worse_and_is_otherwise_not_compared(upgraded):
    upgraded.write("lib.py", "import somelib\ndef answer(): return somelib.answer()")
    assert unmeasured(upgraded.check()) == "somelib 1.0 -> 2.0"
    upgraded.write("lib.py", "import somelib\ndef answer(): return somelib.answer() + 1")
    result = upgraded.check()
    assert result.verdicts["parity"] == "fail" and "could not be reproduced in full: somelib" in result.words


def test_a_version_that_is_gone_or_does_not_run_is_not_compared(upgraded, packages):
    result = upgraded.check(INSTALL)
    assert unmeasured(result) == "somelib 1.0 -> 2.0" and "somelib 1.0 cannot be installed: No match" in result.words
    packages.publish("somelib", "1.0", "raise ImportError('needs an older numpy')")
    result = upgraded.check(INSTALL)
    assert unmeasured(result) == "somelib 1.0 -> 2.0" and "needs an older numpy" in result.words


def test_baseline_python_runs_the_old_side_of_a_call_and_is_checked(upgraded, packages):
    python, site = packages.environment("old")
    packages.install("somelib", "1.0", ONE, site=site)
    assert upgraded.check(f"--nnperf-baseline-python={python}").verdicts["parity"] == "fail"
    upgraded.project.test("import lib\ndef test_model(nnperf): nnperf(lib.answer, reference=lib.answer)")
    assert upgraded.check(f"--nnperf-baseline-python={python}").verdicts["parity"] == "fail"
    upgraded.git("checkout", "test_it.py")
    packages.install("somelib", "2.0", TWO, site=site)
    assert unmeasured(upgraded.check(f"--nnperf-baseline-python={python}")) == "somelib 1.0 -> 2.0"


def test_indirect_imports_requirements_and_a_module_that_was_missing(repo, packages):
    top = "from importlib.metadata import version\ndef answer():\n    import deep\n    return deep.answer() + {}"
    top = top.format("float(version('checked'))")
    for name, source in (("top", top), ("deep", ONE), ("checked", ""), ("unused", "")):
        packages.install(name, "1.0", source, ["checked", "absent; extra == 'all'"] * (name == "top"))
        packages.publish(name, "1.0", source)
    repo.write("lib.py", "try:\n    from extra import answer\nexcept ImportError:\n    from top import answer")
    repo.record()
    recorded = json.loads(repo.project.baseline.read_text())["environment"]
    assert (list(recorded["packages"]), list(recorded["requirements"])) == (["deep", "top"], ["checked"])
    for name in ("checked", "unused"):
        packages.install(name, "2.0", "")
    assert repo.check(STRICT).ret == 0
    packages.install("deep", "2.0", ONE)
    packages.install("extra", "3.0", TWO)  # As top gave with the recorded versions.
    words = repo.check().words
    assert "its own: extra not installed -> 3.0" in words and "reproduced in full: deep 1.0 -> 2.0" in words
    assert repo.check(INSTALL, STRICT).ret == 0
    packages.install("extra", "3.0", ONE)
    assert repo.check(INSTALL).verdicts["parity"] == "fail"


def test_with_no_pins_diff_and_bisect_give_each_commit_the_packages_of_its_baseline(upgraded, packages, cli):
    good = upgraded.git("rev-parse", "HEAD")
    code, out, _ = cli("bisect", "test_it.py::test_model", "--good", good, "--bad", upgraded.commit())
    assert code == 2 and "since its baseline was recorded, somelib 1.0 -> 2.0" in " ".join(out.split())
    bad = upgraded.record()
    upgraded.commit()
    code, out, _ = cli("bisect", "test_it.py::test_model", "--good", good)
    assert code == 2 and "not compared" in out and " good " not in out
    packages.publish("somelib", "1.0", ONE)
    code, out, _ = cli("bisect", "test_it.py::test_model", "--good", good, "--install-old-packages=true")
    assert code == 1 and f"The first commit that fails is {bad[:10]}" in out
    assert cli("diff", good, bad, "--install-old-packages=true")[0] == 1


@pytest.fixture(params=["pip", "uv"])
def target(request, packages):
    return Installed.of(str(packages.environment("env", "uv = 0.9\n" * (request.param == "uv"))[0]))


@pytest.mark.slow
def test_each_installer_takes_one_wheel_without_its_requirements_or_todays_constraints(
    target, packages, tmp_path, monkeypatch
):
    packages.publish("somelib", "1.0", ONE, ["absent"])
    (tmp_path / "pins").write_text("somelib==2.0")
    for name in ("PIP_CONSTRAINT", "UV_CONSTRAINT"):
        monkeypatch.setenv(name, str(tmp_path / "pins"))
    folder = Path(install(target, "SomeLib", "1.0", tmp_path / "cache", tmp_path))
    installer = "uv" if "uv = " in (tmp_path / "env/pyvenv.cfg").read_text() else "pip"
    assert (folder / "somelib-1.0.dist-info/INSTALLER").read_text().strip() == installer
    (packages.index / "somelib-0.9.tar.gz").touch()
    with pytest.raises(InstallError, match="somelib"):
        install(target, "somelib", "0.9", tmp_path / "cache", tmp_path)
    assert [each.name for each in (tmp_path / "cache").glob("*/*") if each.is_dir()] == ["somelib-1.0"]


@pytest.mark.slow
def test_an_index_that_cannot_be_reached(target, tmp_path, monkeypatch):
    for name in ("PIP_NO_INDEX", "UV_OFFLINE"):
        monkeypatch.delenv(name)
    with socket.socket() as closed:  # It holds the port, and does not listen.
        closed.bind(("127.0.0.1", 0))
        url = f"http://user:secret@127.0.0.1:{closed.getsockname()[1]}/simple"
        for name, text in {"PIP_INDEX_URL": url, "UV_INDEX_URL": url, "UV_HTTP_RETRIES": "0", "no_proxy": "*"}.items():
            monkeypatch.setenv(name, text)
        with pytest.raises(InstallError, match="^the package index cannot be reached$"):
            install(target, "somelib", "1.0", tmp_path / "cache", tmp_path)


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("--index-url=file:///x", "1"),
        ("-e .", "1"),
        ("a @ file:///x.whl", "1"),
        ("file:///x.whl", "1"),
        ("../x", "1"),
        ("a\n", "1"),
        ("a", "1 --pre"),
        ("a", "1; os_name"),
        ("a", "*"),
        ("", "1"),
    ],
)
def test_an_option_a_url_or_a_path_never_reaches_the_installer(name, version, tmp_path, monkeypatch):
    monkeypatch.delattr("subprocess.run")
    with pytest.raises(InstallError, match="not a package's name and version"):
        install(Installed.here(), name, version, tmp_path, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_baseline_that_names_an_option_a_conda_build_or_another_python_is_not_compared(upgraded):
    for edit, words in (
        ({"packages": {"--user": "1.0"}}, "not a package's name"),
        ({"packages": {"somelib": "1.0 (conda)"}}, "it came from conda"),
        ({"python": "3.7"}, "Run this job on Python 3.7"),
    ):
        upgraded.project.edit_baseline(lambda data, edit=edit: data["environment"].update(edit))
        result = upgraded.check(INSTALL, STRICT)
        assert result.ret == 1 and words in result.words


@pytest.mark.parametrize(
    ("recorded", "platform", "expected"),
    [
        ({"somelib": "1.0+cu128"}, "here", []),
        ({"somelib": "1.0+patched"}, "here", ["somelib 1.0+patched -> 1.0+cpu"]),
        ({"gone": "1.0"}, "here", ["gone 1.0 -> not installed"]),
        ({"gone": "1.0"}, "elsewhere", []),
        ({"gone": "1.0", "somelib": "1.0+cu128"}, "here", []),
        ({"onnxruntime": "1.0"}, "here", []),
        ({"onnxruntime": "0.9"}, "here", ["onnxruntime 0.9 -> 1.0"]),
    ],
)
def test_what_counts_as_a_change(packages, recorded, platform, expected):
    packages.install("somelib", "1.0+cpu", "")
    packages.install("onnxruntime_gpu", "1.0", "")
    installed = Installed(sys.executable, "3", "here", [str(packages.site)])
    assert list(map(str, changes_since(Environment(platform, recorded), installed))) == expected
    assert installed.name_on_the_index("onnxruntime") == "onnxruntime-gpu"


def test_a_package_from_a_url_or_a_folder_changes_with_its_files(packages, tmp_path):
    (tmp_path / "source").mkdir()

    def versions(source):
        (tmp_path / "source/edited.py").write_text(source)
        editable = {"url": (tmp_path / "source").as_uri(), "dir_info": {"editable": True}}
        packages.install("edited", "1.0", "", **{"direct_url.json": json.dumps(editable)})
        packages.install("fetched", "1.0", source, **{"direct_url.json": '{"url": "file:///x.whl"}'})
        return {Installed.here().version(name) for name in ("edited", "fetched")}

    assert versions(ONE) == versions(ONE) and not versions(ONE) & versions(TWO)


@pytest.mark.slow
def test_an_override_of_uv_does_not_replace_the_old_version(packages, tmp_path, monkeypatch):
    target = Installed.of(str(packages.environment("env", "uv = 0.9\n")[0]))
    for version in ("1.0", "2.0"):
        packages.publish("somelib", version, "")
    monkeypatch.delenv("UV_NO_CONFIG")
    (tmp_path / "uv.toml").write_text("no-index = true\noverride-dependencies = ['somelib==2.0']")
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    with pytest.raises(InstallError, match="gave 2.0 in its place"):
        install(target, "somelib", "1.0", tmp_path / "cache", tmp_path)
    monkeypatch.delenv("UV_CONFIG_FILE")
    folder = install(target, "somelib", "1.0", tmp_path / "cache", tmp_path, ["--no-index"])
    assert Path(folder, "somelib-1.0.dist-info").is_dir()
