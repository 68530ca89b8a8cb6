"""Sums over replicas, through real collectives."""

import numpy as np
import pytest
import tensorflow as tf

from tf_generic_adam._backend.replicas import sum_over_replicas


def summed(strategy, make, traced):
    def run():
        numbers = strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(context.replica_id_in_sync_group)
        )
        return strategy.run(lambda number: sum_over_replicas(make(number)), (numbers,))

    return strategy.experimental_local_results((tf.function(run) if traced else run)())


@pytest.mark.parametrize("traced", [False, True])
def test_mixed_dtypes_and_none(strategy, traced):
    dtypes = ["bfloat16", "float16", "float32", "float64", "int32", "int64"]

    def make(number):
        values = {dtype: tf.cast([number, 2], dtype) for dtype in dtypes}
        return values | {"none": None, "large": tf.ones(2**20 + 1)}

    for result in summed(strategy, make, traced):
        assert result["none"] is None and (result["large"].numpy() == 2).all()
        for dtype in dtypes:
            assert result[dtype].dtype == dtype and result[dtype].numpy().tolist() == [1, 4]


@pytest.mark.parametrize("counts", [(0, 0), (0, 2), (3, 1)])
def test_sparse_rows_even_if_there_are_none(strategy, counts):
    def make(number):
        indices = tf.range(tf.gather(counts, number))
        rows = tf.cast(indices[:, None] + [10, 20] * (number + 1)[None], "bfloat16")
        return tf.IndexedSlices(rows, indices, tf.constant([5, 2]))

    indices = [i for count in counts for i in range(count)]
    rows = [[i + 10 * n, i + 20 * n] for n, count in enumerate(counts, 1) for i in range(count)]
    for result in summed(strategy, make, traced=True):
        assert result.indices.numpy().tolist() == indices and result.dtype == tf.bfloat16
        np.testing.assert_array_equal(result.values.numpy().astype("f"), np.reshape(rows, (-1, 2)))


def test_one_replica_changes_nothing():
    values = [tf.ones(2), None]
    assert sum_over_replicas(values) is values
