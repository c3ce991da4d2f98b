import random

import pytest

from examples import networks
from pytest_nnperf import Op, compare
from pytest_nnperf.gate.diff.align import align, common_subsequence
from pytest_nnperf.gate.diff.likeness import signature
from tests import models


def block(name, width=8):
    kinds = (("MatMul", ((4, 8), (8, width))), ("Relu", ((4, width),)), ("MatMul", ((4, width), (width, 8))))
    return [Op(f"{name}/{index}/{kind}", kind, input_shapes=shapes) for index, (kind, shapes) in enumerate(kinds)]


def numbered(widths):
    return [op for index, width in enumerate(widths) for op in block(f"layers.{index}", width)]


def edits(old, new):
    pairs = [(a, b) for a, b in align(old, new) if not a or not b or signature(a) != signature(b)]
    return [("+" if not a else "-" if not b else "~") + (b or a).name for a, b in pairs]


def marked(mark, ops):
    return [mark + op.name for op in ops]


def test_an_inserted_block_shows_alone_though_all_after_it_are_renumbered():
    assert edits(numbered([8, 16, 32, 64]), numbered([8, 99, 16, 32, 64])) == marked("+", block("layers.1"))


def test_a_removed_block():
    assert edits(numbered([8, 16, 32, 64]), numbered([8, 32, 64])) == marked("-", block("layers.1"))


def test_among_identical_blocks_stable_names_tell_which_is_new():
    old = numbered([8] * 4)
    assert edits(old, old[:3] + block("layers.9") + old[3:]) == marked("+", block("layers.9"))


def test_widened_blocks_among_identical_ones_are_changed_in_place():
    expected = marked("~", block("layers.1") + block("layers.4"))
    assert edits(numbered([8] * 6), numbered([8, 16, 8, 8, 16, 8])) == expected


def test_renaming_everything_changes_nothing():
    old = numbered([8, 16, 32])
    assert edits(old, [Op(f"n{i}", op.op_type, input_shapes=op.input_shapes) for i, op in enumerate(old)]) == []


def test_an_op_that_only_moved_is_unchanged():
    first, second = block("left", 16), block("right", 32)
    assert edits(first + second, second + first) == []


@pytest.mark.parametrize("blocks", [200, 500])
def test_a_large_insertion_among_repeating_blocks(blocks):
    rng = random.Random(0)
    widths = [rng.choice([8, 16, 32]) for _ in range(400)]
    found = edits(numbered(widths), numbered([*widths[:100], *[8] * blocks, *widths[100:]]))
    assert len(found) == 3 * blocks and all(each.startswith("+") for each in found)


@pytest.mark.parametrize("seed", range(40))
def test_the_search_finds_a_longest_common_subsequence(seed):
    rng = random.Random(seed)
    old, new = ([rng.randrange(4) for _ in range(rng.randrange(40))] for _ in range(2))
    longest = [0] * (len(new) + 1)
    for a in old:
        above = longest[:]
        for index, b in enumerate(new):
            longest[index + 1] = above[index] + 1 if a == b else max(above[index + 1], longest[index])
    matches = common_subsequence(old, new)
    assert len(matches) == longest[-1]
    assert all(old[x] == new[y] for x, y in matches)
    assert all(sorted(set(side)) == list(side) for side in zip(*matches, strict=True))


@pytest.mark.parametrize("seed", range(10))
def test_every_op_is_paired_exactly_once(seed):
    rng = random.Random(seed)
    old, new = (numbered([rng.choice([8, 16, 32]) for _ in range(rng.randrange(200))]) for _ in range(2))
    pairs = align(old, new)
    assert sorted(a.name for a, _ in pairs if a) == sorted(op.name for op in old)
    assert [b for _, b in pairs if b] == new


def test_the_largest_cause_comes_first():
    old, new = networks.transformer((512, 512)), networks.transformer((640, 1024))
    found = compare(old, new, (1, 16, 128), timing=False)
    assert not found.passed
    assert [each.name for each in found.op_diff[:4]] == [
        f"block.{i}/ffn/{part}/MatMul" for i in (1, 0) for part in ("up", "down")
    ]


def test_an_edit_to_a_branch_that_did_not_run_is_reported():
    found = compare(
        models.branching(11), models.branching(12), timing=False, tolerance={"params": "off", "weight_bytes": "off"}
    )
    assert found.passed
    assert {each.name for each in found.op_diff} == {"costly.0", "costly.1"}
    assert "2 ops changed in a branch that did not run" in found.view()
