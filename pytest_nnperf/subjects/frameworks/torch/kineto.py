"""Reading a trace of torch's profiler, in Kineto's Chrome format. Nothing here runs anything, or imports torch."""

from __future__ import annotations

import bisect
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from ...call.recording import Activity, Kernel, OpSpan

Event = Mapping[str, Any]
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHES = ("_runtime", "_driver")
"""The endings of the categories of calls to a device's API, such as cuda_runtime and xpu_driver."""
_WAITS = re.compile(r"Synchronize|Memcpy(?!Async)")
_MAX_NAME, _KEPT_ENDING = 80, 12


def short_name(kernel: str) -> str:
    """A kernel's name without its namespaces and arguments. A generic one keeps the functor that says what it does."""
    name = kernel.removeprefix("void ").replace("(anonymous namespace)::", "")
    if name.startswith(("Memcpy", "Memset")):
        return name.partition(" (")[0]
    base = re.split(r"[<(]", name)[0].rpartition("::")[2]
    inner = re.search(r"cutlass_\w+|\w*(Functor|Ops|_kernel_cuda|_kernel_impl|KernelImpl)\w*", name.partition("<")[2])
    name = (inner[0] if inner[0].startswith("cutlass") else f"{base}<{inner[0]}>") if inner else base or name
    if len(name) <= _MAX_NAME:
        return name
    # AMD's names run to 400 characters, and differ anywhere. The checksum tells those apart.
    ending = f"...{name[-_KEPT_ENDING:]}#{zlib.crc32(name.encode()):08x}"
    return name[: _MAX_NAME - len(ending)] + ending


def _outermost(events: Iterable[Event], op_types: Collection[str]) -> Iterator[tuple[Event, list[Event]]]:
    """The outermost events of those types on one thread, each with the events inside it."""
    current: tuple[Event, list[Event]] | None = None
    for event in sorted(events, key=lambda each: (each["ts"], -each["dur"])):
        if current and event["ts"] < current[0]["ts"] + current[0]["dur"]:
            current[1].append(event)
        elif "::" in event["name"] and _op_type(event) in op_types:
            yield from filter(None, [current])
            current = event, []
    yield from filter(None, [current])


def _op_type(event: Event) -> str:
    return str(event["name"]).partition("::")[2]


def _argument(event: Event, name: str) -> Any:
    return event.get("args", {}).get(name)


def read(trace: Mapping[str, Any], op_types: Collection[str]) -> Activity:
    """The ops of those types, and every kernel. A kernel is tied to its launch, and that to the op around it."""
    events = [each for each in trace["traceEvents"] if each.get("ph") == "X"]
    base_ns = int(trace.get("baseTimeNanoseconds", 0))

    def period(event: Event) -> tuple[int, int]:
        start_ns = base_ns + round(event["ts"] * 1000)
        return start_ns, start_ns + round(event["dur"] * 1000)

    by_thread = defaultdict[Any, list[Event]](list)
    for event in (each for each in events if each.get("cat") == "cpu_op"):
        by_thread[event["tid"]].append(event)
    launches = [each for each in events if str(each.get("cat")).endswith(_LAUNCHES)]
    ops, by_id = dict[Any, list[OpSpan]](), dict[Any, OpSpan]()
    for number, (thread, own) in enumerate(by_thread.items()):
        ops[thread] = []
        for event, inner in _outermost(own, op_types):
            ids = {_argument(each, "External id") for each in (event, *inner)} - {None}
            span = OpSpan(_op_type(event), *period(event), number, 1 + len(inner))
            ops[thread].append(span)
            by_id |= dict.fromkeys(ids, span)
    starts = {thread: [span.start_ns for span in spans] for thread, spans in ops.items()}

    def op_around(launch: Event) -> OpSpan | None:
        """Some releases give a launch another thread id than its op has, and others no usable external id."""
        if found := by_id.get(_argument(launch, "External id")):
            return found
        at_ns, thread = period(launch)[0], launch["tid"]
        index = bisect.bisect(starts.get(thread, ()), at_ns) - 1
        return ops[thread][index] if index >= 0 and at_ns <= ops[thread][index].end_ns else None

    # Even an asynchronous copy blocks if the host's memory is pageable.
    blocking = {_argument(x, "correlation") for x in events if x.get("cat") == "gpu_memcpy" and "Pageable" in x["name"]}
    waited_ns = Counter[OpSpan | None]()
    for event in launches:
        if _WAITS.search(event["name"]) or _argument(event, "correlation") in blocking:
            waited_ns[op_around(event)] += round(event["dur"] * 1000)
    with_waits = {span: span._replace(waited_ns=waited_ns[span]) for spans in ops.values() for span in spans}
    by_correlation, kernels = {_argument(each, "correlation"): each for each in launches}, []
    for event in (each for each in events if each.get("cat") in _ON_DEVICE):
        launch, stream = by_correlation.get(_argument(event, "correlation")), _argument(event, "stream") or 0
        op = op_around(launch) if launch else by_id.get(_argument(event, "External id"))
        name, launched_ns = short_name(event["name"]), period(launch or event)[0]
        kernels.append(Kernel(name, *period(event), stream, launched_ns, op and with_waits[op]))
    return Activity([with_waits[span] for spans in ops.values() for span in spans], kernels, bool(kernels))
