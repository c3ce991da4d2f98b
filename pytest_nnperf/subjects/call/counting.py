"""The counts of a call, and what else running it once shows."""

from __future__ import annotations

import linecache
import os
import platform
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ...core.errors import NnperfError
from ...core.results import GRAPH_BREAK, RECOMPILE, Frame, Op, Result, TensorInfo
from ...core.units import format_count
from ..paths import portable_path
from . import sessions, values
from .invocation import Invocation, seed_everything
from .recording import Recording
from .repeatability import FirstCall, fingerprint, skips_its_ops
from .walk import result_leaves
from .watching import Recorder

_COMPILED_ENTRY = ("eval_frame.py", "compile_wrapper")
_ONLY_OPS = "Only torch ops and onnxruntime runs are counted. The arithmetic of numpy and of plain Python is not."
_END = object()
_TRAINS = "A call is run many times, so a training step does train its model."


class CallFacts(NamedTuple):
    counts: Result
    runtime: str
    device: str
    """Where its ops ran."""
    is_compiled: bool
    torch_devices: tuple[str, ...] = ()
    """The accelerators on which it ran torch ops."""


def _is_compiled(recording: Recording) -> bool:
    """The frames of torch's own control flow are compiled too, and are not the user's doing."""
    for places in {event.site.places for event in recording.events}:
        for code in (place.code for place in places):
            if "_higher_order_ops" in code.co_filename:
                break
            if (os.path.basename(code.co_filename), code.co_name) == _COMPILED_ENTRY:
                return True
    return False


def _break_rows(call: Invocation, root: Path) -> Iterator[Op]:
    from ..torch import breaks

    def whole_call() -> None:
        call.prepare()
        call()

    for file, line, reason, is_recompile in breaks.find(whole_call):
        frame = Frame(portable_path(file, root), line, "", linecache.getline(file, line).strip())
        kind, source = RECOMPILE if is_recompile else GRAPH_BREAK, f"{frame.file}:{line}"
        name = f"{'recompile' if is_recompile else 'graph break'}: {reason}"
        yield Op(name, kind, "torch.compile", source=source, stack=(frame,))


def _runtime(recording: Recording) -> str:
    used = {"onnxruntime" if event.graph else "torch" for event in recording.events}
    versions = [f"{name} {sys.modules[name].__version__.partition('+')[0]}" for name in sorted(used)]
    return ", ".join(versions) or f"Python {'.'.join(platform.python_version_tuple()[:2])}"


def _torch_devices(recording: Recording) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for event in recording.events if (name := event.op.device) and name != "cpu"))


def _device(recording: Recording) -> str:
    """The first accelerator that it used, or else "cpu"."""
    names = sorted({sessions.device_of(event.graph.session) for event in recording.events if event.graph})
    return next((name for name in (*_torch_devices(recording), *names) if name != "cpu"), "cpu")


def _iterator_notes(call: Invocation) -> Iterator[str]:
    """An endless iterator is a fair input, and so is one that the call or its setup rewinds, as it may a file."""
    for name, value in () if call.setup else call.inputs:
        if not isinstance(value, Iterator):
            continue
        if type(value).__module__ in ("builtins", "itertools") and next(value, _END) is _END:
            raise NnperfError(
                f"{call.name} used up the iterator in {name}, so every later call would have nothing to do. "
                "Pass a list, or make the iterator inside the call."
            )
        yield f"{name} is an iterator, which each call finds as the last left it. If it can end, renew it in setup=."


def count(call: Invocation, recorder: Recorder) -> tuple[CallFacts, FirstCall]:
    """Runs a call and counts it.

    A first call that sets something up, such as an optimiser's state, is unlike the rest, and then the second counts.
    If the second skips the work, as that of a memoised function does, the first counts after all.
    """
    returned: list[object] | None = None

    def run() -> tuple[Recording, Result]:
        outputs = list[TensorInfo]()

        def describe(result: Any) -> None:
            nonlocal returned
            outputs.extend(values.describe(*leaf, is_input=False) for leaf in result_leaves(result))
            returned = None if result is None else fingerprint(result)

        seed_everything(0)
        recording = recorder.record(call, on_result=describe)
        return recording, replace(recorder.rows(recording).result(call.name), inputs=call.infos, outputs=tuple(outputs))

    before = fingerprint((call.args, call.kwargs))
    recording, counts = run()
    changed_inputs = fingerprint((call.args, call.kwargs)) != before
    first = FirstCall(recording.seconds, counts, changed_inputs, returned, recording.has_imported)
    notes = [] if call.is_module else [_ONLY_OPS]
    if recording.made_lasting_state:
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
    if any(event.site.phase for event in recording.events):
        notes.append(_TRAINS)
    counts = replace(counts, notes=(*counts.notes, *notes))
    if is_compiled := _is_compiled(recording):
        breaks = tuple(_break_rows(call, recorder.root))
        note = "The counts and the times per op are those of the uncompiled computation. Latency is the compiled one's."
        counts = replace(counts, ops=counts.ops + breaks, graph_breaks=len(breaks), notes=(*counts.notes, note))
    return CallFacts(counts, _runtime(recording), _device(recording), is_compiled, _torch_devices(recording)), first
