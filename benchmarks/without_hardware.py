"""Counts a training step of a Llama with 8B parameters on fake tensors, beside closed forms.

python -m benchmarks.without_hardware [fake|meta]
"""

import resource
import sys
import time

import torch
import transformers
from torch._subclasses import FakeTensorMode

from pytest_nnperf import analyze

WORDS, HIDDEN, WIDE, LAYERS, HEADS, KV_HEADS, TOKENS = 128_256, 4096, 14_336, 32, 32, 8, 8192


def main():
    sizes = {"vocab_size": WORDS, "hidden_size": HIDDEN, "intermediate_size": WIDE, "num_hidden_layers": LAYERS}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=HEADS, num_key_value_heads=KV_HEADS)
    began = time.perf_counter()
    with torch.device("meta") if sys.argv[1:] == ["meta"] else FakeTensorMode():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.ones(1, TOKENS, dtype=torch.long)
    optimiser = torch.optim.AdamW(model.parameters())

    def step(tokens):
        model(tokens, labels=tokens).loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    result = analyze(step, tokens)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"Built and counted in {time.perf_counter() - began:.1f} s, with a peak of {peak:.2f} GiB.")
    matrices = LAYERS * HIDDEN * (2 * HIDDEN + 2 * HIDDEN * KV_HEADS // HEADS + 3 * WIDE) + HIDDEN * WORDS
    params = matrices + HIDDEN * WORDS + (2 * LAYERS + 1) * HIDDEN
    macs = 3 * (TOKENS * matrices + LAYERS * 2 * TOKENS**2 * HIDDEN)  # The backward costs twice the forward.
    closed = {"flops": 2 * macs, "params": params, "state_bytes": 4 * params, "gradient_bytes": 2 * params}
    for name, value in closed.items():
        print(f"{name}: {getattr(result, name):,}, closed form {value:,}")
    print(f"Memory in all: {result.memory_bytes / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
