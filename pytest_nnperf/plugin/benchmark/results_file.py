"""The statistics and the JSON file of pytest-benchmark."""

from __future__ import annotations

import contextlib
import json
import platform
from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ...core.timings import Timing, quantile
from ...references.code.git import GitError, git

_FORMAT_VERSION = "5.1.0"
"""The release of pytest-benchmark whose format is written."""


class Stats(dict[str, Any]):
    """Each statistic can be read as `stats["mean"]`, `stats.mean` or `stats.stats.mean`."""

    def __init__(self, timing: Timing) -> None:
        data, mean = list(timing.samples_s or [timing.median_s]), timing.mean_s
        q1, q3 = quantile(data, 0.25), quantile(data, 0.75)
        usual = [each for each in data if q1 - 1.5 * (q3 - q1) <= each <= q3 + 1.5 * (q3 - q1)]
        by_stddev, by_iqr = sum(abs(each - mean) > timing.stdev_s for each in data), len(data) - len(usual)
        self.update(min=timing.min_s, max=timing.max_s, mean=mean, stddev=timing.stdev_s, median=timing.median_s)
        self.update(q1=q1, q3=q3, iqr=q3 - q1, ld15iqr=min(usual), hd15iqr=max(usual))
        self.update(stddev_outliers=by_stddev, iqr_outliers=by_iqr, outliers=f"{by_stddev};{by_iqr}")
        self.update(rounds=timing.count, iterations=1, total=mean * timing.count, ops=mean and 1 / mean, data=data)

    def __getattr__(self, name: str) -> Any:
        if name != "stats" and name not in self:
            raise AttributeError(name)
        return self.get(name, self)


def _serializable(value: Any, depth: int = 8) -> Any:
    if isinstance(value, dict) and depth:
        return {str(key): _serializable(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth:
        return [_serializable(item, depth - 1) for item in value]
    return value if isinstance(value, str | int | float | None) else f"UNSERIALIZABLE[{value!r}]"


def entry(benchmark: object) -> str:
    """The JSON of one test, from its `benchmark` fixture."""
    fields = ("group", "name", "fullname", "params", "param", "extra_info", "stats")
    return json.dumps({"options": {}} | {name: _serializable(getattr(benchmark, name)) for name in fields})


def document(entries: Iterable[Any], root: Path) -> str:
    names = ("node", "processor", "machine", "system", "release", "python_implementation", "python_version")
    commit = "unversioned"
    with contextlib.suppress(GitError):
        commit = git(root, "rev-parse", "HEAD").decode().strip()
    content = {
        "machine_info": {name: getattr(platform, name)() for name in names},
        "commit_info": {"id": commit, "project": root.name},
        "benchmarks": list(entries),
        "datetime": datetime.now(timezone.utc).isoformat(),
        "version": _FORMAT_VERSION,
    }
    return json.dumps(content, indent=4) + "\n"
