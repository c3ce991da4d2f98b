"""Random attributes, against a count that shares nothing with our formulas.

On tensors of ones, each multiply-accumulate adds exactly one to some output, so the outputs' sum is the count.
"""

import random

import numpy as np
import onnxruntime
import pytest

from pytest_nnperf import analyze
from tests.models import make, node, run

SEEDS = range(60)


def ones(*shape):
    return np.ones(shape, "f4")


def single(op_type, *operands, **attributes):
    feeds = {f"x{index}": value for index, value in enumerate(operands)}
    model = make([node(op_type, list(feeds), ["y"], **attributes)], feeds)
    return analyze(model), run(model, feeds)[0]


def window(rng):
    rank = rng.randint(1, 3)
    draw = lambda low, high: [rng.randint(low, high) for _ in range(rank)]  # noqa: E731
    return rank, draw, draw(1, 3), {"strides": draw(1, 3), "dilations": draw(1, 2)}


@pytest.mark.parametrize("seed", SEEDS)
def test_conv(seed):
    rng = random.Random(seed)
    _, draw, kernel, attributes = window(rng)
    group, before, after = (rng.randint(1, 3) for _ in range(3))
    x, w = ones(rng.randint(1, 2), group * before, *draw(5, 9)), ones(group * after, before, *kernel)
    if seed % 3:
        attributes["pads"] = draw(0, 2) + draw(0, 2)
    else:
        attributes = {"strides": attributes["strides"], "auto_pad": rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    result, y = single("Conv", x, w, group=group, **attributes)
    assert result.outputs[0].shape == y.shape
    padded = np.pad(x, [(0, 0)] * 2 + [(0, 8)] * len(kernel), constant_values=1)  # Padded positions count.
    unpadded = {key: value for key, value in attributes.items() if "pad" not in key}
    every_tap = single("Conv", padded, w, group=group, **unpadded)[1][tuple(map(slice, y.shape))]
    assert result.macs == every_tap.sum()


@pytest.mark.parametrize("seed", SEEDS)
def test_conv_transpose(seed):
    rng = random.Random(seed)
    _, draw, kernel, attributes = window(rng)
    group, before, after = (rng.randint(1, 3) for _ in range(3))
    x, w = ones(rng.randint(1, 2), group * before, *draw(3, 6)), ones(group * before, after, *kernel)
    uncropped = single("ConvTranspose", x, w, group=group, **attributes)[1]
    if seed % 3:
        attributes |= {"pads": draw(0, 1) + draw(0, 1), "output_padding": [each - 1 for each in attributes["strides"]]}
    else:
        attributes["auto_pad"] = rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
    result, y = single("ConvTranspose", x, w, group=group, **attributes)
    assert result.outputs[0].shape == y.shape
    assert result.macs == uncropped.sum()


@pytest.mark.parametrize("seed", SEEDS)
def test_matmul(seed):
    rng = random.Random(seed)
    batch, inner = [rng.randint(1, 4) for _ in range(3)], rng.randint(1, 6)

    def operand(*matrix):
        lead = [rng.choice([1, size]) for size in batch][rng.randint(0, 3) :]
        return ones(inner) if rng.random() < 0.2 else ones(*lead, *matrix)

    result, y = single("MatMul", operand(rng.randint(1, 5), inner), operand(inner, rng.randint(1, 5)))
    assert (result.outputs[0].shape, result.macs) == (y.shape, y.sum())


@pytest.mark.parametrize("seed", SEEDS)
def test_einsum(seed):
    rng = random.Random(seed)
    sizes = {label: rng.randint(2, 4) for label in "abcde"}
    terms = ["".join(rng.sample("abcde", rng.randint(1, 3))) for _ in range(rng.randint(2, 4))]
    dots, lead = ("...", (2, 3)) if seed % 2 else ("", ())
    used = sorted(set("".join(terms)))
    output = (
        rng.sample(used, rng.randint(0, len(used))) if seed % 3 else [x for x in used if "".join(terms).count(x) == 1]
    )
    equation = ",".join(dots + term for term in terms) + f"->{dots}{''.join(output)}" * bool(seed % 3)
    operands = [ones(*lead, *(sizes[label] for label in term)) for term in terms]
    result = analyze(
        make(
            [node("Einsum", list("pqrs"[: len(terms)]), ["y"], equation=equation)],
            dict(zip("pqrs", operands, strict=False)),
        )
    )
    macs, held, value = 0, terms[0], operands[0]
    for position in range(1, len(terms)):
        kept = "".join(
            x for x in used if x in held + terms[position] and x in "".join([*output, *terms[position + 1 :]])
        )
        product = np.einsum(f"{dots}{held},{dots}{terms[position]}->{dots}{kept}", value, operands[position])
        macs, held, value = macs + product.sum(), kept, np.ones_like(product)
    assert (result.outputs[0].shape, result.macs) == (np.einsum(equation, *operands).shape, macs)


@pytest.mark.parametrize("seed", SEEDS)
def test_pool_shapes(seed):
    if seed % 2 and onnxruntime.__version__.startswith("1.20."):
        pytest.skip("with ceil_mode, onnxruntime 1.20 keeps a window that starts in the padding, against the spec")
    rng = random.Random(seed)
    _, draw, kernel, attributes = window(rng)
    attributes |= {"pads": [rng.randrange(size) for size in kernel * 2], "ceil_mode": seed % 2}
    result, y = single("MaxPool", ones(1, 2, *draw(5, 9)), kernel_shape=kernel, **attributes)
    assert result.outputs[0].shape == y.shape


@pytest.mark.parametrize("scale", [0.1, 0.3, 0.6, 0.7, 1.1, 1.3, 2.3, 1 / 3])
def test_resize_rounds_as_the_runtime_does(scale):
    x = ones(1, 1, 10, 30)
    model = make([node("Resize", ["x", "", "s"], ["y"])], {"x": x}, {"s": np.array([1, 1, scale, scale], "f4")})
    assert analyze(model).outputs[0].shape == run(model, {"x": x})[0].shape
