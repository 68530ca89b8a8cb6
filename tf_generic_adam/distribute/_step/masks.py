"""Reads and attaches Keras' masks, and joins the replicas' batches together with theirs."""

from typing import Any

import keras
import tensorflow as tf

from tf_generic_adam.distribute._step.context import StepContext, with_gradient_of
from tf_generic_adam.distribute._step.replica_batch import Nest, is_batch


def mask_of(value: Any) -> tf.Tensor | None:
    layer = _Mask(None)
    if tf.is_tensor(value):
        layer(value)
    return layer.received


def with_mask(value: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    return value if mask is None else _Mask(mask)(value)


def joined(context: StepContext, arguments: Nest, factor: tf.Tensor | None = None) -> Nest:
    """`arguments`, with all replicas' rows and their mask in place of each batch.

    The gradient that flows back to this replica's rows is multiplied by `factor`.
    """

    def one(rows: Any) -> Any:
        if not is_batch(rows):
            return rows
        mask = mask_of(rows)
        if factor is not None and rows.dtype.is_floating:
            rows = with_gradient_of(rows * tf.cast(factor, rows.dtype), rows)
        return with_mask(context.joined(rows), None if mask is None else context.joined(mask))

    return tf.nest.map_structure(one, arguments)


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
