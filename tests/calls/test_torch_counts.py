"""What torch executes, against closed forms."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from threading import Thread

import pytest

from pytest_nnperf import Cost, analyze, register_formula
from pytest_nnperf.subjects.onnx.counting import registry
from tests import needs

needs.packages("torch")
import torch  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.nn.utils.rnn import pack_padded_sequence  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from pytest_nnperf.subjects.frameworks.torch import costs, dispatch  # noqa: E402, F401

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
ones = torch.ones


def eager(module, inputs):
    result = analyze(module, inputs, runtime="torch")
    assert not result.uncounted
    return result


def quantised(module):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(module))[0]


def as_int8(*shape):
    return torch.quantize_per_tensor(ones(shape), 1.0, 0, torch.quint8)


def encoder_layer():
    return nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)


def layer_macs(tokens):
    return tokens * (4 * 64 * 64 + 2 * 64 * 128) + 2 * tokens * tokens * 64


MODULES = {
    "fused encoder layer": (encoder_layer, lambda: ones(2, 16, 64), 1_114_112),
    "fused attention": (
        lambda: nn.MultiheadAttention(64, 4, batch_first=True),
        lambda: (ones(2, 16, 64),) * 3,
        32 * 4 * 64 * 64 + 2 * 2 * 16 * 16 * 64,
    ),
    "nested batch": (
        lambda: nn.TransformerEncoder(encoder_layer(), 1),
        lambda: {"src": ones(2, 16, 64), "src_key_padding_mask": torch.arange(16) >= torch.tensor([[16], [5]])},
        layer_macs(16) + layer_macs(5),
    ),
    "lstm": (lambda: nn.LSTM(8, 16), lambda: ones(5, 2, 8), 15_360),
    "deep lstm": (lambda: nn.LSTM(8, 16, 2, bidirectional=True), lambda: ones(5, 2, 8), 2 * 10 * 64 * (24 + 48)),
    "gru": (lambda: nn.GRU(8, 16), lambda: ones(5, 2, 8), 10 * 48 * 24),
    "packed sequence": (lambda: nn.LSTM(8, 16), lambda: pack_padded_sequence(ones(5, 2, 8), [5, 3]), 8 * 64 * 24),
    "quantised linear": (lambda: quantised(nn.Linear(32, 16)), lambda: ones(3, 32), 1_536),
    "quantised lstm": (lambda: quantised(nn.LSTM(8, 16, 2)), lambda: ones(5, 2, 8), 10 * 64 * (24 + 32)),
    "quantised gru": (
        lambda: quantised(nn.GRU(8, 16)),
        lambda: pack_padded_sequence(ones(5, 2, 8), [5, 3]),
        8 * 48 * 24,
    ),
    "quantised cell": (lambda: quantised(nn.LSTMCell(8, 16)), lambda: ones(2, 8), 2 * 64 * 24),
    "static linear": (lambda: torch.ao.nn.quantized.Linear(32, 16), lambda: as_int8(3, 32), 1_536),
    "static conv": (lambda: torch.ao.nn.quantized.Conv2d(4, 6, 3, groups=2), lambda: as_int8(1, 4, 5, 5), 54 * 18),
    "transposed conv": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, groups=2), lambda: ones(1, 4, 5, 5), 100 * 27),
    "bilinear": (lambda: nn.Bilinear(3, 4, 5), lambda: (ones(2, 3), ones(2, 4)), 2 * 5 * 4 * (3 + 1)),
    "complex": (lambda: nn.Linear(4, 3, dtype=torch.cfloat), lambda: ones(2, 4, dtype=torch.cfloat), 4 * 24),
    "torchscript": (lambda: needs.scripted(nn.Sequential(nn.Linear(4, 8), nn.GELU())), lambda: ones(2, 4), 64),
    "meta device": (lambda: nn.Linear(9000, 9000, device="meta"), lambda: ones(1, 9000, device="meta"), 81_000_000),
}


@pytest.mark.parametrize("name", MODULES)
def test_macs_of_a_module(name):
    make, inputs, macs = MODULES[name]
    assert eager(make(), inputs()).macs == macs


@pytest.mark.parametrize("context", [torch.inference_mode, torch.enable_grad, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("name", ["fused encoder layer", "gru", "quantised linear", "transposed conv"])
def test_macs_do_not_depend_on_the_mode(name, context):
    make, inputs, macs = MODULES[name]
    module, x = make().eval(), inputs()

    def call():
        with context():
            return module(x)

    result = analyze(call)
    assert (result.macs, result.uncounted) == (macs, ())


FUNCTIONS = {
    "attention": (lambda: functional.scaled_dot_product_attention(ones(1, 4, 3, 8), *[ones(1, 4, 5, 8)] * 2), 960),
    "grouped queries": (
        lambda: functional.scaled_dot_product_attention(ones(1, 4, 3, 8), *[ones(1, 2, 5, 8)] * 2, enable_gqa=True),
        960,
    ),
    "einsum": (lambda: torch.einsum("bij,bjk->bik", ones(2, 3, 4), ones(2, 4, 5)), 120),
    "vector": (lambda: ones(3, 4) @ ones(4) @ ones(3), 15),
    "sparse": (lambda: torch.sparse.mm(torch.eye(6).to_sparse(), ones(6, 5)), 30),
    "integers": (lambda: torch._int_mm(ones(32, 8, dtype=torch.int8), ones(8, 8, dtype=torch.int8)), 2048),
    "into a buffer": (lambda: torch.mm(ones(2, 3), ones(3, 4), out=torch.empty(2, 4)), 24),
    "vmap": (lambda: torch.vmap(torch.mv)(ones(7, 3, 4), ones(7, 4)), 84),
    "cond": (lambda: torch.cond(ones(1) > 0, lambda x: x @ x, lambda x: x + x, (ones(3, 3),)), 27),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_macs_of_a_function(name):
    function, macs = FUNCTIONS[name]
    result = analyze(function)
    assert (result.macs, result.uncounted, result.graph_breaks) == (macs, (), None)


def test_a_fourier_transform_costs_what_it_does_in_a_graph():
    assert analyze(torch.fft.rfft, ones(3, 64)).elementwise_flops == 3 * 5 * 64 * 6


def with_backward(module, x):
    def step():
        y = module(x)
        (y[0] if isinstance(y, tuple) else y).sum().backward()

    result = analyze(step, setup=module.zero_grad)
    assert not result.uncounted
    return result


@pytest.mark.parametrize(
    ("make", "x", "macs"),
    [
        (lambda: nn.Sequential(*(nn.Conv2d(8, 8, 3, padding=1, groups=4) for _ in "12")), ones(1, 8, 10, 10), 72_000),
        (lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), ones(3, 4), 2 * 96 + 3 * 48),
        (lambda: nn.ConvTranspose1d(4, 6, 3), ones(1, 4, 5, requires_grad=True), 3 * 20 * 18),
        (lambda: nn.LSTM(8, 16), ones(5, 2, 8, requires_grad=True), 3 * 15_360),
        (
            lambda: nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True),
            ones(2, 16, 64, requires_grad=True),
            3 * 1_114_112,
        ),
        (encoder_layer, ones(2, 16, 64, requires_grad=True), 3 * 1_114_112),
        (lambda: nn.Sequential(nn.Linear(4, 8).requires_grad_(False), nn.Linear(8, 2)), ones(3, 4), 96 + 2 * 48),
    ],
)
def test_backward_costs_one_forward_for_each_gradient_that_is_needed(make, x, macs):
    assert with_backward(make(), x).macs == macs


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch is built without oneDNN")
@pytest.mark.parametrize(("is_fused", "macs"), [(True, 3 * 3360), (False, 3360 + 10 * 24 * 8 + 8 * 24 * 6)])
def test_only_the_fused_lstm_computes_the_gradients_of_frozen_weights(is_fused, macs, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", is_fused)
    assert with_backward(nn.LSTM(8, 6).requires_grad_(False), ones(5, 2, 8, requires_grad=True)).macs == macs


@pytest.mark.parametrize(
    ("product", "shapes", "macs", "multiplied"),
    [
        (torch.dot, [(4,), (4,)], 4, 8),
        (torch.mv, [(3, 4), (4,)], 2 * 12, 12),
        (lambda *pair: torch.einsum("i,j->ij", *pair), [(3,), (4,)], 0, 3 * 12),
        (functional.bilinear, [(3, 4), (3, 5), (6, 4, 5)], 4 * 360 + 90 + 60 + 72 + 90, 0),
    ],
)
def test_products_and_their_gradients_count_as_torch_computes_them(product, shapes, macs, multiplied):
    tensors = [ones(shape, requires_grad=True) for shape in shapes]
    result = analyze(lambda: torch.autograd.grad(product(*tensors).sum(), tensors))
    assert (result.macs, sum(op.elementwise_flops for op in result.ops if op.op_type == "mul")) == (macs, multiplied)


class Net(nn.Module):
    def __init__(self, run=lambda block, x: block(x)):
        super().__init__()
        self.stem, self.block, self.run = nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh()), run

    def forward(self, x):
        x = self.stem(x)
        return self.run(self.block, x)


def test_a_backward_op_has_the_module_and_line_of_its_forward():
    ops = {op.name: op for op in with_backward(Net(), ones(3, 4)).ops}
    forward, backward = ops["stem.addmm"], ops["stem.backward.mm"]
    assert (backward.scope, backward.source, backward.macs) == ("stem", forward.source, forward.macs)
    assert forward.source.endswith(f"test_torch_counts.py:{Net.forward.__code__.co_firstlineno + 1}")
    assert ops["block.1.backward.tanh_backward"].scope == "block.1"


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_costs_a_second_forward(reentrant):
    plain = with_backward(Net(), ones(3, 4))
    result = with_backward(Net(lambda block, x: checkpoint(block, x, use_reentrant=reentrant)), ones(3, 4))
    ops = {op.name: op.macs for op in result.ops}
    assert result.macs - plain.macs == ops["block.0.recompute.addmm"] == 192
    assert ops["block.0.backward.mm"] == 2 * 192


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_an_optimiser_is_counted_as_it_runs_once_it_has_its_state(options):
    model = Net()
    optimiser = torch.optim.AdamW(model.parameters(), **options)

    def step():
        functional.cross_entropy(model(ones(3, 4)), ones(3, dtype=torch.long)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()

    first, later = (analyze(step, setup=optimiser.zero_grad) for _ in "12")
    assert first == later
    assert (first.uncounted, first.params) == ((), 112)
    assert first.elementwise_flops > 8 * 112
    assert any("does train" in note for note in first.notes)


def test_parameters_count_once_each_whether_tied_unused_or_loose():
    model, loose = Net(), nn.Parameter(ones(8))
    model.again, model.unused = nn.Linear(8, 8, bias=False), nn.Linear(2, 2)
    model.again.weight = model.block[0].weight
    result = analyze(lambda x: model.again(model(x)) + model(x) * loose, ones(3, 4, requires_grad=True))
    assert (result.params, result.weight_bytes) == (112 + 6 + 8, 4 * 126)
    assert sum(op.params for op in result.rows) == result.params


def test_packed_weights_are_parameters_of_their_stored_size():
    result = eager(quantised(nn.Linear(32, 16)), ones(3, 32))
    assert (result.params, result.weight_bytes) == (512 + 16, 512 + 64)


def test_the_peak_is_what_is_alive_at_once_and_views_take_nothing():
    def chain(x):
        for _ in range(5):
            x = (x + 1).view(-1).add_(1)
        return x

    def held(x):
        return [x + 1 for _ in range(5)]

    assert analyze(chain, ones(1000)).peak_activation_bytes == 8000
    result = analyze(held, ones(1000))
    assert result.peak_activation_bytes == sum(each.bytes for each in result.peak_tensors) == 20_000
    assert [(op.op_type, op.calls) for op in result.ops] == [("add", 5)]


def test_ops_on_other_threads_count():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()

        def call():
            thread = Thread(target=lambda: ones(2, 2) @ ones(2, 2))
            thread.start()
            thread.join()
            return pool.submit(torch.mm, ones(3, 3), ones(3, 3)).result()

        assert analyze(call).macs == 8 + 27


def test_a_branch_counts_as_it_was_taken():
    def branching(x):
        return x @ x if x.sum() > 0 else x

    assert [analyze(branching, sign * ones(3, 3)).macs for sign in (1, -1)] == [27, 0]


def test_an_unknown_op_is_listed_until_it_has_a_formula(monkeypatch):
    monkeypatch.setattr(registry, "FORMULAS", dict(registry.FORMULAS))
    library = torch.library.Library("acme", "FRAGMENT")
    library.define("mix(Tensor x, int rounds) -> Tensor")
    library.impl("mix", lambda x, rounds: x * rounds, "CPU")
    result = analyze(torch.ops.acme.mix, (ones(6), 3))
    assert (result.uncounted, result.ops[0].macs) == (("mix",), None)
    register_formula("mix", lambda op: Cost(op.size(0) * op.attr("rounds")), domain="acme")
    assert analyze(torch.ops.acme.mix, (ones(6), 3)).macs == 18


def test_every_core_op_has_a_cost_or_a_declared_zero():
    names = (name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    ops = [
        getattr(getattr(torch.ops.aten, name), form or "default") for name, _, form in (n.partition(".") for n in names)
    ]
    core = [op for op in ops if torch.Tag.core in op.tags]
    assert len(core) > 150
    assert [op for op in core if not costs.find_rule(op)] == []


def test_an_exported_module_has_the_same_macs(exporter):
    parts = [nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ConvTranspose2d(8, 8, 2, 2, groups=2), nn.Flatten(2)]
    module, x = nn.Sequential(*parts, nn.Linear(36, 64), encoder_layer()), ones(2, 3, 8, 8)
    for setting in ("input", "output"):
        exported = analyze(module, x, conv_transpose=setting)
        assert analyze(module, x, runtime="torch", conv_transpose=setting).macs == exported.macs


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_slice_of_a_parameter_is_not_counted_again(mode):
    layer, table = nn.TransformerDecoderLayer(16, 2, 32).eval(), nn.Parameter(ones(100, 1, 16))
    result = analyze(mode()(lambda x: layer(x + table[:3], ones(5, 1, 16))), ones(3, 1, 16))
    expected = sum(each.numel() for each in layer.parameters()) + 1600
    assert (result.params, result.weight_bytes) == (expected, 4 * expected)


def test_ops_that_torchscript_runs_past_the_dispatcher_are_uncounted():
    scripted = needs.scripted(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()).eval())
    frozen = torch.jit.optimize_for_inference(scripted)
    result = analyze(frozen, ones(1, 3, 8, 8), runtime="torch")
    assert result.uncounted == ("mkldnn_convolution",) or result.macs == 36 * 8 * 27
