"""Weighs each compiled loss so that the workers' shares add up to the joined batch's loss.

A share counts by its number of examples. That is wrong for a loss that sums, or that averages
over a mask or over sample weights, so each of those gets a factor of its own.
"""

from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_generic_adam._compat.distribute import mask_of


def divisor(loss: keras.Loss, y_true: Any, y_pred: Any, weights: Any) -> tf.Tensor | None:
    """What `loss` divides by, unless that is proportional to the number of examples."""
    tensors = keras.tree.map_structure(
        lambda x: keras.ops.convert_to_tensor(x, loss.dtype), (y_true, y_pred)
    )
    values = loss.call(*tensors)
    if _sums(loss) or values.shape.rank == 0:
        return None
    parts = [mask for mask in (mask_of(y_pred), mask_of(values)) if mask is not None]
    if loss.reduction == "mean_with_sample_weight" and weights is not None:
        parts.append(weights)
    if not parts:
        return None
    rank, product = max(part.shape.rank for part in parts), 1.0
    for part in parts:
        product *= tf.cast(part, tf.float64)[(..., *[None] * (rank - part.shape.rank))]
    return tf.reduce_sum(product)


def reweighted(
    loss: keras.Loss, *args: Any, fraction: tf.Tensor, totals: Iterator[tf.Tensor]
) -> tf.Tensor:
    """The value of `loss` for a share with `fraction` of the examples, divided by `fraction`."""
    value = loss(*args)
    if _sums(loss):
        part = tf.ones_like(fraction)
    elif (own := divisor(loss, *args)) is not None:
        part = tf.math.divide_no_nan(own, next(totals))
    else:
        return value
    return value * tf.cast(tf.math.divide_no_nan(part, fraction), value.dtype)


def _sums(loss: keras.Loss) -> bool:
    return loss.reduction in ("sum", "none", None)
