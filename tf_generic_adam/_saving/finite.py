"""Tells whether a model has diverged, so that it is not worth saving."""

from collections.abc import Iterable

import keras
import tensorflow as tf

from tf_generic_adam._variables import path_of


def first_nonfinite(variables: Iterable[keras.Variable]) -> str | None:
    """The path of the first variable that holds NaN, or that is trainable and holds infinity.

    Infinity is ordinary in a frozen attention mask or in a running maximum.
    """
    for variable in variables:
        value = tf.convert_to_tensor(variable)
        if value.dtype.is_floating:
            # A parameter server's variable is checked there, and not fetched.
            with tf.device(value.device):
                bad = ~tf.math.is_finite(value) if variable.trainable else tf.math.is_nan(value)
                if tf.reduce_any(bad):
                    return path_of(variable)
    return None
