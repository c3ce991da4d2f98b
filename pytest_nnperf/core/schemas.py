"""The published JSON Schemas."""

from __future__ import annotations

import json
from functools import cache
from importlib import resources
from typing import Any

from .errors import brief


@cache
def _validator(name: str) -> Any:
    import jsonschema

    text = (resources.files("pytest_nnperf") / "schemas" / f"{name}.schema.json").read_text(encoding="utf-8")
    return jsonschema.Draft202012Validator(json.loads(text))


def violation(name: str, data: object) -> str | None:
    """Where and how `data` first breaks the schema, if it does."""
    error = next(_validator(name).iter_errors(data), None)
    if error is None:
        return None
    where = ".".join(map(str, error.absolute_path))
    message = brief(error.message, width=160)
    return f"{where}: {message}" if where else message
