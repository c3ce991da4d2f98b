"""What the diff says of training steps, and how it names their ops."""

from pytest_nnperf import analyze, compare
from tests import needs

needs.packages("torch")
import torch  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

X = torch.ones(4, 16)


def test_checkpointing_is_one_edit_called_recompute():
    layers = [nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh()) for _ in range(2)]

    def plain():
        layers[1](layers[0](X)).sum().backward()

    def checkpointed():
        checkpoint(layers[1], checkpoint(layers[0], X, use_reentrant=False), use_reentrant=False).sum().backward()

    found = compare(plain, checkpointed, timing=False, setup=nn.ModuleList(layers).zero_grad)
    assert {each.edit for each in found.op_diff if each.delta("flops")} == {"recompute (activation checkpointing)"}
    assert "mostly from adding recompute" in " ".join(found.view().split())


def test_a_step_has_totals_for_forward_backward_and_the_optimiser():
    model = nn.Linear(16, 8)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    result = analyze(lambda: (model(X).sum().backward(), optimiser.step(), optimiser.zero_grad()))
    rows = result.view(format="csv").split("name,flops,elementwise_flops\n")[1].split("\n\n")[0].split()
    assert [row.split(",")[:2] for row in rows] == [["forward", "1024"], ["backward", "1024"], ["optimiser", "0"]]


def test_a_module_that_only_wraps_a_function_is_part_of_its_caller():
    class Func(nn.Module):
        def forward(self, x):
            return torch.cat([x, x])

    class Block(nn.Module):
        def forward(self, x):
            return Func()(x)

    assert [op.name for op in analyze(nn.Sequential(Block(), Block()), X, runtime="torch").ops] == ["0.cat", "1.cat"]
