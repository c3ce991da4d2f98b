"""Keeping a worker to its own revision of the project.

The worst fault would be to time the new code twice. An editable install, a .pth file, an import hook, a variable or a
path in the code can each lead back to the working tree. So each is led to the worker's own tree where it can be, and
whatever still comes from the wrong one is refused.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from ...core.errors import NnperfError
from ...core.units import some_of
from ...subjects.call.hosted import TestToRun
from ...subjects.call.sessions import native_module
from ...subjects.call.sources import Owner, module_files, owner_of
from ...subjects.runners import Interpreter
from . import read_only

_AFTER_NATIVE_SESSIONS = "onnxruntime.capi.onnxruntime_inference_collection"
"""The module that onnxruntime imports just after its native one."""


class RevisionGuard:
    """An import hook and an audit hook. `copies` maps each installed copy of the project to its source in a tree."""

    def __init__(
        self,
        working: str,
        own: str,
        copies: Mapping[str, str],
        changed_file: str | None = None,
        read_only: Sequence[str] = (),
        scratch: str = "",
    ) -> None:
        self.own, self._copies, self._read_only, self._scratch = own, copies, read_only, scratch
        self._working = working
        self._sources = {os.path.realpath(place): source for place, source in copies.items()}
        if own != working:
            self._sources[working] = ""
        self._changed = set(json.loads(Path(changed_file).read_text())) if changed_file else set()
        self._opened: set[str] = set()
        self._checked: set[str] = set()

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

    def enter(self, test: TestToRun, interpreter: Interpreter) -> None:
        """Takes on the test's path, variables and folder. PYTHONPATH leads its child processes to the same code."""
        sys_path, environment, folder = [*interpreter.overlay, *test.sys_path], test.environment, test.folder
        if interpreter.python:  # It has a library and packages of its own.
            sys_path = [*interpreter.overlay, *filter(self._is_in_working_tree, test.sys_path), *sys.path]
            programs = os.pathsep.join((os.path.dirname(sys.executable), environment.get("PATH", os.defpath)))
            environment = {**environment, "PATH": programs, "PYTHONPATH": ""}
        sys.path[:] = map(self.moved, sys_path)
        for place in [each for each in sys.path_importer_cache if owner_of(f"{each}{os.sep}") is Owner.PROJECT]:
            del sys.path_importer_cache[place]  # Its list of files may be older than this run.
        os.environ.clear()
        for name, text in environment.items():
            os.environ[name] = os.pathsep.join(map(self.moved, text.split(os.pathsep)))
        elsewhere = [os.path.dirname(self.moved(place)) for place in (*self._copies, *_editable_packages())]
        own = [each for each in (*sys.path, *elsewhere) if self._sources and Path(each).is_relative_to(self.own)]
        if own := [*interpreter.overlay, *own]:
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (*own, os.environ.get("PYTHONPATH"))))
        os.makedirs(self.moved(folder), exist_ok=True)
        os.chdir(self.moved(folder))
        sys.dont_write_bytecode = not self._changed  # Only the scratch tree is ours to write to.
        if self._read_only:
            read_only.enforce(self._read_only, self.own, self._scratch, list(self._new_versions()))
        sys.meta_path.insert(0, self)
        sys.addaudithook(self._audit)
        self._note_sessions()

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
        """Asks the other finders, and answers with the same place in our own tree."""
        if name == _AFTER_NATIVE_SESSIONS:
            self._note_sessions()
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or not spec.has_location or not spec.origin or owner_of(spec.origin) is Owner.PLUGIN:
            return spec
        inside = self._in_project(spec.origin)
        if inside is None:
            return spec
        folders, file = spec.submodule_search_locations, self.moved(spec.origin)
        if os.path.exists(file):
            # What an install has built stays where it is, and is found second.
            inner = folders and [*map(self.moved, folders), *(each for each in folders if each in self._copies)]
            return importlib.util.spec_from_file_location(name, file, submodule_search_locations=inner)
        if inside not in self._changed:
            return spec
        beside = os.path.dirname(os.path.dirname(file) if folders else file)
        if found := importlib.machinery.PathFinder.find_spec(name, [beside]):
            return found
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | bytes | os.PathLike) and not arguments[2] & os.O_WRONLY:
            self._opened.add(os.path.abspath(os.fsdecode(arguments[0])))

    def files_used(self) -> Iterator[str]:
        yield from module_files().values()
        for path in list(self._opened):
            with contextlib.suppress(ValueError):
                path = importlib.util.source_from_cache(path)
            yield path

    def _note_sessions(self) -> None:
        """Notes the model files that onnxruntime opens. It does so natively, where no audit hook sees it."""
        if native := native_module():
            start = native.InferenceSession.__init__

            def noting(session: Any, options: Any, model: Any, is_path: bool, *others: Any) -> None:
                if is_path:
                    self._opened.add(os.path.abspath(model))
                start(session, options, model, is_path, *others)

            native.InferenceSession.__init__ = noting

    def check(self, also: Iterable[str] = ()) -> None:
        """Raises NnperfError if anything that differs between the trees has come from the wrong one."""
        unchecked = {*self.files_used(), *also} - self._checked if self._changed else set()
        self._checked |= unchecked
        ours = (file for file in unchecked if owner_of(file) is not Owner.PLUGIN and self._may_be_in_project(file))
        if wrong := sorted(self._changed.intersection(map(self._in_project, ours))):
            raise NnperfError(
                f"it took {some_of(wrong)} from the working tree, so the new code would have been timed twice. "
                "Reach the project's files by paths relative to the test, and do not import it before pytest starts."
            )

    def _may_be_in_project(self, file: str) -> bool:
        """A quick test that spares thousands of library files a look at the disk."""
        return owner_of(file) is Owner.PROJECT or file.startswith(tuple(self._copies))


def _is_installed(path: Path, tree: str) -> bool:
    """The environment may lie in the tree. So may the tree in the environment, as /usr/src/app does."""
    prefix = Path(os.path.realpath(sys.prefix))
    return "site-packages" in path.parts or (path.is_relative_to(prefix) and Path(tree) in prefix.parents)


def _editable_packages() -> list[str]:
    """Where setuptools' editable installs lead their imports."""
    finders = (module for name, module in sys.modules.items() if name.startswith("__editable__"))
    return [place for finder in finders for place in getattr(finder, "MAPPING", {}).values()]
