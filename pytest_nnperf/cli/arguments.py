"""The command line's arguments."""

from __future__ import annotations

import argparse
from importlib import metadata
from pathlib import Path

from ..core import settings
from ..report import options

_NOT_SETTINGS = ("baseline_dir", "baseline", "machine", "outputs", "twin", "against")
SETTINGS = tuple(name for name in settings.HELP if name not in _NOT_SETTINGS)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _add_output(command: argparse.ArgumentParser, formats: tuple[str, ...]) -> None:
    command.add_argument("--format", choices=formats, help="default: by the suffix of --output, or else text")
    command.add_argument("--output", "-o", type=Path, metavar="FILE", help="write here and not to the terminal")


def _add_inputs(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("inputs and outputs")
    group.add_argument(
        "--dim", action="append", default=[], metavar="NAME=N", help="an axis's size, or N,N,N to sweep it"
    )
    group.add_argument("--shape", action="append", default=[], metavar="INPUT=1,3,224,224", help="an input's shape")
    group.add_argument("--inputs", metavar="FILE.npz", help="input arrays (default: generated)")
    group.add_argument("--output-name", action="append", default=[], metavar="NAME", help="compute only this output")


def _add_lengths(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("generation (the model is then a decoder, or a folder)")
    group.add_argument("--prompt-tokens", type=int, metavar="N", help="the length of the prompt")
    group.add_argument("--new-tokens", type=int, metavar="N", help="how many tokens to generate")
    group.add_argument("--batch", type=int, metavar="N", help="default: 1")


def _add_settings(command: argparse.ArgumentParser, *more: str) -> None:
    group = command.add_argument_group("settings (these beat [tool.nnperf] in pyproject.toml)")
    for name in (*SETTINGS, *more):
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
            group.add_argument(
                flag(name), action="append" if name in options.LISTS else "store", metavar="X", help=summary
            )


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="nnperf",
        description="Count, time and compare models, and follow them through git's history.",
        epilog="Exit codes: 0, 1 for a regression, 2 for an error.",
    )
    root.add_argument("--version", action="version", version=f"%(prog)s {metadata.version('pytest-nnperf')}")
    root.add_argument("--log-level", choices=("info", "debug"), help="log each decision, or each round too, to stderr")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *positionals: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary.capitalize() + ".", allow_abbrev=False)
        for positional in positionals:
            added.add_argument(positional, metavar=positional.upper())
        return added

    profile = command("profile", "show where a model's time, FLOPs and memory go", "model")
    diff = command("diff", "check a new model, baseline or revision against an old one", "old", "new")
    diff.add_argument("--test", help="of two revisions, only the tests under this pytest node id")
    for added, default in ((profile, "summary"), (diff, "the checks and the changed ops")):
        added.add_argument("--no-timing", action="store_true", help="count only")
        _add_output(added, options.FORMATS)
        _add_inputs(added)
        _add_lengths(added)
        _add_view(added, default)
    _add_settings(profile)
    log = command("log", "list the commits that changed each test's baseline")
    log.add_argument("test", nargs="?", metavar="TEST", help="a pytest node id (default: all tests)")
    log.add_argument("--since", metavar="REV", help="only the commits after this revision")
    log.add_argument("--replay", action="store_true", help="time each revision in turn with the newest")
    bisect = command("bisect", "find the first commit at which a test fails against a good revision", "test")
    bisect.add_argument("--good", required=True, metavar="REV")
    bisect.add_argument("--bad", default="HEAD", metavar="REV", help="default: HEAD")
    bisect.add_argument("--name", help="which of the test's calls of the fixture (default: the first)")
    for added in (log, bisect):
        _add_output(added, options.FORMATS[:-1])
    for added in (diff, log, bisect):
        _add_settings(added, "baseline_dir")
    inspect = command("inspect", "list a model's inputs, outputs and ops, with a test to paste", "model")
    _add_output(inspect, options.FORMATS[:-1])
    _add_inputs(inspect)
    report = command("report", "merge the JSON reports of pytest runs, and render them")
    report.add_argument("results", nargs="+", type=Path, metavar="RESULTS.json")
    _add_output(report, (*options.FORMATS, *options.TRACKER_FORMATS))
    _add_view(report, "the verdicts")
    _add_output(command("devices", "list the devices that work here, and why the others do not"), options.FORMATS[:-1])
    return root
