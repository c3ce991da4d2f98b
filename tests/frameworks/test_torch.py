import copy
import dataclasses
import runpy
import sys

import pytest

from pytest_nnperf import NnperfError, analyze, compare
from tests import needs

needs.packages("torch", "onnxscript")
import torch  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from pytest_nnperf.subjects.onnx.model import pytorch  # noqa: E402

pytestmark = pytest.mark.usefixtures("exporter")
IMAGE = torch.randn(2, 3, 16, 16)
SCALE = 2


class Cnn(nn.Module):
    def __init__(self, kernel=3):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, kernel, padding="same"), nn.BatchNorm2d(8)
        self.depthwise, self.up = nn.Conv2d(8, 8, 3, groups=8), nn.ConvTranspose2d(8, 4, 2, stride=2)
        self.drop, self.head, self.calls = nn.Dropout(), nn.Linear(4, 10), 0

    def forward(self, x):
        self.calls += 1
        x = self.conv(x)
        x = self.norm(x).relu()
        return self.head(self.drop(self.up(self.depthwise(x)).mean((2, 3))))


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 4)

    def forward(self, x, other=None, double=False):
        x = self.project(x.repeat(SCALE, 1)).sum(0) + other.sum()
        return x * 2 if double else x


def torch_flops(module, *inputs):
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            module.eval()(*inputs)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    return counter.get_total_flops()


@pytest.fixture
def exports(monkeypatch, tmp_path):
    """Counts real exports, with an empty cache."""
    made, real = [], pytorch._convert
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(pytorch, "_convert", lambda *arguments: made.append(1) or real(*arguments))
    return made


def test_flops_equal_torchs_counter_on_a_cnn_and_a_transformer():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2)
    for module, x in ((Cnn(), IMAGE), (encoder, torch.randn(2, 10, 32))):
        result = analyze(module, x)
        assert (result.flops, result.uncounted) == (torch_flops(module, x), ())


def test_the_module_is_exported_in_eval_mode_and_left_as_it_was():
    module = Cnn()
    module.drop.eval()
    before, random_state = {key: value.clone() for key, value in module.state_dict().items()}, torch.get_rng_state()
    result = analyze(module, (IMAGE,))
    assert not {"Dropout", "BatchNormalization"} & {op.op_type for op in result.ops}
    assert (module.training, module.norm.training, module.drop.training, module.calls) == (True, True, False, 0)
    assert all(torch.equal(before[key], value) for key, value in module.state_dict().items())
    assert torch.equal(random_state, torch.get_rng_state())


def test_a_conv_with_a_folded_batch_norm_is_blamed_on_the_conv():
    change = compare(Cnn(3), Cnn(5), IMAGE, timing=False).op_diff[0]
    line = Cnn.forward.__code__.co_firstlineno + 2
    assert (change.op_type, change.new.scope) == ("Conv", "conv")
    assert change.new.source.endswith(f"test_torch.py:{line}")


def test_keyword_inputs_in_any_order_and_exported_programs(tmp_path):
    x, other = torch.randn(3, 8), torch.randn(5)
    program = torch.export.export(Keywords(), (x,), {"other": other})
    torch.export.save(program, tmp_path / "saved.pt2")
    results = [
        analyze(tmp_path / "saved.pt2"),
        analyze(Keywords(), {"double": True, "other": other, "x": x}),
        analyze(Keywords(), (x, other.numpy())),
        analyze(program),
    ]
    for result in results:
        assert result.macs == 6 * 8 * 4
        assert {each.name: each.shape for each in result.inputs} == {"x": (3, 8), "other": (5,)}


def test_a_second_run_uses_the_cache_and_any_edit_is_seen(exports, monkeypatch, tmp_path):
    module, inputs = Keywords(), (torch.randn(3, 8), torch.randn(5))
    first = analyze(module, inputs)
    assert analyze(module, (torch.randn(3, 8), torch.randn(5))).ops == first.ops and len(exports) == 1
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 3)
    assert analyze(module, inputs).macs == first.macs * 3 // 2
    with torch.no_grad():
        module.project.weight.add_(1)
    analyze(module, inputs)
    analyze(module, (torch.randn(4, 8), inputs[1]))
    assert len(exports) == 4
    for entry in tmp_path.rglob("*.export"):
        entry.write_bytes(entry.read_bytes()[:-9])
    assert analyze(module, inputs).macs == first.macs * 3 // 2 and len(exports) == 5


class Branching(nn.Module):
    def forward(self, x):
        return x + 1 if x.sum() > 0 else x - 1


@pytest.mark.parametrize(
    ("module", "inputs", "message"),
    [
        (Branching(), torch.ones(2), r"could not export Branching at test_torch.py:\d+.*\n.*torch.cond"),
        (nn.Linear(3, 3), torch.ones(2, 4), "could not export Linear"),
        (nn.Linear(3, 3), None, "needs example inputs"),
        (nn.Linear(3, 3), (1, 3), r"not a shape. Pass torch.randn\(1, 3\)"),
        (torch.ones(1), None, "not a model"),
    ],
    ids=["branch", "shape", "none", "tuple", "tensor"],
)
def test_a_failed_export_gives_its_cause_in_a_few_lines(module, inputs, message):
    if isinstance(module, Branching):
        needs.release("torch", "2.9", "the exporter takes the branch of the example")
    with pytest.raises(NnperfError, match=message) as caught:
        analyze(module, inputs)
    assert len(str(caught.value)) < 600


def test_editing_one_layer_fails_with_its_module_and_line(project):
    source = """
        from torch import nn
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.stem, self.middle = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, {}, padding="same")
            def forward(self, x):
                x = self.stem(x).relu()
                return self.middle(x)
    """
    project.test("import torch, net\ndef test_model(nnperf): nnperf(net.Net(), torch.randn(1, 3, 16, 16))")
    project.test(source.format(3), "net.py")
    project.record("-Werror")
    project.test(source.format(7), "net.py")
    # A new process shows what importing torch and its first export warn of and log.
    result = project.run("--nnperf", "-Werror", in_subprocess=True)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["  ~  middle/*", "* net.py:10: return self.middle(x)"])
    assert "Captured log" not in result.text


def test_training_alone_changes_no_count():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    norms = nn.Sequential(nn.Conv2d(3, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.BatchNorm2d(8))
    for fresh, x in ((encoder, torch.randn(2, 5, 32)), (norms, IMAGE)):
        trained = copy.deepcopy(fresh)
        for tensor in trained.state_dict().values():
            if tensor.is_floating_point():
                tensor += torch.rand_like(tensor) / 100
        found = compare(fresh, trained, x, timing=False)
        assert {check.ratio for check in found.checks} == {1} and not found.op_diff


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_equal_weights_count_apart_and_tied_ones_once(dtype):
    norms = [nn.LayerNorm(8) for _ in range(3)]
    norms[2].weight = norms[0].weight
    assert analyze(nn.Sequential(*norms).to(dtype), torch.randn(2, 8, dtype=dtype)).params == 5 * 8


class TakesDict(nn.Module):
    def forward(self, batch):
        return batch["a"] @ batch["b"]


def test_a_last_dict_is_an_argument_unless_its_keys_name_arguments():
    assert analyze(TakesDict(), ({"a": torch.ones(2, 3), "b": torch.ones(3, 4)},)).macs == 24
    assert analyze(Keywords(), (torch.ones(3, 8), {"other": torch.ones(5)})).macs == 6 * 8 * 4


def test_an_edit_that_only_the_exporter_runs_is_seen(tmp_path):
    source = tmp_path / "asking.py"
    # The function's name is split, or this file's own modules would not be cached either.
    source.write_text(
        "import torch\nREPEATS = [1]\nclass Net(torch.nn.Module):\n def forward(self, x):\n"
        "  for _ in range(REPEATS[0] if torch.onnx.is_in_" "onnx_export() else 0):\n   x = x @ x\n  return x + 1"
    )  # fmt: skip
    names = runpy.run_path(source)
    assert analyze(names["Net"](), torch.ones(2, 2)).macs == 8
    names["REPEATS"][0] = 3
    assert analyze(names["Net"](), torch.ones(2, 2)).macs == 24


def tied():
    module = torch.nn.Sequential(torch.nn.Embedding(100, 32), torch.nn.Tanh(), torch.nn.Linear(32, 100, bias=False))
    module[2].weight = module[0].weight
    return module, torch.zeros(2, 5, dtype=torch.long)


@pytest.mark.parametrize(
    "make",
    [
        tied,
        lambda: (torch.nn.GRU(8, 16, batch_first=True), torch.randn(64, 5, 8)),
        lambda: (torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)), torch.randn(1, 3, 8, 8)),
    ],
    ids=["tied", "initial state", "folded norm"],
)
def test_params_are_the_modules_own_and_its_ops_add_up(make):
    module, inputs = make()
    result = analyze(module, inputs)
    assert result.params == sum(op.params for op in result.ops) == sum(each.numel() for each in module.parameters())


@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"])
def test_params_are_one_if_they_are_the_same_memory_and_none_while_lazy(runtime):
    if runtime == "onnxruntime":
        needs.release("torch", "2.9", "the exporter refuses a lazy module")
    module, flat = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(16)
    module[1].weight.data = module[0].weight.data
    module[0].bias.data, module[1].bias.data = flat.chunk(2)
    module[0].unused = nn.LazyLinear(8)
    result = analyze(module, torch.ones(3, 8), runtime=runtime)
    assert result.params == sum(op.params for op in result.rows) == 64 + 16


@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"])
def test_weights_stay_tied_in_a_saved_program(runtime, tmp_path):
    module, x = tied()
    torch.export.save(torch.export.export(module, (x,)), tmp_path / "tied.pt2")
    assert analyze(tmp_path / "tied.pt2", x, runtime=runtime).params == 3200


@pytest.mark.parametrize(("width", "verdict"), [(4, "pass"), (5, "fail")])
def test_a_baseline_with_the_params_of_the_export_is_compared_like_with_like(width, verdict):
    def counted(channels):
        module = torch.nn.Sequential(torch.nn.Conv2d(1, channels, 1), torch.nn.BatchNorm2d(channels))
        return analyze(module, torch.randn(1, 1, 8, 8))

    today = counted(4)
    earlier = dataclasses.replace(today, params=today.exported_params, exported_params=None)
    assert earlier.params < today.params
    assert {each.metric: each.verdict for each in compare(earlier, counted(width)).checks}["params"] == verdict


def test_an_export_that_cannot_run_is_refused():
    with pytest.raises(NnperfError, match="does not fit|could not export"):
        analyze(torch.nn.LSTM(8, 16, proj_size=4), torch.randn(5, 2, 8))


def test_a_failed_export_keeps_its_cause():
    class Fails(torch.nn.Module):
        def forward(self, x):
            raise ValueError("Something failed.\nSome advice.\nMore advice.\nThe real cause.")

    with pytest.raises(NnperfError, match="The real cause"):
        analyze(Fails(), torch.ones(2))
