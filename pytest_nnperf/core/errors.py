"""The error and the warning that users see."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class NnperfError(Exception):
    """A mistake in what was asked for. The message gives the cause and the fix."""


class NnperfWarning(UserWarning):
    """Something was not checked, or could not be decided."""


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or lists the choices."""
    known = list(choices)
    nearest = difflib.get_close_matches(str(word).lower().replace("-", "_"), known, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    if not known:
        return "There are none."
    return f"Choose from: {', '.join(known[:24])}{', ...' if len(known) > 24 else ''}."


def brief(error: object, *, lines: int = 3, width: int = 400) -> str:
    """The first lines of another library's message."""
    kept = [line.strip() for line in str(error).splitlines() if line.strip()][:lines]
    text = " ".join(kept) or type(error).__name__
    return text if len(text) <= width else text[:width] + "..."
