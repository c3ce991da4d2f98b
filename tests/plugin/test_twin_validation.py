"""When a twin is refused, kept, or tried again; and the exact twin."""

import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest

from pytest_nnperf.measure import paired, rounds
from pytest_nnperf.references import twin
from tests import models, needs
from tests.baseline.test_twins import LIMIT, made
from tests.conftest import per_session
from tests.models import make, node, rand
from tests.plugin.test_tails import sometimes_slow


def recorded(project):
    return json.loads(project.baseline.read_text())


def is_twin(spec):
    return "nnperf-" in spec.model


@pytest.fixture
def give_bias(clock, monkeypatch):
    """Takes, for each replay in turn, a function that gives a session its time. Real time plays no part."""

    def give(*draws):
        remaining, real = iter(draws), paired.SerialSampler.run

        def replay(*arguments):
            luck = per_session(next(remaining))
            with monkeypatch.context() as patch:
                patch.setattr(clock, "seconds", lambda spec: 1e-3 * luck(spec))
                patch.setattr(rounds, "clocks", SimpleNamespace(wall_s=lambda: 0.0))
                return real(*arguments)

        monkeypatch.setattr(paired.SerialSampler, "run", replay)

    return give


def noisy(seed, twins=1.0):
    rng = np.random.default_rng(seed)
    return lambda spec: rng.lognormal(0, 0.06) * (twins if is_twin(spec) else 1)


@pytest.mark.parametrize("seed", range(5))
def test_noise_refuses_nothing(project, give_bias, seed):
    give_bias(noisy(seed))
    project.record()
    assert recorded(project)["twin_sha256"]


@pytest.mark.parametrize(("first", "second"), [(1.2, 1.0), (0.8, 1.0), (1.2, 0.8)])
def test_a_difference_that_a_second_replay_does_not_repeat_refuses_nothing(project, give_bias, first, second):
    give_bias(noisy(0, twins=first), noisy(1, twins=second))
    project.record()
    assert recorded(project)["twin_sha256"]


def test_a_second_replay_need_only_agree_to_refuse_a_twin(project, give_bias):
    too_wide_for_a_verdict = itertools.cycle([0.8, 1.5])
    give_bias(noisy(0, twins=1.2), lambda spec: next(too_wide_for_a_verdict) if is_twin(spec) else 1)
    assert "time changes by +" in project.record().words
    assert not recorded(project)["twin_sha256"]


def test_one_round_proves_nothing_and_refuses_nothing_and_the_next_update_tries_again(project, clock):
    clock.seconds = lambda spec: 1.09e-3 if is_twin(spec) else 1e-3
    assert "too few or noisy to show its speed" in project.record("--nnperf-max-time=1us").words
    assert recorded(project)["twin_sha256"] and not recorded(project)["twin_proven"]
    assert "time changes by +9.0%" in project.record().words
    assert list(project.files()) == ["test_it/test_model.json"]


@pytest.mark.parametrize(("twins_s", "wanted"), [(1e-3, 3), (1.04e-3, 5)])
def test_only_a_twin_that_is_well_within_the_tolerance_is_proven_in_three_rounds(
    project, clock, monkeypatch, twins_s, wanted
):
    taken, real = [], paired.SerialSampler.sample
    monkeypatch.setattr(paired.SerialSampler, "sample", lambda self, number: taken.append(number) or real(self, number))
    clock.seconds = lambda spec: twins_s if is_twin(spec) else 1e-3
    project.record()
    assert recorded(project)["twin_proven"] and len(taken) == wanted


def test_a_refused_twin_is_tried_again_by_every_update(project, clock):
    clock.seconds = lambda spec: 2e-3 if is_twin(spec) else 1e-3
    project.record()
    clock.seconds = lambda spec: 3e-3 if is_twin(spec) else 1e-3
    assert "no baseline was changed" in project.record().text
    clock.seconds = lambda spec: 1e-3
    assert "there is now a twin" in project.record().text
    assert project.twin.exists() and recorded(project)["no_twin_reason"] is None


def test_tensors_that_were_equal_stay_equal_and_others_stay_apart():
    stored = {"a": rand(64, 64), "b": rand(64, 64), "c": rand(64, 64)[::-1].copy()}
    nodes = [node("MatMul", [x, w], [y]) for x, w, y in ("xap", "pbq", "qcy")]
    a, b, c = (each.array() for each in twin.load(made(make(nodes, {"x": [1, 64]}, stored)), LIMIT)[0].stored.values())
    assert (a == b).all() and (a != c).any()


@pytest.mark.parametrize("dtype", ["f4", "f2", "u1"])
def test_a_weight_is_drawn_the_same_in_pieces_as_whole(dtype):
    model = make([node("MatMul", ["x", "w"], ["y"])], {"x": [1, 700]}, {"w": rand(700, 999, dtype=dtype)})
    (drawn,) = twin.load(made(model), LIMIT)[0].stored.values()
    assert b"".join(drawn.chunks()) == drawn.array().tobytes()


def stump(threshold):
    tree = node(
        "TreeEnsembleRegressor", ["x"], ["y"], "ranker", domain="ai.onnx.ml", n_targets=1,
        nodes_treeids=[0] * 3, nodes_nodeids=[0, 1, 2], nodes_featureids=[0] * 3, nodes_values=[threshold, 0.0, 0.0],
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"], nodes_truenodeids=[1, 0, 0], nodes_falsenodeids=[2, 0, 0],
        target_treeids=[0, 0], target_nodeids=[1, 2], target_ids=[0, 0], target_weights=[1.0, 2.0],
    )  # fmt: skip
    return make([tree], {"x": [8, 2]})


def test_with_an_exact_twin_a_ranker_that_gets_slower_fails_on_any_machine(project, clock):
    def seconds(spec):
        with open(spec.model, "rb") as file:
            return 1.14e-3 if np.float32(0.123).tobytes() in file.read() else 1e-3

    clock.seconds = seconds
    project.save(stump(0.5))
    assert 'twin="exact"' in project.record().words
    project.configure('twin = "exact"')
    project.record()
    for threshold, verdict in ((0.6, "pass"), (0.123, "fail")):
        project.save(stump(threshold))
        assert project.check("--nnperf-machine=other").verdicts["latency"] == verdict


def test_an_exact_twin_follows_the_weights(project):
    project.configure('twin = "exact"')
    project.save(models.weight_shaped())
    project.record()
    before = project.twin
    project.save(models.weight_shaped(seed=1))
    assert project.check("--nnperf-machine=other").verdicts["latency"] == "pass"
    assert "new weights" in project.record().text and project.twin != before
    assert "no baseline was changed" in project.record().text


def test_a_twin_is_stored_as_its_model_was(project, clock):
    import onnx

    needs.release("onnxruntime", "1.22", "a graph cannot refer to weights in another folder")
    onnx.save(models.mlp((256, 256)), "model.onnx", save_as_external_data=True, location="weights.bin")
    project.record()
    project.save(models.mlp((256, 256), seed=1))
    sizes = {}
    clock.seconds = lambda spec: sizes.update({is_twin(spec): len(open(spec.model, "rb").read())}) or 1e-3  # noqa: SIM115
    project.check()
    assert sizes[True] < 10_000 < sizes[False]


def test_a_twin_whose_random_calls_are_slower_on_average_is_refused(project, clock):
    calls = iter(range(10**6))
    clock.seconds = lambda spec: 0.05 if is_twin(spec) and next(calls) % 10 == 9 else 1e-3
    project.save(sometimes_slow(0))
    assert "mean time changes by" in project.record().words
