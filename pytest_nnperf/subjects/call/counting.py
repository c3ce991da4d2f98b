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
from ..paths import portable_path
from . import values
from .invocation import Invocation, seed_everything
from .recording import Recording
from .watching import Recorder

_COMPILED_ENTRY = ("eval_frame.py", "compile_wrapper")
_ONLY_OPS = "Only torch ops and onnxruntime runs are counted. The arithmetic of numpy and of plain Python is not."
_END = object()
_TRAINS = "A call is run many times, so a training step does train its model."


class Findings(NamedTuple):
    counts: Result
    runtime: str
    device: str
    """Where its ops ran."""
    is_compiled: bool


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


def _device(recording: Recording) -> str:
    providers = {event.graph.session.get_providers()[0] for event in recording.events if event.graph}
    names = [provider.removesuffix("ExecutionProvider").lower() for provider in sorted(providers)]
    names += [event.op.device for event in recording.events if event.op.device]
    return next((name for name in names if name != "cpu"), "cpu")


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


def count(call: Invocation, recorder: Recorder) -> Findings:
    """A first call that sets something up, such as an optimiser's state, is unlike the rest. Then the second counts."""
    inputs, outputs = call.infos, list[TensorInfo]()

    def describe(result: Any) -> None:
        outputs[:] = [values.describe(*leaf, is_input=False) for leaf in values.leaves(result, "output")]

    seed_everything(0)
    recording = recorder.record(call, on_result=describe)
    if recording.made_lasting_state:
        seed_everything(0)
        recording = recorder.record(call, on_result=describe)
    counts = recorder.rows(recording).result(call.name)
    notes = [*([] if call.is_module else [_ONLY_OPS]), *_iterator_notes(call)]
    if any(event.site.phase for event in recording.events):
        notes.append(_TRAINS)
    counts = replace(counts, inputs=inputs, outputs=tuple(outputs), notes=(*counts.notes, *notes))
    if is_compiled := _is_compiled(recording):
        breaks = tuple(_break_rows(call, recorder.root))
        note = "The counts and the times per op are those of the uncompiled computation. Latency is the compiled one's."
        counts = replace(counts, ops=counts.ops + breaks, graph_breaks=len(breaks), notes=(*counts.notes, note))
    return Findings(counts, _runtime(recording), _device(recording), is_compiled)
