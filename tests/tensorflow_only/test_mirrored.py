"""Under `MirroredStrategy`, two replicas equal one device."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    assert_close,
    assert_same,
    batches,
    ignore_missing_gradients,
    native,
    small_model,
    train,
)
from reference import Sparse
from scenarios import Scenario

from tf_generic_adam import GenericAdam


def assert_mirrored(variables):
    for variable in variables:
        first, second = variable.value.values
        assert_same([first], [second])


def join(a, b):
    if isinstance(a, Sparse):
        return Sparse(np.r_[a.indices, b.indices], np.r_[a.values, b.values])
    return None if a is None else a + b


@ignore_missing_gradients
@pytest.mark.parametrize("seed", range(200, 206))
def test_custom_loop(strategy, seed):
    with strategy.scope():
        scenario = Scenario(seed)

    def step(per_replica):
        strategy.run(lambda g: scenario.optimizer.apply(g, scenario.weights), (per_replica,))

    step = tf.function(step) if seed % 3 else step
    for call in range(9):
        shares = [scenario.gradients(call) for _ in range(2)]
        tensors = [[native(*pair) for pair in zip(share, scenario.shapes)] for share in shares]
        step(
            strategy.experimental_distribute_values_from_function(
                lambda context, tensors=tensors: tensors[context.replica_id_in_sync_group]
            )
        )
        scenario.reference.apply([join(*pair) for pair in zip(*shares)])
        assert_close(scenario.weights, scenario.reference.x)
    assert_mirrored(scenario.weights + scenario.optimizer.variables)


@pytest.mark.parametrize(
    "make",
    [
        lambda: GenericAdam(0.01, epsilon=0.1, clipnorm=0.1, use_ema=True),
        lambda: GenericAdam(0.01, epsilon=0.1, clipvalue=0.01, gradient_accumulation_steps=2),
        lambda: keras.optimizers.LossScaleOptimizer(GenericAdam(epsilon=0.1, global_clipnorm=0.1)),
    ],
)
def test_fit_and_resume_on_one_device(strategy, make, tmp_path):
    with strategy.scope():
        model = small_model(make())
    single = small_model(make())
    for each in (model, single):
        train(each, 5)
    model.save(tmp_path / "model.keras")
    with strategy.scope():
        mirrored = keras.models.load_model(tmp_path / "model.keras")
    models = [single, model, mirrored, keras.models.load_model(tmp_path / "model.keras")]
    for each in models:
        each.optimizer.learning_rate = 0.02
        train(each, 3, start=5)
        assert_close(each.weights, single.get_weights())
    for each in (model, mirrored):
        assert_mirrored(each.weights + each.optimizer.variables)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_replicas_round_narrow_state_alike(strategy, state_dtype):
    with strategy.scope():
        model = small_model(GenericAdam(0.1, state_dtype=state_dtype))
    train(model, 5)
    assert_mirrored(model.weights + model.optimizer.variables)


@pytest.mark.parametrize("overflowing", [slice(0, 4), slice(4, 8)], ids=["first", "second"])
def test_an_overflow_on_either_replica_leaves_the_weights_alone(strategy, overflowing):
    with strategy.scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, dtype="mixed_float16")])
        model.compile(keras.optimizers.LossScaleOptimizer(GenericAdam(0.1), 8.0), "mse")
    before, x, y = model.get_weights(), np.ones((8, 1)), np.zeros((8, 1))
    y[overflowing] = 6e4
    gc.freeze()  # As before forking. It hides the wrapper from the collector's lists.
    try:
        model.fit(x, y, batch_size=8, shuffle=False, verbose=0)
    finally:
        gc.unfreeze()
    assert_same(model.weights, before)
    model.fit(x, np.full((8, 1), 9.0), batch_size=8, verbose=0)
    assert_close(model.weights, [weight + 0.1 for weight in before])


def test_optimizer_from_outside_the_scope(strategy):
    optimizer = GenericAdam()
    with strategy.scope(), pytest.raises(ValueError, match="strategy.scope"):
        optimizer.build(small_model().trainable_variables)


def test_16_bit_averages_are_swapped_exactly_on_each_replica(strategy):
    with strategy.scope():
        models = [small_model(GenericAdam(0.05, use_ema=True), "bfloat16") for _ in range(2)]
    for model, callbacks in zip(models, ([keras.callbacks.SwapEMAWeights()], [])):
        train(model, 3, epochs=2, validation_data=batches(1), callbacks=callbacks)
    assert_same(models[0].weights, models[1].weights)
    assert_mirrored(models[0].weights)
