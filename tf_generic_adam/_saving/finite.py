"""Tells whether a model has diverged, so that it is not worth saving."""

from collections.abc import Iterable

import keras
import tensorflow as tf

from tf_generic_adam._variables import path_of

# A variable is checked in parts of so many values, so that the flags take little memory.
_PART = 2**24


def first_nonfinite(variables: Iterable[keras.Variable]) -> str | None:
    """The path of the first variable that holds NaN, or that is trainable and holds infinity.

    Infinity is ordinary in a frozen attention mask or in a running maximum.
    """
    for variable in variables:
        value = tf.convert_to_tensor(variable)
        if value.dtype.is_floating:
            # A parameter server's variable is checked there, and not fetched.
            with tf.device(value.device):
                flat = tf.reshape(value, [-1])
                for start in range(0, flat.shape[0], _PART):
                    part = flat[start : start + _PART]
                    bad = ~tf.math.is_finite(part) if variable.trainable else tf.math.is_nan(part)
                    if tf.reduce_any(bad):
                        return path_of(variable)
    return None
