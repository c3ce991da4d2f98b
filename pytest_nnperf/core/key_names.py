"""What stands for the data in a call's inputs: keys of a dict, such as the words of a word count, and whole numbers."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from .files import slow_digest
from .results import TensorInfo

_PLACEHOLDER = re.compile(r"<key \d+>")
_NUMBER, _HIDDEN_NUMBER = re.compile(r"(?<==)-?(\d+)$"), re.compile(r"(?<==)<hidden \w+>$")
"""These match the end of a type, such as "int=3"."""


def placeholder(rank: int) -> str:
    return f"<key {rank}>"


def _pattern(name: str) -> re.Pattern[str]:
    return re.compile(".*".join(map(re.escape, _PLACEHOLDER.split(name))), re.S)


def _hiding(names: Collection[str], tensors: Sequence[TensorInfo]) -> tuple[TensorInfo, ...]:
    """The tensors, with one digest of all the named numbers in place of each."""
    numbers = sorted((name, dtype) for name, dtype, _ in tensors if name in names)
    hidden = f"<hidden {slow_digest(repr(numbers), 'numbers')}>" if numbers else ""
    return tuple(x._replace(dtype=_NUMBER.sub(hidden, x.dtype)) if x.name in names else x for x in tensors)


def without_private_numbers(tensors: Sequence[TensorInfo], words: Collection[str]) -> tuple[TensorInfo, ...]:
    """Hides the whole numbers that are not among `words`, which the project's source spells out."""
    private = {name for name, dtype, _ in tensors if (number := _NUMBER.search(dtype)) and number[1] not in words}
    return _hiding(private, tensors)


def _with_numbers_of(tensors: Sequence[TensorInfo], others: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
    """The tensors, with the numbers of `others` if those are the ones that they hide."""
    names = {tensor.name for tensor in tensors if _HIDDEN_NUMBER.search(tensor.dtype)}
    plain = dict(zip(_hiding(names, others), others, strict=True))
    return [plain.get(tensor, tensor) for tensor in tensors]


def named_like(tensors: Sequence[TensorInfo], others: Sequence[TensorInfo]) -> tuple[TensorInfo, ...]:
    """`tensors`, with a placeholder of `others` wherever that stands for a part of a name, and with their numbers.

    A stored key that is data today then matches its placeholder, and does not reach a report.
    """
    tensors = _with_numbers_of(tensors, others)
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
