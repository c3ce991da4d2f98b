import numpy as np
import onnx
import pytest

from pytest_nnperf import NnperfError, analyze, generate
from pytest_nnperf.report.subject_tables import bytes_read
from pytest_nnperf.subjects.onnx.runtime import session
from tests import decoders, models
from tests.decoders import HIDDEN, WORDS, cache_bytes, step_macs


def counted(model, **options):
    return generate(model, **{"prompt_tokens": 9, "new_tokens": 5, "timing": False} | options)


@pytest.fixture
def nothing_runs(monkeypatch, no_workers):
    monkeypatch.setattr(session, "open_runner", lambda **arguments: pytest.fail("a session was opened"))


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("layout", [decoders.optimum, decoders.fused])
def test_each_phase_and_the_whole_equal_the_closed_form(layout, batch, nothing_runs):
    result = counted(layout(), batch=batch)
    assert (result.prefill.macs, result.decode.macs) == (batch * step_macs(9, 9), batch * step_macs(1, 13))
    assert result.macs == batch * (step_macs(9, 9) + sum(step_macs(1, keys) for keys in range(10, 14)))
    assert (result.prefill.kv_cache_bytes, result.kv_cache_bytes) == (batch * cache_bytes(9), batch * cache_bytes(13))
    assert (result.params, result.uncounted) == (result.prefill.params, ())
    assert sum(op.macs for op in result.ops) == result.macs


def test_one_new_token_needs_no_decoding():
    result = counted(decoders.optimum(), new_tokens=1)
    assert (result.macs, result.decode, result.kv_cache_bytes) == (step_macs(9, 9), None, cache_bytes(9))


def test_a_long_context_is_counted_with_the_weights_absent(tmp_path, nothing_runs):
    onnx.save(decoders.fused(), tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "weights").unlink()
    result = counted(tmp_path, prompt_tokens=32_000, new_tokens=769)
    assert (result.decode.macs, result.kv_cache_bytes) == (step_macs(1, 32_768), cache_bytes(32_768))


def test_a_sliding_window_limits_the_keys_that_count():
    result = counted(decoders.fused(local_window_size=12), new_tokens=20)
    assert result.decode.macs == step_macs(1, 12)
    assert result.macs == step_macs(9, 9) + sum(step_macs(1, min(keys, 12)) for keys in range(10, 29))


@pytest.mark.parametrize("merged", [False, True])
def test_an_encoder_and_its_decoders_are_one_subject(tmp_path, merged, nothing_runs):
    result = counted(decoders.encoder_decoder(tmp_path / "t5", merged))
    square, head = HIDDEN * HIDDEN, HIDDEN * WORDS
    assert result.prefill.macs == 9 * square + (6 + 2 * 9) * square + 2 * (1 + 9) * HIDDEN + head
    assert result.decode.macs == 6 * square + 2 * (5 + 9) * HIDDEN + head
    assert result.kv_cache_bytes == 2 * (5 + 9) * HIDDEN * 4


def test_a_decoder_without_its_encoder_is_refused(tmp_path):
    with pytest.raises(NnperfError, match="needs its encoder. Pass their folder"):
        counted(decoders.encoder_decoder(tmp_path / "t5", True) / "decoder_model_merged.onnx")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (models.mlp, {}, "no decoder"),
        (decoders.optimum, {"new_tokens": 0}, "new_tokens is 0"),
        (decoders.optimum, {"prompt_tokens": "a poem"}, "whole number"),
        (decoders.optimum, {"inputs": {"input_ids": np.ones((1, 3), "i8")}}, "follows from prompt_tokens"),
        (decoders.optimum, {"dims": {"batsh_size": 2}}, "batch_size"),
        (decoders.optimum, {"genai_config": {"a": 1}}, "applies to a folder"),
        (lambda: sorted, {}, "no model that generates|nnperf itself"),
        (list, {}, "empty"),
    ],
)
def test_bad_input_is_refused_with_the_fix(model, options, message):
    with pytest.raises(NnperfError, match=message):
        counted(model(), **options)


@pytest.mark.parametrize("layout", [decoders.optimum, decoders.fused])
@pytest.mark.parametrize("given", [{"past_sequence_length": 2048}, {"total_sequence_length": 2049}])
def test_a_plain_step_derives_the_dims_that_follow(layout, given):
    assert analyze(layout(), dims={"batch_size": 1, "sequence_length": 1, **given}).macs == step_macs(1, 2049)


def test_dims_that_contradict_each_other_are_refused():
    dims = {"batch_size": 1, "sequence_length": 1, "past_sequence_length": 2048, "total_sequence_length": 64}
    with pytest.raises(NnperfError, match="contradict"):
        analyze(decoders.fused(), dims=dims)


def test_the_hint_for_missing_dims_leaves_out_what_follows():
    with pytest.raises(NnperfError) as caught:
        analyze(decoders.fused(), dims={"past_sequence_length": 2048})
    assert "total_sequence_length" not in str(caught.value).partition("dims=")[2]


def test_one_dims_serves_several_files(tmp_path):
    dims = {"batch_size": 1, "sequence_length": 1, "past_sequence_length": 4, "encoder_sequence_length": 9}
    folder = decoders.encoder_decoder(tmp_path / "t5", merged=False)
    assert all(analyze(path, dims=dims).macs for path in folder.glob("*.onnx"))


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda: decoders.fused(every_position=True), "logits for every position"),
        (decoders.optimum, "is copied at each step, by 4 ops (Concat)"),
    ],
)
def test_advice(model, words):
    assert words in counted(model(), prompt_tokens=64).view(width=400)


def test_no_advice_without_cause(tmp_path):
    assert "Advice" not in counted(decoders.genai_folder(tmp_path / "lm"), prompt_tokens=64).view()


def test_a_merged_decoder_reads_as_many_bytes_as_a_split_one(tmp_path):
    split, merged = (counted(decoders.encoder_decoder(tmp_path / str(each), each)).decode for each in (False, True))
    assert bytes_read(merged) == pytest.approx(bytes_read(split), rel=0.01)
    assert bytes_read(split) == pytest.approx(4 * HIDDEN * (6 * HIDDEN + WORDS) + split.kv_cache_bytes, rel=0.01)


def test_a_large_op_left_in_float_gets_advice():
    model = decoders.fused()
    for tensor in model.graph.initializer:
        if "/MatMul" in tensor.name and "layers.1/mlp/up" not in tensor.name:
            stored = f"{tensor.name}.int8"
            widen = models.node("DequantizeLinear", [stored, "scale"], [tensor.name])
            model.graph.node.insert(0, widen)
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.ones(tensor.dims, "i1"), stored))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0.01), "scale"))
    assert "layers.1/mlp/up/MatMul stayed in fp32" in counted(model).view(width=400)


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_head_size_that_is_left_open_is_worked_out(is_copied):
    model = decoders.fused()
    for past in (each for each in model.graph.input if each.name.startswith("past")):
        past.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
        if is_copied:
            (reader,) = (each for each in model.graph.node if past.name in each.input)
            reader.input[list(reader.input).index(past.name)] = f"{past.name}/copy"
            model.graph.node.insert(0, models.node("Abs", [past.name], [f"{past.name}/copy"]))
    assert counted(model).kv_cache_bytes == cache_bytes(13)
    with pytest.raises(NnperfError, match="kv_cache_dim=64 contradicts the weights"):
        counted(model, dims={"kv_cache_dim": 64})
    with pytest.raises(NnperfError, match="kv_cache_dim=64 contradicts the weights"):
        analyze(model, dims={"batch_size": 1, "sequence_length": 1, "past_sequence_length": 8, "kv_cache_dim": 64})


@pytest.mark.parametrize(("shares_buffer", "tokens"), [(True, 4096), (False, 13)])
def test_a_shared_buffer_counts_at_the_length_that_genai_reserves(tmp_path, shares_buffer, tokens):
    result = counted(decoders.genai_folder(tmp_path / "lm", shares_buffer))
    assert result.kv_cache_bytes == cache_bytes(tokens)
    assert bytes_read(result.decode) == bytes_read(counted(decoders.fused()).decode), "a step reads only what is filled"
