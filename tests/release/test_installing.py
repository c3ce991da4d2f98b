import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests import models

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
OFFLINE = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), *OFFLINE], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", ROOT, "--wheel-dir", folder)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_its_schemas_templates_and_type_marker(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    schemas = [f"schemas/{name}.schema.json" for name in ("baseline", "report", "settings")]
    templates = [f"report/templates/page.{kind}" for kind in ("html", "css", "js")]
    assert {f"pytest_nnperf/{name}" for name in ("py.typed", *schemas, *templates)} <= set(names)
    assert any(name.endswith("LICENSE") for name in names) and not any(name.startswith("tests") for name in names)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_elsewhere_it_records_and_fails_a_regression(project, wheel, source, tmp_path, monkeypatch):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    pip("install", wheel if source == "wheel" else f"git+{ROOT.as_uri()}", "--target", tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    project.test(f"import pytest_nnperf\nassert pytest_nnperf.__file__.startswith({str(tmp_path)!r})", "conftest.py")
    project.record(in_subprocess=True)
    project.save(models.mlp((32, 128, 16)))
    assert project.check("--nnperf-report=page.html", in_subprocess=True).verdicts["flops"] == "fail"
    assert "32x64 -&gt; 32x128" in (project.path / "page.html").read_text(encoding="utf-8")
