"""Merges the rows of a sparse gradient that all replicas look up alike, such as positions.

One process has a row for each token that it looks up, and so have the replicas together. But for
`Embedding(arange(n))` one process has n rows, and each replica has those n again. Stock Adam
squares each row on its own, so it can tell the difference.

So such rows carry their place in the lookup through the exchange, as a multiple of the table's
length added to their index. Rows of the same place and index are then summed.
"""

import keras
import tensorflow as tf

from tf_generic_adam.distribute._step.graphs import BatchGraph


def marked(gradient: object, table: keras.Variable, graph: BatchGraph) -> tf.IndexedSlices | None:
    """The `gradient` of `table` with its shared rows marked. None if it has no such rows."""
    if not isinstance(gradient, tf.IndexedSlices):
        return None
    lookups = _lookups(gradient.indices)
    shared = [not graph.depends_on_examples(indices) for indices in lookups]
    if not any(shared):
        return None
    parts, first = [tf.cast(indices, tf.int64) for indices in lookups], 1
    for i, indices in enumerate(parts):
        if shared[i]:
            places = first + tf.range(tf.size(indices, tf.int64))
            parts[i] = indices + table.shape[0] * places
            first += tf.size(indices, tf.int64)
    return tf.IndexedSlices(gradient.values, tf.concat(parts, 0), gradient.dense_shape)


def merged(total: tf.IndexedSlices, length: int) -> tf.IndexedSlices:
    """The joined `marked` rows of all replicas, as one process would have them.

    `length` is the table's.
    """
    alone = -1 - tf.range(tf.size(total.indices, tf.int64))
    keys, groups = tf.unique(tf.where(total.indices < length, alone, total.indices))
    return tf.IndexedSlices(
        tf.math.unsorted_segment_sum(total.values, groups, tf.size(keys)),
        tf.math.unsorted_segment_max(total.indices % length, groups, tf.size(keys)),
        total.dense_shape,
    )


def _lookups(indices: tf.Tensor) -> list[tf.Tensor]:
    """The indices of each lookup in a table, which the tape has concatenated."""
    if indices.op.type == "Cast":
        return _lookups(indices.op.inputs[0])
    if indices.op.type == "ConcatV2":
        return [each for part in indices.op.inputs[:-1] for each in _lookups(part)]
    return [indices]
