"""Bringing a baseline of an earlier format up to today's as it is read. No other module knows those formats.

What an earlier format did not record is left out, and gets the default of its field in `Baseline`.
"""

from __future__ import annotations

import re
from typing import Any

from ...core.files import slow_digest

SCHEMA_VERSION = 4
_OPTIONS_DIGEST = re.compile(r"(?<=, options=)\w{8}\b|(?<=, session=)\w{8}\b")


def migrated(data: dict[str, Any]) -> dict[str, Any]:
    """The JSON of one part of a baseline, in today's format. Raises ValueError for a format that is not known."""
    version = data["schema_version"]
    if type(version) is not int or version < 1:
        raise TypeError(f"schema_version: {version!r:.40} is not a version")
    if version > SCHEMA_VERSION:
        raise ValueError(
            f"it is in format version {version}, from a newer pytest-nnperf than this one, which reads up to "
            f"{SCHEMA_VERSION}; upgrade pytest-nnperf"
        )
    if version < 3 and not data.get("code"):  # A graph's runtime is the only package that it needs.
        packages = zip(("onnxruntime", "onnxruntime-genai"), data["runtime"].split(" under genai "), strict=False)
        data = data | {"environment": {"platform": "", "packages": dict(packages)}}
    return _to_format_4(data) if version < 4 else data


def _to_format_4(data: dict[str, Any]) -> dict[str, Any]:
    """Private names and numbers stay as they are. They compare just as well, and an update replaces them."""
    data = {key: value for key, value in data.items() if value is not None or key not in ("committed", "environment")}
    if inputs := data.get("inputs_sha256"):
        data["inputs_digest"] = slow_digest(inputs, "inputs")
    data["times"] = {
        _OPTIONS_DIGEST.sub(lambda match: slow_digest(match[0], "options"), machine): time
        for machine, time in data["times"].items()
    }
    if code := data.get("code"):
        unwritten = {
            table: {path: digest for path, digest in code.get(table, {}).items() if digest != "written"}
            for table in ("files", "ignored")
        }
        modules = {path: module["syntax"] for path, module in code.get("modules", {}).items()}
        data["code"] = code | unwritten | {"modules": modules}
    return data | {"is_migrated": True}
