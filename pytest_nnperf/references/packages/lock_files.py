"""The formats of the files that pin packages and name their indexes.

To add a format, write a function that yields its `Pin` and `Index` entries, and list it in `FORMATS`.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import tomli

from ...core.files import short_digest

INDEX, EXTRA_INDEX, FIND_LINKS = "--index-url", "--extra-index-url", "--find-links"
_LONG_OPTIONS = {"-i": INDEX, "-f": FIND_LINKS, "-r": "--requirement", "-c": "--constraint"}
_BARE_URL = re.compile(r"(?:-e +|--editable[ =]+)?([\w+]+://\S*(?:[#&]egg=([\w.-]+)|/([\w.]+)-\d[^/\s]*\.whl)\S*)")
"""A URL that gives its package's name. `pip freeze` writes an editable clone so, and `uv export` a wheel."""


class Pin(NamedTuple):
    name: str
    version: str
    marker: str = ""


class Index(NamedTuple):
    option: str
    """The option of pip and uv that takes the location."""
    location: str
    package: str = ""
    """The only package that comes from it, if there is one."""


class Include(NamedTuple):
    path: str


Entries = Iterator[Pin | Index | Include]


def _version(version: str, source: object) -> str:
    """A version from a URL or a repository changes with its source, which may hold a password."""
    return f"{version} (path or URL {short_digest(repr(source).encode())[:8]})" if source else version


def _locked(package: Mapping[str, Any], marker: str = "", index: str = "", source: object = None) -> Entries:
    if "version" in package or source:
        yield Pin(package["name"], _version(package.get("version", "unknown"), source), marker)
    if index and not index.startswith("https://pypi.org/"):  # The user may have configured a mirror of that.
        yield Index(INDEX if "://" in index else FIND_LINKS, index, package["name"])


def _uv_lock(text: str) -> Entries:
    for package in tomli.loads(text).get("package", ()):
        source, marker = package.get("source", {}), " or ".join(package.get("resolution-markers", ()))
        if source.keys().isdisjoint(("editable", "virtual", "directory")):
            yield from _locked(package, marker, source.get("registry", ""), "registry" not in source and source)


def _pylock(text: str) -> Entries:
    for package in tomli.loads(text).get("packages", ()):
        source = package.get("vcs") or package.get("archive")
        yield from _locked(package, package.get("marker", ""), package.get("index", ""), source)


def _poetry_lock(text: str) -> Entries:
    for package in tomli.loads(text).get("package", ()):
        source, markers = package.get("source", {}), package.get("markers", "")
        marker = " or ".join(markers.values()) if isinstance(markers, dict) else markers
        if source.get("type") == "legacy":
            yield from _locked(package, marker, source["url"])
        elif source.get("type") != "directory":
            yield from _locked(package, marker, source=source)


def _pdm_lock(text: str) -> Entries:
    for package in tomli.loads(text).get("package", ()):
        if "path" not in package:
            yield from _locked(package, package.get("marker", ""), source=package.get("revision") or package.get("url"))


def _requirement(text: str) -> Entries:
    from packaging.requirements import InvalidRequirement, Requirement

    with contextlib.suppress(InvalidRequirement):  # A path names no package.
        requirement = Requirement(text)
        exact = [each.version for each in requirement.specifier if each.operator in ("==", "===")]
        for version in [_version("unknown", requirement.url)] if requirement.url else exact:
            if not version.endswith("*"):
                yield Pin(requirement.name, version, str(requirement.marker or ""))


def requirements(text: str) -> Entries:
    for line in re.sub(r"(?m)(^|[ \t])#.*", "", text).replace("\\\n", "").splitlines():
        if url := _BARE_URL.match(line.lstrip()):
            line = f"{url[2] or url[3]} @ {url[1]}{line.lstrip()[url.end() :]}"
        if not line.lstrip().startswith("-"):
            yield from _requirement(re.split(r"\s--", line)[0].strip())
        for written, value in re.findall(r"(?<!\S)(-[ifrc]|--[\w-]+)[\s=]*(\"[^\"]*\"|'[^']*'|(?!-)\S*)", line):
            if (option := _LONG_OPTIONS.get(written, written)) in ("--requirement", "--constraint"):
                yield Include(value.strip("\"'"))
            elif option in (INDEX, EXTRA_INDEX, FIND_LINKS, "--no-index"):
                yield Index(option, value.strip("\"'"))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _uv_indexes(settings: Mapping[str, Any]) -> Entries:
    for table in (settings, settings.get("pip", {})):
        for option in (INDEX, EXTRA_INDEX, FIND_LINKS):
            yield from (Index(option, each) for each in _as_list(table.get(option.removeprefix("--"), [])))
    for index in settings.get("index", ()):
        is_flat = index.get("format") == "flat"
        for package, sources in settings.get("sources", {}).items():
            if any(each.get("index", "") == index.get("name") and "marker" not in each for each in _as_list(sources)):
                yield Index(FIND_LINKS if is_flat else INDEX, index["url"], package)
        if not index.get("explicit"):
            yield Index(FIND_LINKS if is_flat else INDEX if index.get("default") else EXTRA_INDEX, index["url"])


def _pyproject(text: str) -> Entries:
    document = tomli.loads(text)
    project, tools = document.get("project", {}), document.get("tool", {})
    uv, poetry, pdm = (tools.get(name, {}) for name in ("uv", "poetry", "pdm"))
    groups = [project.get("dependencies", ()), *project.get("optional-dependencies", {}).values()]
    groups += document.get("dependency-groups", {}).values()
    groups += (uv.get(f"{kind}-dependencies", ()) for kind in ("dev", "constraint", "override"))
    for line in (each for group in groups for each in group if isinstance(each, str)):
        yield from _requirement(line)
    yield from _uv_indexes(uv)
    for source in (*poetry.get("source", ()), *pdm.get("source", ())):
        if "url" in source and source.get("priority") != "explicit":
            option = INDEX if source.get("name") == "pypi" or source.get("priority") == "primary" else EXTRA_INDEX
            yield Index(FIND_LINKS if source.get("type") == "find_links" else option, source["url"])


class Format(NamedTuple):
    patterns: tuple[str, ...]
    read: Callable[[str], Entries]
    is_complete: bool = False
    """Whether it lists every package of the environment, so that one which it lacks was not installed."""


FORMATS = (
    Format(("uv.lock",), _uv_lock, is_complete=True),
    Format(("pylock.toml", "pylock.*.toml"), _pylock, is_complete=True),
    Format(("poetry.lock",), _poetry_lock, is_complete=True),
    Format(("pdm.lock",), _pdm_lock, is_complete=True),
    Format(("*requirements*.txt", "*constraints*.txt", "requirements*/*.txt", "requirements*.lock"), requirements),
    Format(("pyproject.toml",), _pyproject),
    Format(("uv.toml",), lambda text: _uv_indexes(tomli.loads(text))),
)
"""Where two files of a folder pin a package, the earlier format decides."""
