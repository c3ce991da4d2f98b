"""Linear models, SVMs and trees, as scikit-learn's converters write them."""

from __future__ import annotations

from math import prod

from ....arithmetic import Cost
from ...model.graph import ML
from ..registry import formula
from ..values import OpCall


def _rows(op: OpCall) -> int:
    return prod(op.shape()[:-1])


@formula("LinearClassifier LinearRegressor SVMClassifier SVMRegressor", ML)
def linear(op: OpCall) -> Cost:
    """MACs: rows x (coefficients + support vector elements)."""
    return Cost(_rows(op) * (len(op.attr("coefficients", ())) + len(op.attr("support_vectors", ()))))


@formula("TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor", ML)
def trees(op: OpCall) -> Cost:
    """Elementwise: rows x trees x the depth of a balanced tree of the mean size."""
    count = len(op.attr("tree_roots") or set(op.attr("nodes_treeids")))
    depth = (len(op.attr("nodes_featureids")) // count).bit_length()
    return Cost(elementwise_flops=_rows(op) * count * depth)
