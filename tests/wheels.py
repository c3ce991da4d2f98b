"""Made-up packages: wheels in a local folder, and environments that have them installed."""

import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path


def files_of(name, version, source, requires=(), **metadata):
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    files = {
        f"{name}.py": source,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: test\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        **{f"{info}/{file}": text for file, text in metadata.items()},
    }
    return files | {f"{info}/RECORD": "".join(f"{path},{hash(text)},\n" for path, text in files.items())}


class Packages:
    """`site` is on the path of this process and its workers. `index` is all that pip and uv can install from."""

    def __init__(self, folder, monkeypatch):
        self.site, self.index, self._folder = folder / "site-packages", folder / "index", folder
        for each in (self.site, self.index):
            each.mkdir()
        monkeypatch.syspath_prepend(self.site)
        for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
            monkeypatch.delenv(name)
        variables = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": self.index}
        variables |= {"UV_NO_CONFIG": "1", "UV_OFFLINE": "1", "UV_FIND_LINKS": self.index}
        variables |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    def publish(self, name, version, source, requires=()):
        with zipfile.ZipFile(self.index / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            for path, text in files_of(name, version, source, requires).items():
                wheel.writestr(
                    path, "".join(f"{x.split(',')[0]},,\n" for x in text.split()) if "RECORD" in path else text
                )

    def install(self, name, version, source, requires=(), site=None, **metadata):
        site = site or self.site
        self.uninstall(name, site)
        for path, text in files_of(name, version, source, requires, **metadata).items():
            (site / path).parent.mkdir(exist_ok=True)
            (site / path).write_text(text)

    def uninstall(self, name, site=None):
        for path in [*(site or self.site).glob(f"{name}-*.dist-info/*"), *(site or self.site).glob(f"{name}[-.]*")]:
            path.rmdir() if path.is_dir() else path.unlink()
        sys.path_importer_cache.clear()

    def environment(self, name, config=""):
        """Another interpreter that has this one's packages. Returns it, and its own site-packages."""
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", self._folder / name], check=True)
        (site,) = (self._folder / name).glob("lib/*/site-packages")
        (site / "ours.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
        with open(self._folder / name / "pyvenv.cfg", "a") as file:
            file.write(config)
        return self._folder / name / "bin" / "python", site
