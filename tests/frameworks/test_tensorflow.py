import numpy as np
import pytest

from pytest_nnperf import NnperfError, analyze, profile
from tests import needs

needs.packages("tensorflow", "tf2onnx")
import keras  # noqa: E402
import tensorflow as tf  # noqa: E402

pytestmark = pytest.mark.slow
MACS = 2 * (6 * 6 * 27 * 4 + 4 * 5)


def small():
    layers = keras.layers
    steps = [
        layers.Conv2D(4, 3, activation="relu", name="stem"),
        layers.GlobalAveragePooling2D(),
        layers.Dense(5, name="head"),
    ]
    return keras.Sequential([keras.Input((8, 8, 3)), *steps])


@pytest.fixture
def frozen(tmp_path):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, None, None, 3], "image")
        with tf.name_scope("net/stem"):
            x = tf.nn.conv2d(x, np.ones((3, 3, 3, 4), "f4"), 1, "VALID")
        tf.matmul(tf.reduce_mean(x, [1, 2], name="pooled"), np.ones((4, 5), "f4"), name="logits")
    (tmp_path / "frozen.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return tmp_path / "frozen.pb"


def test_keras_mobilenet_v2_has_tfprofs_convolution_and_matmul_total():
    result = analyze(keras.applications.MobileNetV2(weights=None))
    assert (result.flops, result.uncounted) == (601_548_544, ())


def test_a_keras_model_its_file_and_its_saved_model_keep_their_scopes(tmp_path):
    model = small()
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "saved", verbose=False)
    for source in (model, tmp_path / "model.keras", tmp_path / "saved"):
        result = analyze(source, dims={"batch": 2})
        assert result.macs == MACS
        assert any(op.macs and "stem" in op.scope for op in result.ops)


def test_a_keras_models_input_names_do_not_depend_on_what_was_built_before():
    assert analyze(small()).inputs == analyze(small()).inputs


def test_keras_models_with_several_inputs_or_none_declared():
    inputs = {"b": keras.Input((3,), name="b"), "a": keras.Input((5,), name="a")}
    joined = keras.Model(inputs, keras.layers.Dense(2)(inputs["a"]) + keras.layers.Dense(2)(inputs["b"]))
    assert analyze(joined, {"a": (4, 5)}).macs == 4 * 2 * 8

    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(2)

        def call(self, x):
            return self.dense(x)

    assert analyze(Subclassed(), np.ones((4, 5), "f4")).macs == 40


def test_a_frozen_graph_with_names_and_shapes(frozen):
    result = profile(frozen, {"image:0": (2, 8, 8, 3)}, outputs=["logits:0"], device="cpu", runs=2)
    assert result.macs == MACS and any(op.scope == "net/stem" for op in result.ops)
    assert analyze(frozen, {"image": (2, 8, 8, 3)}, outputs=["pooled"]).macs == MACS - 40
    with pytest.raises(NnperfError, match="no node 'logit:0'. Did you mean 'logits'"):
        analyze(frozen, outputs=["logit"])


def test_inspect_finds_a_frozen_graphs_inputs_and_outputs(frozen, cli):
    code, out, _ = cli("inspect", frozen)
    assert code == 0 and "image:0" in out and "logits:0" in out


def test_what_the_converter_leaves_is_named():
    with pytest.raises(NnperfError, match=r"unconverted.*Lgamma \(at \S*odd/Lgamma\)"):
        analyze(keras.Sequential([keras.Input((3,)), keras.layers.Lambda(tf.math.lgamma, name="odd")]))


def test_the_cudnn_op_that_some_keras_releases_write_for_an_lstm_gets_its_own_advice():
    with tf.Graph().as_default() as graph:
        x, state = tf.compat.v1.placeholder(tf.float32, [5, 1, 3], "x"), tf.zeros([1, 1, 4])
        tf.raw_ops.CudnnRNNV3(input=x, input_h=state, input_c=state, params=tf.zeros([144]), sequence_lengths=[5])
    with pytest.raises(NnperfError, match=r"unconverted.*CudnnRNNV3.*use_cudnn=False"):
        analyze(graph)


@pytest.mark.parametrize(("layer", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_recurrent_layers(layer, gates):
    result = analyze(keras.Sequential([keras.Input((5, 3)), getattr(keras.layers, layer)(4, use_cudnn=False)]))
    assert (result.macs, result.uncounted) == (5 * gates * 4 * (3 + 4), ())


def test_attention_and_gelu_convert_and_every_product_keeps_its_layers_scope():
    x = keras.Input((5, 8))
    mixed = keras.layers.MultiHeadAttention(2, 4, name="attention")(x, x)
    result = profile(keras.Model(x, keras.layers.Dense(3, "gelu")(mixed)), device="cpu", runs=2)
    assert (result.macs, result.uncounted) == (4 * 5 * 64 + 2 * 25 * 8 + 5 * 8 * 3, ())
    assert sum(op.macs for op in result.ops if "attention" in op.scope) == 4 * 5 * 64 + 2 * 25 * 8


def test_a_fresh_model_counts_all_its_weights_and_is_left_as_it_was(tmp_path):
    layers = [layer for _ in range(2) for layer in (keras.layers.Dense(16), keras.layers.LayerNormalization())]
    model = keras.Sequential([keras.Input((32,)), *layers])
    before = model.get_weights()
    model.export(tmp_path / "saved", verbose=False)
    assert analyze(model).params == analyze(tmp_path / "saved").params == model.count_params()
    assert all(map(np.array_equal, before, model.get_weights()))


def test_a_bare_layer_and_a_function():
    assert analyze(keras.layers.Dense(3), (2, 5)).params == 18
    function = tf.function(lambda x: x @ x)
    assert analyze(function.get_concrete_function(tf.TensorSpec([3, 3]))).macs == 27
    with pytest.raises(NnperfError, match="get_concrete_function"):
        analyze(function)


@pytest.mark.parametrize("as_text", [False, True])
def test_a_saved_model_with_reference_variables_counts(tmp_path, as_text):
    v1 = tf.compat.v1
    with v1.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder("float32", [None, 16], "x")
        y = v1.matmul(x, v1.get_variable("w", [16, 8], use_resource=False))
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(tmp_path / "saved"))
        signature = v1.saved_model.predict_signature_def({"x": x}, {"y": y})
        builder.add_meta_graph_and_variables(session, ["serve"], {"serving_default": signature})
        builder.save(as_text)
    assert analyze(tmp_path / "saved").macs == 128


def test_a_saved_model_that_tensorflow_cannot_load_is_said_to_be_that(tmp_path):
    (tmp_path / "saved_model.pb").write_bytes(b"")
    with pytest.raises(NnperfError, match="TensorFlow .* could not load.*\n.*another TensorFlow"):
        analyze(tmp_path)


def test_a_placeholder_with_no_shape_is_named():
    with tf.Graph().as_default() as frozen:
        features = tf.compat.v1.placeholder("float32", None, "feats")
        tf.nn.conv1d(tf.expand_dims(features, 0), tf.ones((3, 40, 8)), 1, "VALID")
    with pytest.raises(NnperfError, match="'feats' has no shape"):
        analyze(frozen.as_graph_def())
    assert analyze(frozen.as_graph_def(), {"feats": (9, 40)}).macs == 7 * 3 * 40 * 8
