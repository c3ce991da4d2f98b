"""Pretrained models as ONNX files, and inputs for them. Needs torch, onnxscript and transformers, and downloads."""

import warnings

import numpy as np
import onnx

CHECKPOINTS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "resnet": "microsoft/resnet-50",
    "dinov2": "facebook/dinov2-small",
    "whisper": "openai/whisper-tiny",
}
WHISPER_POSITIONS = 250  # Five seconds of audio. The full thirty take most of a second for each call.


def inputs(family, seed=0):
    random = np.random.default_rng(seed)
    if family == "minilm":
        ids = random.integers(1000, 30000, (1, 64))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    if family == "whisper":
        return {"input_features": random.standard_normal((1, 80, 2 * WHISPER_POSITIONS), np.float32)}
    side = {"resnet": 128, "dinov2": 112}[family]
    return {"pixel_values": random.standard_normal((1, 3, side, side), np.float32)}


def published_minilm(file):
    from huggingface_hub import hf_hub_download

    return onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"))


def pretrained(family, **config):
    """The torch module, and the name of its main output. `config` overrides entries of the model's configuration."""
    import torch
    import transformers

    if family == "resnet":
        kind = transformers.ResNetForImageClassification
        return kind.from_pretrained(CHECKPOINTS[family], ignore_mismatched_sizes=True, **config), "logits"
    module = transformers.AutoModel.from_pretrained(CHECKPOINTS[family], **{"attn_implementation": "eager"} | config)
    if family == "whisper":
        module = module.encoder
        module.embed_positions = torch.nn.Embedding.from_pretrained(module.embed_positions.weight[:WHISPER_POSITIONS])
        module.config.max_source_positions = WHISPER_POSITIONS
    return module, "last_hidden_state"


def export(family, path, *, dynamo=False, opset=17, **config):
    """Writes one file with fixed shapes, by torch's legacy exporter unless `dynamo` is set."""
    import torch

    torch.manual_seed(0)
    module, output = pretrained(family, **config)
    example = {name: torch.from_numpy(array) for name, array in inputs(family).items()}

    class MainOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = module

        def forward(self, *tensors):
            return self.model(**dict(zip(example, tensors, strict=True)))[output]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            MainOutput().eval(),
            tuple(example.values()),
            path,
            input_names=list(example),
            output_names=[output],
            opset_version=opset,
            dynamo=dynamo,
            external_data=False,
            verbose=False,
        )
