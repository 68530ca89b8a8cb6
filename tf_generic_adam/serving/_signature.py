"""A model's inputs and outputs as the flat, named tensors of a serving signature."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_generic_adam import _checks
from tf_generic_adam._compat.distribute import traced_input_specs


class Signature:
    def __init__(self, model: keras.Model, example: Any) -> None:
        self._model = model
        if getattr(model, "inputs", None):
            self._structure = (
                model.inputs[0] if isinstance(model, keras.Sequential) else model.input
            )
            names = [tensor.name for tensor in keras.tree.flatten(self._structure)]
        else:
            self._structure, names = _subclassed_inputs(model, example), []
        flat = keras.tree.flatten(self._structure)
        self.specs = {
            name: tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype, name)
            for name, tensor in zip(_names(self._structure, names, "input"), flat, strict=True)
        }

    def call(self, inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        model = self._model
        nested = keras.tree.pack_sequence_as(self._structure, [inputs[name] for name in self.specs])
        outputs = model(nested, training=False)
        sequential = isinstance(model, keras.Sequential)
        own = [model.layers[-1].name] if sequential else getattr(model, "output_names", [])
        # TF Serving's REST interface cannot write 16-bit floats.
        flat = [
            tf.cast(x, tf.float32) if x.dtype in (tf.float16, tf.bfloat16) else x
            for x in keras.tree.flatten(outputs)
        ]
        return dict(zip(_names(outputs, own, "output"), flat, strict=True))

    def named(self, batch: Any) -> dict[str, tf.Tensor]:
        """A batch as given to the model, checked and by name."""
        if len(self.specs) == 1 and not _holds_arrays(batch):
            flat = [batch]
        elif isinstance(batch, dict) and set(batch) == set(self.specs):
            flat = [batch[name] for name in self.specs]
        else:
            flat = keras.tree.flatten(batch)
        expected = f"one batch of {list(self.specs.values())}"
        try:
            pairs = list(zip(self.specs.values(), flat, strict=True))
            named = {
                spec.name: keras.ops.convert_to_tensor(x, spec.dtype.name) for spec, x in pairs
            }
        except (TypeError, ValueError, tf.errors.OpError) as error:
            _checks.refuse("warmup_inputs", type(batch), f"{expected} ({error})")
        if not all(spec.is_compatible_with(named[name]) for name, spec in self.specs.items()):
            _checks.refuse("warmup_inputs", {n: x.shape for n, x in named.items()}, expected)
        return named

    def made_up(self) -> dict[str, tf.Tensor]:
        """A batch that most models accept."""

        def one(spec: tf.TensorSpec) -> tf.Tensor:
            free = 96 if spec.shape.rank == 4 else 8
            shape = [2, *(free if n is None else n for n in spec.shape[1:])]
            if spec.dtype == tf.string:
                return tf.fill(shape, "a")
            return tf.cast(np.random.default_rng(0).random(shape), spec.dtype)

        return {name: one(spec) for name, spec in self.specs.items()}


def _holds_arrays(batch: Any) -> bool:
    """Tells a structure of inputs from one input that is written as a list."""
    listed = isinstance(batch, list | tuple) and len(batch) == 1 and hasattr(batch[0], "shape")
    return listed or isinstance(batch, dict)


def _subclassed_inputs(model: keras.Model, example: Any) -> Any:
    if example is None:
        if (specs := traced_input_specs(model)) is None:
            _checks.refuse("warmup_inputs", None, "one batch, to show what this model takes")
        return specs

    def spec(x: Any) -> tf.TensorSpec:
        tensor = tf.convert_to_tensor(x)
        return tf.TensorSpec(
            tensor.shape, model.dtype if tensor.dtype.is_floating else tensor.dtype
        )

    is_one = not isinstance(example, dict) and not hasattr(keras.tree.flatten(example)[0], "shape")
    return spec(example) if is_one else keras.tree.map_structure(spec, example)


def _names(structure: Any, own: list[str], kind: str) -> list[str]:
    """A dict's keys, or else the model's `own` names, or else numbers."""
    paths = [path for path, _ in keras.tree.flatten_with_path(structure)]
    if isinstance(structure, dict):
        return ["_".join(map(str, path)) for path in paths]
    if len(set(own)) == len(paths):
        return list(own)
    return [f"{kind}_{i}" for i in range(len(paths))]
