"""Keeping a session to its own revision of the project, and old code from changing anything that the user keeps.

The worst fault would be to time the new code twice. An editable install, a .pth file, an import hook, a variable or a
path in the code can each lead back to the working tree. So each is led to the session's own tree where it can be, and
whatever still comes from the wrong one is refused.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import marshal
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from ...core import private_copies
from ...core.errors import NnperfError
from ...core.files import short_digest
from ...core.units import some_of
from ...references.code import landlock
from ...subjects.call.sources import Owner, module_files, owner_of
from ...subjects.runners import OldTree, SideSpec

_CACHE_VARIABLE = re.compile(
    r"(HF_|TORCH_|KERAS_|XDG_\w+_)?HOME|\w+_CACHE(_DIR|_PATH)?|TORCH_EXTENSIONS_DIR|MPLCONFIGDIR"
)
"""The folders in which libraries and compilers keep what they build."""


def _confine(tree: OldTree, unreadable: Iterable[str]) -> None:
    """Gives the process private copies of the home and cache folders, and forbids it to write anywhere else.

    `unreadable` has the new versions of changed files, which a child process or native code could otherwise run.
    """
    private = Path(tree.top).parent.with_name("private")
    (private / "tmp").mkdir(parents=True, exist_ok=True)
    os.environ["TMPDIR"] = tempfile.tempdir = str(private / "tmp")
    for name, folder in list(os.environ.items()) if os.name == "posix" else ():
        if _CACHE_VARIABLE.fullmatch(name) and os.path.isabs(folder) and not folder.startswith(str(private.parent)):
            private_copies.link_folder(Path(folder), private / name)
            os.environ[name] = str(private / name)
    if tree.writable is None:
        return
    try:
        landlock.restrict(map(Path, tree.writable), set(map(Path, unreadable)))
    except OSError as error:
        raise NnperfError(f"it could not be kept from writing to your files (Landlock: {error.strerror}).") from None


class _Loader(SourceFileLoader):
    """Loads the project's modules. Only the working tree has bytecode, so both sides keep theirs under `folder`.

    It also serves a library that has no bytecode and may write none, which each session would compile again.
    """

    folder: str

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        key = short_digest(repr((self.path, sys.implementation.cache_tag, sys.flags.optimize)).encode() + source)
        with contextlib.suppress(OSError, EOFError, ValueError):
            cached: CodeType = marshal.loads(Path(self.folder, key).read_bytes())
            return cached
        code = self.source_to_code(source, self.path)
        with contextlib.suppress(OSError):
            Path(self.folder, key).write_bytes(marshal.dumps(code))
        return code


class RevisionGuard:
    """An import hook, and what an audit hook does about the files that are opened."""

    def __init__(self, spec: SideSpec) -> None:
        self._spec, self._working, self._copies = spec, spec.launch.top, spec.launch.installed_copies
        self.own, self._changed = (spec.tree.top, spec.tree.changed) if spec.tree else (self._working, frozenset())
        self._sources = {os.path.realpath(place): source for place, source in self._copies.items()}
        if spec.tree:
            self._sources[self._working] = ""
        self.opened, self._checked, self._private = set[str](), set[str](), set[str]()
        self._module_count, self._not_found = 0, dict[str, list[str]]()

    def _in_project(self, path: str) -> str | None:
        """The path from the top of the project, if it lies in a wrong tree. None for all other paths."""
        if not os.path.isabs(path):
            return None
        real = Path(os.path.realpath(path))
        for place, source in self._sources.items():
            if (
                real.is_relative_to(place)
                and (source or not _is_installed(real, place))
                and not real.is_relative_to(self.own)
            ):
                return (source / real.relative_to(place)).as_posix()
        return None

    def moved(self, path: str) -> str:
        inside = self._in_project(path)
        return path if inside is None else os.path.normpath(os.path.join(self.own, inside))

    def enter(self) -> None:
        """Takes on the launch's path and folder. PYTHONPATH leads its child processes to the same code."""
        launch, interpreter = self._spec.launch, self._spec.interpreter
        sys_path = [*interpreter.overlay, *launch.sys_path]
        if interpreter.python:  # It has a library and packages of its own.
            sys_path = [*interpreter.overlay, *filter(self._is_in_working_tree, launch.sys_path), *sys.path]
            os.environ["PATH"] = os.pathsep.join((os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)))
        sys.path[:] = map(self.moved, sys_path)
        for name, text in os.environ.items():
            os.environ[name] = os.pathsep.join(map(self.moved, text.split(os.pathsep)))
        elsewhere = [os.path.dirname(self.moved(place)) for place in (*self._copies, *_editable_packages())]
        own = [each for each in (*sys.path, *elsewhere) if self._sources and Path(each).is_relative_to(self.own)]
        if own := [*interpreter.overlay, *own]:
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (*own, os.environ.get("PYTHONPATH"))))
        os.makedirs(self.moved(launch.folder), exist_ok=True)
        os.chdir(self.moved(launch.folder))
        _Loader.folder = os.path.join(launch.shared, "bytecode")
        os.makedirs(_Loader.folder, exist_ok=True)
        if self._spec.tree:
            _confine(self._spec.tree, self._new_versions())
        sys.meta_path.insert(0, self)

    def before_writing(self, path: str, keeps_content: bool) -> None:
        """A scratch copy has links in place of the files that git does not hold. The written one becomes a copy."""
        if path not in self._private:
            self._private.add(path)
            if self._spec.tree and path.startswith(scratch := self._spec.launch.scratch + os.sep):
                with contextlib.suppress(OSError):  # The write itself will fail, and say why.
                    private_copies.make_private(path, scratch, keeps_content=keeps_content)

    def _is_in_working_tree(self, path: str) -> bool:
        real = Path(os.path.realpath(path))
        return real.is_relative_to(self._working) and not _is_installed(real, self._working)

    def _new_versions(self) -> Iterator[str]:
        """The changed files of the working tree, with their bytecode."""
        for file in (os.path.join(self._working, path) for path in self._changed):
            for each in (file, importlib.util.cache_from_source(file)) if file.endswith(".py") else (file,):
                if os.path.isfile(each) and os.path.realpath(each) == each and owner_of(each) is not Owner.PLUGIN:
                    yield each

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if self._not_found.get(name) == sys.path:  # Searching before Python would double the cost of a failing import.
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if not spec:
            self._not_found[name] = list(sys.path)
        if not (spec and spec.has_location and spec.origin):
            return spec
        if is_own := self._may_be_in_project(spec.origin):
            spec = self._in_own_tree(name, spec)
        if type(spec.loader) is SourceFileLoader and spec.origin:
            is_never_cached = sys.dont_write_bytecode and not os.path.exists(spec.cached or "")
            if is_never_cached or (is_own and spec.origin.startswith(self.own)):
                spec.loader = _Loader(name, spec.origin)
        return spec

    def _in_own_tree(self, name: str, spec: ModuleSpec) -> ModuleSpec:
        assert spec.origin
        inside = self._in_project(spec.origin)
        if inside is None:
            return spec
        folders, file = spec.submodule_search_locations, self.moved(spec.origin)
        if os.path.exists(file):
            # What an install has built stays where it is, and is found second.
            inner = folders and [*map(self.moved, folders), *(each for each in folders if each in self._copies)]
            return importlib.util.spec_from_file_location(name, file, submodule_search_locations=inner) or spec
        if inside not in self._changed:
            return spec
        beside = os.path.dirname(os.path.dirname(file) if folders else file)
        if found := importlib.machinery.PathFinder.find_spec(name, [beside]):
            return found
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    def _files_used(self) -> Iterator[str]:
        if self._module_count != (count := len(sys.modules)):
            self._module_count = count
            yield from module_files().values()
        while self.opened:
            path = self.opened.pop()
            with contextlib.suppress(ValueError):
                path = importlib.util.source_from_cache(path)
            yield path

    def note_sessions(self) -> None:
        """Notes the model files that onnxruntime opens. It does so natively, where no audit hook sees it."""
        native = sys.modules["onnxruntime.capi._pybind_state"]
        start = native.InferenceSession.__init__

        def noting(session: Any, options: Any, model: Any, is_path: bool, *others: Any) -> None:
            if is_path:
                sys.audit("open", model, "r", os.O_RDONLY)
            start(session, options, model, is_path, *others)

        native.InferenceSession.__init__ = noting

    def check(self, also: Iterable[str] = ()) -> None:
        """Raises NnperfError if anything that differs between the trees has come from the wrong one."""
        unchecked = {*self._files_used(), *also} - self._checked if self._changed else set()
        self._checked |= unchecked
        ours = filter(self._may_be_in_project, unchecked)
        if wrong := sorted(self._changed.intersection(map(self._in_project, ours))):
            raise NnperfError(
                f"it took {some_of(wrong)} from the working tree, so the new code would have been timed twice. "
                "Reach the project's files by paths relative to the test, and do not import it before pytest starts."
            )

    def _may_be_in_project(self, file: str) -> bool:
        """A quick test that spares thousands of library files a look at the disk."""
        owner = owner_of(file)
        return owner is Owner.PROJECT or (owner is not Owner.PLUGIN and file.startswith(tuple(self._copies)))


def _is_installed(path: Path, tree: str) -> bool:
    """The environment may lie in the tree. So may the tree in the environment, as /usr/src/app does."""
    prefix = Path(os.path.realpath(sys.prefix))
    return "site-packages" in path.parts or (path.is_relative_to(prefix) and Path(tree) in prefix.parents)


def _editable_packages() -> list[str]:
    """Where setuptools' editable installs lead their imports."""
    finders = (module for name, module in sys.modules.items() if name.startswith("__editable__"))
    return [place for finder in finders for place in getattr(finder, "MAPPING", {}).values()]
