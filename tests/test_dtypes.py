"""16-bit weights and mixed precision."""

import keras
import numpy as np
import pytest
from helpers import apply, small_model, train, value, variables
from reference import Reference

from tf_generic_adam import GenericAdam

SPACING = {"float16": 2.0**-10, "bfloat16": 2.0**-7}


@pytest.mark.parametrize("dtype", SPACING)
@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1, "gradient_accumulation_steps": 2}])
def test_small_steps_add_up(dtype, options):
    start, options = [np.ones(3), np.zeros(2)], options | dict(learning_rate=2e-4, use_ema=True)
    weights, optimizer = variables(start, dtype), GenericAdam(**options)
    reference, gradients = Reference(start, **options), [np.full(3, 2.0**-10), np.ones(2)]
    for _ in range(200):
        apply(optimizer, gradients, weights)
        reference.apply(gradients)
    for expected in (reference.x, reference.average):
        for weight, x in zip(weights, expected):
            np.testing.assert_allclose(value(weight), x, rtol=SPACING[dtype] / 2)
        optimizer.finalize_variable_values(weights)


@pytest.mark.parametrize("dtype", SPACING)
def test_an_assigned_weight_prevails_over_its_master_copy(dtype):
    weights, optimizer = variables([np.full(2, 100.0)], dtype), GenericAdam(1e-3)
    apply(optimizer, [np.ones(2)], weights)
    weights[0].assign(np.zeros(2))
    apply(optimizer, [np.ones(2)], weights)
    np.testing.assert_allclose(value(weights[0]), -1e-3, rtol=SPACING[dtype])


def test_dtypes_mix_in_one_optimizer(float64):
    dtypes = ["float16", "float64", "float32", "float64", "bfloat16", "float32"]
    weights = [keras.Variable(np.zeros(3), dtype=dtype) for dtype in dtypes]
    apply(GenericAdam(0.1, epsilon=1.0, global_clipnorm=18**0.5), [np.full(3, 4.0)] * 6, weights)
    for weight in weights:
        tolerance = (SPACING | {"float32": 1e-6, "float64": 1e-12})[weight.dtype]
        np.testing.assert_allclose(value(weight), -0.05, rtol=tolerance)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float16", "bfloat16"])
def test_low_precision_training_follows_float32(policy):
    exact = small_model(GenericAdam(0.01))
    model = small_model(keras.optimizers.LossScaleOptimizer(GenericAdam(0.01), 2.0**8), policy)
    model.set_weights(exact.get_weights())
    losses = [train(m, 10, epochs=3).history["loss"] for m in (model, exact)]
    np.testing.assert_allclose(*losses, rtol=0.02)
    assert losses[0][-1] < 0.95 * losses[0][0]
