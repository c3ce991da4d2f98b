"""Reading the arguments that all commands share, and writing a command's output."""

from __future__ import annotations

import sys
from argparse import Namespace
from typing import Any

from ..core.files import write_output
from ..core.progress import ProgressLine
from ..core.settings import HELP
from ..report import options

_SUFFIXES = {".md": "markdown", ".csv": "csv", ".json": "json", ".html": "html", ".htm": "html"}
_FILE_WIDTH = 120


def format_of(arguments: Namespace) -> str:
    suffix = arguments.output.suffix.lower() if arguments.output else ""
    return str(arguments.format or _SUFFIXES.get(suffix, "text"))


def setting_flags(arguments: Namespace) -> dict[str, list[str]]:
    return {name: uses for name in HELP if (uses := getattr(arguments, name, None))}


def view_options(arguments: Namespace) -> dict[str, Any]:
    chosen = {name: getattr(arguments, name, None) for name in options.HELP}
    return chosen | {"width": chosen["width"] or (_FILE_WIDTH if arguments.output else None)}


def progress_line() -> ProgressLine:
    return ProgressLine(
        (lambda text: print(text, end="", file=sys.stderr, flush=True)) if sys.stderr.isatty() else None
    )


def deliver(output: str, arguments: Namespace) -> None:
    path = arguments.output
    if path is None or str(path) in ("-", "/dev/stdout"):
        print(output, end="", flush=True)
    else:
        write_output(path, output)
