"""One tiny language model in each layout that generates, and its counts in closed form."""

import json

import numpy as np
import onnx
from onnx import TensorProto

from tests.models import MICROSOFT, graph, info, make, node, rand

WORDS, HIDDEN, WIDE, HEADS, LAYERS = 96, 32, 64, 2, 2
HEAD = HIDDEN // HEADS
LAYER_WEIGHTS = 4 * HIDDEN * HIDDEN + 3 * HIDDEN * WIDE


def step_macs(new, keys, logits=1):
    return LAYERS * new * (LAYER_WEIGHTS + 2 * keys * HIDDEN) + logits * HIDDEN * WORDS


def cache_bytes(tokens):
    return LAYERS * 2 * tokens * HIDDEN * 4


class Builder:
    def __init__(self, seed=0, prefix=""):
        self.nodes, self.stored, self.inputs, self.outputs = [], {}, {}, []
        self.seed, self.prefix = seed, prefix

    def op(self, op_type, name, *inputs, out=None, **attributes):
        """An input that is no name is stored."""
        names = [each if isinstance(each, str) else f"{self.prefix}{name}.{at}" for at, each in enumerate(inputs)]
        self.stored |= {key: each for key, each in zip(names, inputs, strict=True) if not isinstance(each, str)}
        outputs = out or [f"{self.prefix}{name}:0"]
        self.nodes.append(node(op_type, names, outputs, self.prefix + name, **attributes))
        return outputs[0]

    def takes(self, name, shape, dtype="f4"):
        self.inputs[name] = info(name, shape, dtype)
        return name

    def gives(self, name, shape):
        self.outputs.append(info(name, shape))
        return name

    def linear(self, name, x, rows=HIDDEN, columns=HIDDEN, **options):
        weight = rand(rows, columns, seed=self.seed + sum(name.encode())) / rows**0.5
        return self.op("MatMul", f"{name}/MatMul", x, weight, **options)

    def embedded(self):
        tokens = self.takes("input_ids", ["batch_size", "sequence_length"], "i8")
        return self.op("Gather", "embed/Gather", rand(WORDS, HIDDEN, seed=self.seed), tokens)

    def heads(self, name, x, **options):
        split = self.op("Reshape", f"{name}/Reshape", self.linear(name, x), np.array([0, 0, HEADS, HEAD]))
        return self.op("Transpose", f"{name}/Transpose", split, perm=[0, 2, 1, 3], **options)

    def attend(self, name, x, keys, values):
        turned = self.op("Transpose", f"{name}/Transpose", keys, perm=[0, 1, 3, 2])
        scores = self.op("MatMul", f"{name}/scores", self.heads(f"{name}/q", x), turned)
        mixed = self.op("MatMul", f"{name}/mix", self.op("Softmax", f"{name}/Softmax", scores), values)
        mixed = self.op("Transpose", f"{name}/back", mixed, perm=[0, 2, 1, 3])
        return self.linear(f"{name}/o", self.op("Reshape", f"{name}/join", mixed, np.array([0, 0, HIDDEN])))

    def cached(self, name, x, key, has_past):
        present = [self.gives(f"present.{key}", ["batch_size", HEADS, "total", HEAD])]
        if not has_past:
            return self.heads(name, x, out=present)
        past = self.takes(f"past_key_values.{key}", ["batch_size", HEADS, "past_sequence_length", HEAD])
        return self.op("Concat", f"{name}/Concat", past, self.heads(name, x), axis=2, out=present)

    def mlp(self, name, x, wide=WIDE):
        gate, up = (self.linear(f"{name}/{each}", x, HIDDEN, wide) for each in ("gate", "up"))
        down = self.linear(f"{name}/down", self.op("Mul", f"{name}/Mul", gate, up), wide, HIDDEN)
        return self.op("Add", f"{name}/Add", x, down)

    def head(self, x, every_position=False):
        if not every_position:
            x = self.op("Slice", "head/Slice", x, np.array([-1]), np.array([2**62]), np.array([1]))
        self.linear("head", x, HIDDEN, WORDS, out=["logits"])
        self.outputs.insert(0, info("logits", ["batch_size", "sequence_length" if every_position else 1, WORDS]))

    def model(self):
        return make(self.nodes, self.inputs, self.stored, self.outputs)


def optimum(seed=0, wide=WIDE, every_position=False):
    """Attention from plain ops."""
    b = Builder(seed)
    x = b.embedded()
    b.takes("attention_mask", ["batch_size", "total_sequence_length"], "i8")
    b.takes("position_ids", ["batch_size", "sequence_length"], "i8")
    for layer in range(LAYERS):
        name = f"layers.{layer}"
        keys, values = (b.cached(f"{name}/attn/{each}", x, f"{layer}.{each}", True) for each in ("key", "value"))
        x = b.mlp(f"{name}/mlp", b.attend(f"{name}/attn", x, keys, values), wide)
    b.head(x, every_position)
    return b.model()


def fused(seed=0, wide=WIDE, every_position=False, **attention):
    """As onnxruntime-genai's builder makes it."""
    b = Builder(seed)
    x = b.embedded()
    mask = b.takes("attention_mask", ["batch_size", "total_sequence_length"], "i8")
    last = b.op("Sub", "mask/Sub", b.op("ReduceSum", "mask/ReduceSum", mask, np.array([1]), keepdims=0), np.array(1))
    total = b.op("Gather", "mask/Gather", b.op("Shape", "mask/Shape", mask), np.array(1))
    lengths = [b.op("Cast", f"mask/Cast{at}", each, to=TensorProto.INT32) for at, each in enumerate((last, total))]
    for layer in range(LAYERS):
        name, keys = f"layers.{layer}", [f"{layer}.key", f"{layer}.value"]
        qkv = [b.linear(f"{name}/attn/{each}", x) for each in "qkv"]
        past = [b.takes(f"past_key_values.{key}", ["batch_size", HEADS, "past_sequence_length", HEAD]) for key in keys]
        present = [b.gives(f"present.{key}", ["batch_size", HEADS, "total_sequence_length", HEAD]) for key in keys]
        mixed = b.op(
            "GroupQueryAttention", f"{name}/attn/GroupQueryAttention", *qkv, *past, *lengths,
            out=[f"{name}/mixed", *present], domain=MICROSOFT, num_heads=HEADS, kv_num_heads=HEADS, **attention,
        )  # fmt: skip
        x = b.mlp(f"{name}/mlp", b.linear(f"{name}/attn/o", mixed), wide)
    b.head(x, every_position)
    return b.model()


def genai_folder(folder, shares_buffer=True, **options):
    folder.mkdir(exist_ok=True)
    onnx.save(fused(**options), folder / "model.onnx")
    decoder = {
        "filename": "model.onnx",
        "session_options": {"provider_options": []},
        "head_size": HEAD,
        "hidden_size": HIDDEN,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS,
        "num_hidden_layers": LAYERS,
        "inputs": {"past_key_names": "past_key_values.%d.key", "past_value_names": "past_key_values.%d.value"},
        "outputs": {"present_key_names": "present.%d.key", "present_value_names": "present.%d.value"},
    }
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2, "vocab_size": WORDS, "context_length": 4096}
    search = {"past_present_share_buffer": shares_buffer, "max_length": 4096}
    config = {"model": {"type": "llama", "decoder": decoder, **tokens}, "search": search}
    (folder / "genai_config.json").write_text(json.dumps(config))
    return folder


def _encoder():
    b = Builder()
    b.takes("attention_mask", ["batch_size", "sequence_length"], "i8")
    b.linear("mix", b.embedded(), out=[b.gives("last_hidden_state", ["batch_size", "sequence_length", HIDDEN])])
    return b.model()


def _reading_decoder(has_past, prefix=""):
    b, crossed = Builder(prefix=prefix), ["batch_size", HEADS, "encoder_sequence_length", HEAD]
    x = b.embedded()
    b.takes("encoder_attention_mask", ["batch_size", "encoder_sequence_length"], "i8")
    own = [b.cached(f"self/{each}", x, f"0.decoder.{each}", has_past) for each in ("key", "value")]
    if has_past:
        read = [b.takes(f"past_key_values.0.encoder.{each}", crossed) for each in ("key", "value")]
    else:
        encoded = b.takes("encoder_hidden_states", ["batch_size", "encoder_sequence_length", HIDDEN])
        outputs = {each: b.gives(f"present.0.encoder.{each}", crossed) for each in ("key", "value")}
        read = [b.heads(f"cross/{each}", encoded, out=[name]) for each, name in outputs.items()]
    b.head(b.attend("cross", b.attend("self", x, *own), *read))
    return b


def _merged():
    """One graph that chooses between the two decoders. With a past, it gives back an empty cache of the encoder."""
    first, later = _reading_decoder(False, "first/"), _reading_decoder(True, "later/")
    for each in first.outputs[len(later.outputs) :]:
        later.op("Identity", each.name, np.zeros((0, HEADS, 1, HEAD), "f4"), out=[each.name])
    names = [each.name for each in first.outputs]

    def branch(b):
        for each in b.nodes:
            for tensors in (each.input, each.output):
                tensors[:] = [b.prefix + name if name in names else name for name in tensors]
        return graph(b.nodes, outputs=[info(b.prefix + name) for name in names], stored=b.stored)

    choice = node("If", ["use_cache_branch"], names, "choose", then_branch=branch(later), else_branch=branch(first))
    inputs = first.inputs | later.inputs | {"use_cache_branch": info("use_cache_branch", [1], "?")}
    return make([choice], inputs, outputs=first.outputs)


def encoder_decoder(folder, merged):
    folder.mkdir(exist_ok=True)
    onnx.save(_encoder(), folder / "encoder_model.onnx")
    if merged:
        onnx.save(_merged(), folder / "decoder_model_merged.onnx")
    else:
        onnx.save(_reading_decoder(False).model(), folder / "decoder_model.onnx")
        onnx.save(_reading_decoder(True).model(), folder / "decoder_with_past_model.onnx")
    return folder


def llama(wide=WIDE):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=HIDDEN,
        intermediate_size=wide,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
    )
    return transformers.LlamaForCausalLM(config).eval()
