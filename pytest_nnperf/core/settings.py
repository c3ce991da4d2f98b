"""Settings: one set of names for calls, markers, flags and pyproject.toml."""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from . import schemas, units
from .errors import NnperfError, suggest
from .metrics import TOLERATED

_CHOICES = {
    "optimization": ("none", "basic", "extended", "all"),
    "conv_transpose": ("input", "output"),
    "fail_on": ("inconclusive", "improved", "stale"),
}
_LISTS = ("outputs", "fail_on", "allow_uncounted", "custom_op_libraries")
_TABLES = ("tolerance", "provider_options")
_WHOLE_NUMBERS = ("threads", "runs", "warmup")
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def _setting(default: Any, summary: str) -> Any:
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata={"help": summary})
    return field(default=default, metadata={"help": summary})


@dataclass(frozen=True)
class Settings:
    baseline_dir: str = _setting("baselines", "folder of the baselines, under the rootdir")
    baseline: bool = _setting(True, "false checks budgets only")
    baseline_python: str | None = _setting(None, "interpreter whose onnxruntime runs the baseline's side")
    tolerance: Mapping[str, float | None] = _setting(
        {name: metric.tolerance for name, metric in TOLERATED.items()}, "allowed change, such as latency=0.1,flops=off"
    )
    device: str = _setting("auto", "auto, cpu, cuda, cuda:1, webgpu, ... or a provider's full name")
    threads: int = _setting(1, "intra-op threads")
    optimization: str = _setting("all", "graph optimisation level: none, basic, extended or all")
    provider_options: Mapping[str, str] = _setting({}, "options for the execution provider, as KEY=VALUE")
    max_time: float = _setting(30.0, "most seconds for one latency verdict")
    runs: int | None = _setting(None, "timed runs (default: adaptive)")
    warmup: int | None = _setting(None, "warm-up runs (default: adaptive)")
    delay: float = _setting(0.0, "pause between timed runs, such as 10ms")
    outputs: tuple[str, ...] = _setting((), "outputs to compute (default: all)")
    machine: str | None = _setting(None, "label for machine-bound times (default: derived)")
    fail_on: tuple[str, ...] = _setting((), "also fail on any of: inconclusive, improved, stale")
    allow_uncounted: tuple[str, ...] = _setting((), "op types that may go without a count")
    conv_transpose: str = _setting("input", "count ConvTranspose on its input or output size")
    custom_op_libraries: tuple[str, ...] = _setting((), "shared libraries of custom ops for onnxruntime")
    cache_dir: str | None = _setting(None, "folder for cached torch exports")

    def merged(self, given: Mapping[str, Any], origin: str) -> Settings:
        """These settings with `given` on top. Tables merge by key. `origin` names the source in errors."""
        if not given:
            return self
        for name in given:
            if name not in HELP:
                raise NnperfError(f"{origin}: unknown setting {name!r}. {suggest(name, HELP)}")
        plain = {name: _plain(name, value) for name, value in given.items() if value is not None}
        values = {name: _parse(name, value, f"{origin}: {name}") for name, value in plain.items()}
        if problem := schemas.violation("settings", plain):
            name = problem.split(":")[0].split(".")[0]
            raise NnperfError(f"{origin}: {problem}. Expected: {HELP[name]}.")
        for name in _TABLES:
            if name in values:
                values[name] = {**getattr(self, name), **values[name]}
        return replace(self, **values)


HELP: dict[str, str] = {each.name: each.metadata["help"] for each in fields(Settings)}


def _plain(name: str, value: Any) -> Any:
    """The value as TOML would hold it."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if name in _LISTS and isinstance(value, str):
        return [value]
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain("", item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain("", item) for key, item in value.items()}
    return int(value) if isinstance(value, numbers.Integral) and not isinstance(value, bool) else value


def _parse(name: str, value: Any, what: str) -> Any:
    """Converts quantities and checks names. Wrong types are left for the schema to report."""
    if name in _CHOICES:
        for item in value if isinstance(value, list) else [value]:
            if item not in _CHOICES[name]:
                raise NnperfError(f"{what}: {item!r} is not a choice. {suggest(item, _CHOICES[name])}")
    if name == "tolerance":
        if not isinstance(value, dict):
            raise NnperfError(f"{what}: {value!r} does not say which metric. Write a table: {{'latency': '10%'}}.")
        for metric in value:
            if metric not in TOLERATED:
                raise NnperfError(f"{what}: unknown metric {metric!r}. {suggest(metric, TOLERATED)}")
        return {metric: units.parse_tolerance(share, f"{what}.{metric}") for metric, share in value.items()}
    if name in ("max_time", "delay"):
        seconds = units.parse_seconds(value, what)
        if name == "max_time" and not seconds:
            raise NnperfError(f"{what}: {value!r} leaves no time to measure. Write it like '30 s'.")
        return seconds
    if name == "provider_options" and isinstance(value, dict):
        return {key: str(int(item) if isinstance(item, bool) else item) for key, item in value.items()}
    if name in _WHOLE_NUMBERS and isinstance(value, float) and value.is_integer():
        return int(value)
    return tuple(value) if isinstance(value, list) else value


def from_flag(name: str, texts: list[str], flag: str) -> Any:
    """The value of a setting from each use of its command-line flag."""
    if name in _LISTS:
        return [item.strip() for text in texts for item in text.split(",") if item.strip()]
    if name in _TABLES:
        pairs = [item.partition("=") for text in texts for item in re.split(r",(?=\s*[\w.]+\s*=)", text)]
        if not all(sign for _, sign, _ in pairs):
            raise NnperfError(f"{flag}: {texts[-1]!r} is not KEY=VALUE. Expected: {HELP[name]}.")
        return {key.strip(): value.strip() for key, _, value in pairs}
    text = texts[-1]
    if name in _WHOLE_NUMBERS and re.fullmatch(r"-?[0-9]{1,9}", text.strip()):
        return int(text)
    return _BOOLEANS.get(text.lower(), text) if name == "baseline" else text


def project_settings(start: Path) -> Settings:
    """The defaults under `[tool.nnperf]` of the nearest pyproject.toml at or above `start`."""
    import tomli

    candidates = (folder / "pyproject.toml" for folder in (start, *start.parents))
    path = next((candidate for candidate in candidates if candidate.is_file()), None)
    if path is None:
        return Settings()
    try:
        tools = tomli.loads(path.read_text(encoding="utf-8-sig")).get("tool", {})
    except (OSError, ValueError, RecursionError) as error:
        raise NnperfError(f"Could not read {path}: {error}. It must be valid TOML in UTF-8.") from None
    tools = tools if isinstance(tools, dict) else {}
    for name in tools:
        if name != "nnperf" and re.sub(r"pytest|[-_]", "", name.lower()) == "nnperf":
            raise NnperfError(f"{path}: [tool.{name}] is not read. Did you mean [tool.nnperf]?")
    table = tools.get("nnperf", {})
    if not isinstance(table, dict):
        raise NnperfError(f"{path}: tool.nnperf must be a table. Write [tool.nnperf] above the settings.")
    return Settings().merged(table, f"[tool.nnperf] in {path.name}")
