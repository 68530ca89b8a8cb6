"""Traces a model, and writes it as a SavedModel with its warm-up request."""

import pathlib

import tensorflow as tf

from tf_generic_adam.serving._arguments import has_preprocessor
from tf_generic_adam.serving._parts import parts_of
from tf_generic_adam.serving._signature import NamedArrays, Signature

SIGNATURE_NAME = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY


def trace(signature: Signature) -> tf.Module:
    """The module to save: the function `serve`, and the `weights` and tables that it reads.

    `keras.export.ExportArchive` would hold the same, but some of its releases store each weight
    twice, and find only the tables of Keras' own lookup layers.
    """
    module, specs = tf.Module(), list(signature.specs.values())
    module.serve = tf.function(signature.call, input_signature=specs, autograph=False)
    try:
        module.weights = list(module.serve.get_concrete_function().variables)
    except Exception as error:
        remedy = (
            "Give the dtypes and shapes that it takes as `input_signature`, with None only for "
            "sizes that it reads as tensors."
        )
        if has_preprocessor(signature.model):
            remedy += " It takes what `predict` takes, unless you set `model.preprocessor = None`."
        raise ValueError(
            f"The model cannot be traced on {specs}. {remedy} Cause: {error}"
        ) from error
    kinds = (tf.saved_model.experimental.TrackableResource, tf.saved_model.Asset)
    module.resources = parts_of(signature.model, *kinds)
    return module


def save(module: tf.Module, folder: pathlib.Path) -> None:
    # Parameter servers would otherwise write their weights to their own disks.
    options = tf.saved_model.SaveOptions(experimental_io_device=tf.constant("").device)
    tf.saved_model.save(module, str(folder), {SIGNATURE_NAME: module.serve}, options)


def write_warmup(batch: NamedArrays, model_name: str, folder: pathlib.Path) -> None:
    """Writes `batch` as the request that TF Serving runs before it takes real ones."""
    try:
        from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog
    except ImportError as error:
        raise ImportError("`warmup_inputs` needs `pip install tensorflow-serving-api`.") from error
    log = PredictionLog()
    request = log.predict_log.request
    request.model_spec.name, request.model_spec.signature_name = model_name, SIGNATURE_NAME
    for name, array in batch.items():
        request.inputs[name].CopyFrom(tf.make_tensor_proto(array))
    (folder / "assets.extra").mkdir()
    with tf.io.TFRecordWriter(str(folder / "assets.extra/tf_serving_warmup_requests")) as file:
        file.write(log.SerializeToString())
