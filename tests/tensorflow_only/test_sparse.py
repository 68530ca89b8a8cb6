"""Sparse gradients on tables that are large enough for the row-by-row path."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import apply, assert_close, assert_same, native, value, variables
from reference import Reference, Sparse

from tf_generic_adam import GenericAdam

SHAPE = (20_000, 64)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_any_number_of_rows(mode, lazy):
    random = np.random.RandomState(0)
    start = [random.normal(size=SHAPE)]
    options = dict(learning_rate=0.1, lazy=lazy, weight_decay=0.1, clipnorm=50.0, epsilon=1e-3)
    weights, optimizer, reference = (
        variables(start),
        GenericAdam(**options),
        Reference(start, **options),
    )
    optimizer.build(weights)

    def step(indices, values):
        optimizer.apply([tf.IndexedSlices(values, indices)], weights)

    if mode != "eager":
        signature = [tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, 64])]
        step = tf.function(step, input_signature=signature, jit_compile=mode == "xla")
    for count in (1, 1200, 0, 30_000):
        rows = Sparse(random.randint(SHAPE[0], size=count), random.normal(size=(count, 64)))
        step(tf.constant(rows.indices), tf.constant(rows.values, tf.float32))
        reference.apply([rows])
        assert_close(weights, reference.x)


@pytest.mark.parametrize("shape", [(40_009,), (4001, 10), (1201, 3, 11), (131, 300)], ids=str)
def test_rows_of_any_width(shape):
    random = np.random.RandomState(0)
    start = [random.normal(size=shape)]
    weights, optimizer, reference = variables(start), GenericAdam(), Reference(start)
    for indices in ([0, 7, shape[0] - 1], [7, 7, shape[0] - 2]):
        rows = Sparse(indices, random.normal(size=(3, *shape[1:])))
        apply(optimizer, [rows], weights)
        reference.apply([rows])
    assert_close(weights, reference.x, 1e-6)


@pytest.mark.parametrize(
    "dtype, state_dtype", [("float32", "bfloat16"), ("float32", "int8"), ("float16", None)]
)
def test_sparse_equals_dense_in_16_bits(dtype, state_dtype):
    def run(sparse):
        weights, optimizer = (
            variables([np.ones(SHAPE)], dtype),
            GenericAdam(state_dtype=state_dtype),
        )
        for indices in ([5, 5, 7], [7, 19_999, 0], [1, 2, 3]):
            rows = native(Sparse(indices, np.full((3, 64), 0.375)), SHAPE, dtype)
            optimizer.apply([rows if sparse else tf.convert_to_tensor(rows)], weights)
        return weights

    assert_close(run(sparse=True), [value(w) for w in run(sparse=False)], 1e-6)


@pytest.mark.parametrize("clip", ["clipnorm", "clipvalue", "global_clipnorm"])
@pytest.mark.parametrize("rows", [2, 2**16])
def test_repeated_rows_are_summed_before_clipping(clip, rows):
    weights = variables([np.zeros(rows)])
    apply(GenericAdam(1.0, epsilon=1.0, **{clip: 1.0}), [Sparse([0, 0], [3.0, 4.0])], weights)
    assert value(weights[0])[0] == pytest.approx(-0.5)


@pytest.mark.parametrize("index", [-1, 20_000])
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_a_row_out_of_range_changes_nothing(index, wrap):
    weights, optimizer = variables([np.zeros(3), np.zeros(SHAPE)]), GenericAdam()
    optimizer.build(weights)
    before = [value(v) for v in weights + optimizer.variables]

    def step(indices):
        optimizer.apply([tf.ones(3), tf.IndexedSlices(tf.ones((2, 64)), indices)], weights)

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"w1 must be in \[0, 20000\)"):
        wrap(step)(tf.constant([0, index]))
    assert_same(weights + optimizer.variables, before)


@pytest.mark.parametrize("lazy", [False, True])
def test_embedding_fit_is_the_same_with_and_without_model_xla(lazy):
    def run(jit_compile):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((3,), dtype="int32"), keras.layers.Embedding(*SHAPE)])
        optimizer = keras.optimizers.LossScaleOptimizer(GenericAdam(0.1, lazy=lazy))
        model.compile(optimizer, "mse", jit_compile=jit_compile)
        ids = np.arange(60).reshape(20, 3) % 17
        model.fit(ids, np.ones((20, 3, 64)), batch_size=8, shuffle=False, verbose=0)
        return model.get_weights()

    assert_close(run(True), run(False))
