import pytest

from pytest_nnperf import analyze, generate
from tests import decoders, needs
from tests.decoders import cache_bytes, step_macs

needs.packages("torch", "transformers")


def without_rotary_angles(result):
    """Llama makes them by a product, where a graph has a table."""
    return sum(op.macs for op in result.ops if "rotary" not in op.scope)


def test_it_counts_as_its_graph_does():
    result = generate(decoders.llama(), prompt_tokens=9, new_tokens=5, runs=4)
    assert [without_rotary_angles(each) for each in (result.prefill, result.decode, result)] == [
        step_macs(9, 9),
        step_macs(1, 13),
        generate(decoders.fused(), prompt_tokens=9, new_tokens=5, timing=False).macs,
    ]
    assert result.kv_cache_bytes == cache_bytes(13)
    assert result.tokens_per_s == pytest.approx(1 / result.per_token_s)


def test_an_encoder_decoder_keeps_both_caches():
    import transformers

    config = transformers.T5Config(vocab_size=96, d_model=32, d_kv=16, d_ff=64, num_layers=2, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config).eval()
    result = generate(model, prompt_tokens=9, new_tokens=5, timing=False)
    assert result.kv_cache_bytes == cache_bytes(9 + 5)
    assert any("encoder" in op.scope for op in result.prefill.ops)
    assert not any("encoder" in op.scope for op in result.decode.ops)


def test_a_stock_causal_model_exports():
    import torch

    result = analyze(decoders.llama(), torch.ones(1, 9, dtype=torch.long))
    assert without_rotary_angles(result) == step_macs(9, 9, logits=9)


GENERATOR = """
import torch, types
class Outputs(dict):
    logits = property(lambda self: self["logits"])
class Tiny(torch.nn.Module):
    main_input_name, device, can_generate = "input_ids", "cpu", lambda self: True
    config = types.SimpleNamespace(is_encoder_decoder=False)
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(100, 8), torch.nn.Linear(8, 100)
    def forward(self, input_ids, attention_mask, past_key_values, use_cache):
        x = self.embed(input_ids)
        if past_key_values is not None:
            sum(range({work}))
            x = torch.cat([past_key_values, x], 1)
        return Outputs(logits=self.head(x[:, -1:]), past_key_values=x)
def test_model(nnperf):
    nnperf.generate(Tiny(), prompt_tokens=9, new_tokens=3)
"""


def test_the_gate_reruns_the_old_code_of_each_phase(project, repo):
    project.configure("tolerance = { latency = '100%', mean_latency = 'off', peak_rss_bytes = 'off' }")
    project.test(GENERATOR.format(work=1))
    repo.record(apart=True)
    project.test(GENERATOR.format(work=200_000))
    result = project.check(apart=True)
    assert (result.verdicts["per_token"], result.verdicts["flops"]) == ("fail", "pass")
    assert result.verdicts["first_token"] != "fail"
