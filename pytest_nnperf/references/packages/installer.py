"""Installing one old version of a package into a folder of the cache, with pip or uv.

A baseline may come from a stranger. So only a valid name and version are accepted, only a wheel is installed, and it
comes from an index that the user or the project's files name. No environment is changed.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from ...core import scratch
from ...core.errors import brief
from ...core.files import building, short_digest
from ...measure.worker import StoppedError
from ..commands import run_command
from .installed import Installed, is_met

_INDEX_VARIABLES = re.compile(r"(PIP|UV)_.*(INDEX|INDEX_URL|FIND_LINKS)")
_WITHOUT_CONSTRAINTS = {"PIP_CONSTRAINT": os.devnull, "UV_CONSTRAINT": os.devnull, "UV_OVERRIDE": os.devnull}
"""A team's constraints pin today's versions."""
_SLOWEST_INSTALL_S = 1800


class InstallError(Exception):
    """The message is a clause that says why a package cannot be had."""


def without_credentials(text: str) -> str:
    return re.sub(r"//[^/\s]*@", "//", text)


def _installer(target: Installed) -> list[str]:
    config = Path(target.executable).parent.parent / "pyvenv.cfg"
    is_made_by_uv = config.is_file() and "\nuv = " in config.read_text("utf-8", "replace")
    uv, has_pip = shutil.which("uv"), target.version("pip")
    if uv and (is_made_by_uv or not has_pip):
        return [uv, "pip", "install", "--python", target.executable, "--link-mode=copy"]
    if not has_pip:
        raise InstallError("this environment has no pip, and uv is not on PATH")
    return [target.executable, "-m", "pip", "install", "--no-input", "--no-user", "--no-compile", "--retries=2"]


def _cause(output: str) -> str:
    output = re.sub(r"(https?://[^/\s]+)[^\s)`]*", r"\1", without_credentials(output))  # A path may hold a token too.
    lines = [line for line in output.splitlines() if line.strip() and "[notice]" not in line]
    if any(re.search("Retrying|Failed to fetch|error sending request", line) for line in lines):
        return "the package index cannot be reached"
    errors = [line for line in lines if line.startswith("ERROR: ")]
    return brief((errors[-1] if errors else " ".join(lines)).removeprefix("ERROR: ")).rstrip(".")


def _run_installer(words: Sequence[str], version: str, site: Path, folder: Path) -> None:
    shutil.rmtree(site, ignore_errors=True)
    code, output = run_command(words, folder, os.environ | _WITHOUT_CONSTRAINTS, _SLOWEST_INSTALL_S)
    if code:
        raise InstallError(_cause(output))
    found = [each.version for each in metadata.distributions(path=[str(site)])]
    if not (found and is_met(version, found[0])):
        raise InstallError(f"the installer gave {found[0] if found else 'nothing'} in its place. Remove its override")


def install(target: Installed, name: str, version: str, cache: Path, root: Path, indexes: Sequence[str] = ()) -> str:
    """The folder that holds that version for `target`, which is installed only once. Raises InstallError.

    `indexes` are options for the installer. It runs in `root`, where uv finds the project's own settings. Those may
    override or constrain the version, so uv gets a second try outside the project.
    """
    try:
        name, version = canonicalize_name(name, validate=True), str(Version(version))
    except ValueError:
        raise InstallError("that is not a package's name and version") from None
    configured = sorted(f"{key}={text}" for key, text in os.environ.items() if _INDEX_VARIABLES.fullmatch(key))
    source = short_digest(without_credentials(repr((configured, list(indexes)))).encode())[:8]
    folder = cache / f"{target.python}-{target.platform}-{source}" / f"{name}-{version}"
    try:
        with building(folder, cache) as partial:
            if partial:
                site = partial / "site-packages"
                options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--target={site}", *indexes]
                words = [*_installer(target), *options, "--", f"{name}=={version}"]
                try:
                    _run_installer(words, version, site, root)
                except InstallError:
                    if words[0] == target.executable:
                        raise
                    with scratch.folder() as elsewhere:
                        _run_installer(words, version, site, elsewhere)
    except StoppedError:
        raise InstallError(f"installing it took over {_SLOWEST_INSTALL_S // 60} minutes") from None
    except OSError as error:
        raise InstallError(f"{error.filename or cache} cannot be used ({error.strerror})") from None
    return str(folder / "site-packages")
