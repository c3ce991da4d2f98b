"""Taking `params` from the torch module, since its export copies tied weights, folds norms and stores states."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ....core.results import Result
from ..model.graph import Model, Parameter


def _scopes(parameter: Parameter) -> Iterator[str]:
    """The parameter's modules, and then their parents, which may use a child's weights without calling it."""
    yield from parameter.modules
    scope = parameter.modules[0]
    while scope:
        yield (scope := scope.rpartition(".")[0])


def applied(counts: Result, model: Model) -> Result:
    """The counts with each parameter assigned to an op of its module, or a folded norm's to the layer before it."""
    readers: dict[str, list[int]] = {}
    for position, op in enumerate(counts.ops):
        if op.params:
            readers.setdefault(op.scope, []).append(position)
    every = [position for positions in readers.values() for position in positions]
    owned, last = [0] * len(counts.ops), None
    for parameter in model.own_params or ():
        is_folded = parameter.is_of_a_batch_norm and parameter.modules[0] not in readers and last is not None
        found = [last] if is_folded else next((readers[each] for each in _scopes(parameter) if each in readers), every)
        fitting = [
            at for at in found if at is not None and (is_folded or counts.ops[at].params - owned[at] >= parameter.size)
        ]
        if fitting:
            last = min(fitting, key=lambda at: counts.ops[at].params - owned[at])
            owned[last] += parameter.size
    ops = tuple(op if op.params == own else replace(op, params=own) for op, own in zip(counts.ops, owned, strict=True))
    total = sum(owned) if model.is_part else sum(each.size for each in model.own_params or ())
    return replace(counts, ops=ops, params=total, exported_params=counts.params)
