"""Sums over TensorFlow's replicas, in dtypes and shapes that every collective takes."""

import collections
from typing import Any

import tensorflow as tf

# Smaller tensors share a collective. A larger one is not worth copying into a bucket.
_BUCKETED_VALUES = 2**20
_SPARE_INDEX = -(2**63)


def sum_over_replicas(values: Any) -> Any:
    """Sums a nest of tensors, `tf.IndexedSlices` and None. Every replica must call it.

    16-bit floats are summed in float32 and rounded once. Sparse rows stay rows, and may repeat.
    """
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return values
    flat = tf.nest.flatten(values)
    buckets: dict[object, dict[int, tf.Tensor]] = collections.defaultdict(dict)
    for i, value in enumerate(flat):
        if value is None or _has_no_values(value):
            continue
        if isinstance(value, tf.IndexedSlices):
            flat[i] = _joined_slices(value)
        else:
            sent = _widened(value)
            is_large = (sent.shape.num_elements() or 0) > _BUCKETED_VALUES
            buckets[i if is_large else sent.dtype.name][i] = sent
    for bucket in buckets.values():
        for i, total in context.all_reduce("SUM", bucket).items():
            flat[i] = tf.ensure_shape(tf.cast(total, flat[i].dtype), flat[i].shape)
    return tf.nest.pack_sequence_as(values, flat)


def join_over_replicas(rows: tf.Tensor) -> tf.Tensor:
    """The rows of all replicas, in the replicas' order. Any of them may have none."""
    context = tf.distribute.get_replica_context()
    joined = _gathered(rows, 0)
    counts = stack_over_replicas(tf.shape(rows, tf.int64)[0])
    parts = tf.split(joined, counts + 1, num=context.num_replicas_in_sync)
    kept = tf.cast(tf.concat([part[:-1] for part in parts], 0), rows.dtype)
    return tf.ensure_shape(kept, [None, *rows.shape[1:]])


def stack_over_replicas(value: tf.Tensor) -> tf.Tensor:
    """Every replica's `value`, of one shape, in a single collective."""
    context = tf.distribute.get_replica_context()
    own = tf.one_hot(context.replica_id_in_sync_group, context.num_replicas_in_sync)
    return sum_over_replicas(tf.cast(own, value.dtype)[(..., *[None] * value.shape.rank)] * value)


def _has_no_values(value: tf.Tensor | tf.IndexedSlices) -> bool:
    """Whether it is empty on every replica. A collective would crash on it."""
    shape = value.values.shape[1:] if isinstance(value, tf.IndexedSlices) else value.shape
    return bool(shape.num_elements() == 0)


def _joined_slices(own: tf.IndexedSlices) -> tf.IndexedSlices:
    """The spare rows are told by their index, so the host needs the indices and no counts."""
    indices, rows = _gathered(own.indices, _SPARE_INDEX), _gathered(own.values, 0)
    with tf.device("/device:CPU:0"):
        kept = tf.where(indices != _SPARE_INDEX)[:, 0]
        indices = tf.cast(tf.gather(indices, kept), own.indices.dtype)
    rows = tf.ensure_shape(tf.gather(rows, kept), [None, *own.values.shape[1:]])
    return tf.IndexedSlices(tf.cast(rows, own.values.dtype), indices, own.dense_shape)


def _gathered(rows: tf.Tensor, fill: int) -> tf.Tensor:
    """All replicas' rows, with a spare one after each's: a collective crashes on empty tensors."""
    sent = _widened(rows)
    spare = tf.fill(tf.concat([[1], tf.shape(sent)[1:]], 0), tf.constant(fill, sent.dtype))
    return tf.distribute.get_replica_context().all_gather(tf.concat([sent, spare], 0), axis=0)


def _widened(value: tf.Tensor) -> tf.Tensor:
    """NCCL takes no bfloat16, and of the integers only int64 lives on a GPU."""
    if not value.dtype.is_floating:
        return tf.cast(value, tf.int64)
    return tf.cast(value, tf.float64 if value.dtype == tf.float64 else tf.float32)
