"""The commands that read git's history. Each returns its output and its exit code."""

from __future__ import annotations

import contextlib
import os
import re
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from ..core.errors import NnperfError
from ..history.log import trends
from ..history.workspace import Workspace
from ..references.code.git import GitError
from ..report import options, render, trend
from ..report.formats import page
from ..subjects.paths import holds_saved_model
from .arguments import format_of, progress_line, setting_flags, view_options

_DIFF_ROWS = 25
_MODEL_SUFFIXES = (".onnx", ".pt2", ".pb", ".keras", ".ort", ".tflite", ".pt", ".pth")


@contextlib.contextmanager
def _workspace(arguments: Namespace) -> Iterator[Workspace]:
    workspace = Workspace.around(arguments.test, setting_flags(arguments))
    with contextlib.closing(workspace.cache):
        try:
            yield workspace
        except GitError as error:
            raise NnperfError(f"git failed: {error}.") from None


def log(arguments: Namespace) -> tuple[str, int]:
    format = format_of(arguments)
    with _workspace(arguments) as workspace, progress_line() as progress:
        history = list(trends(workspace, arguments.since, replay=arguments.replay, progress=progress))
    if format == "html":
        return page.render_blocks("nnperf log", *trend.as_page_parts(history)), 0
    blocks = trend.as_one_table(history) if format in ("csv", "json") else trend.as_blocks(history)
    return render.render_blocks(blocks, format, options.parse_options(view_options(arguments))), 0


def bisect(arguments: Namespace) -> tuple[str, int]:
    from ..history import bisection

    with _workspace(arguments) as workspace, progress_line() as progress:
        culprit = bisection.bisect(workspace, arguments.name, arguments.good, arguments.bad, progress)
    chosen = options.parse_options(view_options(arguments))
    code = 1 if culprit.commit else 2 if culprit.steps[0].unmeasured else 0
    return render.render_blocks(culprit.blocks(_DIFF_ROWS), format_of(arguments), chosen, culprit.facts()), code


def _is_a_model(name: str) -> bool:
    """Whether a .json file is a model, which onnx can save in that form."""
    with contextlib.suppress(OSError), open(name, "rb") as file:
        return bool(re.match(rb'\s*\{\s*"(ir_version|irVersion)"', file.read(64)))
    return False


def _is_baseline(path: str) -> bool:
    return path.endswith(".json") and not _is_a_model(path)


def is_of_history(arguments: Namespace) -> bool:
    """Whether `diff` was given baselines or revisions. A file, or a model's name, is never a revision."""
    names = arguments.old, arguments.new
    if any(map(_is_baseline, names)):
        return True
    return not any(
        name.endswith(_MODEL_SUFFIXES) or os.path.isfile(name) or holds_saved_model(Path(name)) for name in names
    )


def diff(arguments: Namespace) -> tuple[str, int]:
    from ..history import pairs

    old, new, format, timed = arguments.old, arguments.new, format_of(arguments), not arguments.no_timing
    chosen = options.parse_options(view_options(arguments))
    if _is_baseline(old) != _is_baseline(new):
        raise NnperfError(
            "A baseline can be compared only with another. Give two baselines, two revisions or two models."
        )
    if arguments.dim or arguments.shape or arguments.inputs or arguments.output_name:
        raise NnperfError("A baseline has the inputs and outputs that it was recorded with. Leave those options out.")
    with _workspace(arguments) as workspace, progress_line() as progress:
        if _is_baseline(old):
            comparison = pairs.of_files(workspace, Path(old), Path(new), timed, progress)
            output = comparison.view(arguments.view or "diff", format=format, **view_options(arguments))
            return output, int(not comparison.passed)
        run = pairs.of_revisions(workspace, old, new, timed, progress)
    return render.render_run(run, format, chosen, arguments.view), int(run.failed)
