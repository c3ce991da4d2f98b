"""Real models for the benchmarks. Needs torch, transformers and huggingface_hub, and downloads MiniLM."""

import warnings
from pathlib import Path

MINILM_DIMS = {"batch_size": 2, "sequence_length": 64}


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
