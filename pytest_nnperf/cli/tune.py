"""`nnperf tune`: the combinations of the listed models, settings and sizes, measured under load."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..api import Request, ignored_settings
from ..core.checks import FAIL
from ..core.cores import usable_core_count
from ..core.errors import NnperfError
from ..core.progress import Progress
from ..core.settings import Settings, SettingSource
from ..core.units import parse_latency
from ..gate import tuning
from ..measure.starts import open_group
from ..report import tuning as report
from ..subjects.base import Side
from ..subjects.subject_arguments import MAX_SIZES, Load, SubjectArguments
from .arguments import format_of, progress_line
from .commands import dims_of, inputs_of, rendered, settings_of, warn


def _listed(uses: Sequence[str] | None) -> list[str]:
    return list(dict.fromkeys(item.strip() for use in uses or () for item in use.split(",") if item.strip()))


def _clients(arguments: Namespace) -> list[int]:
    texts = _listed(arguments.clients)
    if wrong := next((each for each in texts if not re.fullmatch("[1-9][0-9]{0,8}", each)), None):
        raise NnperfError(f"--clients has {wrong!r}. Give whole numbers from 1, such as --clients 1,4.")
    return list(map(int, texts)) or sorted({1, usable_core_count()})


def _values(settings: Settings, name: str, uses: Sequence[str] | None, default: Sequence[Any]) -> list[Any]:
    """The values of a setting that was listed, each checked as it is anywhere else."""
    each = (settings.with_flags({name: [text]}, lambda name: f"--{name}") for text in _listed(uses))
    return list(dict.fromkeys(x.thread_count if name == "threads" else getattr(x, name) for x in each)) or [*default]


def _with_clients(side: Side, clients: int) -> Side:
    assert side.counts.service
    return side._replace(counts=replace(side.counts, service=replace(side.counts.service, clients=clients)))


def _distance(models: Sequence[str], model: str, inputs: Any, dims: Mapping[str, int], settings: Settings) -> str:
    """Why a model is too far from the first. Empty if it is not."""
    if not settings.parity or model == models[0]:
        return ""
    request = Request(SubjectArguments(model, inputs, dict(dims) or None), settings, timed=False, is_reported=False)
    checks = request.compare(models[0]).checks
    failed = next((each for each in checks if each.metric in ("parity", "inputs") and each.verdict == FAIL), None)
    return f"left out by parity: {failed.note}" if failed else ""


def _candidates(
    arguments: Namespace, settings: Settings, stack: contextlib.ExitStack, progress: Progress
) -> Iterator[tuning.Candidate]:
    models, inputs, cores = list(dict.fromkeys(arguments.models)), inputs_of(arguments), usable_core_count()
    threads = _values(settings, "threads", arguments.thread_counts, sorted({1, max(cores // 2, 1), cores}))
    levels, clients = _values(settings, "optimization", arguments.levels, [settings.optimization]), _clients(arguments)
    axes = {name: [*dict.fromkeys(x)] if isinstance(x, list) else [x] for name, x in dims_of(arguments).items()}
    if (count := math.prod(map(len, (models, threads, levels, clients, *axes.values())))) > MAX_SIZES:
        raise NnperfError(f"That is {count:,} combinations, and the limit is {MAX_SIZES}. List fewer values.")
    if inputs is not None and axes:
        raise NnperfError("--dim cannot be combined with --inputs or --shape here. Give every open axis with --dim.")
    sizes = [dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values())]
    for model in models:
        progress(f"loading {model}")
        left_out = _distance(models, model, inputs, sizes[0], settings)
        for dims in sizes:
            given = SubjectArguments(model, load=Load.of([dims or inputs], max(clients), None))
            side = stack.enter_context(open_group(given, settings.without("parity"), Path.cwd())).main
            items = (side.counts.inputs[0].shape or (1,))[0] if len(side.counts.inputs) > 1 else 1
            for count, level, concurrency in itertools.product(threads, levels, clients):
                own = {"threads": count, "optimization": level}
                changed = side.with_settings(side.subject.settings.merged(own, "tune", SettingSource.CALL))
                label = {"model": model, **own, "clients": concurrency, **dims}
                yield tuning.Candidate(label, _with_clients(changed, concurrency), max(items, 1), left_out)


def tune(arguments: Namespace) -> tuple[str, int]:
    settings, p99_s = settings_of(arguments), arguments.p99 and parse_latency(arguments.p99, "--p99")
    for reason in ignored_settings(settings, compares=True):
        warn(f"tune ignores {reason}")
    with progress_line() as progress, contextlib.ExitStack() as stack:
        candidates = list(_candidates(arguments, settings, stack, progress))
        tuning.race(candidates, p99_s, settings.max_time, progress)
    ordered = tuning.ranked(candidates, p99_s)
    blocks = report.blocks(ordered, p99_s, shows_all=format_of(arguments) in ("json", "csv"))
    return rendered(blocks, arguments)[0], int(not ordered[0].meets(p99_s))
