"""Another `state_dtype`, `amsgrad` or `use_ema` is no reason to lose the state."""

import keras
import numpy as np
import pytest
from helpers import (
    apply,
    assert_same,
    no_warnings,
    small_model,
    tensorflow_only,
    train,
    value,
    variables,
)
from loading import checkpoint, each_file, weights_file

from tf_generic_adam import GenericAdam
from tf_generic_adam._serialization import conversion

# The most by which rounding to the nearest code changes v, and m as a multiple of √v.
ROUNDING = {None: 1e-6, "bfloat16": 2.0**-6, "int8": 0.14}


def new_model(dtype=None, **options):
    """Has a variable that is stored alone, and a pack. Each model starts at other weights."""
    layers = [keras.layers.Dense(units, dtype=dtype) for units in (180, 2)]
    model = keras.Sequential([keras.Input((190,)), *layers])
    model.compile(GenericAdam(0.1, jit_compile=False, **options), "mse")
    return model


def update(optimizer, weights, seeds):
    for random in map(np.random.RandomState, seeds):
        apply(optimizer, [random.normal(size=w.shape) for w in weights], weights)


def trained(dtype=None, **options):
    model = new_model(dtype, **options)
    update(model.optimizer, model.weights, range(3))
    return model


def loaded(load, built, dtype=None, **options):
    model = new_model(dtype, **options)
    with no_warnings():
        if built:
            model.optimizer.build(model.weights)
        load(model)
        model.optimizer.build(model.weights)
    assert int(model.optimizer.iterations) == 3
    return model


def slots(optimizer, name):
    return [v for v in optimizer.variables if v.name.endswith(name)]


def assert_moments_close(actual, expected, tolerance):
    (m, v), (expected_m, expected_v) = map(value, actual), map(value, expected)
    np.testing.assert_allclose(v, expected_v, rtol=tolerance)
    assert np.all(abs(m - expected_m) <= tolerance * (abs(expected_m) + np.sqrt(expected_v) / 16))


@each_file
@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("old, new", [(None, "int8"), ("int8", None), ("int8", "bfloat16")])
def test_moments_are_converted(save, built, old, new, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "_CHUNK", 20_000)
    model = trained(state_dtype=old)
    other = loaded(save(model, tmp_path), built, state_dtype=new)
    for ours, theirs in zip(other.weights, model.weights):
        moments = other.optimizer.moments(ours), model.optimizer.moments(theirs)
        assert_moments_close(*moments, ROUNDING[new])
    assert_same(*(slots(each.optimizer, "log_products") for each in (other, model)))


@each_file
@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_a_new_maximum_starts_at_v_and_a_new_average_at_the_weights(save, built, dtype, tmp_path):
    model = trained(dtype)
    load = save(model, tmp_path)
    other = loaded(load, built, dtype, amsgrad=True, use_ema=True)
    roots = slots(model.optimizer, "velocity_root")
    assert_same(slots(other.optimizer, "max_velocity_root"), roots)
    other.optimizer.finalize_variable_values(other.weights)
    assert_same(other.weights, model.weights)

    # Turned off again, they leave the run as it was.
    again = loaded(save(other, tmp_path), built, dtype)
    assert_same(again.optimizer.variables, model.optimizer.variables)


def test_a_new_average_when_keras_loads_the_optimizer_before_the_layers(tmp_path):
    class Pair(keras.Model):
        def __init__(self, **options):
            super().__init__()
            self.adam, self.network = GenericAdam(**options), keras.layers.Dense(3)
            self.network.build((None, 2))
            self.adam.build(self.network.weights)
            self.built = True

    model, other = Pair(), Pair(use_ema=True)
    update(model.adam, model.network.weights, [0])
    weights_file(model, tmp_path)(other)
    assert_same(slots(other.adam, "average"), model.network.weights)


@tensorflow_only
def test_the_status_of_a_converted_checkpoint_is_complete(tmp_path):
    model, other = trained(), new_model(state_dtype="int8")
    other.optimizer.build(other.weights)
    checkpoint(model, tmp_path)(other).assert_consumed()


def test_from_adam_with_changes():
    weights, stock = variables([np.ones((2, 3)), np.ones(4)]), keras.optimizers.Adam(0.5)
    update(stock, weights, range(3))
    changes = dict(learning_rate=0.25, beta_1=0.5, state_dtype="int8", amsgrad=True, use_ema=True)
    same, changed = GenericAdam.from_adam(stock), GenericAdam.from_adam(stock, **changes)
    for optimizer in (same, changed):
        optimizer.build(weights)
    assert changed.get_config() == same.get_config() | changes
    assert int(changed.iterations) == 3
    for weight in weights:
        assert_moments_close(changed.moments(weight), same.moments(weight), ROUNDING["int8"])
    # The bias correction is that of the betas that were applied.
    assert_same(slots(changed, "log_products"), slots(same, "log_products"))
    assert_same(slots(changed, "average"), weights)
    with pytest.raises(ValueError, match="Use `learning_rate`"):
        GenericAdam.from_adam(stock, lr=0.1)


@pytest.mark.filterwarnings("ignore:Skipping variable loading")  # Keras' own, of the loss scale.
@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("adds_wrapper", [False, True])
def test_mixed_float16_adds_or_drops_its_wrapper(adds_wrapper, built, tmp_path):
    saved, loaded = GenericAdam(0.05), GenericAdam(0.05)
    wrap = keras.optimizers.LossScaleOptimizer
    model, other = map(
        small_model, (saved, wrap(loaded)) if adds_wrapper else (wrap(saved), loaded)
    )
    train(model, 3)
    model.save_weights(tmp_path / "model.weights.h5")
    if built:
        other.optimizer.build(other.trainable_variables)
    other.load_weights(tmp_path / "model.weights.h5")
    loaded.build(other.trainable_variables)
    assert int(loaded.iterations) == 3
    assert_same(loaded.moments(other.weights[0]), saved.moments(model.weights[0]))
