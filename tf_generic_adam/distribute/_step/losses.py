"""Scales each replica's loss, so that their mean by examples is the whole batch's loss.

An ordinary loss, a mean over the examples, needs nothing. One that sums, or that averages over a
mask or over sample weights, needs a factor. One that returns a single number for the batch, such as
Dice, needs the outputs of all replicas.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_generic_adam.distribute._step.context import StepContext, with_gradient_of


class LossProxy:
    """Takes the place of a `keras.Loss` while a step is traced, and returns the scaled loss."""

    def __init__(self, loss: keras.Loss) -> None:
        self._loss = loss

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loss, name)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        loss, context = self._loss, tf.distribute.get_replica_context()
        values = _unreduced(loss, y_true, y_pred)
        if values.shape.rank == 0:
            context.collectives.note_joined(f"loss '{loss.name}'")
            arguments = (y_true, y_pred, sample_weight)
            value = loss(*keras.tree.map_structure(functools.partial(_joined, context), arguments))
            return with_gradient_of(_scaled_to_sum(value), value)
        value = loss(y_true, y_pred, sample_weight)
        if loss.reduction == "sum":
            return _scaled_to_sum(value)
        if loss.reduction in ("none", None):
            return with_gradient_of(_scaled_to_sum(value), value)
        parts = [mask for mask in map(_mask_of, (y_pred, values)) if mask is not None]
        if loss.reduction == "mean_with_sample_weight" and sample_weight is not None:
            parts.append(tf.convert_to_tensor(sample_weight))
        if not parts:
            return value
        own = tf.stack([_divisor(parts), tf.cast(context.examples, tf.float64)])
        part, fraction = tf.unstack(tf.math.divide_no_nan(own, context.total(own)))
        return value * tf.cast(tf.math.divide_no_nan(part, fraction), value.dtype)


def regularizer_proxy(regularizer: keras.Regularizer) -> Callable[[tf.Tensor], tf.Tensor]:
    """An activity regularizer that is scaled like a loss.

    Older releases of Keras sum its penalty over the batch, where newer ones average it.
    """
    return (lambda x: _scaled_to_sum(regularizer(x))) if _sums_activity() else regularizer


@functools.cache
def _sums_activity() -> bool:
    """Whether this release of Keras sums an activity penalty over the batch."""
    with tf.init_scope():
        layer = keras.layers.Identity(activity_regularizer="l1", dtype="float32")
        layer(tf.fill((2, 1), 100.0))
        return round(float(layer.losses[0])) == 2


def _scaled_to_sum(value: tf.Tensor) -> tf.Tensor:
    """Scales `value` so that the replicas' mean by examples is the sum of their values."""
    context: StepContext = tf.distribute.get_replica_context()
    factor = tf.math.divide_no_nan(context.total(context.examples), context.examples)
    return value * tf.cast(factor, value.dtype)


def _unreduced(loss: keras.Loss, *tensors: Any) -> tf.Tensor:
    """The loss before its reduction.

    Only its shape and its mask are used, so TensorFlow prunes the arithmetic.
    """
    if type(loss).__call__ is not keras.Loss.__call__:
        return tf.convert_to_tensor(loss(*tensors))
    convert = functools.partial(keras.ops.convert_to_tensor, dtype=loss.dtype)
    return convert(loss.call(*keras.tree.map_structure(convert, tensors)))


def _divisor(parts: list[tf.Tensor]) -> tf.Tensor:
    """What Keras divides a loss's sum by: the total of the masks times the sample weights."""
    rank, product = max(part.shape.rank for part in parts), 1.0
    for part in parts:
        product *= tf.cast(part, tf.float64)[(..., *[None] * (rank - part.shape.rank))]
    return tf.reduce_sum(product)


def _joined(context: StepContext, rows: Any) -> Any:
    """All replicas' `rows`, with their Keras mask. Anything but a batch is returned as it is."""
    if not tf.is_tensor(rows) or rows.shape.rank == 0:
        return rows
    mask = _mask_of(rows)
    return (
        context.joined(rows) if mask is None else _Mask(context.joined(mask))(context.joined(rows))
    )


def _mask_of(value: Any) -> tf.Tensor | None:
    layer = _Mask(None)
    if tf.is_tensor(value):
        layer(value)
    return layer.received


class _Mask(keras.Layer):
    """Reads a tensor's mask and attaches another, which Keras lets only a layer do."""

    def __init__(self, attached: tf.Tensor | None) -> None:
        super().__init__(autocast=False, name="mask")
        self.attached, self.received = attached, None

    def call(self, x: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        self.received = mask
        return tf.identity(x)

    def compute_mask(self, x: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor | None:
        return self.attached
