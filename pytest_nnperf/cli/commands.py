"""The commands on models. Each returns its output and its exit code."""

from __future__ import annotations

import re
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from ..api import Request, ignored_settings
from ..core.config_files import unread_settings
from ..core.errors import NnperfError
from ..core.progress import ProgressLine
from ..core.settings import Settings, SettingSource, project_settings
from ..report import inspection, options, render
from ..report.tables import Block, Column, Table, Text, printable
from ..subjects.onnx.model.inputs import by_name
from ..subjects.onnx.model.load import open_model
from ..subjects.onnx.runtime import devices as runtime_devices
from ..subjects.paths import read_npz
from ..subjects.subject_arguments import Lengths, SubjectArguments
from .arguments import flag, format_of, progress_line, setting_flags, view_options


def warn(message: str) -> None:
    print(f"nnperf: warning: {printable(message)}", file=sys.stderr)


def settings_of(arguments: Namespace) -> Settings:
    for message in unread_settings(Path.cwd()):
        warn(message)
    settings = project_settings(Path.cwd()).with_flags(setting_flags(arguments), flag, SettingSource.CALL)
    return settings.merged({"outputs": arguments.output_name or None}, "--output-name")


def _pairs(texts: list[str], option: str, pattern: str, example: str) -> dict[str, list[int]]:
    pairs = {}
    for text in texts:
        name, _, value = text.rpartition("=")
        if not name or not re.fullmatch(pattern, value.strip()):
            raise NnperfError(f"{option} {text!r} is not of the form {example}.")
        if name.strip() in pairs:
            warn(f"{option} gives {name.strip()} more than once. The last counts. It takes the form {example}.")
        pairs[name.strip()] = [int(number) for number in re.findall("[0-9]+", value)]
    return pairs


def dims_of(arguments: Namespace) -> dict[str, Any]:
    pairs = _pairs(arguments.dim, "--dim", "[0-9]{1,18}( *, *[0-9]{1,18})*", "batch=2, or sequence=32,128 for a sweep")
    return {name: sizes if len(sizes) > 1 else sizes[0] for name, sizes in pairs.items()}


def _subject_arguments(model: str, arguments: Namespace) -> SubjectArguments:
    inputs, dims = inputs_of(arguments), dims_of(arguments)
    lengths = {name: size for name in vars(Lengths()) if (size := getattr(arguments, name)) is not None}
    is_sweep = any(isinstance(size, list) for size in dims.values())
    if is_sweep and lengths:
        raise NnperfError("A generation cannot be swept. Give each --dim one size.")
    if set(lengths) == {"batch"}:
        raise NnperfError("--batch is for a generation. Add --prompt-tokens and --new-tokens, or use --dim.")
    if is_sweep:
        return SubjectArguments.sweep(model, inputs, dims)
    return SubjectArguments(model, inputs, dims, lengths=Lengths(**lengths) if lengths else None)


def _shapes(arguments: Namespace) -> dict[str, Any]:
    pattern = r"[\[(]?([0-9]{1,18}( *[,x] *[0-9]{1,18})*,?)?[\])]?"
    pairs = _pairs(arguments.shape, "--shape", pattern, "input=1,3,224,224")
    return {name: tuple(sizes) for name, sizes in pairs.items()}


def inputs_of(arguments: Namespace) -> Any:
    shapes = _shapes(arguments)
    if arguments.inputs and shapes:
        return read_npz(arguments.inputs, Path.cwd()) | shapes
    return arguments.inputs or shapes or None


def rendered(blocks: list[Block], arguments: Namespace) -> tuple[str, int]:
    return render.render_blocks(blocks, format_of(arguments), options.parse_options(view_options(arguments))), 0


def _request(model: str, arguments: Namespace, progress: ProgressLine) -> Request:
    options.parse_options(view_options(arguments))  # A misspelt option should not cost a whole measurement.
    given, settings = _subject_arguments(model, arguments), settings_of(arguments)
    for reason in ignored_settings(settings, compares=arguments.command == "diff"):
        warn(f"{arguments.command} ignores {reason}")
    return Request(given, settings, not arguments.no_timing, progress, is_reported=format_of(arguments) == "html")


def profile(arguments: Namespace) -> tuple[str, int]:
    with progress_line() as progress:
        measured = _request(arguments.model, arguments, progress).measure()
    return measured.view(arguments.view or "summary", format=format_of(arguments), **view_options(arguments)), 0


def diff(arguments: Namespace) -> tuple[str, int]:
    with progress_line() as progress:
        comparison = _request(arguments.new, arguments, progress).compare(arguments.old)
    output = comparison.view(arguments.view or "diff", format=format_of(arguments), **view_options(arguments))
    return output, int(not comparison.passed)


def inspect(arguments: Namespace) -> tuple[str, int]:
    settings = settings_of(arguments)
    model, (inputs,) = open_model(arguments.model, [inputs_of(arguments)], settings, Path.cwd())
    by_name(model, inputs, Path.cwd())  # Raises now for inputs that would fail the suggested test.
    keywords = {"inputs": arguments.inputs or _shapes(arguments), "outputs": list(settings.outputs)}
    given = {name: value for name, value in keywords.items() if value}
    return rendered(inspection.inspect(model, arguments.model, dims_of(arguments), given), arguments)


def devices(arguments: Namespace) -> tuple[str, int]:
    rows = [
        {"name": device.name, "works": "yes" if works else "no", "provider": device.provider.full_name, "note": note}
        for device, works, note in runtime_devices.survey()
    ]
    rows.sort(key=lambda row: row["works"] == "no")
    columns = [Column("name", "device"), Column("works", "works"), Column("provider", "provider")]
    columns.append(Column("note", "", narrow="wrap"))
    try:
        chosen = runtime_devices.choose("auto")
        automatic = chosen.caveat or f'device="auto" takes {chosen.name}.'
    except NnperfError as error:
        automatic = f'device="auto" fails: {" ".join(str(error).split())}'
    return rendered([Table("devices", "", columns, rows), Text(automatic)], arguments)
