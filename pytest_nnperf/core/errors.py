"""The error and the warning that users see."""

from __future__ import annotations

import contextlib
import difflib
import os
import traceback
from collections.abc import Iterable, Iterator

_MAX_LISTED = 24  # A longer list of choices buries the message.


class NnperfError(Exception):
    """A mistake in what was asked for. The message gives the cause and the fix.

    Example: `with pytest.raises(NnperfError): analyze("absent.onnx")`
    """


class InternalError(NnperfError):
    """An exception in this package's own code, while it handled a user's call."""

    @classmethod
    def of(cls, error: BaseException) -> InternalError:
        last = traceback.extract_tb(error.__traceback__)[-1]
        return cls(
            f"pytest-nnperf itself raised {type(error).__name__} in {last.name} "
            f"({os.path.basename(last.filename)}:{last.lineno}): {brief(error).rstrip('.')}. "
            "That is a fault in pytest-nnperf, and not in your code. Please report it."
        )


@contextlib.contextmanager
def as_internal_error() -> Iterator[None]:
    """Marks an exception as ours, in code that runs inside a user's call. It would otherwise be taken for theirs."""
    try:
        yield
    except NnperfError:
        raise
    except Exception as error:
        raise InternalError.of(error) from error


class NnperfWarning(UserWarning):
    """Something was not checked, or could not be decided.

    Example: `warnings.simplefilter("error", NnperfWarning)`
    """


def nearest(word: object, choices: Iterable[str]) -> str | None:
    """The choice that the word is most likely a misspelling of, if any is close."""
    close = difflib.get_close_matches(str(word).lower().replace("-", "_"), list(choices), n=1)
    return close[0] if close else None


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or lists the choices."""
    known = list(choices)
    if (meant := nearest(word, known)) is not None:
        return f"Did you mean {meant!r}?"
    if not known:
        return "There are none."
    more = ", ..." if len(known) > _MAX_LISTED else ""
    return f"Choose from: {', '.join(known[:_MAX_LISTED])}{more}."


def brief(error: object, *, lines: int = 3, width: int = 400) -> str:
    """The first lines of another library's message."""
    kept = [line.strip() for line in str(error).splitlines() if line.strip()][:lines]
    text = " ".join(kept) or type(error).__name__
    return text if len(text) <= width else text[:width] + "..."
