"""Whether real architectures have the same MACs in eager torch and exported.

    python -m benchmarks.architectures [NAME ...]

The models are transformers' own classes at their published widths, with random weights, and two blocks of each kind.
Where the counts differ, it lists the ops that differ. Nothing is timed or downloaded.
"""

import sys
import warnings
from collections import Counter
from itertools import pairwise

import torch
import transformers
from torch import nn

from pytest_nnperf import NnperfError, analyze


class TensorOutputs(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        return [each for each in self.model(**inputs).values() if isinstance(each, torch.Tensor)]


class UNet(nn.Module):
    def __init__(self, widths=(3, 64, 128, 256)):
        super().__init__()

        def block(given, made):
            return nn.Sequential(nn.Conv2d(given, made, 3, padding=1), nn.GroupNorm(8, made), nn.SiLU())

        self.down = nn.ModuleList(block(*pair) for pair in pairwise(widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2:0:-1])
        self.merge = nn.ModuleList(block(2 * width, width) for width in widths[-2:0:-1])

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return x


def of(name, **options):
    config = getattr(transformers, f"{name.partition('For')[0].partition('LMHead')[0].removesuffix('Model')}Config")
    return TensorOutputs(getattr(transformers, name)(config(**options)))


def tokens(count=32):
    return torch.ones(2, count, dtype=torch.long)


def image(size=224):
    return {"pixel_values": torch.ones(1, 3, size, size)}


TWO, BOTH = {"num_hidden_layers": 2}, {"encoder_layers": 2, "decoder_layers": 2, "use_cache": False}
LLAMA = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
DETR = {"backbone_config": transformers.ResNetConfig(depths=[1] * 4, out_features=["stage4"])}
MODELS = {
    "ResNet": lambda: (of("ResNetForImageClassification", depths=[2] * 4), image()),
    "MobileNetV2": lambda: (of("MobileNetV2Model"), image()),
    "ViT": lambda: (of("ViTForImageClassification", **TWO), image()),
    "BERT": lambda: (of("BertForSequenceClassification", **TWO), {"input_ids": tokens(), "attention_mask": tokens()}),
    "GPT-2": lambda: (of("GPT2LMHeadModel", n_layer=2, use_cache=False), {"input_ids": tokens()}),
    "Llama": lambda: (of("LlamaForCausalLM", **TWO, **LLAMA, use_cache=False), {"input_ids": tokens()}),
    "T5": lambda: (
        of("T5Model", num_layers=2, use_cache=False),
        {"input_ids": tokens(), "decoder_input_ids": tokens(8)},
    ),
    "Whisper": lambda: (
        of("WhisperModel", **BOTH),
        {"input_features": torch.ones(2, 80, 3000), "decoder_input_ids": tokens(8)},
    ),
    "wav2vec2": lambda: (of("Wav2Vec2ForCTC", **TWO), {"input_values": torch.ones(1, 16000)}),
    "DETR": lambda: (of("DetrForObjectDetection", encoder_layers=2, decoder_layers=2, **DETR), image(320)),
    "LSTM": lambda: (nn.LSTM(128, 256, 2, bidirectional=True), torch.ones(20, 4, 128)),
    "U-Net": lambda: (UNet(), torch.ones(1, 3, 64, 64)),
    "BERT, int8": lambda: MODELS["BERT"](),
}


def by_scope(result):
    macs = Counter()
    for op in result.ops:
        macs[op.scope] += op.macs or 0
    return macs


def main():
    warnings.simplefilter("ignore")
    print("| Model | Eager MACs | Exported | Difference | Uncounted |\n" + "|---" * 5 + "|")
    for name in sys.argv[1:] or MODELS:
        module, inputs = MODELS[name]()
        # torch cannot export a quantised module, so it is held against the export of the one that it was made from.
        run = torch.ao.quantization.quantize_dynamic(module, {nn.Linear}) if "int8" in name else module
        eager = analyze(run, inputs, runtime="torch")
        try:
            exported = analyze(module, inputs)
        except NnperfError as error:
            print(f"| {name} | {eager.macs:,} | {str(error).splitlines()[0]} | | {' '.join(eager.uncounted)} |")
            continue
        cells = [f"{eager.macs:,}", f"{exported.macs:,}", f"{eager.macs - exported.macs:,}", " ".join(eager.uncounted)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        if eager.macs != exported.macs:
            ours, theirs = by_scope(eager), by_scope(exported)
            print("  only eager:", dict(ours - theirs), "only exported:", dict(theirs - ours), file=sys.stderr)


if __name__ == "__main__":
    main()
