"""The row indices of a sparse gradient on TensorFlow: checks them, and finds the distinct ones."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_generic_adam._compat.tensorflow import is_tracing_for_xla
from tf_generic_adam._types import Tensor, Variable
from tf_generic_adam._variables import path_of

# XLA compiles for each length, so there are few: 64, 128, 256 and so on.
_LENGTHS = 2 ** np.arange(6, 32)


class Distinct(NamedTuple):
    """The distinct indices, padded to a length that depends only on how many were given."""

    # Each index once, and then negative numbers.
    rows: Tensor
    # For each given index, its place in `rows`.
    places: Tensor
    length: Tensor


def check_range(indices: Tensor, table: Variable) -> tf.Operation:
    height = table.shape[0]
    message = f"Row indices for {path_of(table)} must be in [0, {height}). Received:"
    is_valid = tf.reduce_all((indices >= 0) & (indices < height))
    return tf.raw_ops.Assert(condition=is_valid, data=[message, indices], summarize=20)


def distinct(indices: Tensor, height: int) -> Distinct:
    """The distinct `indices` into a table of `height` rows, which may be up to 2³¹."""
    indices = tf.cast(indices, tf.int32)
    places = _places_by_sorting(indices) if is_tracing_for_xla() else tf.unique(indices).idx
    lengths = tf.constant(np.minimum(_LENGTHS, min(height, 2**31 - 1)), tf.int32)
    count = tf.reduce_min(tf.where(lengths >= tf.size(indices), lengths, lengths[-1]))
    return Distinct(tf.math.unsorted_segment_max(indices, places, count), places, count)


def _places_by_sorting(indices: Tensor) -> Tensor:
    """XLA's own `unique` would go through the indices one by one."""
    order = tf.argsort(indices)
    ordered = tf.gather(indices, order)
    is_first = ordered != tf.concat([ordered[:1] - 1, ordered[:-1]], 0)
    ranks = tf.cumsum(tf.cast(is_first, tf.int32)) - 1
    return tf.math.unsorted_segment_sum(ranks, order, tf.size(order))
