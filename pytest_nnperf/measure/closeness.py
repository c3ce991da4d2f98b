"""How close two sides' tensors are, on the same inputs. This runs separately from any timing."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..core import scratch
from ..core.progress import Progress
from ..core.results import Shape
from ..subjects.base import ObservableSubject, Side
from ..subjects.runners import Runner
from .worker import Worker, start_worker

_BATCH_BYTES = 64 << 20
"""The limit on the size of the intermediate tensors that one run of one side captures."""


class Closeness(NamedTuple):
    """How close the new side's tensor is to the old side's. The first three fields match the limits of `parity`."""

    cosine: float
    top1: float
    """The fraction of rows with the same argmax. For integers and text, the fraction of equal entries."""
    snr_db: float
    relative_error: float
    outside: int
    """How many entries are not within `rtol` and `atol`."""
    size: int
    largest_difference: float


class OutputPair(NamedTuple):
    name: str
    old_shape: Shape | None
    new_shape: Shape | None
    closeness: Closeness | None
    """The comparison, or None if the new side lacks the output, its shape differs, or numpy cannot hold it."""


def compare_arrays(old: Any, new: Any, rtol: float = 0.0, atol: float = 0.0) -> Closeness:
    if "U" in (old.dtype.kind, new.dtype.kind):  # Text is equal or it is not.
        old, new = np.ones(old.shape, int), (old == new).astype(int)
    before, after = old.astype(np.float64).ravel(), new.astype(np.float64).ravel()
    # Entries that are the same infinity or NaN on both sides, such as masked scores, are left out of the norms.
    same = (before == after) | (np.isnan(before) & np.isnan(after))
    kept = ~(same & ~np.isfinite(before))
    before, after = before[kept], after[kept]
    has_rows = old.dtype.kind == "f" and old.ndim and old.size
    top1 = float(np.mean(old.argmax(-1) == new.argmax(-1))) if has_rows else float(same.mean()) if old.size else 1.0
    with np.errstate(all="ignore"):
        difference = np.abs(after - before)
        outside = int(np.count_nonzero(~(difference <= atol + rtol * np.abs(before))))
        noise, signal, new_signal = (float(np.linalg.norm(each)) for each in (difference, before, after))
    if not math.isfinite(noise):
        return Closeness(0.0, 0.0, -math.inf, math.inf, max(outside, 1), old.size, math.inf)
    if not noise:
        return Closeness(1.0, top1, math.inf, 0.0, 0, old.size, 0.0)
    cosine = float(before @ after) / (signal * new_signal) if signal and new_signal else 0.0
    error = noise / signal if signal else math.inf
    return Closeness(cosine, top1, -20 * math.log10(error), error, outside, old.size, float(difference.max()))


def _tensors(side: Side, open_in: Callable[[Worker], Runner], path: Path) -> Any:
    with start_worker(side.subject.program) as worker:
        open_in(worker).save_outputs(path)
    return np.load(path)


def _matching_outputs(old: Sequence[str], new: Sequence[str]) -> list[int | None]:
    """For each old output, the index of the new one with its name, or its own index if the exporter renamed them."""
    if set(old) <= set(new) or len(old) != len(new):
        return [new.index(name) if name in new else None for name in old]
    return list(range(len(old)))


def compare_outputs(old: Side, new: Side, rtol: float, atol: float) -> list[OutputPair]:
    """Runs both sides and compares their outputs. Both get the new side's inputs if their cases are of one type."""
    old_case = new.case if type(old.case) is type(new.case) else old.case
    old_names, new_names = (side.subject.saved_outputs(side.counts) for side in (old, new))
    pairs = []
    with (
        scratch.folder() as folder,
        _tensors(old, lambda worker: old.subject.open(old_case, worker), folder / "old.npz") as olds,
        _tensors(new, lambda worker: new.subject.open(new.case, worker), folder / "new.npz") as news,
    ):
        for position, partner in enumerate(_matching_outputs(old_names, new_names)):
            before, after = olds.get(str(position)), news.get(str(partner))
            old_shape, new_shape = (None if array is None else array.shape for array in (before, after))
            is_comparable = old_shape is not None and old_shape == new_shape
            closeness = compare_arrays(before, after, rtol, atol) if is_comparable else None
            pairs.append(OutputPair(old_names[position], old_shape, new_shape, closeness))
    return pairs


def _batches(new: Side, points: Sequence[tuple[int, int]]) -> Iterator[list[tuple[int, int]]]:
    batch: list[tuple[int, int]] = []
    size = 0
    for point in points:
        own = new.counts.ops[point[1]].output_bytes or 0
        if batch and size + own > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(point)
        size += own
    if batch:
        yield batch


def _compare_batch(old: Side, new: Side, batch: Sequence[tuple[int, int]]) -> Iterator[tuple[int, float]]:
    old_ops, new_ops = zip(*batch, strict=True)

    def observed(side: Side, ops: Sequence[int], path: Path) -> Any:
        assert isinstance(side.subject, ObservableSubject)
        return _tensors(side, partial(side.subject.observe_ops, new.case, ops=ops), path)

    with (
        scratch.folder() as folder,
        observed(old, old_ops, folder / "old.npz") as olds,
        observed(new, new_ops, folder / "new.npz") as news,
    ):
        for position, op in enumerate(new_ops):
            before, after = olds.get(str(position)), news.get(str(position))
            if before is not None and after is not None and before.shape == after.shape:
                yield op, compare_arrays(before, after).relative_error


def errors_by_op(old: Side, new: Side, points: Sequence[tuple[int, int]], progress: Progress) -> dict[int, float]:
    """The relative error at each pair of ops, by the new op's position. It works in batches to bound memory."""
    errors: dict[int, float] = {}
    for batch in _batches(new, points):
        progress(f"finding where the error enters, op {len(errors) + 1} of {len(points)}")
        errors.update(_compare_batch(old, new, batch))
    return errors
