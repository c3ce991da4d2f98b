"""Generation on SmolLM2-135M-Instruct in int4, run by onnxruntime-genai.

    python -m benchmarks.generation FOLDER [--only counts,speed,faults,harmless] [--trials 10]

counts     FLOPs and cache bytes, beside a closed form and the eager model
speed      tokens per second, beside onnxruntime-genai's own loop in a plain process, in turn
faults     five mistakes, each gated against the baseline of the right model
harmless   the same folder, and a copy whose weights were quantised again
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks import corpus, project
from pytest_nnperf import generate

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, LONG_PROMPT, NEW = 128, 1024, 32
OWN_LOOP = f"""
import sys, time, numpy, onnxruntime_genai as genai
config = genai.Config(sys.argv[1])
config.overlay('{{"model": {{"decoder": {{"session_options": {{"intra_op_num_threads": 1}}}}}}}}')
model = genai.Model(config)
options, steps = genai.GeneratorParams(model), []
options.set_search_options(min_length={PROMPT + NEW}, max_length={PROMPT + NEW}, do_sample=False)
for _ in range(3):
    generator = genai.Generator(model, options)
    generator.append_tokens(numpy.arange(3, 3 + {PROMPT}, dtype="i4"))
    generator.generate_next_token()
    started = time.perf_counter()
    while not generator.is_done():
        generator.generate_next_token()
    steps.append(time.perf_counter() - started)
print({NEW - 1} / sorted(steps)[1])
"""


def closed_form(new, keys):
    """The FLOPs of one step with the last position's logits, and the cache's bytes after it."""
    hidden, wide, layers, words, key_width = 576, 1536, 30, 49152, 192
    weights = 2 * hidden * (hidden + key_width) + 3 * hidden * wide
    return 2 * (layers * new * (weights + 2 * keys * hidden) + hidden * words), layers * 2 * keys * key_width * 4


def counts(base):
    import torch
    import transformers

    eager = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    print("| Subject | Prefill FLOPs | Last step's FLOPs | Cache bytes |\n|---|---|---|---|")
    print(
        "| closed form | {:,} | {:,} | {:,} |".format(closed_form(PROMPT, PROMPT)[0], *closed_form(1, PROMPT + NEW - 1))
    )
    for name, model in (("genai", base), ("eager", eager)):
        found = generate(model, prompt_tokens=PROMPT, new_tokens=NEW, timing=False)
        print(f"| {name} | {found.prefill.flops:,} | {found.decode.flops:,} | {found.kv_cache_bytes:,} |")


def speed(base):
    pairs = []
    for _ in range(11):
        ours = generate(base, prompt_tokens=PROMPT, new_tokens=NEW).tokens_per_s
        pairs.append((ours, float(subprocess.check_output([sys.executable, "-c", OWN_LOOP, base]))))
    ratio = statistics.median(ours / theirs for ours, theirs in pairs)
    print(f"Tokens per second, ours and its own: {np.round(pairs, 1).tolist()}. Median ratio: {ratio:.3f}.")


def float_arithmetic(model, config):
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0


def every_position(model, config):
    nodes = model.graph.node
    pruning = [node for node in nodes if node.name.startswith("/lm_head/prune/")]
    nodes[-1].input[0] = pruning[0].input[0]
    for node in pruning:
        nodes.remove(node)
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_param = "sequence_length"


def unshared_buffer(model, config):
    config["search"]["past_present_share_buffer"] = False


def copied_cache(model, config):
    """Each cache tensor is scaled before it is read, as a conversion of its type would do."""
    nodes = []
    model.graph.initializer.append(numpy_helper.from_array(np.float32(1.0001), "copy/scale"))
    for node in model.graph.node:
        for index in (3, 4) if node.op_type == "GroupQueryAttention" else ():
            name = f"{node.name.rpartition('/')[0]}/copy_{index}/Mul"
            nodes.append(helper.make_node("Mul", [node.input[index], "copy/scale"], [name], name))
            node.input[index] = name
        nodes.append(node)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)


def float_mlp(model, config):
    for node in model.graph.node:
        if node.op_type == "MatMulNBits" and "/layers.7/mlp/" in node.name:
            sizes = {each.name: each.i for each in node.attribute}
            weight = np.random.default_rng(0).standard_normal((sizes["K"], sizes["N"]), np.float32) / 32
            name = node.name.removesuffix("_Q4")
            for unused in [each for each in model.graph.initializer if each.name in node.input[1:]]:
                model.graph.initializer.remove(unused)
            model.graph.initializer.append(numpy_helper.from_array(weight, f"{name}.weight"))
            node.CopyFrom(helper.make_node("MatMul", [node.input[0], f"{name}.weight"], node.output, name))


def requantised(model, config):
    """Other packed values and scales, as weights that were trained further would give."""
    random = np.random.default_rng()
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.UINT8:
            values = np.frombuffer(tensor.raw_data, np.uint8)
            tensor.raw_data = (values ^ (random.integers(0, 20, values.size, np.uint8) == 0)).tobytes()
        elif tensor.name.endswith("_scales"):
            tensor.raw_data = (numpy_helper.to_array(tensor) * np.float32(random.uniform(0.99, 1.01))).tobytes()


FAULTS = {
    float_arithmetic: PROMPT,
    every_position: PROMPT,
    unshared_buffer: LONG_PROMPT,
    copied_cache: LONG_PROMPT,
    float_mlp: PROMPT,
}


def gate(base, folder, edit, prompt, flag):
    """Returns the test's entry in the report, and the seconds that pytest took."""
    model, config = onnx.load(base / "model.onnx"), json.loads((base / "genai_config.json").read_text())
    if edit:
        edit(model, config)
    checkout = folder / str(prompt)
    shutil.rmtree(checkout / "smollm2", ignore_errors=True)
    (checkout / "smollm2").mkdir(parents=True)
    onnx.save(model, checkout / "smollm2/model.onnx", save_as_external_data=True, location="model.onnx.data")
    (checkout / "smollm2/genai_config.json").write_text(json.dumps(config))
    (checkout / "pytest.ini").write_text("[pytest]\n")
    source = f"def test_chat(nnperf):\n    nnperf.generate('smollm2', prompt_tokens={prompt}, new_tokens={NEW})\n"
    (checkout / "test_chat.py").write_text(source)
    if flag == "--nnperf" and not (checkout / "baselines").exists():
        gate(base, folder, None, prompt, "--nnperf-update")
        return gate(base, folder, edit, prompt, flag)
    started = time.perf_counter()
    test, output = project.run(checkout, flag)
    print(output, file=sys.stderr)
    return test, time.perf_counter() - started


def faults(base, folder, names):
    print("| Fault | Prompt | Failed | First cause | Time |\n" + "|---" * 5 + "|")
    for edit, prompt in ((edit, prompt) for edit, prompt in FAULTS.items() if edit.__name__ in names):
        test, seconds = gate(base, folder, edit, prompt, "--nnperf")
        failed = [
            f"{each['metric']} in {each['part']} {each['ratio'] - 1:+.0%}"
            for each in test["checks"]
            if each["verdict"] == "fail" and each["ratio"]
        ]
        first = test["op_diff"][0]["name"] if test["op_diff"] else "none"
        print(f"| {edit.__name__} | {prompt} | {', '.join(failed)} | {first} | {seconds:.0f} s |", flush=True)


def harmless(base, folder, trials):
    for name, edit in (("unchanged", None), ("quantised again", requantised)):
        tests, seconds = zip(*(gate(base, folder, edit, PROMPT, "--nnperf") for _ in range(trials)), strict=True)
        print(
            f"{name}: {[project.describe(test) for test in tests]}, in {statistics.median(seconds):.0f} s", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="keeps the model")
    parser.add_argument("--only", default="counts,speed,faults,harmless")
    parser.add_argument("--faults", default=",".join(edit.__name__ for edit in FAULTS))
    parser.add_argument("--trials", type=int, default=10)
    arguments = parser.parse_args()
    base = corpus.smollm2(arguments.folder.resolve())
    with tempfile.TemporaryDirectory() as scratch:
        parts = {
            "counts": lambda: counts(base),
            "speed": lambda: speed(base),
            "faults": lambda: faults(base, Path(scratch), arguments.faults.split(",")),
            "harmless": lambda: harmless(base, Path(scratch), arguments.trials),
        }
        for name in arguments.only.split(","):
            parts[name]()


if __name__ == "__main__":
    main()
