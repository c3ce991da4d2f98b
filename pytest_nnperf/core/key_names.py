"""The names that stand for the keys of a dict when those keys are data, such as the words of a word count."""

from __future__ import annotations

import re
from collections.abc import Sequence

from .results import TensorInfo

_PLACEHOLDER = re.compile(r"<key \d+>")


def placeholder(rank: int) -> str:
    return f"<key {rank}>"


def _pattern(name: str) -> re.Pattern[str]:
    return re.compile(".*".join(map(re.escape, _PLACEHOLDER.split(name))), re.S)


def named_like(tensors: Sequence[TensorInfo], others: Sequence[TensorInfo]) -> tuple[TensorInfo, ...]:
    """`tensors`, with a placeholder of `others` wherever that stands for a part of a name.

    A baseline from a release that stored every key then matches today's names, and no key reaches a report.
    """
    hidden = [each for each in others if _PLACEHOLDER.search(each.name)]
    if not hidden:
        return tuple(tensors)
    plain = {each.name for each in others} - {each.name for each in hidden}
    patterns = {_pattern(each.name): list[TensorInfo]() for each in hidden}
    for each in hidden:
        patterns[_pattern(each.name)].append(each)
    exact = set(tensors) & set(hidden)
    taken = set(exact)

    def renamed(tensor: TensorInfo) -> TensorInfo:
        if tensor.name in plain or tensor in exact:
            return tensor
        fitting = [each for pattern, group in patterns.items() if pattern.fullmatch(tensor.name) for each in group]
        if same := next((each for each in fitting if each[1:] == tensor[1:] and each not in taken), None):
            taken.add(same)
            return same
        return tensor._replace(name=fitting[0].name) if fitting and not _PLACEHOLDER.search(tensor.name) else tensor

    return tuple(map(renamed, tensors))


def holds_keys(stored: Sequence[TensorInfo], today: Sequence[TensorInfo]) -> bool:
    """Whether `stored` spells out a key for which `today` has a placeholder."""
    renamed = named_like(stored, today)
    return any(
        was.name != now.name and not _PLACEHOLDER.search(was.name) for was, now in zip(stored, renamed, strict=True)
    )
