"""Every model file that the pull requests use, and how it is built. A name starts with its model's family."""

import sys
from functools import partial

import numpy as np
import onnx

from benchmarks import edits, exports

PUBLISHED = {"minilm.published": "model", "minilm.published_int8": "model_quantized"}
EXPORTED = {
    "minilm.eager": {},
    "minilm.sdpa": {"attn_implementation": "sdpa"},
    "minilm.dynamo": {"dynamo": True, "opset": 18},
    "minilm.opset14": {"opset": 14},
    "minilm.relu": {"hidden_act": "relu"},
    "resnet.base": {},
    "resnet.dynamo": {"dynamo": True, "opset": 18},
    "resnet.silu": {"hidden_act": "silu"},
    "resnet.classes10": {"num_labels": 10},
    "resnet.classes5000": {"num_labels": 5000},
    "dinov2.eager": {},
    "dinov2.sdpa": {"attn_implementation": "sdpa"},
    "dinov2.dynamo": {"dynamo": True, "opset": 18},
    "whisper.base": {},
    "whisper.opset20": {"opset": 20},
}
EDITED = {
    "minilm.retrained": ("minilm.published", edits.retrained),
    "minilm.nan": ("minilm.published", edits.diverged),
    "minilm.optimised": ("minilm.published", edits.transformer_optimised),
    "minilm.fp16": ("minilm.published", edits.half_precision),
    "minilm.table": ("minilm.published", edits.with_expanded_table),
    "minilm.rare": ("minilm.published", edits.with_rare_refinement),
    "minilm.tagger": ("minilm.published", partial(edits.with_heads, widths={"tags": 128}, keep_output=True)),
    # The main head grows by exactly the width of the auxiliary one, so dropping that hides it from every count.
    "minilm.heads": ("minilm.published", partial(edits.with_heads, widths={"main": 512, "auxiliary": 1536})),
    "minilm.wide_head": ("minilm.published", partial(edits.with_heads, widths={"main": 2048, "auxiliary": 1536})),
    "resnet.retrained": ("resnet.base", edits.retrained),
    "resnet.qdq": ("resnet.base", partial(edits.static_qdq, samples=[exports.inputs("resnet", n) for n in range(4)])),
    "resnet.cancelling": ("resnet.base", edits.with_cancelling_transposes),
    "resnet.transposed": ("resnet.base", edits.with_transposed_convolutions),
    "whisper.int8": ("whisper.base", edits.dynamic_int8),
}


def family(name):
    return name.partition(".")[0]


def model_file(folder, name):
    """The path of a variant, which is built unless it is there."""
    path = folder / f"{name}.onnx"
    if path.exists():
        return path
    print(f"Building {name}", file=sys.stderr, flush=True)
    unfinished = folder / f"{name}.unfinished.onnx"
    if name in PUBLISHED:
        onnx.save(exports.published_minilm(PUBLISHED[name]), unfinished)
    elif name in EXPORTED:
        exports.export(family(name), unfinished, **EXPORTED[name])
    else:
        source, edit = EDITED[name]
        onnx.save(edit(onnx.load(model_file(folder, source))), unfinished)
    return unfinished.rename(path)


def inputs_file(folder, name):
    """The path of the inputs that every variant of this one's family is given."""
    path = folder / f"{family(name)}.npz"
    if not path.exists():
        np.savez(path, **exports.inputs(family(name)))
    return path
