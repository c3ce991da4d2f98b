"""Real models for the benchmarks. Needs torch, transformers and huggingface_hub, and downloads MiniLM and SmolLM2.

The decode step also needs onnxruntime-genai and onnx-ir.
"""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import onnx

MINILM_DIMS = {"batch_size": 2, "sequence_length": 64}
PAST_TOKENS = 128


def minilm():
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def exported(name, folder):
    """ResNet-50 through torch's current exporter, and MobileNetV2 through its legacy one."""
    path = folder / f"{name}.onnx"
    if not path.exists():
        import torch
        import transformers

        kind = {"resnet50": "ResNet", "mobilenetv2": "MobileNetV2"}[name]
        config = getattr(transformers, f"{kind}Config")(num_labels=1000, return_dict=name == "resnet50")
        module = getattr(transformers, f"{kind}ForImageClassification")(config).eval()
        for layer in module.modules():  # MobileNetV2's own initialisation underflows to zero.
            if isinstance(layer, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(layer.weight)
        options = (
            {"dynamo": True, "external_data": False} if name == "resnet50" else {"dynamo": False, "opset_version": 17}
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(module, (torch.randn(1, 3, 224, 224),), path, input_names=["x"], verbose=False, **options)
    return path


def smollm2(folder):
    """SmolLM2-135M-Instruct in int4, as a folder for onnxruntime-genai."""
    built = Path(folder, "smollm2").resolve()
    if (built / "genai_config.json").exists():
        return built
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.txt", "model.safetensors"]
    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files, ignore_patterns="*/*")
    built.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", source, "-o", built, "-p", "int4"]
    command += ["-e", "cpu", "--extra_options", "prune_lm_head=true", "accuracy_level=4", "block_size=32"]
    done = subprocess.run(command, cwd=built, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return built


def smollm2_decode_step(folder):
    """With every shape fixed for one new token after a past of 128. Its weights are in a file beside it."""
    built = smollm2(folder)
    path = built / "decode_step.onnx"
    if path.exists():
        return path
    decoder = json.loads((built / "genai_config.json").read_text())["model"]["decoder"]
    sizes = {
        "batch_size": 1,
        "sequence_length": 1,
        "past_sequence_length": PAST_TOKENS,
        "total_sequence_length": PAST_TOKENS + 1,
        "kv_cache_dim": decoder["head_size"],
    }
    model = onnx.load(built / "model.onnx", load_external_data=False)
    onnx.save(with_fixed_dims(model, sizes), path)
    return path


def with_fixed_dims(model, sizes):
    """Replaces named axes by their sizes, in place. Every axis of every input must end up fixed."""
    graph = model.graph
    for value in [*graph.input, *graph.output, *graph.value_info]:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in sizes:
                dim.dim_value = sizes[dim.dim_param]
    unbound = {dim.dim_param for value in graph.input for dim in value.type.tensor_type.shape.dim if not dim.dim_value}
    assert not unbound, f"No size for {unbound}"
    return model
