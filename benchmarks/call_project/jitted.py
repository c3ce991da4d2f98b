"""A jitted JAX transformer block, which returns before its work is done."""

import functools
import time  # noqa: F401  An edit may sleep.

import jax
import jax.numpy as jnp
import numpy as np


@jax.jit
def block(params, x):
    scores = jax.nn.softmax((x @ params["q"]) @ (x @ params["k"]).T / 16)
    return jax.nn.gelu((x + scores @ x) @ params["up"]) @ params["down"]


@functools.partial(jax.jit, static_argnums=0)
def extra(rows, x):
    return jax.lax.lgamma(jnp.resize(x, (rows, 256)))


def encode(params, x):
    # edit
    return block(params, x)


def build():
    shapes = {"q": (256, 256), "k": (256, 256), "up": (256, 1024), "down": (1024, 256), "x": (128, 256)}
    draw = np.random.default_rng(0).standard_normal
    params = {name: jax.device_put(draw(shape, "float32") / 16) for name, shape in shapes.items()}
    x = params.pop("x")
    return encode, (params, x), None
