"""Checking at record time that an old side can be had later: a twin that runs as its model does, or a call's test.

A twin is refused only on evidence that would repeat. Noise and a lack of time refuse nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..core.checks import FAIL, IMPROVED
from ..core.metrics import COUNTS, METRICS, TOLERANCES
from ..core.progress import Progress
from ..core.results import Profile, Result
from ..core.units import format_change, format_shape
from ..measure import paired, profiling
from ..measure.rounds import Status, until
from ..measure.starts import Starts
from ..measure.worker import start_worker
from ..references import twin
from ..references.baseline.document import Code, Environment
from ..references.code import private_paths
from ..references.reference_cache import ReferenceCache
from ..references.twin import NoTwinError
from ..subjects.base import Side
from ..subjects.runners import RunnerError
from . import statistics
from .checks import process
from .evidence import Evidence

_MAX_ROUNDS = 40
_NOTABLE_SHARE = 1 / 3
"""A twin's start-up or memory is corrected only if it is off by this share of the check's tolerance and floor."""


class TwinValidation(NamedTuple):
    content: bytes | None
    """The twin, unless it was refused."""
    refusal: str | None = None
    is_complete: bool = True
    """Whether the rounds were enough to show that the twin runs as fast as its model, or that it does not."""
    unrepeatable: tuple[str, ...] = ()
    """The counts that came out differently when counted twice."""
    factors: tuple[tuple[str, float], ...] = ()
    """See `Baseline.twin_factors`."""
    code: Code | None = None
    """The files that a call uses. It has no twin, and `refusal` then says why no worker could run it."""
    environment: Environment = Environment()
    public_words: frozenset[str] = frozenset()
    """See `Survey.public_words`."""


NOT_RUN = TwinValidation(None, "the model did not run where it was recorded")


def validate(new: Side, evidence: Evidence, root: Path, cache: ReferenceCache, progress: Progress) -> TwinValidation:
    if new.subject.untimeable:
        return NOT_RUN
    if counted_on := new.subject.identify(new.case).counted_on:
        return _validate_call(new, counted_on, root, cache)
    if evidence.cannot_run:
        return NOT_RUN
    environment = cache.packages.today.environment_of_graph(new.subject.runtime_packages())
    return validate_twin(new, evidence.new.profile, cache, progress)._replace(environment=environment)


def _validate_call(call: Side, counted_on: str, root: Path, cache: ReferenceCache) -> TwinValidation:
    found = TwinValidation(None, unrepeatable=_unrepeatable(call), code=Code({}, counted_on))
    if not (survey := cache.revisions(root).survey_of(call)):
        return found._replace(refusal="no session of its own could run the test")
    words = survey.public_words()
    code = private_paths.hidden(replace(survey.code(), counted_on=counted_on), words)
    return found._replace(code=code, environment=survey.environment(cache.packages.today), public_words=words)


def validate_twin(model: Side, profile: Profile | None, cache: ReferenceCache, progress: Progress) -> TwinValidation:
    """Makes a twin, and runs it beside its model. `profile` is the model's."""
    subject, unrepeatable = model.subject, _unrepeatable(model)
    try:
        content = twin.make(subject)
        with subject.device.exclusive():
            drawn = model._replace(subject=cache.open(content, model, subject.settings, subject.settings.twin))
            starts = process.start_until(drawn, model, until(lambda x: not _factors(x), process.ATTEMPTS), progress)
            _check_work(model, drawn, starts[0])
            is_complete = subject.settings.twin == "exact" or _check_speed(model, drawn, profile, progress)
    except NoTwinError as error:
        return TwinValidation(None, str(error), unrepeatable=unrepeatable)
    except ValueError as error:
        return TwinValidation(None, f"the twin cannot be used, as {error}", unrepeatable=unrepeatable)
    except RunnerError as error:
        if error.subject_name != twin.NAME:
            raise
        return TwinValidation(None, "the model does not run with drawn weights", unrepeatable=unrepeatable)
    return TwinValidation(content, None, is_complete, unrepeatable, _factors(starts) if len(starts) > 1 else ())


def _unrepeatable(model: Side) -> tuple[str, ...]:
    if not (model.policy.runs_python or model.counts.depends_on_values):
        return ()
    again = model.subject.count(model.case, start_worker)
    return tuple(metric.name for metric in COUNTS if metric.of(again) != metric.of(model.counts))


def _factors(starts: Sequence[Starts]) -> tuple[tuple[str, float], ...]:
    factors = []
    for name in ("startup", "peak_rss_bytes"):
        twins, real = process.best(name, starts) or (1, 1)
        if min(twins, real) > 0 and abs(real - twins) > _NOTABLE_SHARE * max(
            TOLERANCES[name] * twins, METRICS[name].floor
        ):
            factors.append((name, float(f"{real / twins:.3g}")))
    return tuple(factors)


def _check_work(model: Side, drawn: Side, starts: Starts) -> None:
    """Raises NoTwinError unless the twin gives finite outputs of the same shapes, by the same branches and trips."""
    for real, twins in zip(starts.new.outputs, starts.old.outputs, strict=True):
        if real.shape != twins.shape and not model.subject.is_random:
            sizes = f"{format_shape(twins.shape)}, not {format_shape(real.shape)}"
            raise NoTwinError(f"the model's output shape depends on its weights (the twin gave {sizes})")
        if real.finite and not twins.finite:
            raise NoTwinError("with drawn weights, its outputs are not finite")

    def work(counts: Result) -> object:
        return [(op.calls, op.macs) for op in counts.ops], [each.shape for each in counts.outputs]

    if model.counts.depends_on_values and work(drawn.subject.count(drawn.case, start_worker)) != work(model.counts):
        raise NoTwinError("the work that the model does depends on its weights")


def _check_speed(model: Side, drawn: Side, profile: Profile | None, progress: Progress) -> bool:
    """Whether the twin was shown to run as fast as its model. It is refused for a change that repeats."""
    tolerance = model.subject.settings.tolerance["latency"] or TOLERANCES["latency"]

    def is_as_fast(estimate: statistics.Estimate) -> bool:
        """Each round opens both sides anew, so an interval within half the tolerance needs fewer of them."""
        is_early = estimate.rounds < statistics.MIN_ROUNDS
        if is_early and (estimate.rounds < statistics.PASSING_ROUNDS or model.policy.calls_differ):
            return False
        return max(1 - estimate.low, estimate.high - 1) <= (tolerance / 2 if is_early else tolerance)

    def rule(replay: paired.Replay, rounds_left: int) -> Status:
        verdict, estimate, is_decided = statistics.decide(replay.log_ratios, tolerance)
        is_settled = (
            is_as_fast(estimate) or (is_decided and verdict in (FAIL, IMPROVED)) or estimate.rounds >= _MAX_ROUNDS
        )
        return Status.SETTLED if is_settled else Status.OPEN

    def replayed() -> paired.Replay:
        return paired.SerialSampler(model, drawn).run(rule, lambda message: progress(f"validating the twin, {message}"))

    replay = replayed()
    verdict, estimate, _ = statistics.decide(replay.log_ratios, tolerance)
    if verdict in (FAIL, IMPROVED):  # In much noise, chance gives one such verdict in a thousand.
        replay = replayed()
        estimate = statistics.estimate(replay.log_ratios)
        if statistics.verdict_if_exact(estimate.ratio, tolerance) == verdict:
            raise NoTwinError(f"with drawn weights, the model's time changes by {format_change(estimate.ratio)}")
    mean = statistics.decide(replay.mean_log_ratios, TOLERANCES["mean_latency"], has_rare_calls=True)
    if replay.varies and mean.verdict in (FAIL, IMPROVED):
        raise NoTwinError(f"with drawn weights, the model's mean time changes by {format_change(mean.estimate.ratio)}")
    if is_as_fast(estimate):
        return True
    (profiled,) = profiling.profile([drawn], progress)
    if profiled.profile and profile and profiled.profile.kernels != profile.kernels:
        raise NoTwinError("with drawn weights, the runtime runs other kernels")
    return False
