"""A table of situations, with no model and no clock."""

import math
from dataclasses import dataclass, replace

import pytest

from pytest_nnperf.core import metrics
from pytest_nnperf.core.checks import Check, Comparison
from pytest_nnperf.core.results import Result, TensorInfo
from pytest_nnperf.core.settings import Settings, SettingSource
from pytest_nnperf.gate.checks import counts
from pytest_nnperf.gate.evidence import Evidence
from pytest_nnperf.gate.judge import judge, notes
from pytest_nnperf.gate.plan import Situation, plan
from pytest_nnperf.measure.paired import Replay, Round
from pytest_nnperf.measure.timing import Clock, Samples
from pytest_nnperf.references import recorded_model
from pytest_nnperf.references.baseline import document
from pytest_nnperf.references.baseline.document import Baseline, CountingSettings, StoredTime
from pytest_nnperf.references.recorded_model import recorded_settings
from pytest_nnperf.references.reference import BaselineFile, Gap, OldSide, Reference
from pytest_nnperf.references.reproduction import Change, Reproduction
from pytest_nnperf.subjects.base import Identity, Side, Subject
from pytest_nnperf.subjects.runners import Interpreter, Sample

X, Y, Z = (TensorInfo(name, "float32", (4,)) for name in "xyz")
COUNTS = Result("model", 100, 100, 100, 400, 400, ops=(), inputs=(X,), outputs=(Y, Z))


@dataclass(frozen=True)
class Named(Subject):
    name: str
    settings: Settings = None

    def with_interpreter(self, interpreter):
        return self


TWIN, NONE, DAMAGED = Side(Named("twin"), None, COUNTS), None, "damaged"
UPGRADE = (Change("somelib", "1", "2"),)
RECORDED = Identity("a" * 64, "b" * 64, "c" * 64, False)
RETRAINED = replace(RECORDED, weights_sha256="d" * 64)
BASELINE = Baseline(
    "test", None, COUNTS, CountingSettings("input", ()), {}, RECORDED.graph_sha256, "1.0",
    weights_sha256=RECORDED.weights_sha256, inputs_digest=recorded_model.inputs_digest(RECORDED), external_data=False,
    committed=Settings().committed(),
)  # fmt: skip


def situation(
    twin=TWIN, stored=True, runtime="1.0", identity=RETRAINED, new=COUNTS, version=2, flags=None, lacking=(), **settings
):
    baseline = replace(BASELINE, times={"here": StoredTime("1.0", 1.0, 1.0)} if stored else {})
    if version == 1:
        baseline = replace(baseline, committed={}, inputs_digest=None, external_data=None)
    chosen = Settings().merged(flags or {}, "flag", SettingSource.FLAG).merged(settings, "call")
    itself = Side(Named("itself", chosen), None, new)
    old = recorded_model.twin_or_same_model(baseline, COUNTS, twin and TWIN, itself, identity)
    old = Reproduction(Interpreter(chosen.baseline_python), lacking, lacking).applied_to(old)
    reference = Reference(COUNTS, old, recorded_settings(baseline, chosen), BaselineFile(baseline))
    if twin is DAMAGED:
        damaged = BaselineFile(baseline, is_damaged=True)
        reference = replace(reference, old=OldSide(gap=Gap("why", "Why.")), file=damaged)
    return Situation(new, chosen, reference, (), True, "here", runtime)


def samples(seconds):
    once = [Sample(seconds, seconds)]
    return Samples("cpu", 1, Clock.CPU, "1.0", once, once, 1, once)


def judged(given, ratio=1.0, today_s=1.0):
    """`ratio` is what any replay finds, and `today_s` is the new side's own time, which was 1 when recorded."""
    planned = plan(given)
    replay = Replay(samples(today_s / ratio), samples(today_s), [Round(math.log(ratio))] * 8)
    new = replace(given.counts, timing=samples(today_s).timing())
    replayed = "latency" in planned.paired
    return judge(given, planned, Evidence(new, given.reference.counts, replay if replayed else None, today_s))


def time_verdicts(comparison):
    checks = [check for check in comparison.checks if check.metric in ("latency", "drift")]
    return {check.metric: "unmeasured" if check.unmeasured else check.verdict for check in checks}


OFF, DRIFT_OFF = {"latency": "off"}, {"drift": "off"}
OTHER_INPUTS = replace(COUNTS, inputs=(X._replace(shape=(2,)),))
TABLE = {
    "twin": (situation(), {}, {"latency": "pass"}),
    "twin, slower": (situation(), {"ratio": 1.2}, {"latency": "fail"}),
    "twin, faster": (situation(), {"ratio": 0.8}, {"latency": "improved"}),
    "twin, slow machine": (situation(), {"today_s": 3}, {"latency": "pass"}),
    "twin, no stored time": (situation(stored=False), {"ratio": 1.2}, {"latency": "fail"}),
    "twin, upgrade": (situation(runtime="2.0"), {}, {"latency": "pass", "drift": "pass"}),
    "twin, slow upgrade": (situation(runtime="2.0"), {"today_s": 2}, {"latency": "pass", "drift": "fail"}),
    "twin, upgrade and edit": (
        situation(runtime="2.0"),
        {"today_s": 2, "ratio": 2},
        {"latency": "fail", "drift": "pass"},
    ),
    "twin, upgrade, no stored time": (
        situation(stored=False, runtime="2.0"),
        {},
        {"latency": "pass", "drift": "unmeasured"},
    ),
    "unchanged, upgrade, no stored time": (
        situation(stored=False, runtime="2.0", identity=RECORDED),
        {},
        {"latency": "unmeasured", "drift": "unmeasured"},
    ),
    "twin, upgrade, old interpreter": (
        situation(stored=False, runtime="2.0", baseline_python="old"),
        {},
        {"latency": "pass"},
    ),
    "lacks a package": (situation(lacking=UPGRADE, stored=False), {}, {"latency": "unmeasured"}),
    "lacks a package, faster": (situation(lacking=UPGRADE, stored=False), {"ratio": 0.5}, {"latency": "unmeasured"}),
    "lacks a package, slower": (situation(lacking=UPGRADE, stored=False), {"ratio": 2}, {"latency": "fail"}),
    "lacks a package, stored time": (
        situation(lacking=UPGRADE, identity=RECORDED),
        {"today_s": 2},
        {"latency": "unmeasured", "drift": "fail"},
    ),
    "twin, upgrade, drift off": (situation(runtime="2.0", tolerance=DRIFT_OFF), {"today_s": 2}, {"latency": "pass"}),
    "twin, latency off": (situation(tolerance=OFF), {"ratio": 2}, {}),
    "twin, latency off, upgrade": (situation(tolerance=OFF, runtime="2.0"), {"today_s": 2}, {"drift": "fail"}),
    "twin, other inputs": (situation(new=OTHER_INPUTS, runtime="2.0"), {"ratio": 2}, {}),
    "damaged twin": (situation(DAMAGED), {}, {"latency": "missing"}),
    "no twin": (situation(NONE), {}, {"drift": "pass"}),
    "no twin, slower": (situation(NONE), {"today_s": 2}, {"drift": "fail"}),
    "no twin, drift off": (situation(NONE, tolerance=DRIFT_OFF), {"today_s": 2}, {"latency": "unmeasured"}),
    "no twin, no stored time": (situation(NONE, stored=False), {}, {"latency": "missing"}),
    "no twin, no stored time, off": (situation(NONE, stored=False, tolerance=OFF), {}, {}),
    "no twin, unchanged": (situation(NONE, identity=RECORDED), {"today_s": 2}, {"latency": "pass"}),
    "no twin, unchanged, format 1": (
        situation(NONE, identity=RECORDED, version=1),
        {"today_s": 2},
        {"latency": "pass"},
    ),
    "no twin or time, unchanged, format 1": (
        situation(NONE, False, identity=RECORDED, version=1),
        {},
        {"latency": "pass"},
    ),
    "no twin, other settings": (
        situation(NONE, identity=RECORDED, optimization="none"),
        {"ratio": 2},
        {"latency": "fail"},
    ),
}


@pytest.mark.parametrize("name", TABLE)
def test_each_situation_gets_its_time_checks(name):
    given, measured, expected = TABLE[name]
    comparison = judged(given, **measured)
    assert time_verdicts(comparison) == expected
    for check in comparison.checks:
        was_replayed = check.metric != "latency" or "latency" in plan(given).paired
        assert check.ratio is None or (was_replayed and not check.unmeasured)


@pytest.mark.parametrize(
    ("fail_on", "failures"), [([], []), (["unmeasured"], ["drift"]), (["inconclusive"], ["latency", "drift"])]
)
def test_fail_on_unmeasured_leaves_noise_alone(fail_on, failures):
    checks = Check("latency", "baseline", "inconclusive", ratio=1.04), Check.not_compared("drift", "why", "Fix it.")
    assert [check.metric for check in Comparison(COUNTS, COUNTS, checks, fail_on=fail_on).failures] == failures


@pytest.mark.parametrize(("ratios", "verdict"), [([0.4], "inconclusive"), ([1.0] * 8, "pass"), ([1.2] * 8, "fail")])
def test_more_elementwise_work_is_as_decided_as_latency_is(ratios, verdict):
    given = situation(new=replace(COUNTS, elementwise_flops=500))
    replay = Replay(samples(1), samples(1), [Round(math.log(each)) for each in ratios])
    checks = judge(given, plan(given), Evidence(given.counts, COUNTS, replay, 1.0)).checks
    assert next(check.verdict for check in checks if check.metric == "elementwise_flops") == verdict


@pytest.mark.parametrize(
    ("change", "old_side"),
    [
        ({}, "nothing"),
        ({"flags": {"threads": 4}}, "nothing"),
        ({"stored": False}, "nothing"),
        ({"threads": 4}, "itself"),
        ({"runtime": "2.0"}, "nothing"),
        ({"baseline_python": "old"}, "itself"),
        ({"identity": replace(RECORDED, inputs_sha256="other")}, "itself"),
        ({"identity": RETRAINED}, "twin"),
        ({"identity": replace(RECORDED, graph_sha256="other")}, "twin"),
        ({"identity": replace(RECORDED, external_data=True)}, "twin"),
        ({"identity": replace(RECORDED, weights_sha256=None)}, "twin"),
    ],
)
def test_only_a_subject_that_is_the_same_in_every_way_goes_without_a_replay(change, old_side):
    given = situation(**{"identity": RECORDED} | change)
    assert old_side == (given.old.side.subject.name if plan(given).runs_old_side else "nothing")


@pytest.mark.parametrize(
    ("asked", "computed", "passes"), [([], (Y,), True), (["y"], (Y,), False), (["z", "y"], (Z, Y), True)]
)
def test_asking_for_other_outputs_fails_but_a_model_may_lose_one(asked, computed, passes):
    assert judged(situation(new=replace(COUNTS, outputs=computed), outputs=asked)).passed is passes


@pytest.mark.parametrize(
    ("reference", "verdicts"),
    [
        (Reference(), set()),
        (Reference(file=BaselineFile(missing="why")), {"missing"}),
        (Reference(file=BaselineFile(missing="why", is_damaged=True)), {"missing"}),
        (Reference(replace(COUNTS, macs=50)), {"pass", "fail"}),
    ],
)
def test_each_other_kind_of_reference(reference, verdicts):
    assert {check.verdict for check in judged(Situation(COUNTS, Settings(), reference)).checks} == verdicts


def test_a_new_count_is_one_entry_and_a_baseline_that_lacks_it_still_opens(monkeypatch):
    without = document.dump(BASELINE)
    added = metrics.Metric("peak_rss_bytes", "a new count", metrics.Rule.EXACT, metrics.WEIGHTS, 0.01)
    for module in (counts, document):
        monkeypatch.setattr(module, "COUNTS", (*metrics.COUNTS, added))
    settings = replace(Settings(), tolerance={**Settings().tolerance, added.name: added.tolerance})
    stored = document.dump(replace(BASELINE, counts=replace(COUNTS, peak_rss_bytes=1)))
    new = replace(COUNTS, peak_rss_bytes=2)
    for content, failures in ((without, []), (stored, [added.name])):
        checks = counts.against_reference(document.parse(content).counts, new, settings, {})
        assert [check.metric for check in checks if check.verdict == "fail"] == failures


@pytest.mark.parametrize(
    ("params", "mebibytes", "is_told"), [(10**8, 100, True), (25 * 10**6, 100, False), (10**8, 399, False)]
)
def test_only_much_narrower_weights_that_save_no_memory_are_said_to_be_widened(params, mebibytes, is_told):
    old = replace(COUNTS, params=10**8, weight_bytes=400 << 20)
    new = replace(COUNTS, params=params, weight_bytes=mebibytes << 20, peak_rss_bytes=500 << 20)
    given = Situation(new, Settings(), Reference(old))
    for ratio, expected in ((1.0, is_told), (None, False), (0.4, False)):  # As large, not compared, and smaller.
        check = Check("peak_rss_bytes", "baseline", "pass", ratio=ratio)
        assert any("widening" in x for x in notes(given, plan(given), Evidence(new, old), [check], [])) == expected
