"""A model's inputs and outputs as the flat, named tensors of a serving signature."""

import re
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from tf_generic_adam import _checks
from tf_generic_adam.serving._arguments import (
    Arguments,
    Nest,
    has_preprocessor,
    with_arrays,
)

# A request or an answer: arrays by the names of the signature.
NamedArrays = dict[str, np.ndarray]


class Signature:
    """A model as the server sees it: a function of the named tensors in `specs`."""

    def __init__(self, model: keras.Model, arguments: Arguments) -> None:
        self.model = model
        self._arguments = arguments
        flat = keras.tree.flatten(arguments.specs)
        declared = getattr(model, "inputs", None) or []
        names = _names(arguments.specs, "input", [x.name for x in flat], [x.name for x in declared])
        self.specs = {
            name: tf.TensorSpec(spec.shape, _served_dtype(spec.dtype), identifier)
            for name, identifier, spec in zip(names, _identifiers(names), flat, strict=True)
        }

    def call(self, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        """The model's answer to one tensor for each of `specs`."""
        specs = self._arguments.specs
        # The server does not hold a request to the signature's shapes, so the graph must.
        checked = [
            tf.cast(tf.ensure_shape(x, spec.shape), spec.dtype)
            for x, spec in zip(inputs, keras.tree.flatten(specs), strict=True)
        ]
        return self._named_outputs(self._predict(keras.tree.pack_sequence_as(specs, checked)))

    def named(self, batch: Nest) -> NamedArrays:
        """Turns a batch, as given to the model, into a request. Raises if it does not fit."""
        expected = f"one batch of {list(self.specs.values())}"
        try:
            pairs = zip(self.specs.items(), self._flatten(batch), strict=True)
            named = {name: _convert(array, spec.dtype) for (name, spec), array in pairs}
        except (KeyError, TypeError, ValueError, tf.errors.OpError) as error:
            _checks.refuse("warmup_inputs", type(batch), f"{expected} ({error!r})")
        shapes = {name: array.shape for name, array in named.items()}
        fit = (spec.shape.is_compatible_with(shapes[name]) for name, spec in self.specs.items())
        if not all(fit) or not any(array.size for array in named.values()):
            hint = "not empty. `input_signature` can set other shapes"
            _checks.refuse("warmup_inputs", shapes, f"{expected}, {hint}")
        return named

    def _flatten(self, batch: Nest) -> list[np.ndarray]:
        if isinstance(batch, dict) and set(self.specs) <= set(batch):
            return [with_arrays(batch[name]) for name in self.specs]
        if isinstance(batch, dict) and isinstance(self._arguments.specs, dict):
            batch = {key: batch[key] for key in self._arguments.specs}
        elif isinstance(batch, list | tuple) and 1 < len(batch) == len(self.specs):
            batch = [with_arrays(entry) for entry in batch]
        return list(keras.tree.flatten(with_arrays(batch)))

    def _predict(self, x: Nest) -> Nest:
        if has_preprocessor(self.model):
            return self.model.predict_step(self.model.preprocess_samples(x))
        if not self._arguments.several:
            return self.model(x, training=False)
        if isinstance(x, dict):
            return self.model(**x, training=False)
        return self.model(*x, training=False)

    def _named_outputs(self, outputs: Nest) -> dict[str, tf.Tensor]:
        model = self.model
        sequential = isinstance(model, keras.Sequential)
        layer_names = [model.layers[-1].name] if sequential else getattr(model, "output_names", [])
        names, named = _names(outputs, "output", layer_names), {}
        for name, output in zip(names, keras.tree.flatten(outputs), strict=True):
            if isinstance(output, tf.RaggedTensor | tf.SparseTensor):
                raise ValueError(
                    f"The output '{name}' is a {type(output).__name__}, and TF Serving answers "
                    "with dense tensors only. Make it dense in the model."
                )
            if output is not None:
                tensor = tf.convert_to_tensor(output)
                named[name] = tf.cast(tensor, _served_dtype(tensor.dtype))
        return named


def _served_dtype(dtype: tf.DType) -> tf.DType:
    """The dtype in a request or an answer. TF Serving's REST interface has no 16-bit floats."""
    return tf.float32 if dtype in (tf.float16, tf.bfloat16) else dtype


def _convert(array: np.ndarray, dtype: tf.DType) -> np.ndarray:
    if dtype == tf.string:
        return np.asarray(tf.convert_to_tensor(array, dtype), object)
    if array.dtype == object:
        raise TypeError(f"{dtype.name} is needed, not text or objects")
    converted = array.astype(dtype.as_numpy_dtype)
    if dtype.is_integer and not np.array_equal(converted, array):
        raise ValueError(f"{dtype.name} cannot hold these values")
    return converted


def _identifiers(names: list[str]) -> list[str]:
    """A distinct Python identifier for each input's name, as a traced function needs."""
    identifiers: list[str] = []
    for name in names:
        identifier = re.sub(r"^(?![A-Za-z])", "arg_", re.sub(r"[^A-Za-z0-9]", "_", name))
        while identifier in identifiers:
            identifier += "_"
        identifiers.append(identifier)
    return identifiers


def _names(structure: Nest, kind: str, *choices: Sequence[str | None]) -> list[str]:
    """A name for each tensor: a dict's keys, or the first complete choice, or else numbers."""
    paths = [path for path, _ in keras.tree.flatten_with_path(structure)]
    if isinstance(structure, dict):
        choices = (["_".join(map(str, path)) for path in paths], *choices)
    for choice in choices:
        names = [name for name in choice if name]
        if len(set(names)) == len(choice) == len(paths):
            return names
    return [f"{kind}_{i}" for i in range(len(paths))]
