"""Finds out what a model is called with: a structure of dtypes and shapes for each argument."""

import inspect
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_generic_adam import _checks
from tf_generic_adam.serving._parts import parts_of

# Lists, tuples and dicts of arrays or of specs, nested in any way.
Nest = Any


class Arguments(NamedTuple):
    """The `tf.TensorSpec`s with which a model is called."""

    # Those of the one argument. With `several`, a sequence has one entry for each positional
    # argument, and a dict one for each keyword.
    specs: Nest
    several: bool = False


def arguments_of(model: keras.Model, batch: Nest, input_signature: Nest) -> Arguments:
    """The specs from `input_signature`, or else the model's `keras.Input`s, or else `batch`."""
    if input_signature is not None:
        return _from_signature(model, input_signature)
    declared = declared_inputs(model)
    if batch is not None and (declared is None or has_preprocessor(model)):
        return _from_batch(model, batch)
    if has_preprocessor(model) and getattr(model.preprocessor, "tokenizer", None) is not None:
        return Arguments(tf.TensorSpec([None], tf.string))
    if declared is None:
        _checks.refuse(
            "input_signature",
            None,
            "given, or else one batch as `warmup_inputs`, since Keras does not record the dtypes "
            "that a subclassed model takes. For example, "
            '`input_signature=[tf.TensorSpec([None, None], "int64")]`',
        )
    specs = [_spec(model, x.shape, x.dtype, x.name) for x in keras.tree.flatten(declared)]
    return Arguments(keras.tree.pack_sequence_as(declared, specs))


def declared_inputs(model: keras.Model) -> Nest:
    """The model's `keras.Input`s, or None for a subclassed model."""
    if not getattr(model, "inputs", None):
        return None
    if isinstance(model, keras.Sequential):
        return model.inputs[0] if len(model.inputs) == 1 else model.inputs
    return model.input


def has_preprocessor(model: keras.Model) -> bool:
    """Whether `predict` does more than call the model, as for a KerasHub task."""
    return hasattr(model, "preprocess_samples") and getattr(model, "preprocessor", None) is not None


def with_arrays(batch: Nest) -> Nest:
    """The batch, in which each list of plain numbers or strings has become one array."""
    if isinstance(batch, dict):
        return {key: with_arrays(value) for key, value in batch.items()}
    if isinstance(batch, list | tuple) and any(map(np.ndim, keras.tree.flatten(batch))):
        return keras.tree.map_structure(with_arrays, batch)
    array = np.asarray(batch)
    # NumPy's own strings would lose their trailing zero bytes.
    return np.asarray(batch, object) if array.dtype.kind in "SU" else array


def _spec(model: keras.Model, shape: Nest, dtype: Nest, name: str | None = None) -> tf.TensorSpec:
    """A spec with a free batch size, unless a stateful layer needs a fixed one."""
    if len(shape) and not any(layer.stateful for layer in parts_of(model, keras.layers.RNN)):
        shape = [None, *shape[1:]]
    return tf.TensorSpec(shape, dtype, name)


def _from_signature(model: keras.Model, input_signature: Nest) -> Arguments:
    listed = input_signature if isinstance(input_signature, list | tuple) else [input_signature]
    try:
        # The archive reads a signature just as `model.export` does. It traces nothing yet.
        endpoint = keras.export.ExportArchive().add_endpoint("read", lambda *_: None, list(listed))
        specs = list(endpoint.input_signature)
    except (TypeError, ValueError) as error:
        expected = f"a list that holds the `tf.TensorSpec`s of each argument ({error})"
        _checks.refuse("input_signature", input_signature, expected)
    if len(specs) == 1:
        return Arguments(specs[0], _is_by_keyword(model, specs[0]))
    return Arguments(specs, several=declared_inputs(model) is None)


def _from_batch(model: keras.Model, batch: Nest) -> Arguments:
    # Keras narrows NumPy's float64 on the way in, unless the model asks for it.
    keeps_float64 = model.compute_dtype == "float64" or not model.autocast

    def spec(array: np.ndarray) -> tf.TensorSpec:
        dtype = tf.convert_to_tensor(array).dtype
        narrowed = dtype == tf.float64 and not keeps_float64
        return _spec(model, array.shape, tf.float32 if narrowed else dtype)

    try:
        specs = keras.tree.map_structure(spec, with_arrays(batch))
    except (TypeError, ValueError) as error:
        _checks.refuse("warmup_inputs", type(batch), f"one batch of dense arrays ({error})")
    return Arguments(specs, _is_by_keyword(model, specs) or _is_by_position(model, specs))


def _is_by_keyword(model: keras.Model, specs: Nest) -> bool:
    names = list(inspect.signature(model.call).parameters)
    return isinstance(specs, dict) and set(specs) <= set(names) and _takes_several(model)


def _is_by_position(model: keras.Model, specs: Nest) -> bool:
    return isinstance(specs, list | tuple) and _takes_several(model)


def _takes_several(model: keras.Model) -> bool:
    """Whether a subclassed model's `call` takes its inputs as several arguments.

    `call(a, b)` and `call(a, b=None)` do, and `call([a, b], mask=None)` does not. Where the
    signature leaves it open, the shapes that Keras recorded at `build` decide.
    """
    if declared_inputs(model) is not None:
        return False
    parameters = inspect.signature(model.call).parameters.values()
    named = [p for p in parameters if p.name != "training" and p.kind is not p.VAR_KEYWORD]
    if sum(p.default is p.empty for p in named) > 1:
        return True
    built_for = model.get_build_config() or {}
    first = built_for.get("input_shape")
    first_is_tensor = first is not None and all(isinstance(n, int | None) for n in first)
    return first_is_tensor or "shapes_dict" in built_for
