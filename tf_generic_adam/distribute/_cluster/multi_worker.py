"""TensorFlow's multi-worker strategy, for variables of any numeric dtype and with NCCL."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

# The chief sends each variable's first value to the other workers, but not in these dtypes.
_UNSENT = (tf.bfloat16, tf.int8, tf.uint8, tf.int16, tf.uint16, tf.uint32, tf.uint64)


class MultiWorkerMirroredStrategy(tf.distribute.MultiWorkerMirroredStrategy):
    """TensorFlow's strategy, which can also make variables of the dtypes that it cannot send.

    Such a variable's first value is widened before the chief sends it, and narrowed again after.
    """

    @contextlib.contextmanager
    def scope(self) -> Iterator[tf.distribute.Strategy]:
        # A new variable passes the creators from the innermost outwards.
        with tf.variable_creator_scope(_narrow), super().scope(), tf.variable_creator_scope(_widen):
            yield self


def communication(gpus: int) -> tf.distribute.experimental.CommunicationOptions:
    """NCCL if there are GPUs. Left to choose, TensorFlow would use a slower ring over gRPC."""
    kinds = tf.distribute.experimental.CommunicationImplementation
    return tf.distribute.experimental.CommunicationOptions(
        implementation=kinds.NCCL if gpus else kinds.AUTO
    )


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
