"""Under `MirroredStrategy`, two replicas equal one device."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, assert_same, ignore_missing_gradients, native, small_model, train
from reference import Sparse
from scenarios import SHAPES, Scenario

from tf_generic_adam import GenericAdam


def assert_mirrored(variables):
    for variable in variables:
        if hasattr(variable.value, "values"):
            assert_same(variable.value.values[:1], variable.value.values[1:])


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
        tensors = [[native(*pair) for pair in zip(share, SHAPES)] for share in shares]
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
        assert_mirrored(each.weights)


def test_replicas_round_bfloat16_state_alike(strategy):
    with strategy.scope():
        model = small_model(GenericAdam(0.1, state_dtype="bfloat16"))
    train(model, 5)
    assert_mirrored(model.weights)


def test_optimizer_from_outside_the_scope(strategy):
    optimizer = GenericAdam()
    with strategy.scope(), pytest.raises(ValueError, match="strategy.scope"):
        optimizer.build(small_model().trainable_variables)
