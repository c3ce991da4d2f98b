"""The `nnperf` command. Exit codes: 0, 1 for a regression, 2 for an error."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Sequence

from ..core.errors import NnperfError
from ..report.tables import printable
from .arguments import parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    from . import commands  # Only now, so that --help need not load onnx.

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Converters print, and the output may be JSON.
            output, code = getattr(commands, arguments.command)(arguments)
        commands.deliver(output, arguments)
    except NnperfError as error:
        print("nnperf: error: " + "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 2
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return int(code)
