"""Exports, tested as near to TF Serving as is possible without the server.

Each export starts a process to check it, so one model stands for several kinds where it can.
"""

import json
import os
import pathlib
import re
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from exports import Server, inputs_of, operations_of, saved
from google.protobuf import text_format
from helpers import batches, small_model, train
from keras import layers, ops
from scripts import ROOT, run
from tensorflow.compiler.tf2xla.python import xla
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from tf_generic_adam import GenericAdam, serving
from tf_generic_adam._compat.serving import NEEDS_XLA
from tf_generic_adam.serving import _arguments, _check, _requests
from tf_generic_adam.serving._signature import Signature

close = np.testing.assert_allclose
random = np.random.default_rng(0)


def signature_of(model, batch=None, input_signature=None):
    return Signature(model, _arguments.arguments_of(model, batch, input_signature))


def text_model():
    text = keras.Input((), dtype="string", name="text")
    price = keras.Input((2,), batch_size=4, dtype="float16", name="Unit price (€)")
    ids = layers.TextVectorization(vocabulary=["good", "bad"], output_sequence_length=3)(text)
    hidden = layers.Dropout(0.5)(layers.Flatten()(layers.Embedding(4, 2)(ids)))
    hidden = layers.Concatenate()([hidden, price])
    score = layers.Dense(1, name="Score", dtype="mixed_bfloat16")(hidden)
    return keras.Model([text, price], [score, layers.Dense(3, name="kind")(hidden)])


def test_names_strings_16_bits_and_warmup_in_a_bucket():
    model, texts = text_model(), ["good day", "bad", "so"]
    version = serving.export(model, "ram://models/shop/", [texts, np.ones((3, 2))])
    assert version == "ram://models/shop/1" and tf.io.gfile.listdir("ram://models/shop") == ["1"]
    assert inputs_of(version) == {"text": ("string", [-1]), "Unit price (€)": ("float32", [-1, 2])}

    (record,) = tf.data.TFRecordDataset(f"{version}/assets.extra/tf_serving_warmup_requests")
    request = PredictionLog.FromString(record.numpy()).predict_log.request
    assert request.model_spec.name == "shop"
    signature = saved(version).signature_def[request.model_spec.signature_name]
    assert {n: x.dtype for n, x in request.inputs.items()} == {
        n: x.dtype for n, x in signature.inputs.items()
    }

    served = Server(version)(**{name: tf.make_ndarray(x) for name, x in request.inputs.items()})
    score, kind = model([tf.constant(texts), tf.ones((3, 2))])
    assert served["Score"].dtype == "float32"
    close(served["Score"], tf.cast(score, "float32"), atol=2e-2)
    close(served["kind"], kind, atol=1e-6)
    loaded = tf.saved_model.load(version).signatures["serving_default"]
    by_name = {"text": tf.constant(texts), "Unit price (€)": tf.ones((3, 2))}
    close(loaded(**by_name)["kind"], kind, atol=1e-6)


def test_mirrored_model_with_its_moving_averages_and_each_weight_once(strategy, tmp_path):
    with strategy.scope():
        model = small_model(GenericAdam(0.1, use_ema=True))
    train(model, 3)
    with strategy.scope():
        version, (x, _) = serving.export(model, tmp_path), batches(1)
    assert version == tmp_path / "1" and os.listdir(tmp_path) == ["1"]
    (output,) = Server(version)(**{model.inputs[0].name: x}).values()
    close(output, model(x), atol=1e-6)
    stored = tf.train.list_variables(str(version / "variables/variables"))
    assert sum(np.prod(shape) for name, shape in stored if "VALUE" in name) == model.count_params()


class Pair(keras.Model):
    """Takes two arguments, of any length. Its rows come from a `tf.function` of its own."""

    def __init__(self):
        super().__init__()
        self.table, self.seed = layers.Embedding(10, 2), keras.random.SeedGenerator(1)

    @tf.function
    def rows(self, ids):
        return self.table(ids % 10)

    def call(self, ids, steps):
        return {
            "row": self.rows(ids),
            "mean": ops.sum(steps, 1) / ops.cast(ops.shape(steps)[1], "float32"),
            "keras_draw": keras.random.normal(ops.shape(steps), seed=self.seed),
            "global_draw": keras.random.normal(ops.shape(steps)),
            "tf_draw": tf.random.normal(tf.shape(steps)),
        }


def pair():
    model, batch = Pair(), (np.array([123456789], "int64"), np.ones((1, 4), "float32"))
    model(*batch)
    return model, batch


def test_subclassed_model_by_its_batch_and_then_by_its_signature(tmp_path):
    model, batch = pair()
    seed = model.seed.state.numpy()
    version = serving.export(model, tmp_path, batch)
    assert (model.seed.state.numpy() == seed).all()
    assert inputs_of(version) == {"input_0": ("int64", [-1]), "input_1": ("float32", [-1, 4])}
    server = Server(version)
    first, second = (server(input_0=[123456789, 3], input_1=np.ones((2, 4))) for _ in range(2))
    close(first["row"], model.table.embeddings.numpy()[[9, 3]])
    for name in ("keras_draw", "global_draw", "tf_draw"):
        assert (first[name] != second[name]).all()
    with pytest.raises(tf.errors.InvalidArgumentError, match="not compatible with expected shape"):
        server(input_0=[1], input_1=np.ones((1, 8)))
    loaded = tf.saved_model.load(str(version)).signatures["serving_default"]
    with pytest.raises((tf.errors.InvalidArgumentError, TypeError), match="shape"):
        loaded(input_0=tf.constant(batch[0]), input_1=tf.ones((1, 8)))

    model.table.embeddings.assign(np.arange(20).reshape(10, 2))
    specs = [tf.TensorSpec([None], "int64", "ids"), tf.TensorSpec([None, None], name="steps")]
    version = serving.export(model, tmp_path, input_signature=specs)
    served = Server(version)(ids=[123456789], steps=np.ones((1, 8)))
    assert version.name == "2"
    assert served["mean"].tolist() == [1] and served["row"].tolist() == [[18, 19]]


class Optional(keras.Model):
    def call(self, a, b=None):
        return a if b is None else a - b


class Listed(keras.Model):
    def call(self, inputs, mask=None):
        return inputs[0] - inputs[1]


class Keyed(keras.Model):
    def call(self, inputs):
        return inputs["a"] - inputs["b"]


class Keyword(keras.Model):
    def call(self, a, *, b, training=False):
        return a - b


A, B = np.full((1, 2), 5.0), np.full((1, 2), 2.0)
FREE = keras.InputSpec(shape=(None, None), dtype="float16")


@pytest.mark.parametrize(
    "kind, args, kwargs, input_signature",
    [
        (Optional, (A, B), {}, [FREE, keras.KerasTensor((1, 2))]),
        (Optional, (), {"a": A, "b": B}, [{"a": FREE, "b": FREE}]),
        (Listed, ([A, B],), {}, [[tf.ones((1, 2)), FREE]]),
        (Keyed, ({"b": B, "a": A},), {}, {"a": FREE, "b": FREE}),
        (Keyword, (), {"b": B, "a": A}, [{"a": FREE, "b": FREE}]),
    ],
)
def test_ways_to_pass_two_tensors(kind, args, kwargs, input_signature):
    model, batch = kind(), kwargs or (args if len(args) > 1 else args[0])
    model(*args, **kwargs)
    for signature in (signature_of(model, batch), signature_of(model, None, input_signature)):
        assert [(x.dtype, x.shape[0]) for x in signature.specs.values()] == [(tf.float32, None)] * 2
        answer = signature.call(*map(tf.constant, signature.named(batch).values()))
        assert answer["output_0"].numpy().tolist() == [[3, 3]]


class Tokenizer(layers.Layer):
    def __init__(self):
        super().__init__()
        pairs = tf.lookup.KeyValueTensorInitializer(["good", "bad"], [1.0, -3.0])
        self.tables = {"words": tf.lookup.StaticHashTable(pairs, 0.5)}

    def __call__(self, text):
        return self.tables["words"].lookup(text)[:, None]


class Task(keras.Model):
    """KerasHub's protocol: a functional model with a preprocessor that Keras does not track."""

    def __init__(self, preprocessor):
        x = keras.Input((1,), name="token_ids")
        super().__init__(x, layers.Rescaling(2.0, name="logits")(x))
        self.__dict__["preprocessor"] = preprocessor

    def preprocess_samples(self, x, y=None, sample_weight=None):
        return self.preprocessor.tokenizer(x), tf.zeros_like(x)

    def predict(self, x):
        samples = tf.data.Dataset.from_tensors(x).map(self.preprocess_samples)
        return super().predict(samples, verbose=0)


def test_task_answers_as_predict_does(tmp_path):
    preprocessor, texts = layers.Layer(), ["bad", "good", "so"]
    preprocessor.tokenizer = Tokenizer()
    model = Task(preprocessor)
    (output,) = Server(version := serving.export(model, tmp_path))(token_ids=texts).values()
    assert inputs_of(version) == {"token_ids": ("string", [-1])}
    assert output.tolist() == model.predict(texts).tolist() == [[-6], [2], [1]]
    model.__dict__["preprocessor"] = None
    assert signature_of(model).specs["token_ids"].dtype == tf.float32


class Compiled(layers.Wrapper):
    """Runs a layer under XLA, where it takes what it would take on a GPU."""

    def call(self, x):
        return tf.function(self.layer.call, jit_compile=True)(x)


def test_what_keras_leaves_to_xla_or_a_gpu(tmp_path):
    line, image, volume = (keras.Input((4, *[None] * n, 4), name=f"x{n + 2}d") for n in range(3))
    first = {"data_format": "channels_first", "padding": "same"}
    kernel = tf.constant(random.normal(size=(2, 2, 4, 1)), "float32")
    pads = [[0, 0], [0, 0], [1, 0], [0, 2]]
    branches = {
        "groups_1d": (layers.Conv1D(4, 2, groups=2, padding="causal"), line),
        "groups_2d": (layers.Conv2D(6, 3, 2, groups=2, padding="same", activation="relu"), image),
        "groups_3d": (layers.Conv3D(6, 2, groups=2, padding="same"), volume),
        "convnext": (layers.Conv2D(8, 7, 2, groups=4, padding="same"), image),
        "first_1d": (Compiled(layers.Conv1D(3, 2, dilation_rate=2, **first)), line),
        "first_2d": (Compiled(layers.Conv2D(6, (3, 2), (2, 1), groups=2, **first)), image),
        "first_3d": (layers.Conv3D(2, (1, 2, 3), (2, 1, 1), **first), volume),
        "transposed_2d": (Compiled(layers.Conv2DTranspose(2, 3, (2, 1), **first)), image),
        "transposed_3d": (Compiled(layers.Conv3DTranspose(2, 2, 2, **first)), volume),
        "dilated": (Compiled(layers.Conv2DTranspose(2, 3, dilation_rate=(2, 3))), image),
    }
    functions = {
        "depthwise": lambda x: tf.nn.depthwise_conv2d(x, kernel, [1] * 4, pads, "NCHW"),
        "slice_update": lambda x: ops.slice_update(x, [0, 3, 0, 1], -x[:, :2, :, :2]),
    }
    branches |= {name: (Compiled(Function(f)), image) for name, f in functions.items()}
    outputs = {name: layer(x) for name, (layer, x) in branches.items()}
    model = keras.Model([line, image, volume], outputs)
    for weight in model.weights:
        weight.assign(random.normal(size=weight.shape))

    version = serving.export(model, tmp_path)
    assert b"XlaMustCompile" not in (version / "saved_model.pb").read_bytes()
    assert not [name for name in operations_of(version) if "Xla" in name]
    batch = {
        x.name: random.normal(size=[n or 5 for n in x.shape]).astype("f") for x in model.inputs
    }
    expected, loaded = model(list(batch.values())), tf.saved_model.load(str(version))
    for served in (Server(version)(**batch), loaded.serve(*batch.values())):
        for name in outputs:
            close(served[name], expected[name], atol=1e-4, err_msg=name)


class OnGpu(layers.Layer):
    def call(self, x):
        with tf.device("GPU:0"):
            return x * 2


class Function(layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.supports_masking = function, True

    def call(self, x):
        return self.function(x)


def test_keras_marks_xla_by_the_name_that_we_remove():
    function = tf.function(lambda: tf.ones(()), jit_compile=True).get_concrete_function()
    assert NEEDS_XLA in function.function_def.attr, f"`{NEEDS_XLA}` is gone: update _compat"


def test_masked_recurrent_model_on_a_machine_with_a_gpu(tmp_path, monkeypatch):
    ids, long = keras.Input((None,), name="ids"), keras.Input((None,), dtype="float16", name="long")
    embedded = layers.Embedding(7, 3, mask_zero=True)(ids)
    lstm = layers.LSTM(2)
    outputs = {
        "lstm": lstm(embedded),
        "gru": layers.Bidirectional(layers.GRU(2))(embedded),
        "pooled": OnGpu()(layers.GlobalAveragePooling1D()(embedded)),
        "half_mean": ops.mean(long, axis=1),
    }
    model, batch = keras.Model([ids, long], outputs), [np.array([[0, 3, 6]]), np.ones((1, 1))]
    expected, devices = model(batch), tf.config.list_logical_devices
    with monkeypatch.context() as patch:
        gpu = [tf.config.LogicalDevice("/device:GPU:0", "GPU")]
        patch.setattr(tf.config, "list_logical_devices", lambda k=None: devices(k) or gpu)
        traced = tf.function(model).get_concrete_function([tf.ones((1, 3)), tf.ones((1, 1))])
        assert "CudnnRNNV3" in str(traced.graph.as_graph_def())
        version = serving.export(model, tmp_path)
    assert lstm.use_cudnn == "auto" and "CudnnRNNV3" not in operations_of(version)
    assert b"GPU:0" not in (version / "saved_model.pb").read_bytes()
    # A sum in float16 would overflow.
    served = Server(version)(ids=batch[0], long=np.full((1, 100_000), 3))
    assert served.pop("half_mean").tolist() == [3]
    for name, output in served.items():
        close(output, expected[name], atol=1e-6, equal_nan=False)


def requests_for(model):
    signature = signature_of(model)

    def ask(batch):
        return {n: x.numpy() for n, x in signature.call(*map(tf.constant, batch.values())).items()}

    return [next(iter(batch.values())) for batch in _requests.choose(signature, None, ask)]


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_made_up_ids_are_no_padding_and_come_in_three_shapes(dtype):
    table = layers.Embedding(5, 2, mask_zero=True)
    model = keras.Sequential([keras.Input((None,), dtype=dtype), table])
    requests = requests_for(model)
    assert [ids.shape for ids in requests] == [(2, 8), (3, 8), (2, 4)]
    assert set(requests[0].astype(int).flat) == {1, 2, 3, 4}


def test_made_up_text_is_known_and_a_stateful_batch_keeps_its_size():
    assert set(requests_for(text_model())[0]) <= {b"good", b"bad"}
    model = keras.Sequential([keras.Input(batch_shape=(3, 2, 1)), layers.GRU(1, stateful=True)])
    assert [x.shape for x in requests_for(model)] == [(3, 2, 1)]


def applying(function, shape=(4,)):
    x = keras.Input(shape)
    return keras.Model(x, layers.Lambda(function, output_shape=shape)(x))


def test_a_frozen_mask_may_hold_infinity(tmp_path):
    dense = layers.Dense(2, "softmax", name="weights", trainable=False)
    model = keras.Sequential([keras.Input((1,), name="x"), dense])
    dense.bias.assign([0, -np.inf])
    served = Server(serving.export(model, tmp_path))(x=np.ones((1, 1), "float32"))
    assert served["weights"].tolist() == [[1, 0]]
    dense.bias.assign([0, np.nan])
    with pytest.raises(ValueError, match="bias' holds NaN"):
        serving.export(model, tmp_path)


def broken():
    model = small_model()
    model.weights[1].assign([0, np.inf, 0, 0])
    return model


def masked():
    table = layers.Embedding(5, 2, mask_zero=True)
    return keras.Sequential([keras.Input((3,), dtype="int32"), table, Function(lambda x: x / 0)])


def ragged():
    words = layers.TextVectorization(vocabulary=["a"], ragged=True)
    return keras.Sequential([keras.Input((), dtype="string"), words])


def unsupported_on_cpu(x):
    return tf.function(tf.nn.depth_to_space, jit_compile=True)(x, 2, data_format="NCHW")


REFUSED = [
    (lambda: keras.Sequential([layers.Dense(1)]), {}, "built"),
    (broken, {}, "bias' holds NaN or infinity"),
    (small_model, {"warmup_inputs": np.ones(4)}, "`warmup_inputs` must"),
    (small_model, {"warmup_inputs": np.ones((0, 4))}, "`warmup_inputs` must"),
    (small_model, {"warmup_inputs": [["a"] * 4]}, "`warmup_inputs` must"),
    (text_model, {"warmup_inputs": [["a"]]}, "`warmup_inputs` must"),
    (masked, {"warmup_inputs": [[2**40, 1, 1]]}, "int32 cannot hold"),
    (masked, {}, "only NaN or infinity"),
    (masked, {"warmup_inputs": [[1, 2, 3]]}, "only NaN or infinity"),
    (small_model, {"input_signature": [(None, 4)]}, "`input_signature` must"),
    (small_model, {"input_signature": [tf.TensorSpec([None, 5])]}, "cannot be traced"),
    (lambda: pair()[0], {}, "`input_signature` must be given, or else one batch"),
    (ragged, {}, "dense tensors only"),
    (lambda: applying(lambda x: tf.numpy_function(np.sin, [x], x.dtype)), {}, "`PyFunc`"),
    (lambda: applying(lambda x: tf.py_function(tf.sin, [x], x.dtype)), {}, "`EagerPyFunc`"),
    (lambda: applying(xla.sort), {}, "`XlaSort`"),
    (lambda: applying(unsupported_on_cpu, (4, 1, 1)), {}, "(?s)fails as a stock.*DepthToSpace"),
    # Right at the first batch size, or the first length, alone.
    (lambda: applying(lambda x: x / (x.shape[0] or 2)), {}, r"differs.*\(3, 4\)"),
    (lambda: applying(lambda x: x / (x.shape[1] or 8), (None,)), {}, r"differs.*\(2, 4\)"),
]


@pytest.mark.parametrize("make, options, message", REFUSED)
def test_nothing_is_published_after_an_error(make, options, message, tmp_path):
    with pytest.raises((ValueError, RuntimeError), match=message):
        serving.export(make(), tmp_path / "model", **options)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        {"environment": "cloud"},
        {
            "cluster": {"chief": ["127.0.0.1:1"], "evaluator": ["127.0.0.1:2"]},
            "task": {"type": "chief", "index": 0},
        },
    ],
)
def test_the_chief_exports_under_any_tf_config(config, tmp_path, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    monkeypatch.setattr(_check, "check", lambda *args: None)  # It costs seconds.
    assert serving.export(small_model(), tmp_path) == tmp_path / "1"


def test_other_workers_write_nothing(tmp_path, monkeypatch):
    cluster = {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}
    config = {"cluster": cluster, "task": {"type": "worker", "index": 1}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    assert serving.export(small_model(), tmp_path) is None and not os.listdir(tmp_path)


def test_the_committed_model_its_config_and_its_request(tmp_path):
    folder = ROOT / "saved_models"
    config = text_format.Parse((folder / "models.config").read_text(), ModelServerConfig())
    (entry,) = config.model_config_list.config
    version = folder / pathlib.PurePosixPath(entry.base_path).relative_to("/models") / "1"
    assert f"/v1/models/{entry.name}:predict" in (folder / "README.md").read_text()

    np.save(
        tmp_path / "image",
        np.array(json.loads((folder / "request.json").read_text())["instances"], "f"),
    )
    tool = pathlib.Path(sys.executable).with_name("saved_model_cli")
    options = ["--tag_set=serve", "--signature_def=serving_default", f"--outdir={tmp_path}"]
    run(tool, "run", f"--dir={version}", f"--inputs=image={tmp_path}/image.npy", *options)
    label = re.search(r"class (\d)", (folder / "README.md").read_text())[1]
    assert np.load(tmp_path / "logits.npy").argmax(1).tolist() == [int(label)]
