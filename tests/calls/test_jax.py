"""JAX calls: counted through every transformation, waited for, and gated."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

from pytest_nnperf import NnperfError, analyze, profile
from pytest_nnperf.subjects.call.other_threads import OtherThreads
from pytest_nnperf.subjects.frameworks.jax import framework
from tests import needs
from tests.repos import TWO_ROUNDS

needs.packages("jax", "flax", "torch")
import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import torch  # noqa: E402

from pytest_nnperf.subjects.frameworks.jax import dispatch, jaxprs  # noqa: E402

X, W, KEY = jnp.ones((4, 8)), jnp.full((8, 8), 0.125), jax.random.key(0)
MACS = 4 * 8 * 8


def layer(x, w):
    return jnp.tanh(x @ w)


@jax.custom_vjp
def custom(x, w):
    return x @ w


custom.defvjp(lambda x, w: (x @ w, w), lambda w, g: (g @ w @ w @ w, None))


def looped(x, w):
    return jax.lax.while_loop(lambda state: state[0] < x[0, 0] + 4, lambda state: (state[0] + 1, state[1] @ w), (0, x))


def scanned(x, w, step=layer):
    return jax.lax.scan(lambda state, _: (step(state, w), None), x, None, length=3)[0]


def gradient(function, of=(0, 1)):
    return jax.grad(lambda x, w: function(x, w).sum(), of)


PRODUCTS = {
    "plain": (layer, 1),
    "in a Python loop": (lambda x, w: [jax.jit(layer)(x, w) for _ in range(3)], 3),
    "scan": (scanned, 3),
    "fori_loop": (lambda x, w: jax.lax.fori_loop(0, 6, lambda _, state: state @ w, x), 6),
    "while": (looped, 5),
    "cond": (lambda x, w: jax.lax.cond(x[0, 0] > 0, lambda: x @ w @ w, lambda: x @ w), 2),
    "cond in a scan": (
        partial(scanned, step=lambda x, w: jax.lax.cond(x[0, 0] > 1.5, lambda: x @ w, lambda: x + 1)),
        2,
    ),
    "cond in a scan with inputs and outputs": (
        lambda x, w: jax.lax.scan(
            lambda state, flag: (jax.lax.cond(flag, lambda: state @ w, lambda: state), (state @ w, flag)),
            x,
            jnp.array([True, False, True]),
            reverse=True,
        ),
        5,
    ),
    "einsum": (lambda x, w: jnp.einsum("ab,bc,cd->ad", x, w, w), 2),
    "a linear solver": (
        lambda x, w: jax.lax.custom_linear_solve(lambda x: x @ w, x, lambda _, x: jnp.einsum("ab,bc->ac", x, w)),
        1,
    ),
    "vmap": (lambda x, w: jax.vmap(layer, (0, None))(jnp.stack([x] * 5), w), 5),
    "grad": (gradient(layer), 3),
    "grad of a scan": (gradient(scanned), 9),
    "remat": (gradient(lambda x, w: layer(jax.checkpoint(layer)(x, w), w)), 7),
    "custom_jvp": (lambda x, w: jax.nn.relu(x @ w), 1),
    "custom_vjp": (gradient(lambda x, w: jnp.tanh(custom(x, w)), 0), 4),
}


@pytest.mark.parametrize("is_jitted", [False, True], ids=["eager", "jitted"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_each_transformation(name, is_jitted):
    function, products = PRODUCTS[name]
    result = analyze(jax.jit(function) if is_jitted else function, (X, W))
    assert (result.macs, result.uncounted) == (products * MACS, ())


def test_ops_have_their_scope_line_and_phase_and_an_unknown_one_is_listed():
    def loss(w, x):
        with jax.named_scope("encoder"):
            return jax.checkpoint(lambda w: layer(x, w))(w).sum()

    ops = analyze(jax.jit(jax.value_and_grad(loss)), (W, X)).ops
    products = {op.name: op for op in ops if op.macs}
    assert set(products) == {"encoder.dot_general", "encoder.recompute.dot_general", "encoder.backward.dot_general"}
    assert {op.stack[-1].text for op in products.values()} == {"return jnp.tanh(x @ w)"}
    assert analyze(jax.jit(lambda x: jax.pure_callback(abs, x, x)), X).uncounted == ("pure_callback",)
    assert analyze(jax.jit(lambda w: jnp.linalg.solve(w + jnp.eye(8), w)), W).uncounted == ()


@pytest.mark.parametrize(
    "function",
    [
        jax.grad(lambda w: (jnp.tanh(w) + jax.nn.softplus(w) + jax.nn.gelu(w) + jax.nn.mish(w)).sum()),
        lambda w: jnp.log2(w) + jnp.sinc(w) + jnp.polyval(w[0], w) + jnp.ldexp(w, 2),
        lambda w: (jax.random.normal(KEY, w.shape), jax.random.poisson(KEY, w)),
        lambda w: jax.scipy.sparse.linalg.cg(w, w[0], maxiter=2),
    ],
    ids=["activations", "special functions", "random numbers", "conjugate gradients"],
)
def test_functions_whose_primitives_differ_between_releases_of_jax_are_counted(function):
    result = analyze(jax.jit(function), W)
    assert result.uncounted == () and result.elementwise_flops >= W.size


def test_a_fault_in_counting_is_not_blamed_on_the_function(monkeypatch):
    monkeypatch.setattr("pytest_nnperf.subjects.frameworks.jax.jaxprs.cost_of", None)
    with pytest.raises(NnperfError, match="pytest-nnperf itself raised TypeError"):
        analyze(layer, (X, W))


def test_activations_are_freed_after_their_last_use():
    assert analyze(jax.jit(lambda x: jnp.sin(jnp.cos(jnp.exp(jnp.tanh(x))))), X).peak_activation_bytes == 2 * X.nbytes


def test_the_parameters_of_flax_models_and_an_optimisers_state():
    import optax
    from flax import linen, nnx

    model = linen.Sequential([linen.Dense(16), linen.BatchNorm(use_running_average=True)])
    variables = model.init(jax.random.key(0), X)
    for call, inputs in ((jax.jit(model.apply), (variables, X)), (jax.jit(lambda x: model.apply(variables, x)), X)):
        result = analyze(call, inputs)
        assert result.weight_bytes == 4 * (9 * 16 + 4 * 16) and any("layers_0" in op.scope for op in result.ops)
    assert analyze(jax.jit(model.apply), (variables, X)).params == 9 * 16 + 2 * 16
    module = nnx.Linear(8, 16, rngs=nnx.Rngs(0))
    assert analyze(module, X).params == analyze(nnx.jit(lambda model, x: model(x)), (module, X)).params == 9 * 16
    adam, params = optax.adam(0.1), {"w": W}
    step = jax.jit(lambda params, opt_state: adam.update(jax.grad(lambda p: layer(X, p["w"]).sum())(params), opt_state))
    assert analyze(step, (params, adam.init(params))).state_bytes == 2 * W.nbytes + 4


def test_donated_arguments_are_renewed_and_the_users_are_kept():
    x = jnp.ones((4, 8))
    assert profile(jax.jit(layer, donate_argnums=0), (x, W), runs=3).macs == MACS and not x.is_deleted()


def test_an_array_that_the_user_has_donated_is_their_error():
    x, donating = jnp.ones((4, 8)), jax.jit(layer, donate_argnums=0)
    donating(x, W)
    with pytest.raises(NnperfError, match=r"(?s)<lambda> raised .* has been deleted.*setup="):
        analyze(lambda: donating(x, W))


def test_compiling_again_in_every_call_is_a_break():
    assert analyze(jax.jit(layer), (X, W)).graph_breaks == 0
    result = analyze(lambda: jax.jit(lambda x: layer(x, W))(X))
    assert result.graph_breaks == 1 and "jax.jit(lambda x" in result.ops[-1].stack[0].text


@pytest.mark.parametrize("returns", [lambda y: {"a": [y]}, lambda y: None], ids=["a pytree", "nothing"])
def test_results_are_waited_for(returns):
    x, square, kept = jnp.ones((500, 500)), jax.jit(lambda x: x @ x @ x), []

    def call():
        return returns(kept.append(square(x)) or kept[-1])

    result = profile(call, runs=3)
    assert result.timing.min_s > result.flops / 2e12 and "time of each jax op is unknown" in " ".join(result.notes)


def test_arrays_outside_the_result_are_waited_for_unless_they_have_always_finished_first(monkeypatch):
    def waits_in_20_calls(unfinished_s):
        waits, wait = [], framework.Jax().waiter(["cpu"])
        other = SimpleNamespace(block_until_ready=lambda: waits.append(unfinished_s))
        monkeypatch.setattr(jax, "live_arrays", lambda: [X, other])
        monkeypatch.setattr(framework, "clocks", SimpleNamespace(wall_s=lambda: sum(waits)))
        for _ in range(20):
            wait((X, object()))
        return len(waits)

    assert waits_in_20_calls(unfinished_s=0.03) == 20
    assert 0 < waits_in_20_calls(unfinished_s=0) < 10


def test_a_result_may_hold_a_key_and_a_deleted_array():
    (deleted := X + 1).delete()
    assert profile(lambda: (deleted, KEY, X @ W), runs=2).macs == MACS


def test_primitives_on_other_threads_count_and_the_threads_are_left_as_they_were():
    jitted = jax.jit(layer)

    def call():
        (helper := threading.Thread(target=jitted, args=(X, W))).start()
        helper.join()
        return pool.submit(jitted, X @ W, W).result()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(jitted, X, W).result()
        results = [analyze(call) for _ in range(2)]
        assert pool.submit(dispatch.core.trace_state_clean).result()
        assert (
            analyze(lambda: pool.submit(lambda: (jitted(X, W), torch.ones(3, 1) @ torch.ones(1, 1))).result()).macs
            == MACS + 3
        )
    assert [(each.macs, each.uncounted) for each in results] == [(3 * MACS, ())] * 2


@pytest.mark.parametrize("op_type", ["Compiled", "OtherThread"])
def test_work_whose_primitives_are_not_seen_is_listed_and_waited_for(op_type, monkeypatch):
    monkeypatch.setattr(OtherThreads, "request", lambda self: False)
    x, cube = jnp.ones((500, 500)), jax.jit(lambda x: x @ x @ x)
    compiled = cube.lower(x).compile()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        result = profile(lambda: compiled(x) if op_type == "Compiled" else pool.submit(cube, x).result(), runs=3)
    assert op_type in result.uncounted and result.timing.min_s > 4 * 500**3 / 2e12


def test_a_compiled_function_is_listed_beside_counted_ops():
    compiled = jax.jit(layer).lower(X, W).compile()
    result = analyze(lambda: compiled(X @ W, W))
    assert (result.macs, result.uncounted) == (MACS, ("Compiled",))


def test_a_complex_product_is_four_real_ones():
    assert analyze(jax.jit(layer), (X.astype("complex64"), W.astype("complex64"))).macs == 4 * MACS


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jitted", "eager"])
def test_captured_numpy_weights_count_once_and_inputs_and_temporaries_do_not(wrap):
    stored = np.ones(2 * W.size, "f4")
    first, second = stored[: W.size].reshape(8, 8), stored[W.size :].reshape(8, 8)
    apply = wrap(lambda x: jnp.asarray(x) @ first @ first @ second)
    assert analyze(lambda x: apply(x[:2]) + apply(x[2:] * 2), np.ones((4, 8), "f4")).params == 2 * W.size


class State(NamedTuple):
    params: jax.Array
    opt_state: jax.Array


def updated(state):
    return State(state.params - state.opt_state, 0.9 * state.opt_state + (X @ state.params).sum())


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jitted", "eager"])
def test_optimiser_state_that_an_object_holds_is_no_parameter(wrap):
    trainer, update = SimpleNamespace(state=State(W + 0, W * 0)), wrap(updated)
    result = analyze(lambda: setattr(trainer, "state", update(trainer.state)))
    assert (result.params, result.state_bytes) == (W.size + X.size, W.nbytes)


def test_the_arguments_of_a_jitted_function_name_state_wherever_it_is_held():
    held, update = [State(W + 0, W * 0)], jax.jit(updated)
    assert analyze(lambda: update(held[0])).state_bytes == W.nbytes


@pytest.mark.parametrize(("donated", "caches"), [((), 2), (0, 0)])
def test_updates_of_a_donated_array_take_no_memory(donated, caches):
    put = jax.jit(lambda cache, row: cache.at[1].set(row).at[2].set(row), donate_argnums=donated)
    cache = jnp.zeros((256, 8))
    assert analyze(put, (cache, X[0])).peak_activation_bytes // cache.nbytes == caches
    assert analyze(lambda: put(cache + 1, X[0]) + 1).peak_activation_bytes // cache.nbytes == max(caches + 1, 2)


ON_TWO_DEVICES = """
import jax, jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from pytest_nnperf import analyze

jax.config.update("jax_num_cpu_devices", 2)
w, x, rows = jnp.ones((8, 8)), jnp.ones((2, 4, 8)), P("d")

def show(function, x=x):
    result = analyze(function, (w, x))
    print(result.macs // (4 * 8 * 8), result.collective_bytes // (4 * 8 * 4), result.params, *result.uncounted)

def summed(params, x):
    return x + jax.lax.psum(x @ params, "d")

def looped(params, x):
    steps = x.ravel()[0] + 2
    return jax.lax.while_loop(lambda s: s[0] < steps, lambda s: (s[0] + 1, s[1] @ params), (0 * steps, x))[1]

def pmap(function):
    return jax.pmap(function, "d", in_axes=(None, 0))

def sharded(function):
    mesh = jax.sharding.Mesh(jax.devices(), ("d",))
    mapped = jax.shard_map(function, mesh=mesh, in_specs=(P(), rows), out_specs=rows)
    return lambda params, x: mapped(params, x)

show(pmap(summed))
show(sharded(summed))
show(jax.jit(sharded(lambda params, x: summed(params, looped(params, x)))))
show(pmap(lambda params, x: jax.lax.all_gather(looped(params, x), "d")))
show(pmap(looped), x.at[1].add(1))
"""


@pytest.mark.slow
def test_pmap_and_shard_map_count_the_work_and_the_collectives_of_every_device():
    done = subprocess.run([sys.executable, "-c", ON_TWO_DEVICES], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["2 2 64", "2 2 64", "8 2 64", "6 2 64", "6 0 64 while"], done.stderr


@pytest.mark.parametrize(
    ("module", "name", "renamed", "expected"),
    [
        (jaxprs, "_START_OF_TRACING", jaxprs._START_OF_TRACING, (MACS, (), 0)),
        (dispatch, "traced_frames", lambda source: [], (0, ("dot_general", "tanh"), 0)),
        (jaxprs.EquationSite, "phase", "", (0, ("dot_general", "tanh"), 0)),
        (framework, "_COMPILED", "renamed", (MACS, (), None)),
    ],
    ids=["nothing", "a frame", "a transformation", "an event"],
)
def test_what_an_untested_release_has_renamed_is_unknown(monkeypatch, request, module, name, renamed, expected):
    for probe in (dispatch._counts_a_known_case, framework._hears_compilations):
        probe.cache_clear(), request.addfinalizer(probe.cache_clear)
    monkeypatch.setattr(jax, "__version__", "9.0.0")
    monkeypatch.setattr(module, name, renamed)
    result = analyze(jax.jit(layer), (X, W))
    assert (result.macs, result.uncounted, result.graph_breaks) == expected
    assert any("JAX 9.0.0 is not supported. Use JAX 0.10 or" in note for note in result.notes) == bool(result.uncounted)


def attention(x, q, k, v, up, down, xp):
    heads = [(x @ each).reshape(2, 6, 2, 4).swapaxes(1, 2) for each in (q, k, v)]
    scores = xp.exp(heads[0] @ heads[1].swapaxes(2, 3))
    mixed = (scores / scores.sum(-1)[..., None] @ heads[2]).swapaxes(1, 2).reshape(2, 6, 8)
    return xp.tanh((x + mixed) @ up) @ down


def convolutions(x, first, grouped, strided, xp):
    def conv(x, w, stride=1, groups=1):
        if xp is torch:
            return torch.conv2d(x, w, None, stride, 0, 1, groups)
        return jax.lax.conv_general_dilated(x, w, (stride, stride), "VALID", feature_group_count=groups)

    return conv(conv(xp.tanh(conv(x, first)), grouped, groups=2), strided, stride=2)


NETWORKS = {
    "mlp": (lambda x, a, b, xp: xp.tanh(x @ a) @ b, [(4, 8), (8, 16), (16, 2)]),
    "cnn": (convolutions, [(2, 3, 12, 12), (4, 3, 3, 3), (6, 2, 3, 3), (5, 6, 3, 3)]),
    "transformer": (attention, [(2, 6, 8), (8, 8), (8, 8), (8, 8), (8, 32), (32, 8)]),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_same_network_has_the_same_macs_in_jax_torch_and_onnx(name, exporter):
    network, (shape, *shapes) = NETWORKS[name]

    class InTorch(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.ParameterList(map(torch.rand, shapes))

        def forward(self, x):
            return network(x, *self.weights, torch)

    module, x, inputs = InTorch(), torch.ones(shape), (list(map(jnp.ones, shapes)), jnp.ones(shape))
    forward = analyze(jax.jit(lambda params, x: network(x, *params, jnp)), inputs)
    assert forward.macs == analyze(module, x, runtime="torch").macs == analyze(module, x).macs
    assert forward.params == sum(each.numel() for each in module.parameters())
    both = analyze(jax.jit(jax.value_and_grad(lambda params, x: network(x, *params, jnp).sum())), inputs)
    assert both.macs == analyze(lambda: module(x).sum().backward()).macs


def test_the_gate_fails_a_deeper_function_and_names_its_line(repo):
    source = "import jax\nx = jax.numpy.ones((128, 128))\n@jax.jit\ndef deep(x):\n    for _ in range({}):\n"
    source += "        x = jax.numpy.tanh(x @ x)\n    return x\ndef answer(): return deep(x)"
    repo.project.configure(f"{TWO_ROUNDS}\ntolerance = {{ peak_rss_bytes = 'off', compile_time = 'off' }}")
    repo.write("lib.py", source.format(1))
    repo.record()
    repo.write("lib.py", source.format(40))
    result = repo.check()
    assert (result.verdicts["latency"], result.verdicts["flops"]) == ("fail", "fail")
    assert (result.tests[0]["op_diff"][0]["op_type"], result.tests[0]["op_diff"][0]["source"]) == (
        "dot_general",
        "lib.py:6",
    )


def test_an_argument_or_a_result_that_is_no_pytree_is_left_alone():
    cyclic, shared = [], [1]
    cyclic.append(cyclic)
    for _ in range(60):
        shared = [shared, shared]
    params = {"w": jnp.ones((4, 4))}
    for odd in (cyclic, shared, {1: "keys that", "cannot be": "sorted"}):
        result = analyze(lambda params, other: params["w"] @ params["w"], (params, odd))
        assert (result.macs, result.params) == (64, 16)
    assert profile(lambda: (X @ W, cyclic), runs=2).timing
