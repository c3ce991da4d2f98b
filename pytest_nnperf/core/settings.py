"""Settings: one set of names for calls, markers, flags and pyproject.toml."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from . import units
from .errors import NnperfError, suggest
from .metrics import TOLERANCES
from .parsers import (
    BOOLEAN,
    DURATION,
    SECONDS,
    TEXT,
    Parser,
    WrongFormError,
    list_of,
    one_of,
    option_text,
    table_of,
    whole_number,
)

TwinKind = Literal["weightless", "exact"]


def _setting(default: Any, parser: Parser, summary: str, *, committed: bool = False) -> Any:
    """A `committed` setting is part of the subject: a baseline records it, and the old side runs with it."""
    metadata = {"parser": parser, "help": summary, "committed": committed}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


class _Layer(NamedTuple):
    values: Mapping[str, Any]
    by_flag: bool


@dataclass(frozen=True)
class Settings:
    baseline_dir: str = _setting("baselines", TEXT, "folder of the baselines, under the rootdir")
    baseline: bool = _setting(True, BOOLEAN, "false checks budgets only")
    baseline_python: str | None = _setting(None, TEXT, "interpreter whose onnxruntime runs the baseline's side")
    tolerance: Mapping[str, float | None] = _setting(
        TOLERANCES,
        table_of(units.parse_tolerance, "metric", "{'latency': '10%'}", list(TOLERANCES)),
        "allowed change, such as latency=0.1,flops=off",
    )
    device: str = _setting("auto", TEXT, "auto, cpu, cuda, cuda:1, webgpu, ... or a provider's full name")
    threads: int = _setting(1, whole_number(1, 1024), "intra-op threads", committed=True)
    optimization: str = _setting(
        "all",
        one_of("none", "basic", "extended", "all"),
        "graph optimisation level: none, basic, extended or all",
        committed=True,
    )
    provider_options: Mapping[str, str] = _setting(
        {},
        table_of(option_text, "option", "{'use_tf32': False}"),
        "options for the execution provider, as KEY=VALUE",
        committed=True,
    )
    max_time: float = _setting(30.0, DURATION, "most seconds for one latency verdict, and for one run")
    runs: int | None = _setting(None, whole_number(1), "timed runs (default: adaptive)")
    warmup: int | None = _setting(None, whole_number(0), "warm-up runs (default: adaptive)")
    delay: float = _setting(0.0, SECONDS, "pause between timed runs, such as 10ms")
    outputs: tuple[str, ...] = _setting((), list_of(TEXT), "outputs to compute (default: all)")
    machine: str | None = _setting(None, TEXT, "label for machine-bound times (default: derived)")
    fail_on: tuple[str, ...] = _setting(
        (), list_of(one_of("inconclusive", "improved", "stale")), "also fail on any of: inconclusive, improved, stale"
    )
    allow_uncounted: tuple[str, ...] = _setting((), list_of(TEXT), "op types that may go without a count")
    conv_transpose: str = _setting(
        "input", one_of("input", "output"), "count ConvTranspose on its input or output size"
    )
    custom_op_libraries: tuple[str, ...] = _setting((), list_of(TEXT), "shared libraries of custom ops for onnxruntime")
    cache_dir: str | None = _setting(None, TEXT, "folder for cached torch exports")
    twin: TwinKind = _setting(
        "weightless", one_of("weightless", "exact"), "weightless, or exact to store the model itself in its baseline"
    )

    layers: tuple[_Layer, ...] = field(default=(), compare=False, repr=False)
    """What was given, lowest precedence first."""

    def merged(self, given: Mapping[str, Any], origin: str, *, by_flag: bool = False) -> Settings:
        """These settings with `given` on top. Tables merge by key. `origin` names the source in errors."""
        values = {}
        for name, value in given.items():
            if name not in HELP:
                raise NnperfError(f"{origin}: unknown setting {name!r}. {suggest(name, HELP)}")
            if value is not None:
                with _saying_what_is_expected(name):
                    values[name] = _PARSERS[name].parse(value, f"{origin}: {name}")
        return self._with(_Layer(values, by_flag)) if values else self

    def with_flags(self, texts: Mapping[str, Sequence[str]], flag: Callable[[str], str]) -> Settings:
        """`texts` has each use of each setting's flag, and `flag` gives the flag's name."""
        settings = self
        for name, uses in texts.items():
            with _saying_what_is_expected(name):
                value = _PARSERS[name].from_flag(uses, flag(name))
            settings = settings.merged({name: value}, flag(name), by_flag=True)
        return settings

    def _with(self, layer: _Layer) -> Settings:
        values: dict[str, Any] = {
            name: {**getattr(self, name), **value} if isinstance(value, Mapping) else value
            for name, value in layer.values.items()
        }
        return replace(self, layers=(*self.layers, layer), **values)

    def names_tolerance(self, metric: str) -> bool:
        """Whether the user has given this metric's tolerance."""
        return any(metric in layer.values.get("tolerance", ()) for layer in self.layers)

    def running(self) -> dict[str, Any]:
        """The settings that say how a model runs."""
        return {name: getattr(self, name) for name in _COMMITTED}

    def committed(self) -> dict[str, Any]:
        """How the repository says that the model runs: the same settings, as they would be with no flag."""
        settings = Settings()
        for layer in self.layers:
            if not layer.by_flag:
                settings = settings._with(layer)
        return settings.running()

    def as_recorded(self, committed: Mapping[str, Any]) -> Settings:
        """The settings of the old side: those that were committed with it, and then whatever a flag sets today."""
        flagged: dict[str, Any] = {}
        for layer in self.layers:
            for name, value in layer.values.items():
                if layer.by_flag:
                    flagged[name] = value
                elif name in flagged and isinstance(value, Mapping):
                    flagged[name] = {key: item for key, item in flagged[name].items() if key not in value}
                else:
                    flagged.pop(name, None)
        old = replace(self, **Settings().running() | dict(committed))
        return old._with(_Layer({name: flagged[name] for name in _COMMITTED if name in flagged}, by_flag=True))


_SETTINGS = {each.name: each.metadata for each in fields(Settings) if each.metadata}
HELP: dict[str, str] = {name: about["help"] for name, about in _SETTINGS.items()}
_PARSERS: dict[str, Parser] = {name: about["parser"] for name, about in _SETTINGS.items()}
_COMMITTED = tuple(name for name, about in _SETTINGS.items() if about["committed"])


@contextlib.contextmanager
def _saying_what_is_expected(name: str) -> Iterator[None]:
    try:
        yield
    except WrongFormError as error:
        raise NnperfError(f"{error} Expected: {HELP[name]}.") from None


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
