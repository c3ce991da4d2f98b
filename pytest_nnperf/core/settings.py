"""Settings: one set of names for calls, markers, flags and pyproject.toml."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import Enum, auto
from functools import reduce
from pathlib import Path
from typing import Any, Literal, NamedTuple

from . import units
from .cores import usable_core_count
from .errors import NnperfError, suggest
from .metrics import TOLERANCES
from .parsers import (
    BOOLEAN,
    DURATION,
    SECONDS,
    TEXT,
    Parser,
    WrongFormError,
    json_value,
    list_of,
    number,
    one_of,
    option_text,
    or_word,
    table_of,
    whole_number,
)
from .session_options import PARSER as _SESSION_OPTIONS
from .session_options import as_settings

TwinKind = Literal["weightless", "exact"]
_PARITY_LIMITS = dict(cosine=number(-1, 1), top1=number(0, 1), snr_db=number(-math.inf), rtol=number(0), atol=number(0))


def _setting(default: Any, parser: Parser, summary: str, *, committed: bool = False) -> Any:
    """The field of one setting. A baseline records a `committed` one, and the old side runs with that."""
    metadata = {"parser": parser, "help": summary, "committed": committed}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


class SettingSource(Enum):
    REPOSITORY = auto()
    """pyproject.toml, a marker, or the subject itself."""
    FLAG = auto()
    CALL = auto()
    """Meant for one subject: a call's keywords, or the flags of a command on one model."""


class _Layer(NamedTuple):
    values: Mapping[str, Any]
    source: SettingSource


@dataclass(frozen=True)
class Settings:
    baseline_dir: str = _setting(
        "baselines", TEXT, "the folder of the baselines, under the rootdir (default: baselines)"
    )
    baseline: bool = _setting(True, BOOLEAN, "true, or false to check budgets only and use no baseline")
    baseline_python: str | None = _setting(
        None, TEXT, "a Python that has the old packages, such as .venv-old/bin/python"
    )
    tolerance: Mapping[str, float | None] = _setting(
        TOLERANCES,
        table_of(dict.fromkeys(TOLERANCES, units.parse_tolerance), "metric", "{'latency': '10%'}"),
        "the change that each check allows, such as latency=0.1,flops=off",
    )
    device: str = _setting("auto", TEXT, "the device: auto, cpu, cuda, cuda:1, webgpu, ... or a provider's full name")
    threads: int | Literal["all"] = _setting(
        1, or_word(whole_number(1, 1024), "all"), "the number of intra-op threads, or all (default: 1)", committed=True
    )
    optimization: str = _setting(
        "all",
        one_of("none", "basic", "extended", "all"),
        "onnxruntime's graph optimisation level: none, basic, extended or all",
        committed=True,
    )
    provider_options: Mapping[str, str] = _setting(
        {},
        table_of(option_text, "option", "{'use_tf32': False}"),
        "options for the execution provider, as KEY=VALUE",
        committed=True,
    )
    max_time: float = _setting(
        30.0, DURATION, "the time limit for one latency verdict and for one run, such as 60s (default: 30s)"
    )
    runs: int | None = _setting(None, whole_number(1), "the number of timed runs (default: adaptive)")
    warmup: int | None = _setting(None, whole_number(0), "the number of warm-up runs (default: adaptive)")
    delay: float = _setting(0.0, SECONDS, "the pause between timed runs, such as 10ms")
    outputs: tuple[str, ...] = _setting((), list_of(TEXT), "the names of the outputs to compute (default: all)")
    machine: str | None = _setting(
        None, TEXT, "the name under which this machine's times are stored (default: from its hardware)"
    )
    fail_on: tuple[str, ...] = _setting(
        (),
        list_of(one_of("unmeasured", "inconclusive", "improved", "stale", "accepted")),
        "also fail on any of: inconclusive, improved, stale, accepted; or unmeasured, in spite of allow_unmeasured",
    )
    allow_unmeasured: bool = _setting(False, BOOLEAN, "true to let a check pass that could not be compared")
    allow_uncounted: tuple[str, ...] = _setting((), list_of(TEXT), "op types that need no FLOPs formula, such as MyOp")
    conv_transpose: str = _setting(
        "input", one_of("input", "output"), "count ConvTranspose on its input or output size"
    )
    custom_op_libraries: tuple[str, ...] = _setting((), list_of(TEXT), "shared libraries of custom ops for onnxruntime")
    cache_dir: str | None = _setting(None, TEXT, "the folder for cached exports, old packages and prepared files")
    twin: TwinKind = _setting(
        "weightless", one_of("weightless", "exact"), "weightless, or exact to store the model itself in its baseline"
    )
    session_options: Mapping[str, Any] = _setting(
        {}, _SESSION_OPTIONS, "SessionOptions attributes and config entries, as KEY=VALUE", committed=True
    )
    parity: Mapping[str, float] = _setting(
        {},
        table_of(_PARITY_LIMITS, "limit", "{'cosine': 0.99}"),
        "how close the outputs must be to the old model's, such as cosine=0.99",
    )
    runtime: str = _setting(
        "onnxruntime", one_of("onnxruntime", "torch"), "what runs a torch module: onnxruntime, or torch itself"
    )
    against: str | None = _setting(
        None, TEXT, "a git revision, such as origin/main, whose merge base each test is compared with"
    )
    genai_config: Mapping[str, Any] = _setting(
        {},
        table_of(json_value, "entry", "{'search.past_present_share_buffer': False}"),
        "entries that replace those of a folder's genai_config.json, as search.KEY=VALUE",
        committed=True,
    )
    install_old_packages: bool = _setting(
        False, BOOLEAN, "true to run the old code with the package versions that were pinned or recorded"
    )
    prepare: str | None = _setting(
        None, TEXT, "a command that fetches or builds an old commit's ignored files, such as 'make models'"
    )
    target: str | None = _setting(
        None, one_of("cuda"), "cuda if production runs on a GPU, so that a new host sync fails on any machine"
    )
    benchmarks: bool = _setting(
        False, BOOLEAN, "gate the tests that use the benchmark fixture or marker of pytest-benchmark or pytest-codspeed"
    )
    time_budget: float | None = _setting(
        None, DURATION, "the time limit for the rounds of the whole run, such as 300s (default: none)"
    )

    layers: tuple[_Layer, ...] = field(default=(), compare=False, repr=False)
    """What was given, lowest precedence first."""

    def merged(
        self, given: Mapping[str, Any], origin: str, source: SettingSource = SettingSource.REPOSITORY
    ) -> Settings:
        """These settings with `given` on top. Tables merge by key. `origin` names the source in errors."""
        values = {}
        for name, value in given.items():
            if name not in HELP:
                ours = _OF_GENERATE.get(name)
                fix = f"For a generation, pass {ours} to nnperf.generate." if ours else suggest(name, HELP)
                raise NnperfError(f"{origin}: unknown setting {name!r}. {fix}")
            if value is not None:
                with _saying_what_is_expected(name):
                    values[name] = _PARSERS[name].parse(value, f"{origin}: {name}")
        if "session_options" in values:
            options = values.pop("session_options")
            values = as_settings(options) | values
        return self._with(_Layer(values, source)) if values else self

    def with_subjects_own(self, own: Mapping[str, Any], origin: str) -> Settings:
        """These settings with a subject's own, which beat all but those of the call that passes it."""
        settings = self.merged(own, origin)
        for layer in self.layers if own else ():
            if layer.source is SettingSource.CALL:
                taken = settings.layers[len(self.layers)].values
                settings = settings._with(layer._replace(values={k: v for k, v in layer.values.items() if k in taken}))
        return settings

    def under(self, own: Mapping[str, Any]) -> Settings:
        """These settings with defaults from the subject's own files, which every other source overrides."""
        return reduce(Settings._with, (_Layer(own, SettingSource.REPOSITORY), *self.layers), Settings())

    def without(self, name: str) -> Settings:
        """These settings as if that one had never been given."""
        layers = (each._replace(values={k: v for k, v in each.values.items() if k != name}) for each in self.layers)
        return replace(self, layers=tuple(layers), **{name: getattr(Settings(), name)})

    @property
    def failing(self) -> tuple[str, ...]:
        """`fail_on`, with what fails by default."""
        return self.fail_on if self.allow_unmeasured else tuple(dict.fromkeys((*self.fail_on, "unmeasured")))

    @property
    def thread_count(self) -> int:
        return usable_core_count() if self.threads == "all" else self.threads

    @property
    def runs_ops_in_parallel(self) -> bool:
        return self.session_options.get("execution_mode") == "ORT_PARALLEL"

    def with_flags(
        self, texts: Mapping[str, Sequence[str]], flag: Callable[[str], str], source: SettingSource = SettingSource.FLAG
    ) -> Settings:
        """These settings with flags on top. `texts` has each use of each flag, and `flag` gives a flag's name."""
        settings = self
        for name, uses in texts.items():
            with _saying_what_is_expected(name):
                value = _PARSERS[name].from_flag(uses, flag(name))
            settings = settings.merged({name: value}, flag(name), source)
        return settings

    def _with(self, layer: _Layer) -> Settings:
        values: dict[str, Any] = {
            name: {**getattr(self, name), **value} if isinstance(value, Mapping) else value
            for name, value in layer.values.items()
        }
        return replace(self, layers=(*self.layers, layer), **values)

    def given_in_call(self) -> dict[str, Any]:
        layers = (layer for layer in self.layers if layer.source is SettingSource.CALL)
        return {name: value for layer in layers for name, value in layer.values.items()}

    def names_tolerance(self, metric: str) -> bool:
        """Whether the user has given this metric's tolerance."""
        return any(metric in layer.values.get("tolerance", ()) for layer in self.layers)

    def execution_settings(self) -> dict[str, Any]:
        """The settings that say how a model runs."""
        return {name: getattr(self, name) for name in _COMMITTED}

    def committed(self) -> dict[str, Any]:
        """How the repository says that the model runs: the same settings, as they would be with no flag."""
        layers = (layer for layer in self.layers if layer.source is not SettingSource.FLAG)
        return reduce(Settings._with, layers, Settings()).execution_settings()

    def as_recorded(self, committed: Mapping[str, Any]) -> Settings:
        """The settings of the old side: those that were committed with it, and then whatever a flag sets today."""
        flagged: dict[str, Any] = {}
        for layer in self.layers:
            for name, value in layer.values.items():
                if layer.source is SettingSource.FLAG:
                    flagged[name] = value
                elif name in flagged and isinstance(value, Mapping):
                    flagged[name] = {key: item for key, item in flagged[name].items() if key not in value}
                else:
                    flagged.pop(name, None)
        old = replace(self, **Settings().execution_settings() | dict(committed))
        return old._with(_Layer({name: flagged[name] for name in _COMMITTED if name in flagged}, SettingSource.FLAG))


_SETTINGS = {each.name: each.metadata for each in fields(Settings) if each.metadata}
_OF_GENERATE = {"max_new_tokens": "new_tokens", "max_length": "new_tokens", "batch_size": "batch"}
"""Our names for what other libraries' `generate` takes."""
HELP: dict[str, str] = {name: about["help"] for name, about in _SETTINGS.items()}
_PARSERS: dict[str, Parser] = {name: about["parser"] for name, about in _SETTINGS.items()}
_COMMITTED = tuple(name for name, about in _SETTINGS.items() if about["committed"])


@contextlib.contextmanager
def _saying_what_is_expected(name: str) -> Iterator[None]:
    try:
        yield
    except WrongFormError as error:
        raise NnperfError(f"{error} Expected: {HELP[name]}.") from None


def settings_file(start: Path) -> Path | None:
    candidates = (folder / "pyproject.toml" for folder in (start, *start.parents))
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def project_settings(start: Path) -> Settings:
    """The defaults under `[tool.nnperf]` of the nearest pyproject.toml at or above `start`."""
    import tomli

    path = settings_file(start)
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
