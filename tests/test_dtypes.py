"""16-bit weights, 16-bit state and mixed precision."""

import keras
import numpy as np
import pytest
from helpers import apply, assert_same, small_model, train, value, variables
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


def slots(optimizer, name):
    return [v for v in optimizer.variables if v.name.endswith(f"_{name}")]


def test_bfloat16_state_is_half_the_size_and_keeps_moving():
    weights, optimizer = variables([np.zeros(4000)]), GenericAdam(state_dtype="bfloat16")
    reference = Reference([np.zeros(1)])
    for size in [1.0] * 1000 + [0.3] * 500:
        apply(optimizer, [np.full(4000, size)], weights)
        reference.apply([[size]])
    (momentum,), (root,) = slots(optimizer, "momentum"), slots(optimizer, "root")
    assert momentum.dtype == root.dtype == "bfloat16"
    # Rounding to nearest would have frozen v. Here each value is noisy and their mean is right.
    assert value(root).mean() == pytest.approx(reference.v[0][0] ** 0.5, rel=3e-3)
    assert value(momentum).mean() == pytest.approx(0.3, rel=1e-3)
    assert value(weights[0]).mean() == pytest.approx(reference.x[0][0], rel=3e-3)


def test_bfloat16_rounding_is_reproducible_whatever_the_packing():
    def run(pack):
        weights = variables([np.zeros((5, 3)), np.zeros(40), np.zeros(())])
        optimizer, random = GenericAdam(0.1, state_dtype="bfloat16"), np.random.RandomState(0)
        optimizer._runtime.packs &= pack
        for _ in range(5):
            apply(optimizer, [random.normal(size=tuple(w.shape)) for w in weights], weights)
        return slots(optimizer, "momentum") + slots(optimizer, "root")

    assert_same(run(pack=True), run(pack=False))
