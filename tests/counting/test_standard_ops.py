"""onnx's own operator tests."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from pytest_nnperf import analyze
from pytest_nnperf.subjects.onnx.counting.registry import FORMULAS


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def runs(model, feeds):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        quiet = ort.RunOptions()
        quiet.log_severity_level = 4
        session.run(None, feeds, quiet)
    except Exception:
        return False
    return True


@pytest.mark.slow
def test_every_case_that_onnxruntime_runs_is_counted_with_its_true_shapes():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    checked, wrong = 0, []
    for case in cases:
        inputs = list(map(plain, case.data_sets[0][0]))
        if not all(each.type.HasField("tensor_type") for each in case.model.graph.input):
            continue
        feeds = {each.name: value for each, value in zip(case.model.graph.input, inputs, strict=True)}
        for declared in (*case.model.graph.output, *case.model.graph.value_info):  # They would give the answer away.
            if declared.type.HasField("tensor_type"):
                declared.type.tensor_type.ClearField("shape")
        if not runs(case.model, feeds):
            continue
        shapes = [getattr(plain(each), "shape", None) for each in case.data_sets[0][1]]
        checked += 1
        try:
            result = analyze(case.model, feeds)
            found = [each.shape for each in result.outputs]
            if result.uncounted or found != shapes:
                wrong.append(f"{case.name}: {result.uncounted} {found}, not {shapes}")
        except Exception as error:
            wrong.append(f"{case.name}: {error!r}")
    print(f"{checked} cases")
    assert not wrong
    assert checked > 300


@pytest.mark.parametrize("domain", ["", "ai.onnx.ml"])
def test_every_standard_op_has_a_formula(domain):
    names = {schema.name for schema in onnx.defs.get_all_schemas() if schema.domain == domain}
    newest_known = {schema.name for schema in onnx.defs.get_all_schemas_with_history() if schema.since_version <= 29}
    assert sorted(name for name in names & newest_known if (domain, name) not in FORMULAS) == []
