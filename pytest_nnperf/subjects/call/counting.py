"""The counts of a call, and what else running it once shows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ...core import remarks
from ...core.errors import NnperfError
from ...core.results import UNWATCHED, Op, Result, TensorInfo
from ...core.units import format_count
from ..frameworks.interface import UnknownCompilerError
from . import frameworks, values
from .completion import has_looked_for_a_loop
from .interface import CallFacts
from .invocation import Invocation
from .recorder import Recorder
from .recording import Activity, Recording
from .repeatability import FirstCall, fingerprint, skips_its_ops
from .values import result_leaves

_END = object()
_MAX_LOOKS, _LOOKING_S = 16, 0.5
_LAZY = {
    **dict.fromkeys(("dask", "dask_expr"), "result.compute()"),
    **dict.fromkeys(("polars.LazyFrame", "pyspark"), "result.collect()"),
    **dict.fromkeys(("mlx", "mxnet"), "numpy.array(result)"),
    **dict.fromkeys(("torch on xla", "torch on lazy"), "result.cpu()"),
    "tinygrad": "result.numpy()",
}
"""How to finish the work of libraries, and of torch devices, that we cannot wait for."""


def _devices_without_ops(call: Invocation, *, has_cpu_ops: bool) -> dict[str, tuple[str, ...]]:
    """The started accelerators that a call with no op on them may use all the same, as a captured graph does.

    Another test may have started one, so a profiler is asked if there is one that sees every kernel. Without
    one, a call that ran its ops on the CPU is taken for a CPU call. Every started device is waited for all the same.
    """
    started = {each.name: tuple(devices) for each in frameworks.loaded() if (devices := each.started_devices())}
    for framework, device in ((x, name) for x in frameworks.loaded() for names in started.values() for name in names):
        if framework.can_profile(device):
            call.prepare()
            with framework.timing_ops((), device, activity := Activity()):
                call()
            return started if activity.kernels else {}
    return {} if has_cpu_ops else started


def _facts(counts: Result, recording: Recording, call: Invocation) -> CallFacts:
    devices = {}
    for framework in frameworks.loaded():
        if events := [event for event in recording.events if event.framework == framework.name]:
            names = list(map(framework.device_of, events))
            if not recording.cannot_be_timed:  # Making a tensor on the meta device is the host's work.
                names = ["cpu" if name == "meta" else name for name in names]
            devices[framework.name] = tuple(dict.fromkeys(names))
    runtime = frameworks.versions(devices)
    if all(names == ("cpu",) for names in devices.values()) and not recording.cannot_be_timed:
        devices |= _devices_without_ops(call, has_cpu_ops=bool(devices))
    return CallFacts(counts, devices, runtime, recording.cannot_be_timed, recording.trains)


def _iterator_notes(call: Invocation) -> Iterator[str]:
    """A note for each iterator among the inputs. Raises NnperfError for one that is used up and cannot be rewound."""
    for name, value in () if call.setup or call.is_as_written else call.inputs:
        if not isinstance(value, Iterator):
            continue
        if type(value).__module__ in ("builtins", "itertools") and next(value, _END) is _END:
            raise NnperfError(
                f"{call.name} used up the iterator in {name}, so every later call would have nothing to do. "
                "Pass a list, or make the iterator inside the call."
            )
        yield f"{name} is an iterator, which each call finds as the last left it. If it can end, renew it in setup=."


def _periodic_work(counted: Result, call_s: float, count_next: Callable[[], Result]) -> Iterator[str]:
    """A note if a later training step does other work, as every nth does under gradient accumulation."""
    for number in range(2, min(int(_LOOKING_S / call_s), _MAX_LOOKS) + 2):
        later = count_next()
        if {op.name for op in later.ops} != {op.name for op in counted.ops}:
            yield (
                f"Not every call does the same work: call {number} ran {len(later.ops):,} ops, and the counted one "
                f"{len(counted.ops):,}. If the work repeats every few calls, as with gradient accumulation, put one "
                "whole cycle in the call."
            )
            return


def _refuse_lazy(call: Invocation, leaves: Sequence[tuple[str, Any]]) -> None:
    for name, value in () if call.is_as_written else leaves:
        package, kind = str(type(value).__module__).partition(".")[0], type(value).__name__
        device = f"torch on {value.device.type}" if package == "torch" and kind == "Tensor" else ""
        if fix := _LAZY.get(package) or _LAZY.get(f"{package}.{kind}") or _LAZY.get(device):
            raise NnperfError(
                f"{call.name} returns a {package} {kind} in {name}, whose work may not have run yet. Only its "
                f"dispatch would be timed. Return {fix} instead."
            )


def count(call: Invocation, recorder: Recorder) -> tuple[CallFacts, FirstCall]:
    """Runs a call and counts it.

    A first call that sets something up, such as an optimiser's state or a cache, is unlike the rest. A cache can be
    kept where no framework sees it, so the second call counts whenever the first has a product.
    If the second skips the work, as that of a memoised function does, the first counts after all.
    """
    returned: list[object] | None = None

    def run() -> tuple[Recording, Result]:
        outputs = list[TensorInfo]()

        def describe(result: Any) -> None:
            nonlocal returned
            _refuse_lazy(call, leaves := result_leaves(result))
            outputs.extend(values.describe(*leaf, is_input=False) for leaf in leaves)
            returned = None if result is None else fingerprint(result)

        frameworks.seed_everything(0)
        imported = frameworks.imported_modules()
        try:
            recording = recorder.record(call, on_result=describe)
        except Exception:
            if imported == frameworks.imported_modules():
                raise
            return run()  # It imported a compiler, which had not been told to leave the recorder alone.
        return recording, replace(recorder.rows(recording).result(call.name), inputs=call.infos, outputs=tuple(outputs))

    before = fingerprint((call.args, call.kwargs))
    recording, counts = run()
    changed_inputs = fingerprint((call.args, call.kwargs)) != before
    has_set_up = recording.has_imported or has_looked_for_a_loop()
    first = FirstCall(recording.seconds, counts, changed_inputs, returned, has_set_up)
    notes = [] if call.is_module else [remarks.ONLY_OPS]
    if recording.made_lasting_state or (counts.macs and not call.is_module):
        second, later = run()
        if later.collective_bytes != counts.collective_bytes:  # DDP rebuilds its buckets once, in its second step.
            second, later = run()
        if skips_its_ops(counts, later):
            notes.append("These are the counts of the first call. Later calls run none of its ops.")
        else:
            recording, counts = second, later
            if later.macs < first.counts.macs / 2:
                notes.append(
                    f"The first call does {format_count(first.counts.flops)}FLOPs, and the later ones, which are "
                    f"counted and timed, do {format_count(later.flops)}FLOPs. Clear any cache in setup=."
                )
    notes += _iterator_notes(call)
    if not recorder.sees_ops:
        notes.append("The call raises while its ops are being counted, so it is only timed. Its counts are unknown.")
        unknown = Op("(all ops)", "Unwatched", macs=None, elementwise_flops=None, output_bytes=None)
        counts = replace(counts, ops=(replace(unknown, uncounted=UNWATCHED),))
    if recording.trains:
        notes += [remarks.TRAINS, *_periodic_work(counts, recording.seconds, lambda: run()[1])]
    for framework in frameworks.loaded():
        try:
            breaks = framework.graph_breaks(recording, call.with_setup, recorder.root)
        except UnknownCompilerError:
            breaks = None
            notes.append(
                f"graph_breaks and compile_time are unknown: {framework.name} {framework.version()} reports its "
                f"compilations in another way. Upgrade pytest-nnperf, or use {framework.tested_releases[-1]}."
            )
        if breaks is not None:
            counts = replace(counts, ops=(*counts.ops, *breaks), graph_breaks=len(breaks))
            notes.append(remarks.COMPILED)
    return _facts(replace(counts, notes=(*counts.notes, *notes)), recording, call), first
