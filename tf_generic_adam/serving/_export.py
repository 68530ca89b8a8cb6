"""Writes a SavedModel, and checks it before it is published."""

import os
import pathlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_generic_adam import _checks
from tf_generic_adam._compat.distribute import layers_of, state_of
from tf_generic_adam._variables import to_array
from tf_generic_adam.distribute import is_chief
from tf_generic_adam.serving import _versions
from tf_generic_adam.serving._signature import Signature

Named = dict[str, tf.Tensor]
_SIGNATURE = "serving_default"


def export(
    model: keras.Model, base_dir: str | os.PathLike[str], warmup_inputs: Any = None
) -> pathlib.Path | None:
    """Writes `model`, with its present weights, as the next version under `base_dir`.

    >>> import tempfile
    >>> model = keras.Sequential([keras.Input((3,), name="x"), keras.layers.Dense(1, name="y")])
    >>> with tempfile.TemporaryDirectory() as base_dir:
    ...     export(model, base_dir).name, export(model, base_dir).name
    ('1', '2')

    Args:
        model: A built Keras model, trained under any strategy.
        base_dir: A local or mounted folder, which TF Serving may be watching.
        warmup_inputs: One batch, as given to `model(...)`. It becomes TF Serving's warm-up
            request, which needs the `serving` extra, and the export is checked on it.

    Returns:
        The version's folder. A multi-worker run's other workers write nothing, and get None.
    """
    if not isinstance(model, keras.Model) or not model.built:
        _checks.refuse(
            "model", model, "a built Keras model. Call it on a batch, or train it, first"
        )
    base = _checks.folder("base_dir", base_dir)
    if not is_chief():
        return None
    signature = Signature(model, warmup_inputs)
    batch = signature.made_up() if warmup_inputs is None else signature.named(warmup_inputs)
    record = None if warmup_inputs is None else _warmup_record(batch, base.resolve().name)
    values = _finite_values(model)
    try:
        with keras.StatelessScope(values):
            expected = signature.call(batch)
    except (ValueError, tf.errors.OpError) as error:
        raise ValueError(
            "The model fails on the batch that the export is checked with. Pass a real one as "
            "`warmup_inputs`."
        ) from error

    def write(folder: pathlib.Path) -> None:
        _save(model, values, signature, folder)
        if record is not None:
            (folder / "assets.extra").mkdir()
            with tf.io.TFRecordWriter(
                str(folder / "assets.extra/tf_serving_warmup_requests")
            ) as file:
                file.write(record)
        loaded = tf.saved_model.load(str(folder))
        _compare(loaded.signatures[_SIGNATURE](**batch), expected, model)

    return _versions.publish(base, write)


def _finite_values(model: keras.Model) -> list[tuple[keras.Variable, np.ndarray]]:
    values = [(variable, to_array(variable)) for variable in state_of(model)]
    for variable, value in values:
        if "float" in variable.dtype and not np.isfinite(value).all():
            raise ValueError(
                f"The weight '{variable.path}' holds NaN or infinity, so nothing was exported. Go "
                "back to an earlier checkpoint, and consider `skip_nonfinite=True`."
            )
    return values


def _save(
    model: keras.Model,
    values: list[tuple[keras.Variable, np.ndarray]],
    signature: Signature,
    folder: pathlib.Path,
) -> None:
    # Plain copies leave the strategy, its devices and the optimizer behind.
    copies = [(v, tf.Variable(value, name=v.name, trainable=v.trainable)) for v, value in values]

    def serve(*inputs: tf.Tensor) -> Named:
        before = [(variable, copy.read_value()) for variable, copy in copies]
        with keras.StatelessScope(before) as scope:
            outputs = signature.call(dict(zip(signature.specs, inputs, strict=True)))
        # A model that draws random numbers must draw new ones for the next request.
        for (variable, copy), (_, old) in zip(copies, before, strict=True):
            if (new := scope.get_current_value(variable)) is not old:
                copy.assign(new)
        return outputs

    module = tf.Module()
    module.serve = tf.function(
        serve, input_signature=list(signature.specs.values()), autograph=False
    )
    function = module.serve.get_concrete_function()
    module.weights = list(function.variables)
    kinds = (tf.saved_model.experimental.TrackableResource, tf.saved_model.Asset)
    attributes = [value for layer in layers_of(model) for value in vars(layer).values()]
    module.resources = [value for value in attributes if isinstance(value, kinds)]
    tf.saved_model.save(module, str(folder), signatures={_SIGNATURE: function})


def _warmup_record(batch: Named, name: str) -> bytes:
    try:
        from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog
    except ImportError as error:
        raise ImportError("`warmup_inputs` needs `pip install tensorflow-serving-api`.") from error
    log = PredictionLog()
    request = log.predict_log.request
    request.model_spec.name, request.model_spec.signature_name = name, _SIGNATURE
    for key, tensor in batch.items():
        request.inputs[key].CopyFrom(tf.make_tensor_proto(tensor.numpy(), tensor.dtype))
    return bytes(log.SerializeToString())


def _compare(actual: Named, expected: Named, model: keras.Model) -> None:
    # A graph may fuse operations that run apart in eager mode, and so round otherwise.
    narrow = any("16" in str(layer.compute_dtype) for layer in layers_of(model))
    for name, tensor in expected.items():
        ours, theirs = actual[name].numpy(), tensor.numpy()
        same = np.shape(ours) == np.shape(theirs)
        if same and tensor.dtype.is_floating:
            size = np.abs(theirs[np.isfinite(theirs)]).max(initial=1e-3)
            same = np.allclose(ours, theirs, 0, size * (5e-2 if narrow else 1e-3), equal_nan=True)
        elif same:
            same = np.array_equal(ours, theirs)
        if not same:
            raise RuntimeError(
                f"The export's output '{name}' differs from the model's, so nothing was published. "
                "Does the model depend on Python state, or on `tf.random` and not `keras.random`?"
            )
