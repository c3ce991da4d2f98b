"""Linear models, SVMs and trees, as scikit-learn's converters write them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from math import prod

from .....core.results import Trees
from ....arithmetic import Cost
from ...model.graph import ML, Node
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


def _depth(roots: Sequence[Hashable], children: Mapping[Hashable, Sequence[Hashable]]) -> int:
    """The largest number of decisions on a path from a root to a leaf."""
    level, seen, depth = set(roots), set[Hashable](), 0
    while level := {each for each in level - seen if each in children}:
        seen |= level
        level, depth = {child for each in level for child in children[each]}, depth + 1
    return depth


def trees_of(node: Node) -> Trees | None:
    if node.domain != ML or not node.op_type.startswith("TreeEnsemble"):
        return None
    trues, falses = (node.attr(f"nodes_{side}nodeids", ()) for side in ("true", "false"))
    children: dict[Hashable, Sequence[Hashable]] = {}
    if roots := node.attr("tree_roots"):  # This form lists the leaves separately.
        ends = zip(trues, node.attr("nodes_trueleafs", ()), falses, node.attr("nodes_falseleafs", ()), strict=False)
        for at, (true, true_is_leaf, false, false_is_leaf) in enumerate(ends):
            children[at] = [true] * (not true_is_leaf) + [false] * (not false_is_leaf)
        return Trees(len(roots), len(trues) + len(node.attr("leaf_targetids", ())), _depth(roots, children))
    ids = list(zip(node.attr("nodes_treeids", ()), node.attr("nodes_nodeids", ()), strict=False))
    for (tree, at), mode, true, false in zip(ids, node.attr("nodes_modes", ()), trues, falses, strict=False):
        if mode not in (b"LEAF", "LEAF"):
            children[tree, at] = [(tree, true), (tree, false)]
    firsts = list({tree: (tree, at) for tree, at in reversed(ids)}.values())
    return Trees(len(firsts), len(ids), _depth(firsts, children))
