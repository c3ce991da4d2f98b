import numpy as np
import pytest

from pytest_nnperf import NnperfError, analyze, generate
from tests import decoders, needs
from tests.decoders import cache_bytes, step_macs
from tests.repos import TWO_ROUNDS

needs.packages("torch", "transformers")

pytestmark = pytest.mark.slow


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


def test_a_stock_causal_model_exports(exporter):
    import torch

    result = analyze(decoders.llama(), torch.ones(1, 9, dtype=torch.long))
    assert without_rotary_angles(result) == step_macs(9, 9, logits=9)


def test_a_mixture_of_experts_exports_with_the_macs_that_it_has_in_torch(exporter):
    import torch
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=50, num_hidden_layers=1, num_local_experts=4, **sizes)
    model, tokens = transformers.MixtralForCausalLM(config), torch.ones(1, 8, dtype=torch.long)
    kernel = config._experts_implementation
    assert analyze(model, tokens).macs == analyze(model, tokens, runtime="torch").macs
    assert config._experts_implementation == kernel


def test_a_compiled_model_counts_as_it_does_uncompiled():
    import torch

    models = decoders.llama(), torch.compile(decoders.llama(), backend="eager")
    plain, compiled = (generate(each, prompt_tokens=4, new_tokens=1, timing=False).macs for each in models)
    assert plain == compiled


def test_too_many_tokens_name_the_limit():
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_positions=8, n_embd=16, n_layer=1, n_head=2))
    with pytest.raises(NnperfError, match="8 positions, and prompt_tokens and new_tokens need 9"):
        generate(model, prompt_tokens=6, new_tokens=4, timing=False)


@pytest.mark.parametrize("model", [decoders.llama, decoders.fused])
def test_token_ids_as_inputs_point_to_prompt_tokens(model):
    with pytest.raises(NnperfError, match="set its length with prompt_tokens"):
        generate(model(), inputs=np.ones((1, 4), "i8"), timing=False)


def test_the_names_of_other_libraries_lead_to_ours():
    with pytest.raises(NnperfError, match="pass new_tokens to"):
        generate(decoders.fused(), max_new_tokens=4)


def test_beams_that_are_not_measured_get_a_note():
    model = decoders.llama()
    model.generation_config.num_beams = 4
    assert "asks for 4 beams" in " ".join(generate(model, prompt_tokens=4, new_tokens=1, timing=False).notes)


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
    project.configure(TWO_ROUNDS + "\ntolerance = { latency = '100%', mean_latency = 'off', peak_rss_bytes = 'off' }")
    project.test(GENERATOR.format(work=1))
    repo.record()
    project.test(GENERATOR.format(work=500_000))
    result = project.check()
    assert (result.verdicts["per_token"], result.verdicts["flops"]) == ("fail", "pass")
    assert result.verdicts["first_token"] != "fail"


def test_a_larger_cache_fails(project, repo):
    project.configure("runs = 2\ntolerance = { latency = 'off', peak_rss_bytes = 'off' }")
    project.test(GENERATOR.format(work=1))
    repo.record()
    project.test(GENERATOR.format(work=1).replace("[past_key_values, x]", "[past_key_values, x, x]"))
    assert project.check().verdicts["kv_cache_bytes"] == "fail"
