"""Lets a multi-worker strategy make variables of any numeric dtype."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_generic_adam._compat.tensorflow import last_variable_creator

# The chief sends each variable's first value to the other workers, but not in these dtypes.
_UNSENT = (tf.bfloat16, tf.int8, tf.uint8, tf.int16, tf.uint16, tf.uint32, tf.uint64)


@contextlib.contextmanager
def any_dtype() -> Iterator[None]:
    """Inside a strategy's scope, widens such a first value to be sent, and narrows it again."""
    with last_variable_creator(_narrow), tf.variable_creator_scope(_widen):
        yield


def _widen(create: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
    dtype = options.get("dtype") or getattr(options["initial_value"], "dtype", tf.float32)
    if (dtype := tf.as_dtype(dtype)) not in _UNSENT:
        return create(**options)
    return create(stored_as=dtype, **_cast(options, tf.float32 if dtype.is_floating else tf.int64))


def _narrow(
    create: Callable[..., tf.Variable], stored_as: tf.DType | None = None, **options: Any
) -> tf.Variable:
    return create(**(_cast(options, stored_as) if stored_as else options))


def _cast(options: dict[str, Any], dtype: tf.DType) -> dict[str, Any]:
    def initial_value() -> tf.Tensor:
        value = options["initial_value"]
        value = tf.convert_to_tensor(value() if callable(value) else value, options.get("dtype"))
        return tf.cast(value, dtype)

    return options | {"initial_value": initial_value, "dtype": dtype}
