"""A rate or a decay that leaves its range never reaches the weights."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, apply, assert_close, assert_same, small_model, train, value, variables
from reference import Sparse

from tf_generic_adam import GenericAdam


class TurnsBad(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, bad):
        self.bad = bad

    def __call__(self, step):
        return keras.ops.where(keras.ops.equal(step, 3), self.bad, 0.01)


@pytest.mark.parametrize(
    "name, bad, options, model_xla",
    [
        ("learning_rate", np.nan, {}, False),
        ("learning_rate", np.nan, {"skip_nonfinite": True}, True),
        ("learning_rate", np.inf, {"gradient_accumulation_steps": 2}, True),
        ("learning_rate", -1.0, {"use_ema": True, "ema_momentum": 0.0}, True),
        ("weight_decay", np.nan, {}, True),
        ("weight_decay", -1.0, {"jit_compile": False}, False),
    ],
)
def test_fit_raises_and_keeps_the_last_good_weights(name, bad, options, model_xla):
    model, control = (
        small_model(
            GenericAdam(**{name: TurnsBad(bad)}, **options),
            jit_compile=model_xla and BACKEND != "torch" or BACKEND == "jax",
        )
        for _ in range(2)
    )
    calls = options.get("gradient_accumulation_steps", 1)
    train(control, 3 * calls)
    # TensorFlow has its own class for a failed assertion.
    with pytest.raises(Exception, match=f"`{name}` has left"):
        train(model, 6 * calls)
    assert_same(model.weights, control.weights)


def test_a_function_as_the_rate():
    rates = [0.1]
    weights, optimizer = variables([0.0]), GenericAdam(lambda: rates[-1])
    apply(optimizer, [1.0], weights)
    rates.append(np.nan)
    with pytest.raises(Exception, match="`learning_rate` has left"):
        apply(optimizer, [1.0], weights)
    assert_close(weights, [-0.1])


@pytest.mark.filterwarnings("ignore:`lazy=True`")
@pytest.mark.parametrize("lazy", [False, True])
def test_zeroing_the_step_keeps_the_bias_correction_of_a_lone_row(lazy):
    weights, optimizer = variables([np.zeros((10_000, 4))]), GenericAdam(0.1, lazy=lazy)
    for call in range(31):
        if call == 30:
            optimizer.iterations.assign(0)
            before = value(weights[0])[8000]
        apply(optimizer, [Sparse([8000], np.ones((1, 4)))], weights)
    np.testing.assert_allclose(before - value(weights[0])[8000], 0.1, rtol=1e-4)
