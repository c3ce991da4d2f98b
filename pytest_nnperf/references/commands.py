"""Running a command, such as pip, in a worker. It then ends with pytest, and so does whatever it has started."""

from __future__ import annotations

import contextlib
import subprocess
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..measure import processes
from ..measure.server import Server
from ..measure.worker import OtherProcess
from ..subjects.runners import Program
from .code import landlock


class _Command(NamedTuple):
    words: str | Sequence[str]
    writable: Sequence[Path] | None


def run_command(
    words: str | Sequence[str],
    folder: Path,
    variables: Mapping[str, str],
    limit_s: float,
    writable: Sequence[Path] | None = None,
) -> tuple[int, str]:
    """Its exit code and its output. A single string goes to the shell. Raises StoppedError after `limit_s`."""
    program = Program(__name__)
    with contextlib.closing(
        OtherProcess(program, partial(processes.spawn, program, variables=variables), str(folder))
    ) as worker:
        outcome: tuple[int, str] = worker.ask(_Command(words, writable), limit_s)
        return outcome


def run(server: Server, command: _Command) -> None:
    """This is the worker's side."""
    try:
        if command.writable is not None:
            landlock.restrict(command.writable)
        streams = subprocess.PIPE, subprocess.STDOUT
        done = subprocess.run(command.words, shell=isinstance(command.words, str), stdout=streams[0], stderr=streams[1])
        server.send((done.returncode, done.stdout.decode(errors="replace")))
    except OSError as error:
        server.send((1, f"{error.filename} cannot be used ({error.strerror})"))
