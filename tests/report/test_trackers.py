"""The JSON for Bencher and for github-action-benchmark, by the rules that their manuals give."""

import json

import pytest

from tests import models


@pytest.fixture
def median_ns(project):
    project.record()
    return project.check().tests[0]["result"]["timing"]["median_s"] * 1e9


def test_bencher_gets_measures_by_benchmark_with_latency_in_nanoseconds(median_ns, cli):
    code, out, _ = cli("report", "report.json", "--format", "bencher")
    ((name, measures),) = json.loads(out).items()
    assert (code, name, measures["flops"]) == (0, "test_it.py::test_model", {"value": 2 * models.mlp_macs()})
    assert (
        measures["latency"]["lower_value"]
        <= measures["latency"]["value"]
        == median_ns
        <= measures["latency"]["upper_value"]
    )
    assert all(
        len(slug) <= 64 and "_" not in slug and isinstance(each["value"], int | float)
        for slug, each in measures.items()
    )


def test_github_action_benchmark_gets_a_list_of_names_units_and_values(median_ns, cli):
    entries = json.loads(cli("report", "report.json", "--format", "github-action-benchmark")[1])
    assert entries[0].pop("extra") == f"quartiles: {median_ns:.0f} to {median_ns:.0f} ns"
    assert entries[0] == {"name": "test_it.py::test_model latency", "unit": "ns", "value": median_ns, "range": "± 0"}
    assert all({"name", "unit", "value"} <= set(each) <= {"name", "unit", "value", "range"} for each in entries)
    assert len({each["name"] for each in entries}) == len(entries) > 5
