"""`nnperf report`. It needs neither onnx nor git, and so starts sooner than the other commands."""

from __future__ import annotations

from argparse import Namespace

from ..report import options, render, whole_run
from .arguments import format_of, view_options


def report(arguments: Namespace) -> tuple[str, int]:
    merged, chosen = whole_run.read(arguments.results), options.parse_options(view_options(arguments))
    return render.render_run(merged, format_of(arguments), chosen, arguments.view), int(merged.failed)
