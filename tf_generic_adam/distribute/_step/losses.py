"""Makes each replica's loss such that their mean by examples is the joined batch's loss.

An ordinary loss, a mean over the examples, is so already. One that sums, or that averages over
a mask or over sample weights, needs a factor. One that returns a single number for the batch,
such as Dice, needs the outputs of all replicas.
"""

import functools
from typing import Any

import keras
import tensorflow as tf

from tf_generic_adam.distribute._step.collectives import OwnShare, with_gradient_of


class SharedLoss:
    """Stands in for a loss while a step is traced."""

    def __init__(self, loss: keras.Loss) -> None:
        self._loss = loss

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loss, name)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        loss, share = self._loss, tf.distribute.get_replica_context()
        values = _unreduced(loss, y_true, y_pred)
        if values.shape.rank == 0:
            share.peers.note_joined_loss(loss.name)
            arguments = (y_true, y_pred, sample_weight)
            value = loss(*keras.tree.map_structure(functools.partial(_joined, share), arguments))
            return with_gradient_of(_counted_whole(value), value)
        value = loss(y_true, y_pred, sample_weight)
        if loss.reduction == "sum":
            return _counted_whole(value)
        if loss.reduction in ("none", None):
            return with_gradient_of(_counted_whole(value), value)
        parts = [mask for mask in map(_mask_of, (y_pred, values)) if mask is not None]
        if loss.reduction == "mean_with_sample_weight" and sample_weight is not None:
            parts.append(tf.convert_to_tensor(sample_weight))
        if not parts:
            return value
        own = tf.stack([_divisor(parts), tf.cast(share.examples, tf.float64)])
        part, fraction = tf.unstack(tf.math.divide_no_nan(own, share.total(own)))
        return value * tf.cast(tf.math.divide_no_nan(part, fraction), value.dtype)


def shared_activity_regularizer(regularizer: Any) -> Any:
    """Older releases of Keras sum an activity penalty over the batch, where newer ones average."""
    return (lambda x: _counted_whole(regularizer(x))) if _sums_activity() else regularizer


@functools.cache
def _sums_activity() -> bool:
    with tf.init_scope():
        layer = keras.layers.Identity(activity_regularizer="l1", dtype="float32")
        layer(tf.fill((2, 1), 100.0))
        return round(float(layer.losses[0])) == 2


def _counted_whole(value: tf.Tensor) -> tf.Tensor:
    """Undoes the weight that the replica's results are about to get."""
    share: OwnShare = tf.distribute.get_replica_context()
    factor = tf.math.divide_no_nan(share.total(share.examples), share.examples)
    return value * tf.cast(factor, value.dtype)


def _unreduced(loss: keras.Loss, *tensors: Any) -> tf.Tensor:
    """Only the shape and the mask of this are used, so TensorFlow prunes the arithmetic."""
    if type(loss).__call__ is not keras.Loss.__call__:
        return tf.convert_to_tensor(loss(*tensors))
    convert = functools.partial(keras.ops.convert_to_tensor, dtype=loss.dtype)
    return convert(loss.call(*keras.tree.map_structure(convert, tensors)))


def _divisor(parts: list[tf.Tensor]) -> tf.Tensor:
    rank, product = max(part.shape.rank for part in parts), 1.0
    for part in parts:
        product *= tf.cast(part, tf.float64)[(..., *[None] * (rank - part.shape.rank))]
    return tf.reduce_sum(product)


def _joined(share: OwnShare, rows: Any) -> Any:
    if not tf.is_tensor(rows) or rows.shape.rank == 0:
        return rows
    mask = _mask_of(rows)
    return share.joined(rows) if mask is None else _Mask(share.joined(mask))(share.joined(rows))


def _mask_of(value: Any) -> tf.Tensor | None:
    layer = _Mask(None)
    if tf.is_tensor(value):
        layer(value)
    return layer.received


class _Mask(keras.Layer):
    """Keras shows a tensor's mask to layers alone, and lets them alone attach one."""

    def __init__(self, attached: tf.Tensor | None) -> None:
        super().__init__(autocast=False, name="mask")
        self.attached, self.received = attached, None

    def call(self, x: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        self.received = mask
        return tf.identity(x)

    def compute_mask(self, x: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor | None:
        return self.attached
