"""Sharing the sides' sessions among tests, so that one round covers every test that is still undecided.

Each test is measured by ordinary sequential code, which runs as a job in a greenlet of its own. A job that needs its
test's call asks for a visit, and is suspended. Once every job waits, a pass serves all that want the same sides: one
session for each side runs their tests in order, and each job is resumed while those are paused at its call.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import random
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

from ..core import clocks
from ..core.errors import NnperfError
from ..core.progress import Progress, quiet
from ..core.units import plural
from ..subjects.runners import FIRST_CALL, Failure, Origin, RunnerError, SideSpec, Visit
from . import rounds
from .protocol import Arrival
from .session import SideSession
from .worker import StoppedError, error_code

T = TypeVar("T")
_log = logging.getLogger(__name__)
SLOWEST_TEST_S = 600.0
"""How long a test may take to reach its call, before that is taken for a hang."""
_PATIENCE, _LEAST_PATIENCE_S = 5, 20.0
"""Beside another side it gets this many times the longest so far, since it may wait for that side's lock."""
_MAX_IDLE_SESSIONS, _MAX_PASSES_WAITED = 4, 4


@dataclass(eq=False)
class _Waiting:
    origins: Sequence[Origin]
    visit: Visit
    job: Any
    since: int
    """The number of passes before it began to wait."""

    @property
    def specs(self) -> tuple[SideSpec, ...]:
        if self.visit.has_own_process:
            return tuple(each.spec._replace(files=(each.test.partition("::")[0],)) for each in self.origins)
        return tuple(each.spec for each in self.origins)

    @property
    def tests(self) -> tuple[str, ...]:
        return tuple(each.test for each in self.origins)

    @property
    def company(self) -> Hashable:
        """Visits with equal values can share a pass."""
        is_alone = self.visit.is_only_test or self.visit.has_own_process
        return self.specs, self.visit.watches, self.visit.tunes_allocator, self.tests if is_alone else None

    def error(self, side: int, problem: str, failure: Failure, code: str = "") -> RunnerError:
        label = self.origins[side].label
        return RunnerError(f"A pytest session ran the test to get {label}, and {problem}", failure, label, code)


class Scheduler:
    def __init__(self) -> None:
        self.order: dict[str, int] = {}
        """The position of each test in pytest's own order."""
        self.progress: Progress = quiet
        self.generation = 0
        """A session forks its passes where it can, and forks share a memory layout. Only rounds of different
        generations share no process, and are independent."""
        self._hash_seed, self._passes, self._slowest_s = random.SystemRandom().randrange(1, 1 << 32), 0, 0.0
        self._sessions: dict[tuple[SideSpec, int], SideSession] = {}
        self._waiting, self._ready = list[_Waiting](), deque[tuple[Any, object]]()
        self._hub = greenlet(self._run)

    def _suspend(self) -> Any:
        """Lets other jobs run. Their time is not this job's."""
        started, (result, charged_s) = clocks.wall_s(), self._hub.switch()
        rounds.leave_uncharged(clocks.wall_s() - started - charged_s)
        return result

    def concurrently(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        """Runs the jobs so that they share passes. The first exception is raised once all have ended."""
        caller, outcomes = getcurrent(), dict[int, Any]()

        def run(number: int, charged_s: float) -> None:
            try:
                outcomes[number] = jobs[number](), None
            except Exception as error:
                outcomes[number] = None, error
            if len(outcomes) == len(jobs):
                self._ready.append((caller, None))

        self._ready.extend((greenlet(run, self._hub), number) for number in range(len(jobs)))
        if jobs:
            self._suspend()
        results = [outcomes[number] for number in range(len(jobs))]
        for _, error in results:
            if error:
                raise error
        return [result for result, _ in results]

    @contextlib.contextmanager
    def visit(self, origins: Sequence[Origin], visit: Visit) -> Iterator[list[SideSession]]:
        """The session of each origin, paused at its call. Raises RunnerError if one does not get there."""
        self._waiting.append(_Waiting(origins, visit, getcurrent(), self._passes))
        if isinstance(sessions := self._suspend(), Exception):
            raise sessions
        try:
            yield sessions
        except Exception:
            self._wait_for_the_pass()
            raise
        self._wait_for_the_pass()

    def _wait_for_the_pass(self) -> None:
        """What a job does next must not disturb other tests' times, nor see the files that their fixtures change."""
        self._ready.append((getcurrent(), None))
        self._suspend()

    def _run(self) -> None:
        while True:
            while self._ready:
                job, value = self._ready.popleft()
                job.switch(value, 0.0)
            self._run_pass(self._next_company())

    def _next_company(self) -> list[_Waiting]:
        """Pairs come last, and the largest of those last of all, so that other tests catch up with it, for a while.

        New sessions are slow to start, so those that need them wait until nothing is left for the present ones.
        """
        waiting = [each for each in self._waiting if each.visit.after_generation < self.generation]
        if not waiting:
            self._start_generation(reseeds=True)
            waiting = self._waiting
        sizes = Counter(each.company for each in waiting)
        first = min(waiting, key=lambda each: (len(each.origins), sizes[each.company] * (-1) ** len(each.origins)))
        largest = sizes.most_common(1)[0][0]
        is_overdue = any(x.company == largest and self._passes - x.since >= _MAX_PASSES_WAITED for x in waiting)
        company = largest if is_overdue else first.company
        return [each for each in waiting if each.company == company]

    def _start_generation(self, *, reseeds: bool) -> None:
        """Sides that run one after the other must still hash alike, so their sessions keep the seed."""
        self.close()
        self.generation += 1
        self._hash_seed = random.SystemRandom().randrange(1, 1 << 32) if reseeds else self._hash_seed

    def _session(self, spec: SideSpec, copy: int) -> SideSession:
        taken = {each.name for each in self._sessions.values()}
        name = next(name for number in itertools.count(1) if (name := f"side{number}") not in taken)
        session = self._sessions.pop((spec, copy), None) or SideSession(spec, name, self.generation, self._hash_seed)
        self._sessions[spec, copy] = session  # It is now the last to be closed for room.
        return session

    def _close(self, is_due: Callable[[SideSession], bool]) -> None:
        for key in [key for key, session in self._sessions.items() if is_due(session)]:
            self._sessions.pop(key).close()

    def _run_pass(self, company: Sequence[_Waiting]) -> None:
        visit, specs, started = company[0].visit, company[0].specs, clocks.wall_s()
        self._passes += 1
        undecided = plural(len({each.tests[-1] for each in self._waiting}), "test")
        by_tests = defaultdict[tuple[str, ...], list[_Waiting]](list)
        for each in sorted(company, key=lambda each: self.order.get(each.tests[-1], 0)):
            by_tests[each.tests].append(each)
        # Two tests may have had one name in the old commit, and a session runs each test once.
        chosen = list({tests[0]: tests for tests in by_tests}.values())
        try:
            sessions = [self._session(spec, specs[:at].count(spec)) for at, spec in enumerate(specs)]
        except NnperfError as error:
            for each in company:
                self._resume(each, error, 0.0)
            return
        for at, session in enumerate(sessions):
            session.run([tests[at] for tests in chosen], watches=visit.watches)
        with contextlib.suppress(StoppedError, NnperfError):
            opening_s = 0.0
            for number, tests in enumerate(chosen, 1):
                self.progress(f"round {self._passes}, {undecided} undecided, at test {number} of {len(chosen)}")
                opening_s = self._serve_test(sessions, by_tests[tests], opening_s)
            for session in sessions:
                session.finish_pass()
        if visit.has_own_process or any(each.is_broken for each in sessions):
            self._close(sessions.__contains__)
        elif not all(each.can_run_again for each in sessions):  # They do not fork, so no two rounds share a process.
            self._start_generation(reseeds=len(sessions) > 1)
        self._close(list(self._sessions.values())[:-_MAX_IDLE_SESSIONS].__contains__)
        _log.debug(
            "Pass %d of %d sides over %d tests took %.2f s.",
            self._passes,
            len(specs),
            len(chosen),
            clocks.wall_s() - started,
        )

    def _resume(self, waiting: _Waiting, result: object, charged_s: float) -> None:
        self._waiting.remove(waiting)
        if isinstance(result, Exception):  # It is told once the pass has ended.
            self._ready.append((waiting.job, result))
        else:
            waiting.job.switch(result, charged_s)

    def _advance(
        self, session: SideSession, waiting: _Waiting, side: int, passed: set[str | None]
    ) -> RunnerError | None:
        """Moves a session on to the call that is wanted, or else to the end of its test. `passed` has earlier calls."""
        patience_s = _PATIENCE * self._slowest_s + _LEAST_PATIENCE_S if waiting.origins[1:] else SLOWEST_TEST_S
        while isinstance(event := session.event(min(patience_s, SLOWEST_TEST_S)), Arrival):
            if waiting.origins[side].name in (event.name, FIRST_CALL):
                return None
            passed.add(event.name)
            session.proceed()
        return waiting.error(side, f"{event.problem.rstrip('.')}.", Failure.LOAD, error_code(*event))

    def _serve_test(self, sessions: Sequence[SideSession], visits: Sequence[_Waiting], opening_s: float) -> float:
        """Resumes each job at its call. Returns how long the pass took to reach its first, which each job pays for."""
        passed = [set[str | None]() for _ in sessions]
        for waiting in visits:
            if any(origin.name in names for origin, names in zip(waiting.origins, passed, strict=True)):
                continue  # The next pass reaches its call first.
            started, errors = clocks.wall_s(), []
            try:
                for side, session in enumerate(sessions):
                    errors.append(self._advance(session, waiting, side, passed[side]))
            except (StoppedError, NnperfError) as error:
                stopped = waiting.error(side, f"it {error}", Failure.STOP)
                self._resume(waiting, error if isinstance(error, NnperfError) else stopped, 0.0)
                raise
            waited_s = clocks.wall_s() - started
            self._slowest_s, opening_s = max(self._slowest_s, waited_s), opening_s or waited_s
            self._resume(waiting, next(filter(None, errors), list(sessions)), max(opening_s, waited_s))
            if any(session.is_broken for session in sessions):
                raise StoppedError
        running = list(sessions)
        while running := [session for session in running if isinstance(session.event(SLOWEST_TEST_S), Arrival)]:
            for session in running:
                session.proceed()
        for session in sessions:
            session.proceed()
        return opening_s

    def close(self) -> None:
        self._close(lambda session: True)
