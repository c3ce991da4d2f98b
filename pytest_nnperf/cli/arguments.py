"""The command line's arguments, and the reading of those that all commands share."""

from __future__ import annotations

import argparse
import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from ..core import settings
from ..core.files import write_output
from ..core.progress import ProgressLine
from ..report import options

_NOT_SETTINGS = ("baseline_dir", "baseline", "machine", "outputs", "twin", "against")
SETTINGS = tuple(name for name in settings.HELP if name not in _NOT_SETTINGS)
_OF_TUNE = ("device", "max_time", "parity", "provider_options", "session_options", "custom_op_libraries")
_EXAMPLES = {
    "profile": "model.onnx --dim batch=1 --top 10",
    "diff": "old.onnx new.onnx --dim batch=1",
    "tune": "model.onnx --threads 1,2 --clients 1,4 --dim batch=1,8 --p99 20ms",
    "log": "tests/test_speed.py::test_encoder --since v1.0",
    "bisect": "tests/test_speed.py::test_encoder --good v1.0",
    "inspect": "model.onnx",
    "report": "shard1.json shard2.json -o report.html",
    "devices": "",
}
_SUFFIXES = {".md": "markdown", ".csv": "csv", ".json": "json", ".html": "html", ".htm": "html"}
_FILE_WIDTH = 120


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _add_output(command: argparse.ArgumentParser, formats: tuple[str, ...]) -> None:
    command.add_argument("--format", choices=formats, help="default: by the suffix of --output, or else text")
    command.add_argument("--output", "-o", type=Path, metavar="FILE", help="write here and not to the terminal")


def _add_inputs(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("inputs and outputs")
    group.add_argument(
        "--dim", action="append", default=[], metavar="NAME=N", help="the size of an open axis, or several: N,N,N"
    )
    group.add_argument("--shape", action="append", default=[], metavar="INPUT=1,3,224,224", help="an input's shape")
    group.add_argument("--inputs", metavar="FILE.npz", help="input arrays (default: generated)")
    group.add_argument("--output-name", action="append", default=[], metavar="NAME", help="compute only this output")


def _add_lengths(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("generation (the model is then a decoder, or a folder)")
    group.add_argument("--prompt-tokens", type=int, metavar="N", help="the length of the prompt")
    group.add_argument("--new-tokens", type=int, metavar="N", help="how many tokens to generate")
    group.add_argument("--batch", type=int, metavar="N", help="default: 1")


def _add_settings(command: argparse.ArgumentParser, names: Sequence[str]) -> None:
    group = command.add_argument_group("settings (these override [tool.nnperf] in pyproject.toml)")
    for name in names:
        group.add_argument(flag(name), action="append", metavar="VALUE", help=settings.HELP[name])


def _add_view(command: argparse.ArgumentParser, default: str) -> None:
    group = command.add_argument_group("view")
    group.add_argument("--view", choices=options.VIEWS, help=f"default: {default}")
    for name, summary in options.HELP.items():
        if name == "all_frames":
            group.add_argument(flag(name), action="store_true", help=summary)
        elif name in options.WHOLE_NUMBERS:
            group.add_argument(flag(name), type=int, metavar="N", help=summary)
        else:
            action = "append" if name in options.LISTS else "store"
            group.add_argument(flag(name), action=action, metavar="X", help=summary)


def _add_candidates(tune: argparse.ArgumentParser) -> None:
    tune.add_argument("models", nargs="+", metavar="MODEL", help="ONNX files; --parity compares each with the first")
    group = tune.add_argument_group("candidates (every combination is tried, up to 256)")
    for name, dest, metavar, summary in (
        ("threads", "thread_counts", "N,N", "intra-op threads (default: 1, half the cores and all of them)"),
        ("optimization", "levels", "LEVEL,LEVEL", "any of none, basic, extended and all (default: all)"),
        ("clients", "clients", "N,N", "requests in flight at once (default: 1 and the number of cores)"),
    ):
        group.add_argument(flag(name), dest=dest, action="append", metavar=metavar, help=summary)
    group.add_argument(
        "--p99", metavar="TIME", help="the most that the 99th percentile of latency may be, such as 20ms"
    )
    _add_output(tune, options.FORMATS[:-1])
    _add_inputs(tune)
    _add_settings(tune, _OF_TUNE)


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="nnperf",
        description="Count, time and compare models, and follow them through git's history. To gate tests, run "
        "`pytest --nnperf`.",
        epilog=f"Example: nnperf profile {_EXAMPLES['profile']}. Exit codes: 0, 1 for a regression, 2 for an error.",
    )
    root.add_argument("--version", action="version", version=f"%(prog)s {metadata.version('pytest-nnperf')}")
    root.add_argument("--log-level", choices=("info", "debug"), help="log each decision, or each round too, to stderr")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, **positionals: str) -> argparse.ArgumentParser:
        description, example = f"{summary[0].upper()}{summary[1:]}.", f"Example: nnperf {name} {_EXAMPLES[name]}"
        added = commands.add_parser(name, help=summary, description=description, epilog=example, allow_abbrev=False)
        for positional, about in positionals.items():
            added.add_argument(positional, metavar=positional.upper(), help=about)
        return added

    model = "an ONNX file, an exported torch program, or a TensorFlow or Keras model"
    profile = command("profile", "show where a model's time, FLOPs and memory go", model=model)
    sides = {"old": "a model, a baseline's file or a git revision", "new": "another of the same kind"}
    diff = command("diff", "check a new model, baseline or revision against an old one", **sides)
    diff.add_argument("--test", help="of two revisions, only the tests under this pytest node id")
    for added, default in ((profile, "summary"), (diff, "the checks and the changed ops")):
        added.add_argument("--no-timing", action="store_true", help="count only")
        _add_output(added, options.FORMATS)
        _add_inputs(added)
        _add_lengths(added)
        _add_view(added, default)
    _add_settings(profile, SETTINGS)
    _add_candidates(command("tune", "find the model and settings that serve the most items per second"))
    log = command("log", "list the commits that changed each test's baseline")
    log.add_argument("test", nargs="?", metavar="TEST", help="a pytest node id (default: all tests)")
    log.add_argument("--since", metavar="REV", help="only the commits after this revision")
    log.add_argument("--replay", action="store_true", help="time each revision in turn with the newest")
    bisect = command("bisect", "find the first commit that made a test slower", test="a pytest node id")
    bisect.add_argument("--good", required=True, metavar="REV", help="a revision from before the slowdown")
    bisect.add_argument("--bad", default="HEAD", metavar="REV", help="a revision that has it (default: HEAD)")
    bisect.add_argument("--name", help="which of the test's calls of the fixture (default: the first)")
    for added in (log, bisect):
        _add_output(added, options.FORMATS[:-1])
    for added in (diff, log, bisect):
        _add_settings(added, (*SETTINGS, "baseline_dir"))
    inspect = command("inspect", "list a model's inputs, outputs and ops, with a test to paste", model=model)
    _add_output(inspect, options.FORMATS[:-1])
    _add_inputs(inspect)
    report = command("report", "merge the JSON reports of pytest runs, and render them")
    report.add_argument("results", nargs="+", type=Path, metavar="RESULTS.json", help="written by --nnperf-report")
    _add_output(report, (*options.FORMATS, *options.TRACKER_FORMATS))
    _add_view(report, "the verdicts")
    _add_output(command("devices", "list the devices that work here, and why the others do not"), options.FORMATS[:-1])
    return root


def format_of(arguments: Namespace) -> str:
    suffix = arguments.output.suffix.lower() if arguments.output else ""
    return str(arguments.format or _SUFFIXES.get(suffix, "text"))


def setting_flags(arguments: Namespace) -> dict[str, list[str]]:
    return {name: uses for name in settings.HELP if (uses := getattr(arguments, name, None))}


def view_options(arguments: Namespace) -> dict[str, Any]:
    chosen = {name: getattr(arguments, name, None) for name in options.HELP}
    return chosen | {"width": chosen["width"] or (_FILE_WIDTH if arguments.output else None)}


def progress_line() -> ProgressLine:
    write = partial(print, end="", file=sys.stderr, flush=True)
    return ProgressLine(write if sys.stderr.isatty() else None)


def deliver(output: str, arguments: Namespace) -> None:
    path = arguments.output
    if path is None or str(path) in ("-", "/dev/stdout"):
        print(output, end="", flush=True)
    else:
        write_output(path, output)
