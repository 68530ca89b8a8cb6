"""16-bit weights and mixed precision."""

import keras
import numpy as np
import pytest
from helpers import (
    apply,
    assert_close,
    batches,
    compiled_apply,
    small_model,
    train,
    value,
    variables,
)
from reference import Reference

from tf_generic_adam import GenericAdam
from tf_generic_adam._state import remainder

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
def test_an_assigned_weight_prevails_over_its_remainder(dtype):
    weights, optimizer = variables([np.full(2, 100.0)], dtype), GenericAdam(1e-3)
    apply(optimizer, [np.ones(2)], weights)
    weights[0].assign(np.zeros(2))
    apply(optimizer, [np.ones(2)], weights)
    np.testing.assert_allclose(value(weights[0]), -1e-3, rtol=SPACING[dtype])


def tensor(array, dtype):
    return keras.ops.cast(keras.ops.convert_to_tensor(array), dtype)


@pytest.mark.parametrize("dtype", SPACING)
def test_a_weight_and_its_remainder_are_float32_exactly(dtype):
    random = np.random.RandomState(0)
    powers = 2.0 ** np.arange(-13, 15)[:, None] * [
        1,
        1 - 2**-24,
        1 + 2**-23,
        1 + SPACING[dtype] / 2,
    ]
    sizes = np.concatenate([2 ** random.uniform(-14, 15, 5000), powers.ravel(), [0]])
    exact = np.concatenate([sizes, -sizes]).astype("float32")
    rounded, rest = remainder.split(tensor(exact, "float32"), dtype, "int16", None)
    np.testing.assert_array_equal(value(remainder.join(rounded, rest)), exact)
    assert (abs(value(rounded) - exact) <= abs(exact) * SPACING[dtype] / 2).all()
    # A float32 copy of an older file loses its last bit at most.
    old = tensor(exact, dtype), tensor(remainder.of_copy(exact, dtype, "int16"), "int16")
    np.testing.assert_allclose(value(remainder.join(*old)), exact, rtol=2**-23)


@pytest.mark.parametrize("remainder_dtype", ["int16", "int8"])
@pytest.mark.parametrize("dtype", SPACING)
def test_no_remainder_changes_an_assigned_value(dtype, remainder_dtype):
    limits = np.iinfo(remainder_dtype)
    grid = np.meshgrid([0, 1, -1, 0.75, 2**-14, 2**-20, 6e4], [limits.min, -8, 0, limits.max & -8])
    assigned, rest = tensor(grid[0].astype("f"), dtype), tensor(grid[1], remainder_dtype)
    rounded, _ = remainder.split(remainder.join(assigned, rest), dtype, remainder_dtype, None)
    np.testing.assert_array_equal(value(rounded), value(assigned))


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_nan_shows_in_a_16_bit_weight_and_overflow_does_not(state_dtype):
    weights = variables([[1.0, 6e4]], "float16")
    apply(GenericAdam(1e4, state_dtype=state_dtype), [[np.nan, -1.0]], weights)
    np.testing.assert_array_equal(value(weights[0]), [np.nan, 65504])


def test_steps_below_the_grain_of_8_bits_add_up():
    """At 0.75, that grain is 1.5e-5. With β = θ = 0 each step is the rate, whatever the state."""
    rate, steps, weights = 4e-6, 5000, variables([np.full(64, 0.75)], "bfloat16")
    optimizer = GenericAdam(rate, 0.0, 0.0, state_dtype="int8", use_ema=True, ema_momentum=0.999)
    step, gradients = compiled_apply(optimizer, weights), [keras.ops.ones(64, "bfloat16")]
    for _ in range(steps):
        step(gradients)
    slots = optimizer._state.slot_variables.by_key
    moved = 0.75 - value(remainder.join(weights[0].value, slots["0.weights_remainder"].value))
    np.testing.assert_allclose(moved, 0.02, atol=2e-4)
    average = remainder.join(slots["0.average"].value, slots["0.average_remainder"].value)
    lag = 999 * (1 - 0.999 ** (steps - 1))
    assert 0.75 - value(average).mean() == pytest.approx(rate * (steps - lag), rel=0.03)


@pytest.mark.parametrize("state_dtype, size", [(None, 10), ("int8", 3)])
def test_bytes_for_a_16_bit_weight(state_dtype, size):
    optimizer = GenericAdam(state_dtype=state_dtype)
    optimizer.build(variables([np.zeros((10_000, 10)), np.zeros(1000), np.zeros(900)], "bfloat16"))
    assert sum(x.nbytes for x in optimizer.get_weights()) / 101_900 == pytest.approx(size, abs=0.01)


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


@pytest.mark.parametrize("saved, loaded", [(None, "int8"), ("int8", None)])
def test_a_remainder_changes_its_width_with_the_state_dtype(saved, loaded, tmp_path):
    def true_kernel(model):
        rest = model.optimizer._state.slot_variables.by_key["0.weights_remainder"].value
        return value(
            remainder.join(model.weights[0].value, keras.ops.reshape(rest[0, :16], (4, 4)))
        )

    model, other = (small_model(GenericAdam(state_dtype=x), "bfloat16") for x in (saved, loaded))
    train(model, 3)
    model.save_weights(tmp_path / "model.weights.h5")
    other.optimizer.build(other.trainable_variables)
    other.load_weights(tmp_path / "model.weights.h5")
    np.testing.assert_allclose(true_kernel(other), true_kernel(model), rtol=2**-15)


@pytest.mark.parametrize("dtype", SPACING)
def test_swapping_the_averages_in_and_out_changes_no_bit(dtype):
    model = small_model(GenericAdam(0.05, use_ema=True), dtype)
    model.train_on_batch(*batches(1)), model.train_on_batch(*batches(1, 1))
    averages = model.optimizer._state.slot_variables.averages
    weights_before, averages_before = ([*map(value, each)] for each in (model.weights, averages))
    swap = keras.callbacks.SwapEMAWeights()
    swap.set_model(model)
    for expected in (averages_before, weights_before):
        swap._swap_variables()
        assert_close(model.weights, expected, tolerance=0)
