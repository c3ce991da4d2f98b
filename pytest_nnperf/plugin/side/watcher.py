"""Watching what each test of a session uses: its files, its packages and its memory.

Tests share modules and fixtures, and only the first to need one makes it. So whatever happens is noted under a scope:
the module that is being imported, the fixture that is being set up, or else the test. A test has used all that its own
scope leads to, whichever tests ran before it.
"""

from __future__ import annotations

import builtins
import contextlib
import cProfile
import ctypes
import functools
import importlib.machinery
import importlib.util
import os
import pathlib
import socket
import sys
import tempfile
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import pytest

from ...core.file_events import FileEvents
from ...measure import system
from ...subjects.call.sources import Owner, module_files, owner_of, place_of
from ...subjects.usage import Usage

SESSION, OURS = "", "pytest_nnperf"
"""The scope of pytest's own start, which every test shares, and that of measuring, which none does."""
_STARTS_A_PROCESS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn", "os.fork", "os.exec")
_RUNNER = tuple(f"{os.sep}{name}{os.sep}" for name in ("_pytest", "pluggy", "iniconfig"))
_IMPORT_SYSTEM = ("<frozen importlib", os.path.join(os.path.dirname(importlib.__file__), "metadata"))
_SITECUSTOMIZE = """
import importlib.machinery, importlib.util, os, sys
class Finder:
    def find_spec(name, path=None, target=None, log={log!r}):
        if path is None:
            with open(log, "a") as file:
                print(name, file=file)
sys.meta_path.insert(0, Finder)
sys.path.remove({folder!r})
if spec := importlib.machinery.PathFinder.find_spec("sitecustomize"):
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
"""
"""A Python child process runs this at its start, and so logs what it imports."""


class RunFunctions:
    def __init__(self) -> None:
        self._profiles: list[cProfile.Profile] = []

    def _start_here(self, *event: Any) -> None:
        with contextlib.suppress(ValueError):  # Another profiler is in use.
            (profile := cProfile.Profile(subcalls=False, builtins=False)).enable()
            self._profiles.append(profile)

    def start(self) -> None:
        self._start_here()
        if sys.version_info < (3, 12):  # From then on, one profiler sees every thread.
            threading.setprofile(self._start_here)

    def stop(self) -> set[tuple[str, int]]:
        """The file and the first line of each function that has run since the start."""
        threading.setprofile(None)
        profiles, self._profiles = self._profiles, []
        for profile in profiles:
            profile.disable()
        codes: list[Any] = [each.code for profile in profiles for each in profile.getstats()]
        places = {(code.co_filename, code.co_firstlineno) for code in codes if not isinstance(code, str)}
        return {place for place in places if owner_of(place[0]) is Owner.PROJECT}


def _caller() -> str:
    """The file of the code that caused an event. Python's own library only acts for others, except in an import."""
    frame: FrameType | None = sys._getframe(2)
    while frame:
        file = frame.f_code.co_filename
        if file.startswith(_IMPORT_SYSTEM) or owner_of(file) not in (Owner.PYTHON, Owner.PLUGIN):
            return file
        if owner_of(file) is Owner.PLUGIN and not frame.f_code.co_name.startswith(("audit", "_on_", "on_", "noting")):
            return file
        frame = frame.f_back
    return __file__


def _is_runner(file: str) -> bool:
    """Whether it is the import system, pytest or this package, which look at files for reasons of their own."""
    return file.startswith(_IMPORT_SYSTEM) or owner_of(file) is Owner.PLUGIN or any(part in file for part in _RUNNER)


def absolute(path: Any) -> str | None:
    return os.path.abspath(os.fsdecode(path)) if isinstance(path, str | bytes | os.PathLike) else None


@dataclass
class _Scope:
    usage: Usage = field(default_factory=Usage)
    kept_bytes: int = 0
    peak_bytes: int = 0
    """These two leave out the pages of files, and what inner scopes added."""
    file_bytes: int = 0
    imported: tuple[object, list[str]] = (None, [])
    """The scopes that it imports, after the counts of imports and of modules for which that holds."""


class UsageWatcher:
    def __init__(self, folders: Sequence[str], scratch: str) -> None:
        self._folders, self._scopes, self._stack = folders, defaultdict[Hashable, _Scope](_Scope), [SESSION]
        self._own_folder, self._pid = tempfile.mkdtemp(dir=scratch), 0
        self._log = os.path.join(self._own_folder, "imports")
        source = _SITECUSTOMIZE.format(log=self._log, folder=self._own_folder)
        pathlib.Path(self._own_folder, "sitecustomize.py").write_text(source, "utf-8")
        self._events, self._memory = FileEvents(()), dict[str, int]()
        self._packages, self._of_earlier_tests = set[Hashable](), set[str]()
        self._profiler, self._functions = RunFunctions(), set[tuple[str, int]]()
        self.handlers: dict[str, Callable[..., None]] = {}
        """For the audit hook. It is empty while nothing is watched."""

    @property
    def _usage(self) -> Usage:
        return self._scopes[self._stack[-1]].usage

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._events.close()
        self._events, self._memory, self._pid = FileEvents(self._folders), system.memory_status(), os.getpid()
        self.handlers |= {
            "os.listdir": self._on_listing,
            "os.scandir": self._on_listing,
            "ctypes.dlsym": self._on_symbol,
        }
        self.handlers |= dict.fromkeys(_STARTS_A_PROCESS, self._on_process)
        self.handlers["socket.connect"] = self._on_connection
        with pytest.MonkeyPatch.context() as patch, contextlib.closing(self._events):
            patch.setattr(builtins, "__import__", self._noting_statements(builtins.__import__))
            bootstrap = sys.modules["importlib._bootstrap"]
            patch.setattr(bootstrap, "_gcd_import", self._noting_calls(bootstrap._gcd_import))
            for name in ("stat", "lstat", "access"):  # These raise no audit event.
                real = getattr(os, name)
                patch.setattr(os, name, noting := self._noting_lookups(real))
                for supported in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
                    supported.update([noting] if real in supported else [])
            for name in ("exists", "lexists", "isfile", "isdir", "islink") if sys.platform == "win32" else ():
                patch.setattr(os.path, name, self._noting_lookups(getattr(os.path, name)))  # They may bypass `stat`.
            if accessor := getattr(pathlib, "_NormalAccessor", None):  # Python 3.10 has bound the real one.
                patch.setattr(accessor, "stat", staticmethod(os.stat))
            sys.meta_path.append(self)
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (self._own_folder, os.environ.get("PYTHONPATH"))))
            try:
                yield
            finally:
                self._settle()
                self.handlers.clear()
                sys.meta_path[:] = [each for each in sys.meta_path if each is not self]
                paths = [
                    each for each in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if each != self._own_folder
                ]
                os.environ.update({"PYTHONPATH": os.pathsep.join(paths)} if paths else {})

    def drain(self) -> None:
        self._events.drain(self._usage.read_natively, self._usage.written)

    def _settle(self) -> None:
        """Charges the current scope with what has happened since the last change of scope."""
        scope, before, now = self._scopes[self._stack[-1]], self._memory, system.memory_status()
        self.drain()
        scope.usage.has_unseen_reads |= not self._events.is_complete
        if "VmHWM" not in now:
            return
        files = now.get("RssFile", 0) - before.get("RssFile", 0)
        peak = now["VmHWM"] if now["VmHWM"] > before["VmHWM"] else now["VmRSS"]
        scope.peak_bytes = max(scope.peak_bytes, scope.kept_bytes + peak - before["VmRSS"] - files)
        scope.kept_bytes += now["VmRSS"] - before["VmRSS"] - files
        scope.file_bytes += files
        self._memory = now | {"VmHWM": now["VmRSS"]} if system.reset_peak() else now

    @contextlib.contextmanager
    def scope(self, key: Hashable, *, is_new: bool = False) -> Iterator[None]:
        if not self.handlers or key == self._stack[-1]:
            yield
            return
        self._settle()
        if is_new and (earlier := self._scopes.pop(key, None)):
            self._of_earlier_tests |= earlier.usage.opened | earlier.usage.read_natively | earlier.usage.modules
        self._stack.append(key)  # type: ignore[arg-type]
        try:
            yield
        finally:
            self._settle()
            self._stack.pop()

    def importing(self, spec: Any) -> contextlib.AbstractContextManager[None]:
        """The scope of a module of the project is its file, and that of any other is its top-level package."""
        top, is_own = spec.name.partition(".")[0], spec.has_location and owner_of(spec.origin) is Owner.PROJECT
        if os.getpid() != self._pid and self.handlers:  # It is a child that the test has forked.
            with open(self._log, "a") as log:
                print(top, file=log)
            return contextlib.nullcontext()
        if not is_own:
            self._packages.add(top)
        elif self.handlers:
            self._usage.modules.add(spec.origin)
        return self.scope(spec.origin if is_own else top)

    def _noting_statements(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def noting(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
            module = real(name, globals, locals, fromlist, level)
            full_name = getattr(module, "__name__", name) if level else name
            is_within_package = full_name.partition(".")[0] == self._stack[-1]
            if not (is_within_package or str((globals or {}).get("__name__")).startswith((OURS, "_pytest", "pluggy"))):
                self._usage.imports.update((full_name, *(f"{full_name}.{each}" for each in fromlist or ())))
            return module

        return noting

    def _noting_calls(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def noting(*arguments: Any) -> Any:
            module = real(*arguments)
            if self._stack[-1] != SESSION:  # There, pytest imports its plugins, and each folder's conftest.py.
                self._usage.imports.add(getattr(module, "__name__", ""))
            return module

        return noting

    def _noting_lookups(self, real: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(real)
        def noting(path: Any, *arguments: Any, **options: Any) -> Any:
            if (found := absolute(path)) and self._may_be_data(found) and not _is_runner(_caller()):
                self._usage.looked_for.add(found)
            return real(path, *arguments, **options)

        return noting

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> None:
        """Notes an import that every other finder has failed."""
        frame: FrameType | None = sys._getframe(1)
        while frame and owner_of(frame.f_code.co_filename) in (Owner.PYTHON, Owner.PLUGIN):
            frame = frame.f_back
        if frame and owner_of(frame.f_code.co_filename) is Owner.PROJECT:
            self._usage.failed_imports.add(name)
            for folder in sys.path if path is None else path:
                stem = os.path.join(os.path.abspath(folder), name.rpartition(".")[2])
                self._usage.looked_for.update((stem, f"{stem}.py"))

    def _may_be_data(self, path: str) -> bool:
        """A package may format the stack as it is imported, as torch does. That makes no data of its importer."""
        return owner_of(path) is Owner.PROJECT and not (path in self._stack and self._stack[-1] in self._packages)

    def on_open(self, path: str, flags: int) -> None:
        usage = self._usage
        if self._may_be_data(path) and not _is_runner(_caller()):
            if flags & (os.O_TRUNC | os.O_EXCL) and path not in usage.opened:
                usage.created.add(path)
            if flags & (os.O_WRONLY | os.O_RDWR):
                usage.written.add(path)
            if not flags & os.O_WRONLY:
                usage.opened.add(path)

    def _on_listing(self, folder: Any) -> None:
        if (path := absolute(folder or ".")) and not _is_runner(_caller()):
            self._usage.listed.add(path)

    def _on_symbol(self, *arguments: Any) -> None:
        self._usage.has_native_code |= owner_of(_caller()) is Owner.PROJECT

    def _on_process(self, *arguments: Any) -> None:
        """A plugin may start one for itself as pytest starts, as pytest-benchmark starts git."""
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
        is_for_tests = self._stack[-1] != SESSION or any(
            os.path.isabs(x) and owner_of(x) is Owner.PROJECT for x in files
        )
        self._usage.has_children |= is_for_tests and not _is_runner(_caller())

    def _on_connection(self, connection: socket.socket, address: Any) -> None:
        self._usage.has_connection |= _endpoint(address) not in {own for own, _ in _sockets()}

    def start_test(self) -> None:
        """What earlier tests have freed would otherwise hide what this one allocates."""
        if self.handlers and sys.platform == "linux":
            getattr(ctypes.CDLL(None), "malloc_trim", bool)(0)
        self.note_functions(goes_on=True)

    def note_functions(self, *, goes_on: bool) -> None:
        """A profiler finds them, so it must stop before anything is timed. Only today's side needs them."""
        self._functions |= self._profiler.stop()
        if goes_on and self.handlers and self._folders:
            self._profiler.start()

    def _imported_by(self, scope: _Scope, files: Mapping[str, str]) -> list[str]:
        """The answer is kept, since a large package has thousands of imports, and each test asks."""
        if scope.imported[0] != (counts := (len(scope.usage.imports), len(files))):
            keys = list[str]()
            for name in list(scope.usage.imports):
                parents = [name.rsplit(".", count)[0] for count in range(name.count(".") + 1)]
                own = [file for each in parents if owner_of(file := files.get(each, __file__)) is Owner.PROJECT]
                keys += own or parents[-1:]
            scope.imported = counts, list(dict.fromkeys(keys))
        return scope.imported[1]

    def _reached(self, keys: Iterable[Hashable], files: Mapping[str, str]) -> list[Hashable]:
        """These scopes, and those of the modules that they import."""
        self._settle()
        reached = list(dict.fromkeys(keys))
        seen = {*reached, OURS}
        for key in reached:
            reached += (new := [each for each in self._imported_by(self._scopes[key], files) if each not in seen])
            seen.update(new)
        return reached

    def peak_bytes(self, keys: Iterable[Hashable]) -> int | None:
        """What the scopes have added at most, without the packages' imports and the pages of shared libraries."""
        own = [self._scopes[key] for key in self._reached(keys, module_files()) if key and key not in self._packages]
        if "VmHWM" not in self._memory:
            return None
        data_bytes = sum(size for file, size in system.mapped_files().items() if not _is_library(file))
        kept_bytes = sum(each.kept_bytes for each in own) + min(sum(each.file_bytes for each in own), data_bytes)
        return max(kept_bytes + max(each.peak_bytes - each.kept_bytes for each in own), 0)

    def usage(self, keys: Iterable[Hashable]) -> Usage:
        usage, files, named = Usage(), module_files(), set[str]()
        reached = self._reached(keys, files)
        for key in reached:
            own = self._scopes[key].usage
            if key in self._packages:  # What a package does as it is imported goes with its version.
                usage.add(Usage(opened=own.opened, looked_for=own.looked_for, read_natively=own.read_natively))
            else:
                usage.add(own)
                named |= {name.partition(".")[0] for name in own.imports}
        usage.modules = {key for key in reached if isinstance(key, str) and os.path.isabs(key)}
        with contextlib.suppress(OSError):
            named |= set(pathlib.Path(self._log).read_text().split()) if usage.has_children else set()
        tops = named | {key for key in reached if isinstance(key, str)}
        shallow = [(name.partition(".")[0], file) for name, file in files.items() if name.count(".") < 3]
        of_children = [(name, place) for name in named - sys.modules.keys() if (place := place_of(name))]
        usage.packages = {file for top, file in shallow + of_children if top in tops and _is_package(top, file)}
        usage.named_packages = {file for top, file in shallow + of_children if top in named} & usage.packages
        usage.libraries = set(filter(_is_library, system.mapped_files()))
        usage.has_native_code |= any(
            file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)) for file in usage.modules
        )
        sockets = _sockets()
        usage.has_connection |= bool({peer for _, peer in sockets if peer} - {own for own, _ in sockets})
        usage.failed_imports -= sys.modules.keys()  # A finder that was added after ours found it.
        others = (scope.usage for key, scope in self._scopes.items() if key != OURS)
        usage.of_earlier_tests = self._of_earlier_tests.union(*(each.opened | each.read_natively for each in others))
        usage.imports, usage.functions, self._functions = set(), self._functions, set()
        return usage


def _is_library(file: str) -> bool:
    return ".so" in os.path.basename(file) or file.startswith(("/usr/lib/", "/dev/", os.path.realpath(sys.executable)))


def _is_package(top: str, file: str) -> bool:
    """Whether the file is one that stands for an installed package."""
    return owner_of(file) not in (Owner.PYTHON, Owner.PLUGIN) and os.path.basename(file).startswith(("__init__.", top))


def _endpoint(address: Any) -> object:
    """A port, or the path of a Unix socket."""
    return address[1] if isinstance(address, tuple) else address


def _sockets() -> list[tuple[object, object]]:
    """Both ends of each socket, whichever library opened it."""
    found = []
    for descriptor, target in system.open_files().items():
        if target.startswith("socket:"):
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as copy:
                own, peer = copy.getsockname(), ""
                with contextlib.suppress(OSError):
                    peer = copy.getpeername()
                found.append((_endpoint(own), _endpoint(peer)))
    return found
