"""Ordinary edits of GPU code, each with the verdict that it deserves. The verdicts are reasoned, and not measured."""

from typing import NamedTuple

LAYERS = """
import torch
from torch import nn
class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, width // 64, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
    def forward(self, x):
        x = x + self.attention(x, x, x, need_weights=False)[0]
        return x + self.mlp(x)
def stack(width, depth, dtype=torch.bfloat16):
    return nn.Sequential(*(Layer(width) for _ in range(depth))).to("cuda", dtype)
def tokens(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)
"""


def gated(model, inputs, before=""):
    return f"{LAYERS}{before}\ndef gate(nnperf): nnperf({model}, {inputs}, runtime='torch')\n"


LARGE, SMALL = gated("stack(1024, 4)", "tokens(16, 1024, 1024)"), gated("stack(256, 8)", "tokens(1, 32, 256)")
TF32 = gated(
    "stack(1024, 2, torch.float32)",
    "tokens(8, 512, 1024, dtype=torch.float32)",
    "torch.set_float32_matmul_precision('high')",
)
COMPILED = gated("torch.compile(stack(256, 2), mode='reduce-overhead')", "tokens(1, 32, 256)")
VOCABULARY = gated("nn.Sequential(nn.Linear(1024, 50304, bias=False)).to('cuda', torch.bfloat16)", "tokens(8192, 1024)")
TRAINING = f"""{LAYERS}
def gate(nnperf):
    model, x = stack(512, 4, torch.float32), tokens(4, 256, 512, dtype=torch.float32)
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    nnperf(lambda: (model(x).mean().backward(), optimiser.step()), setup=optimiser.zero_grad)
"""
CAPTURED = f"""{LAYERS}
@torch.no_grad()
def gate(nnperf):
    model, x, graph = stack(1024, 4).eval(), tokens(4, 512, 1024), torch.cuda.CUDAGraph()
    model(x)
    with torch.cuda.graph(graph):
        model(x)
    nnperf(graph.replay)
"""
CACHE = f"""{LAYERS}
def gate(nnperf):
    model = stack(1024, 2)
    model.register_buffer("cache", torch.zeros(2**20, dtype=torch.int32, device="cuda"))
    nnperf(model, tokens(8, 512, 1024), runtime="torch")
"""
TRITON = """
import torch, triton, triton.language as tl
@triton.jit
def double(source, target, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, 2 * tl.load(source + at))
def gate(nnperf):
    x, y, block = torch.ones(2**26, device="cuda"), torch.empty(2**26, device="cuda"), 1024
    nnperf(lambda: double[(len(x) // block,)](x, y, BLOCK=block) and None)
"""
JAX = """
import os
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
import jax
@jax.jit
def power(x):
    for _ in range(4):
        x = jax.numpy.tanh(x @ x)
    return x
def gate(nnperf): nnperf(power, jax.numpy.eye(4096, dtype="bfloat16"))
"""
CUPY = """
import cupy
def gate(nnperf):
    x = cupy.ones(2**28, "f4")
    nnperf(lambda: cupy.sqrt(x[: 2**24]))
"""
GENERATION = """
import torch, transformers
def gate(nnperf):
    sizes = dict(hidden_size=512, intermediate_size=1024, num_hidden_layers=4, num_attention_heads=8, vocab_size=8000)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).to("cuda", torch.bfloat16)
    nnperf.generate(model, prompt_tokens=128, new_tokens=8)
"""


class Case(NamedTuple):
    source: str
    old: str = "import torch"
    new: str = "UNUSED = 1\nimport torch"
    """The default edit is harmless, and is replayed, which a comment would not be."""
    cause: str | None = None
    """What the failure must say. None if it must pass."""


CASES = {
    "harmless-large": Case(LARGE),
    "harmless-launch-bound": Case(SMALL),
    "harmless-training": Case(TRAINING),
    "harmless-generation": Case(GENERATION),
    "unaligned-vocabulary": Case(VOCABULARY, "50304", "50257", "50257"),
    "tf32-off": Case(TF32, "'high'", "'highest'", "kernel"),
    "host-sync": Case(SMALL, "        return x +", "        assert x.isfinite().all()\n        return x +", "model.py"),
    "unfused-optimiser": Case(TRAINING, "fused=True", "foreach=False", "optimiser"),
    "graphs-off": Case(COMPILED, ", mode='reduce-overhead'", "", "latency"),
    "triton-block": Case(TRITON, ", 1024\n", ", 32\n", "double"),
    "captured-graph": Case(CAPTURED, "stack(1024, 4)", "stack(1024, 8)", "latency"),
    "jax-deeper": Case(JAX, "range(4)", "range(8)", "dot_general"),
    "cupy-larger": Case(CUPY, "2**24", "2**28", "latency"),
    "device-memory": Case(CACHE, "2**20", "2**31", "cache"),
}
