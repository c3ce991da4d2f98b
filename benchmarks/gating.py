"""Recording and gating one model in this process, as the fixture does, so that a trial pays for no imports."""

import contextlib
import time
from unittest import mock

from pytest_nnperf.core.metrics import COUNTS
from pytest_nnperf.core.progress import quiet
from pytest_nnperf.core.settings import Settings
from pytest_nnperf.gate import measuring, run, validation
from pytest_nnperf.gate.checks import process
from pytest_nnperf.measure import starts
from pytest_nnperf.references import from_baseline
from pytest_nnperf.references.from_baseline import BaselineSlot
from pytest_nnperf.references.reference_cache import ReferenceCache
from pytest_nnperf.subjects.subject_arguments import SubjectArguments

COUNTS_OFF = dict.fromkeys((metric.name for metric in COUNTS), "off")
NEW_CHECKS = ("mean_latency", "startup", "peak_rss_bytes", "finite")


def _settings(tolerance, **others):
    return Settings().merged({"tolerance": COUNTS_OFF | tolerance, "device": "cpu", **others}, "benchmark")


@contextlib.contextmanager
def _timing_starts():
    """The seconds of each fresh start. They are all that the other checks add: the mean comes from the same rounds."""
    spent = []

    def timed(function):
        def call(*arguments, **options):
            started = time.perf_counter()
            result = function(*arguments, **options)
            spent.append(time.perf_counter() - started)
            return result

        return call

    with (
        mock.patch.object(process, "start_both", timed(process.start_both)),
        mock.patch.object(measuring, "start_alone", timed(measuring.start_alone)),
    ):
        yield spent


def trial(model, folder, test, tolerance, **settings):
    """Gates a file against the baseline of a test. It is timed from the file to the finished comparison."""
    started = time.perf_counter()
    with (
        starts.open_group(SubjectArguments(model), _settings(tolerance, **settings), folder) as group,
        contextlib.closing(ReferenceCache()) as cache,
    ):
        references = from_baseline.find(BaselineSlot(folder, folder / "baselines", test, None), group, cache)
        with _timing_starts() as starts_s:
            (finding,) = run.check_group(group, references).parts
    comparison, replay = finding.comparison, finding.evidence.replay
    assert replay, f"{model.name} was not replayed: {comparison.notes}"
    checks = {check.metric: check for check in comparison.checks}
    return {
        "verdict": checks["latency"].verdict,
        "ratio": checks["latency"].ratio,
        "rounds": len(replay.rounds),
        "on_one_thread": replay.method.on_one_thread,
        "new_checks": {
            name: checks[name].verdict for name in NEW_CHECKS if name in checks and checks[name].verdict != "pass"
        },
        "first": comparison.op_diff[0].name if comparison.op_diff else None,
        "starts_s": sum(starts_s),
        "s": time.perf_counter() - started,
    }


def recording(model, folder, profile=None, **settings):
    """Makes and proves a twin, which is all that decides whether a recording keeps it."""
    with (
        starts.open_group(SubjectArguments(model), _settings({}, **settings), folder) as group,
        contextlib.closing(ReferenceCache()) as cache,
    ):
        found = validation.validate_twin(group.main, profile, cache, quiet)
    return {
        "kept": found.content is not None,
        "proven": found.is_complete and found.content is not None,
        "why": found.refusal,
    }
