"""Watching, inside a worker, everything of its project that a test uses."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib.machinery
import itertools
import os
import pathlib
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FrameType
from typing import Any

from ...references.code.usage import Usage
from ...subjects.call.sources import Owner, module_files, owner_of

_STARTS_A_PROCESS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn", "os.fork", "os.exec")
_RUNNER = tuple(f"{os.sep}{name}{os.sep}" for name in ("_pytest", "pluggy", "iniconfig"))
_IMPORT_SYSTEM = ("<frozen importlib", os.path.join(os.path.dirname(importlib.__file__), "metadata"))
_READERS_OF_SOURCE = ("tokenize.py", "linecache.py")


def _caller() -> str:
    """The file of the code that caused an event. Python's own library only acts for others, except in an import."""
    frame: FrameType | None = sys._getframe(2)
    while frame:
        file = frame.f_code.co_filename
        if file.startswith(_IMPORT_SYSTEM) or (owner_of(file) is not Owner.PYTHON and file != __file__):
            return file
        frame = frame.f_back
    return __file__


def _is_runner(file: str) -> bool:
    """Whether it is the import system, pytest or this package, which look at files for reasons of their own."""
    return file.startswith(_IMPORT_SYSTEM) or owner_of(file) is Owner.PLUGIN or any(part in file for part in _RUNNER)


def _absolute(path: Any) -> str | None:
    return os.path.abspath(os.fsdecode(path)) if isinstance(path, str | bytes | os.PathLike) else None


class UsageWatcher:
    """An audit hook, an import hook and a trace function. Once it is started, it stays for the worker's life."""

    def __init__(self) -> None:
        self._usage = Usage()
        self._ran: set[tuple[str, int]] = set()
        self._is_tracing = False

    def start(self) -> None:
        sys.addaudithook(self._audit)
        sys.meta_path.append(self)
        for name in ("stat", "lstat", "access"):  # These raise no audit event.
            real = getattr(os, name)
            setattr(os, name, noting := self._noting_lookups(real))
            for supported in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
                supported.update([noting] if real in supported else [])
        if accessor := getattr(pathlib, "_NormalAccessor", None):  # Python 3.10 has bound the real one.
            accessor.stat = staticmethod(os.stat)

    def _start_tracing(self) -> None:
        """Tracing slows pytest's start, so it begins only when the project's first module is about to run."""
        self._is_tracing = True
        threading.settrace(self._on_call)
        sys.settrace(self._on_call)

    def _note_code(self, code: CodeType) -> None:
        self._ran.add((code.co_filename, code.co_firstlineno))

    def _on_call(self, frame: FrameType, event: str, argument: object) -> None:
        file = frame.f_globals.get("__file__")  # Reading `f_code` is slow, since it raises an audit event.
        if type(file) is not str or owner_of(file) is Owner.PROJECT:
            self._note_code(frame.f_code)

    def _noting_lookups(self, real: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(real)
        def noting(path: Any, *arguments: Any, **options: Any) -> Any:
            if (found := _absolute(path)) and not _is_runner(_caller()):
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

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        usage = self._usage
        if event == "open":
            self._note_open(_absolute(arguments[0]), arguments[2])
        elif event in ("os.listdir", "os.scandir"):
            if (folder := _absolute(arguments[0] or ".")) and not _is_runner(_caller()):
                usage.listed.add(folder)
        elif event == "object.__getattr__":  # A compiler reads a function's code, and does not run it.
            if arguments[1] == "__code__" and not _is_runner(_caller()):
                self._note_code(_code_of(arguments[0]))
        elif event == "exec":
            if not self._is_tracing and _is_of_a_file_of_the_project(arguments[0]):
                self._start_tracing()
        elif event in _STARTS_A_PROCESS:
            usage.has_children = True
        elif event == "ctypes.dlsym":
            usage.has_native_code |= owner_of(_caller()) is Owner.PROJECT

    def _note_open(self, path: str | None, flags: int) -> None:
        usage = self._usage
        if path is None or owner_of(path) is not Owner.PROJECT:
            return
        if flags & (os.O_TRUNC | os.O_EXCL) and path not in usage.opened:
            usage.created.add(path)
        if not flags & os.O_WRONLY and not _is_runner(_caller()):
            is_source = sys._getframe(2).f_code.co_filename.endswith(_READERS_OF_SOURCE)
            (usage.read_as_source if is_source else usage.opened).add(path)

    def result(self, files_used: Iterable[str]) -> Usage:
        """`files_used` has every file that was opened or imported, by anyone in this process."""
        usage, modules = self._usage, module_files()
        was_traced = sys.gettrace() == self._on_call and not _has_native_threads()
        sys.settrace(None)
        usage.files = {*files_used, *_mapped_files()}
        usage.modules = {name: file for name, file in modules.items() if owner_of(file) is not Owner.PYTHON}
        before_site = itertools.takewhile(lambda name: name != "site", modules)  # A module is listed once it has run.
        usage.at_startup = {modules[name] for name in before_site} if "site" in modules else set()
        usage.has_native_code |= any(
            owner_of(file) is Owner.PROJECT and file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))
            for file in modules.values()
        )
        usage.failed_imports -= modules.keys()  # A finder that was added after ours found it.
        if was_traced and not usage.has_children:
            usage.ran = {(file, line) for file, line in list(self._ran) if owner_of(file) is Owner.PROJECT}
        return usage


def _is_of_a_file_of_the_project(code: Any) -> bool:
    file = getattr(code, "co_filename", "<unknown>")
    return not file.startswith("<") and owner_of(file) is Owner.PROJECT


def _code_of(function: Any) -> CodeType:
    """A function's code. Reading `__code__` inside the audit hook would call the hook again."""
    return next(each for each in gc.get_referents(function) if isinstance(each, CodeType))


def _has_native_threads() -> bool:
    """Whether there may be threads that Python did not start. They can run Python code that no trace function sees."""
    try:
        return len(os.listdir("/proc/self/task")) > threading.active_count()
    except OSError:
        return True


def _mapped_files() -> set[str]:
    """The shared libraries of this process, which a package may load from another without importing it."""
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as lines:
        return {line[line.index("/") :].rstrip("\n") for line in lines if "/" in line}
    return set()
