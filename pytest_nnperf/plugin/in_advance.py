"""Measuring the calls of all tests before pytest runs any, so that no side ever runs inside this session's fixtures."""

from __future__ import annotations

import ast
import contextlib
import inspect
import os
import pickle
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest

from ..core.errors import NnperfError, as_internal_error
from ..core.progress import Progress, quiet
from ..core.scratch import ScratchFiles
from ..history.unreached import unreached_functions
from ..measure.protocol import Arrival, CountSubject
from ..measure.scheduler import SLOWEST_TEST_S
from ..measure.session import SideSession
from ..measure.worker import StoppedError
from ..references.code import capture
from ..references.code.capture import CapturedGroup
from ..subjects.runners import FIRST_CALL, Origin, Visit
from ..subjects.usage import Usage
from . import markers
from .fixture import progress_of
from .fixture_call import FixtureCall, origin_of
from .flags import MODE, startup_state
from .outcome import MeasuredCall, MeasuredTest, identify


class _FoundCall(NamedTuple):
    arrival: Arrival
    origin: Origin
    earlier_names: Sequence[str | None]
    captured: Sequence[CapturedGroup] = ()
    """Its subject, and then its `reference=`. It is empty if the test must be run again, with other threads."""
    error: str = ""


def _uses_of_the_fixture(item: pytest.Item) -> list[bool]:
    """For each mention of the fixture in the test's source, whether it can only measure model files."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(item.function)))))  # type: ignore[attr-defined]
    except (OSError, TypeError, AttributeError, SyntaxError):
        return []
    calls = {getattr(node.func, "value", node.func): node for node in nodes if isinstance(node, ast.Call)}

    def names_files(call: ast.Call | None) -> bool:
        subjects = [*call.args[:1], *(x.value for x in call.keywords if x.arg in (None, "reference"))] if call else []
        return bool(subjects) and all(isinstance(x, ast.Constant | ast.JoinedStr | ast.BinOp) for x in subjects)

    return [names_files(calls.get(node)) for node in nodes if isinstance(node, ast.Name) and node.id == "nnperf"]


def _needs_sessions(item: pytest.Item, *, may_have_a_call: bool) -> bool:
    """A graph is gated in its own test, with no session, unless its old model may have to come from an old commit."""
    mode = item.config.stash[MODE]
    with contextlib.suppress(NnperfError):  # The test itself will report it.
        settings, test = markers.settings_for(item), identify(item)
        listed = mode.cache.baselines_in(item.config.rootpath / settings.baseline_dir)
        baselines = [each for each in listed if each.test == test]
        if (settings.against and not mode.update) or not all(each.has_twin for each in baselines):
            return True
        uses = _uses_of_the_fixture(item) or [False]
        return may_have_a_call and not all(uses) and (mode.update or len(baselines) < len(uses))
    return may_have_a_call


class _Run:
    def __init__(self, config: pytest.Config, items: Sequence[pytest.Item], progress: Progress) -> None:
        self._mode, self._items = config.stash[MODE], items
        self._revisions = self._mode.cache.revisions(config.rootpath)
        self._scheduler = self._revisions.scheduler
        self._scheduler.order = {identify(item): at for at, item in enumerate(items)}
        self._scheduler.progress = progress
        self._files = tuple(dict.fromkeys(test.partition("::")[0] for test in self._scheduler.order))
        self.measured = {test: MeasuredTest({}) for test in self._scheduler.order}

    def _find_calls(self, item: pytest.Item) -> list[_FoundCall]:
        """Runs today's test by itself. That shows its measured calls, and gives each its counts and its lone run."""
        origin, found, names = origin_of(item, FIRST_CALL, self._files), list[_FoundCall](), list[str | None]()
        takes_graphs, problem = _needs_sessions(item, may_have_a_call=False), ""
        try:
            with self._scheduler.visit([origin], Visit(watches=True)) as (session,):
                while isinstance(event := session.event(SLOWEST_TEST_S), Arrival):
                    if event.has_call or takes_graphs:
                        found.append(self._take(_FoundCall(event, replace(origin, name=event.name), [*names]), session))
                    names.append(event.name)
                    if session.is_broken:
                        break
                    session.proceed()
                else:
                    problem = f"In a session of its own, {event.problem.rstrip('.')}."
        except (NnperfError, StoppedError) as error:
            problem = str(error) if isinstance(error, NnperfError) else f"In a session of its own, the test {error}"
        self.measured[origin.test] = MeasuredTest({}, problem)
        return found

    def _take(self, call: _FoundCall, session: SideSession) -> _FoundCall:
        origin, arrival = replace(call.origin, label="The call"), call.arrival
        if arrival.has_call and arrival.settings.thread_count != origin.spec.threads:
            return call._replace(origin=origin.with_spec(threads=arrival.settings.thread_count))
        try:
            captured = [
                capture.take_from(session, origin, self._revisions, counts_twice=self._mode.update, profiles=True)
            ]
            if arrival.has_reference:
                captured.append(
                    session.count(CountSubject(self._revisions.new_path(), is_reference=True), "The reference")
                )
        except NnperfError as error:
            return call._replace(error=str(error))
        self._revisions.used.add(captured[0].usage or Usage())
        return call._replace(captured=captured)

    def _judge(self, item: pytest.Item, call: _FoundCall) -> None:
        origin, name = call.origin, call.arrival.name
        try:
            if not (call.captured or call.error):
                with self._scheduler.visit([origin], Visit(watches=True)) as (session,):
                    call = self._take(call, session)
            if error := call.error or next(filter(None, (each.unrepeatable for each in call.captured)), ""):
                raise NnperfError(error)
            with as_internal_error(), ScratchFiles() as files, self._mode.within_time_budget():
                origins = (origin, replace(origin, is_reference=True))
                groups = [each.restored(own, files) for each, own in zip(call.captured, origins, strict=False)]
                judged = FixtureCall(item, name, call.arrival.settings, call.earlier_names, quiet, self._files)
                self.measured[origin.test].calls[name] = MeasuredCall(
                    judged.entry(*groups, usage=call.captured[0].usage)
                )
        except NnperfError as error:
            self.measured[origin.test].calls[name] = MeasuredCall(error=str(error))

    def run(self) -> None:
        with contextlib.closing(self._scheduler):
            found = self._scheduler.concurrently([partial(self._find_calls, item) for item in self._items])
            jobs = [
                partial(self._judge, item, call)
                for item, calls in zip(self._items, found, strict=True)
                for call in calls
            ]
            self._scheduler.concurrently(jobs)
        self._scheduler.order, self._scheduler.progress = {}, quiet
        entries = (call.measurement for test in self.measured.values() for call in test.calls.values())
        if base := next((each.record.base for each in entries if each and each.record.base), None):
            spec = origin_of(self._items[0], None, self._files).spec
            unreached = tuple(unreached_functions(self._revisions, base.commit, spec))
            self.measured = {test: each._replace(unreached=unreached) for test, each in self.measured.items()}


def _measure(config: pytest.Config, items: Sequence[pytest.Item]) -> dict[str, MeasuredTest]:
    if not (items := [item for item in items if _needs_sessions(item, may_have_a_call=True)]):
        return {}
    with progress_of(config) as progress:
        (run := _Run(config, items, progress)).run()
    return run.measured


def measure_once(config: pytest.Config, items: Sequence[pytest.Item]) -> dict[str, MeasuredTest]:
    """Under xdist, the first worker measures while the others wait, so that no test runs beside it."""
    if not (shared := startup_state(config).shared_file):
        return _measure(config, items)
    from filelock import FileLock

    with FileLock(f"{shared}.lock"):
        if not os.path.exists(shared):
            Path(shared).write_bytes(pickle.dumps(_measure(config, items)))
        measured: dict[str, MeasuredTest] = pickle.loads(Path(shared).read_bytes())
    return measured
