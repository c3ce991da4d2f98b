"""Rules on the package's structure that import-linter cannot state."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import grimp

import pytest_nnperf


def test_no_modules_import_each_other_in_a_cycle():
    graph = grimp.build_graph("pytest_nnperf", cache_dir=None)
    for importer in ("results", "checks"):  # Their `view` imports it when it is called.
        graph.remove_import(importer=f"pytest_nnperf.core.{importer}", imported="pytest_nnperf.report.render")
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(graph.modules)


def test_each_class_has_a_name_of_its_own():
    files = Path(pytest_nnperf.__file__).parent.rglob("*.py")
    nodes = (node for file in files for node in ast.parse(file.read_bytes()).body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
