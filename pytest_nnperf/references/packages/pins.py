"""The versions that a revision of the project pins, and how they differ from today's."""

from __future__ import annotations

import contextlib
import logging
import os
import posixpath
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from ..code.revisions import Revisions
from ..reproduction import NOT_INSTALLED, Change
from . import lock_files
from .installed import in_build_of, is_met, label_of, package_key
from .lock_files import FIND_LINKS, FORMATS, Entries, Format, Include, Index, Pin

_log = logging.getLogger(__name__)
_EXTRA_OR_GROUP = re.compile(r"""extra *[=!]= *["'][^"']*["']|["'][^"']*["'] +(not +)?in +(extras|dependency_groups)""")


def _applies(marker: str) -> bool:
    """Nothing says which extras and groups were installed, so each clause on one counts as true."""
    from packaging.markers import Marker

    with contextlib.suppress(ValueError, KeyError):
        return not marker or Marker(_EXTRA_OR_GROUP.sub("os_name != ''", marker)).evaluate()
    return True


@dataclass
class PinFile:
    """One file, with those that it includes."""

    is_main: bool
    """Whether it lies in or above the rootdir, or in a requirements folder there. Others may serve docs or examples."""
    is_complete: bool
    versions: dict[str, set[str]] = field(default_factory=dict)
    indexes: list[Index] = field(default_factory=list)
    is_readable: bool = True


class Pins:
    """The pins of a commit, or with None of the working tree. `files` has those that take precedence first."""

    def __init__(self, revisions: Revisions, commit: str | None) -> None:
        self._revisions, self._commit, self.files = revisions, commit, dict[str, PinFile]()
        top = revisions.project.top
        root = PurePosixPath((commit and revisions.path_at(commit, top / revisions.root)) or revisions.root)
        paths = [PurePosixPath(x) for x in revisions.paths(commit) if x.endswith((".txt", ".toml", ".lock"))]
        found = []
        for rank, kind in enumerate(FORMATS):
            for path in (each for each in paths if any(map(each.match, kind.patterns))):
                folder = path.parent.parent if path.parent.name.startswith("requirements") else path.parent
                is_main = root.is_relative_to(folder)
                found.append(((not is_main, -len(folder.parts), rank, len(path.name), str(path)), is_main, kind))
        for (*_, name), is_main, kind in sorted(found):
            self.files[name] = self._read(name, kind, is_main)

    def _entries(self, path: str, kind: Format, seen: set[str]) -> Entries:
        seen.add(path)
        folder = posixpath.dirname(path)
        for entry in kind.read(self._revisions.text(self._commit, path)):
            if isinstance(entry, Include):
                included = posixpath.normpath(posixpath.join(folder, entry.path))
                if included not in seen and not included.startswith("../"):
                    yield from self._entries(included, Format((), lock_files.requirements), seen)
            elif isinstance(entry, Index):
                location = os.path.expandvars(entry.location)
                if entry.option == FIND_LINKS and (beside := self._revisions.project.top / folder / location).exists():
                    location = str(beside)
                yield entry._replace(location=location, package=package_key(entry.package))
            else:
                yield entry

    def _read(self, path: str, kind: Format, is_main: bool) -> PinFile:
        file = PinFile(is_main, kind.is_complete)
        try:
            for entry in self._entries(path, kind, set()):
                if isinstance(entry, Index):
                    file.indexes.append(entry)
                elif isinstance(entry, Pin) and _applies(entry.marker):
                    file.versions.setdefault(package_key(entry.name), set()).add(entry.version)
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            _log.info("%s at %s pins nothing, as it cannot be read: %r", path, self._commit or "present", error)
            return PinFile(is_main, is_complete=False, is_readable=False)
        return file

    @property
    def names(self) -> set[str]:
        return {name for file in self.files.values() if file.is_main for name in file.versions}

    def in_file(self, path: str | None, name: str) -> set[str]:
        return self.files[path].versions.get(name, set()) if path in self.files else set()

    def deciding_file(self, name: str, installed: str, also: Collection[str] = ()) -> str | None:
        """The first file that pins the installed version, or else the first main file that pins the package.

        Only main files count, and those in `also`.
        """
        paths = [path for path, file in self.files.items() if name in file.versions and (file.is_main or path in also)]
        matching = (path for path in paths if any(is_met(pin, installed) for pin in self.in_file(path, name)))
        return next(matching, None) or next((path for path in paths if self.files[path].is_main), None)

    def of(self, name: str, installed: str) -> set[str]:
        return self.in_file(self.deciding_file(name, installed, self.files), name)

    def has(self, name: str, installed: str) -> bool:
        return any(is_met(pin, installed) for pin in self.of(name, installed))

    def index_options(self, name: str) -> list[str]:
        """The options that make an installer look where the project's files say."""
        files = [file for file in self.files.values() if file.is_main or name in file.versions]
        indexes = dict.fromkeys(index for file in files for index in file.indexes)
        own = [each for each in indexes if each.package == name][:1]
        chosen = own or [each for each in indexes if not each.package]
        first = [each for each in chosen if each.option == lock_files.INDEX][:1]
        others = (each for each in chosen if each.option != lock_files.INDEX)
        return [f"{each.option}={each.location}" if each.location else each.option for each in (*first, *others)]


def version_among(pins: Collection[str], installed: str) -> str:
    """The pin that is for the installed build. If several are left, the text is no version, and cannot be installed."""
    alike = [each for each in pins if label_of(each) == label_of(installed)]
    return " or ".join(sorted(alike or pins))


def _before_and_after(then: Pins, now: Pins, name: str, installed: str) -> tuple[set[str], set[str]]:
    """A package's pins in the file that decides. They may have moved there from another file."""
    edited = [path for path in {*then.files, *now.files} if then.in_file(path, name) != now.in_file(path, name)]
    if not edited:
        return set(), set()
    path = now.deciding_file(name, installed, edited)
    left = (then.in_file(each, name) for each in then.files if each in edited and (path or then.files[each].is_main))
    before = then.in_file(path, name) or then.in_file(then.deciding_file(name, installed), name) or next(left, set())
    if not before and path in then.files and then.files[path].is_complete:
        before = {NOT_INSTALLED}
    return before, now.in_file(path, name)


def changes_between(then: Pins, now: Pins, installed: dict[str, str]) -> Iterator[Change]:
    """The installed packages whose pins have changed. `Change.now` is today's pin if that is not what is installed."""
    for name, version in installed.items():
        before, after = _before_and_after(then, now, name, version)
        kept = before & after if after else before
        if not before or before == after or any(is_met(pin, version) for pin in kept):
            continue
        old = version_among(before - after or before, version)
        if after and not any(is_met(pin, version) for pin in after):
            yield Change(name, old, version_among(after, version))
        else:
            names_the_build = any(map(label_of, (*before, *after)))
            yield Change(name, old if names_the_build else in_build_of(old, version), version)
