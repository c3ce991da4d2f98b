"""The ways in which a pull request accepts a regression, apart from updating a baseline."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..references.code.git import Repository

TRAILER = "Nnperf-Accept"
_TRAILER_LINE = re.compile(rf"^[ \t]*{TRAILER}[ \t]*:[ \t]*(\S.*?)\s*$", re.IGNORECASE | re.MULTILINE)
"""It may stand on any line, since a squash joins messages and may indent them."""


def trailers(repository: Repository, merge_base: str) -> list[str]:
    """The patterns in the messages of the commits since the merge base."""
    return [pattern.strip("`'\"") for pattern in _TRAILER_LINE.findall(repository.messages("HEAD", merge_base))]


def matches(patterns: Sequence[str], nodeid: str) -> bool:
    """Whether the node id contains one of the patterns. Only `*` is special, since ids have brackets."""
    return any(re.search(".*".join(map(re.escape, pattern.split("*"))), nodeid) for pattern in patterns if pattern)
