"""Whether `generate` counts what a model's own generate does, for every architecture of the installed transformers.

    python -m benchmarks.every_architecture [MODEL_TYPE ...]

It shrinks each causal and sequence-to-sequence architecture's default config. One whose tiny form transformers cannot
build or run is listed as such. The reference for FLOPs is torch's FlopCounterMode around the model's own generate, with
formulas for the products that it lacks. The reference for the cache is every tensor in what that generate returns.
"""

import contextlib
import io
import sys
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.auto import modeling_auto

from pytest_nnperf import NnperfError, generate

PROMPT, NEW, MAX_PARAMS = 12, 4, 150e6
SIZES = {
    "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input": 128,
    "hidden_size d_model n_embd emb_dim embedding_size embedding_dim word_embed_proj_dim attention_hidden_size": 64,
    "lru_width input_embedding_size output_embedding_size": 64,
    "intermediate_size ffn_dim d_ff dff n_inner d_inner ffn_hidden_size encoder_ffn_dim decoder_ffn_dim dim_ff": 96,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp": 32,
    "expert_ffn_hidden_size dense_intermediate_size": 32,
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads": 4,
    "num_key_value_heads num_kv_heads num_encoder_attention_heads num_decoder_attention_heads mamba_n_heads": 4,
    "head_dim d_kv d_head dim_head kv_channels global_head_dim v_head_dim kv_lora_rank q_lora_rank": 16,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size hidden_size_per_layer_input": 8,
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num": 4,
    "num_experts_per_tok moe_topk moe_k top_k_experts": 2,
    "n_group topk_group n_groups": 1,
    "mamba_d_head linear_head_dim": 32,
    "linear_num_heads": 2,
    "mamba_d_ssm": 128,
    "mamba_chunk_size chunk_size": 16,
}
DEPTHS = "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers"
SMALL = {name: size for names, size in SIZES.items() for name in names.split()}
KINDS = {
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
UNSET = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
HYBRID = ["mamba", "hybrid", "mamba", "hybrid"]
OWN = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8}, "ffn_config": {"hidden_size": 64}},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"intermediate_size": 96, "num_kv_shared_layers": 0},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"qk_head_dim": 16},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds": False},
    "xlstm": {"hidden_size": 512, "embedding_dim": 512, "num_blocks": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32, "layers_block_type": HYBRID},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "mamba_headdim": 16},
    "zaya": {"num_experts_per_tok": 1, "num_key_value_heads": 2},
}
"""What some architectures need beside the common sizes."""


def shrunk(settings, depth):
    """A config's settings with small sizes. With no `depth` it keeps its layers, whose kinds may follow a pattern."""
    found = {}
    for name, value in settings.items():
        if isinstance(value, dict) and "model_type" in value:
            value = shrunk(value, depth)
        elif isinstance(value, int) and not isinstance(value, bool):
            is_token = name.endswith(("token_id", "token_index")) and value >= 100
            value = 100 + value % 28 if is_token else depth if depth and name in DEPTHS.split() else value
            value = SMALL.get(name, value)
        elif value is None and name in UNSET:
            value = SMALL[name]
        elif isinstance(value, list) and name.endswith("token_id"):
            value = 2
        elif isinstance(value, list) and depth and len(value) == settings.get("num_hidden_layers"):
            value = value[:depth]
        found[name] = value
    return found | ({"head_dim": 8} if "qk_rope_head_dim" in found and "head_dim" in found else {})


def built(auto, kind, depth):
    default = transformers.AutoConfig.for_model(kind)
    settings = shrunk(default.to_dict(), depth) | OWN.get(kind, {})
    if auto == "AutoModelForCausalLM" and "is_decoder" in settings:
        settings["is_decoder"] = True
    config, maker = type(default).from_dict(settings), getattr(transformers, auto)
    with torch.device("meta"):
        if sum(each.numel() for each in maker.from_config(config).parameters()) > MAX_PARAMS:
            raise ValueError("it is still large")
    torch.manual_seed(0)
    model = maker.from_config(config).eval().requires_grad_(False)
    if model.config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:
        model.generation_config.decoder_start_token_id = 0
    return model


def attention(q, k, v, *rest, **named):
    return 2 * q[0] * q[1] * q[2] * k[2] * (q[3] + v[3])


FORMULAS = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention,
    torch.ops.aten._grouped_mm: lambda rows, experts, *rest, **named: 2 * rows[0] * rows[1] * experts[-1],
    torch.ops.aten.mv: lambda matrix, vector, **named: 2 * matrix[0] * matrix[1],
}


def state_bytes(value, seen):
    if id(value) in seen or isinstance(value, transformers.PretrainedConfig | type):
        return 0
    seen[id(value)] = value
    if isinstance(value, torch.Tensor):
        return value.nbytes if value.ndim > 1 and value.is_floating_point() else 0
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return sum(state_bytes(each, seen) for each in (*inner, *getattr(value, "__dict__", {}).values()))


def own(model, prompt):
    options = {"max_new_tokens": NEW, "min_new_tokens": NEW, "do_sample": False, "num_beams": 1}
    with FlopCounterMode(display=False, custom_mapping=FORMULAS) as counter:
        made = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options, return_dict_in_generate=True)
    return counter.get_total_flops(), state_bytes(made.past_key_values, {})


def outcome(case):
    prompt, name = torch.arange(3, 3 + PROMPT)[None], f"{case[1]} ({case[0].removeprefix('AutoModelFor')})"
    warnings.simplefilter("ignore"), transformers.logging.set_verbosity(50), torch.set_num_threads(1)
    for depth in (4, None):
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                expected = own(model := built(*case, depth), prompt)
            break
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
    else:
        return "not built", name, failure
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            result = generate(model, inputs={"input_ids": prompt}, new_tokens=NEW, timing=False)
    except NnperfError as error:
        return "refused", name, str(error)
    found = result.flops, result.kv_cache_bytes
    return "equal" if found == expected else "different", name, f"{found} for {expected} {result.uncounted or ''}"


def main():
    cases = [(auto, kind) for auto, kinds in KINDS.items() for kind in kinds if kind in (sys.argv[1:] or kinds)]
    found = defaultdict(list)
    with ProcessPoolExecutor(2) as pool:
        for verdict, name, detail in pool.map(outcome, cases):
            found[verdict].append(name)
            if verdict != "equal":
                print(f"{verdict}: {name}: {' '.join(detail.split())[:200]}", flush=True)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{len(x)} {name}" for name, x in found.items()))


if __name__ == "__main__":
    main()
