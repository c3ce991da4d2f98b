"""The `nnperf` command. Exit codes: 0, 1 for a regression, 2 for an error."""

from __future__ import annotations

import contextlib
import importlib
import io
import logging
import os
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any, TextIO

from ..core.errors import NnperfError
from ..core.scratch import explaining_a_full_disk
from ..report.tables import printable
from .arguments import deliver, parser

_MODULES = {"log": "history", "bisect": "history", "tune": "tune", "report": "report"}


def _command(arguments: Namespace) -> Callable[[Namespace], tuple[str, int]]:
    """The function of the chosen command. Only its own module is imported, since each takes tenths of a second."""

    def module(name: str) -> Any:
        return importlib.import_module(f"{__name__}.{name}")

    is_of_history = arguments.command == "diff" and module("history").is_of_history(arguments)
    home = module("history" if is_of_history else _MODULES.get(arguments.command, "commands"))
    return getattr(home, arguments.command)  # type: ignore[no-any-return]


def _discard(*streams: TextIO) -> None:
    """Redirects streams to the null device. Python flushes them at exit, and a failure would change the exit code."""
    for stream in streams:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _error(message: str) -> int:
    for stream, text in ((sys.stdout, ""), (sys.stderr, f"{message}\n")):
        try:
            print(text, end="", file=stream, flush=True)
        except OSError:  # A full disk, or a reader that has gone.
            _discard(stream)
    return 2


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if arguments.log_level:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("pytest_nnperf").setLevel(arguments.log_level.upper())
    code = 2
    try:
        # Converters print, and the output may be JSON.
        with contextlib.redirect_stdout(sys.stderr), explaining_a_full_disk():
            output, code = _command(arguments)(arguments)
        deliver(output, arguments)
    except NnperfError as error:
        return _error("nnperf: error: " + "\n".join(map(printable, str(error).split("\n"))))
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        _discard(sys.stdout, sys.stderr)
    except Exception:  # Python would exit with 1, which stands for a regression.
        return _error(f"{traceback.format_exc()}nnperf: error: that was unexpected, and says nothing about the model.")
    return int(code)
