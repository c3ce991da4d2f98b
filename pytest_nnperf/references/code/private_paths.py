"""Keeping the names of a user's data out of a baseline.

A part of a path is code if the project's source spells it out. Any other part is data, and is stored as `*`. The files
that then have the same pattern share one digest, so that a folder of thousands costs no more than one file.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from ...core.files import ABSENT, short_digest, slow_digest
from ..baseline.document import Code

HIDDEN = "*"


def words_in(sources: Iterable[bytes]) -> frozenset[str]:
    """The file names, identifiers and whole numbers that the sources spell out. `1_000` also gives `1000`."""
    text = b"\n".join(sources).decode(errors="replace")
    numbers = (number.replace("_", "") for number in re.findall(r"\d[\d_]*", text))
    return frozenset((*re.findall(r"[\w.-]+", text), *re.findall(r"\w+", text), *numbers))


def _pattern(path: str, words: Collection[str]) -> str:
    parts = path.split("/")
    return "/".join(
        part if not part or part in words or part.removesuffix(".py") in words else HIDDEN for part in parts
    )


def _by_pattern(paths: Iterable[str], words: Collection[str]) -> defaultdict[str, list[str]]:
    groups = defaultdict[str, list[str]](list)
    for path in sorted(paths):
        groups[_pattern(path, words)].append(path)
    return groups


def matching(patterns: Collection[str], paths: Iterable[str]) -> dict[str, list[str]]:
    """For each stored pattern, the paths that it stands for. One with no hidden part stands for itself."""
    groups = _by_pattern(paths, {part for pattern in patterns for part in pattern.split("/")})
    return {pattern: groups[pattern] if HIDDEN in pattern else [pattern] for pattern in patterns}


def _plain_digest(pattern: str, digests: Mapping[str, str]) -> str:
    if HIDDEN not in pattern:
        return digests[pattern]
    return short_digest(repr([entry for entry in sorted(digests.items()) if entry[1] != ABSENT]).encode())


def is_recorded(pattern: str, stored: str, digests: Mapping[str, str]) -> bool:
    """Whether the files with these digests, by path, are the ones that were stored under the pattern."""
    plain = _plain_digest(pattern, digests)
    return stored == plain or stored == slow_digest(plain, pattern)


def hidden(code: Code, words: Collection[str]) -> Code:
    """The code as a baseline may hold it. Only the files that git ignores or does not have can be private."""
    ignored = {}
    for pattern, paths in _by_pattern(code.ignored, words).items():
        plain = _plain_digest(pattern, {path: code.ignored[path] for path in paths})
        ignored[pattern] = plain if plain == ABSENT else slow_digest(plain, pattern)
    return replace(code, absent=tuple(sorted(_by_pattern(code.absent, words))), ignored=ignored)
