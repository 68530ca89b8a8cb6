"""Exports, tested as near to TF Serving as is possible without the server."""

import concurrent.futures
import json
import os
import pathlib
import re
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from helpers import batches, small_model, train
from keras import layers
from scripts import ROOT, run
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from tf_generic_adam import GenericAdam, serving


def serve(version, **inputs):
    loaded = tf.saved_model.load(str(version))
    tensors = {name: tf.constant(x) for name, x in inputs.items()}
    return {n: x.numpy() for n, x in loaded.signatures["serving_default"](**tensors).items()}


def signature_of(version):
    from tensorflow.python.tools.saved_model_utils import get_meta_graph_def

    return get_meta_graph_def(str(version), "serve").signature_def["serving_default"]


def text_model():
    text = keras.Input((), dtype="string", name="text")
    price = keras.Input((2,), batch_size=4, name="unitPrice")
    ids = layers.TextVectorization(vocabulary=["good", "bad"], output_sequence_length=3)(text)
    hidden = layers.Dropout(0.5)(layers.Flatten()(layers.Embedding(4, 2)(ids)))
    hidden = layers.Concatenate()([hidden, price])
    heads = [layers.Dense(n, name=name)(hidden) for n, name in ((1, "Score"), (3, "kind"))]
    return keras.Model([text, price], heads)


def test_names_strings_and_warmup_in_a_process_without_keras(tmp_path):
    model, batch = text_model(), [tf.constant(["good day", "bad", "so"]), np.ones((3, 2))]
    version = serving.export(model, tmp_path / "shop", warmup_inputs=batch)
    signature = signature_of(version)
    assert (set(signature.inputs), set(signature.outputs)) == (
        {"text", "unitPrice"},
        {"Score", "kind"},
    )

    (record,) = tf.data.TFRecordDataset(str(version / "assets.extra/tf_serving_warmup_requests"))
    request = PredictionLog.FromString(record.numpy()).predict_log.request
    assert (request.model_spec.name, request.model_spec.signature_name) == (
        "shop",
        "serving_default",
    )
    assert {n: x.dtype for n, x in request.inputs.items()} == {
        n: x.dtype for n, x in signature.inputs.items()
    }

    # Like TF Serving, this runs the graph in a session, by the signature's tensor names.
    program = """import json, sys
sys.modules["keras"] = sys.modules["tf_generic_adam"] = None
import tensorflow.compat.v1 as tf
with tf.Session() as session:
    graph = tf.saved_model.load(session, ["serve"], sys.argv[1])
    signature = graph.signature_def["serving_default"]
    feed = {"text": ["good day", "bad", "so"], "unitPrice": [[1, 1]] * 3}
    feed = {signature.inputs[name].name: value for name, value in feed.items()}
    print(json.dumps(session.run(signature.outputs["kind"].name, feed).tolist()))"""
    served = json.loads(run("-c", program, version).stdout)
    np.testing.assert_allclose(served, model([batch[0], tf.ones((3, 2))])[1], atol=1e-6)


@pytest.mark.parametrize("kind", ["ema", "mixed_float16", "mixed_bfloat16", "mirrored"])
def test_trained_model_with_each_weight_once(kind, strategy, tmp_path):
    with (strategy if kind == "mirrored" else tf.distribute.get_strategy()).scope():
        model = small_model(
            GenericAdam(0.1, use_ema=kind == "ema"), kind if "mixed" in kind else None
        )
    train(model, 3)
    version, (x, _) = serving.export(model, tmp_path), batches(1)
    (output,) = serve(version, **{model.inputs[0].name: x}).values()
    assert output.dtype == "float32"
    np.testing.assert_allclose(
        output, tf.cast(model(x), "float32"), atol=1e-2 if "mixed" in kind else 1e-6
    )
    # The other two values are a seed.
    stored = tf.train.list_variables(str(version / "variables/variables"))
    assert (
        sum(np.prod(shape) for name, shape in stored if "VALUE" in name) == model.count_params() + 2
    )


class Sampler(keras.Model):
    def __init__(self):
        super().__init__()
        self.table, self.seed = layers.Embedding(5, 2), keras.random.SeedGenerator(1)

    def call(self, inputs):
        mean = self.table(inputs["ids"])
        return {"mean": mean, "draw": keras.random.normal(keras.ops.shape(mean), seed=self.seed)}


@pytest.mark.parametrize("example", [False, True])
def test_subclassed_model_that_draws_random_numbers(example, tmp_path):
    model, batch = Sampler(), {"ids": np.array([[1, 2]], "int32")}
    model(batch)
    loaded = tf.saved_model.load(str(serving.export(model, tmp_path, batch if example else None)))
    ids = tf.cast([[1, 2], [3, 4]], "int32" if example else "float32")
    first, second = (loaded.signatures["serving_default"](ids=ids) for _ in range(2))
    np.testing.assert_array_equal(first["mean"], model({"ids": ids})["mean"])
    assert (first["draw"] != second["draw"]).numpy().all()


def test_racing_and_killed_exports(tmp_path):
    (tmp_path / "9").mkdir()
    program = """import os, sys, keras
from tf_generic_adam import serving
os.fsync = lambda descriptor: os._exit(9)
serving.export(keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), sys.argv[1])"""
    assert run("-c", program, tmp_path, check=False).returncode == 9
    assert [name for name in os.listdir(tmp_path) if name.isdigit()] == ["9"]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        models = [small_model(seed=seed) for seed in range(3)]
        versions = list(pool.map(lambda model: serving.export(model, tmp_path), models))
    assert sorted(os.listdir(tmp_path)) == ["10", "11", "12", "9"]
    for model, version in zip(models, versions):
        (output,) = serve(version, **{model.inputs[0].name: batches(1)[0]}).values()
        np.testing.assert_allclose(output, model(batches(1)[0]), atol=1e-6)


def broken():
    model = small_model()
    model.weights[1].assign([0, np.inf, 0, 0])
    return model


def two_faced():
    differs = layers.Lambda(lambda x: x + float(tf.executing_eagerly()))
    return keras.Sequential([keras.Input((4,)), differs])


@pytest.mark.parametrize(
    "make, batch, message",
    [
        (lambda: keras.Sequential([layers.Dense(1)]), None, "built"),
        (broken, None, "bias' holds NaN or infinity"),
        (small_model, np.ones(4), "warmup_inputs"),
        (small_model, [["a"] * 4], "warmup_inputs"),
        (text_model, [["a"]], "warmup_inputs"),
        (two_faced, None, "differs from the model's"),
    ],
)
def test_nothing_is_published_after_an_error(make, batch, message, tmp_path):
    with pytest.raises((ValueError, RuntimeError), match=message):
        serving.export(make(), tmp_path, batch)
    assert not os.listdir(tmp_path)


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
