"""`fit`, with Keras' callbacks and wrappers."""

import runpy
import subprocess
import sys

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    apply,
    assert_close,
    batches,
    ignore_missing_gradients,
    small_model,
    train,
    value,
    variables,
)
from reference import Reference

from tf_generic_adam import GenericAdam, _backend
from tf_generic_adam.schedules import InversePowerDecay, PowerBeta


def expected(count, **options):
    """The reference after `count` batches of `small_model`, with gradients derived by hand."""
    reference = Reference(small_model().get_weights(), **options)
    for x, y in (batches(1, start) for start in range(count)):
        w1, b1, w2, b2 = reference.x
        hidden = np.tanh(x @ w1 + b1)
        output = np.tanh(hidden @ w2 + b2)
        d2 = 2 * (output - y) / y.size * (1 - output**2)
        d1 = d2 @ w2.T * (1 - hidden**2)
        gradients = [x.T @ d1, d1.sum(0), hidden.T @ d2, d2.sum(0)]
        reference.apply([g * options.get("loss_scale_factor", 1) for g in gradients])
    return reference


MODES = [{}, {"run_eagerly": True}, {"steps_per_execution": 4}, {"jit_compile": True}]
EVERYTHING = dict(
    weight_decay=0.1,
    global_clipnorm=0.3,
    gradient_accumulation_steps=3,
    use_ema=True,
    skip_nonfinite=True,
    loss_scale_factor=8.0,
)


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
def test_fit(mode, options):
    model = small_model(GenericAdam(0.01, beta_2=PowerBeta(), **options), **mode)
    train(model, 10)
    reference = expected(10, learning_rate=0.01, beta_2=lambda t: 1 - 1 / t, **options)
    assert_close(model.weights, reference.average if options else reference.x)


@pytest.mark.parametrize(
    "name, before, after",
    [
        ("learning_rate", 0.01, 0.1),
        ("beta_1", 0.9, 0.5),
        ("beta_2", 0.9, 0.5),
        ("weight_decay", 0, 9),
    ],
)
def test_a_number_changed_by_a_callback_takes_effect(name, before, after):
    class Change(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 2:
                setattr(self.model.optimizer, name, after)

    model = small_model(GenericAdam(**{name: before}))
    train(model, 6, callbacks=[Change()])
    assert_close(model.weights, expected(6, **{name: lambda t: before if t <= 3 else after}).x)


@pytest.mark.parametrize(
    "name, new, for_reference",
    [
        ("clipvalue", 0.01, 0.01),
        ("nesterov", True, True),
        ("beta_1", PowerBeta(), lambda t: 1 - 1 / t),
        ("weight_decay", 0.5, 0.5),
        ("learning_rate", InversePowerDecay(0.1), lambda t: 0.1 / t**0.5),
    ],
)
def test_another_change_takes_effect_until_a_step_is_compiled(name, new, for_reference):
    model = small_model(GenericAdam(0.1))
    model.optimizer.build(model.trainable_variables)
    setattr(model.optimizer, name, new)
    train(model, 4)
    assert_close(model.weights, expected(4, **{"learning_rate": 0.1, name: for_reference}).x)

    late = small_model(GenericAdam(0.1))
    train(late, 2)
    if BACKEND == "torch":  # Which compiles nothing.
        setattr(late.optimizer, name, new)
    else:
        with pytest.raises(ValueError, match=f"`{name}` cannot change.*compiled"):
            setattr(late.optimizer, name, new)
    train(late, 2, start=2)
    unchanged = np.allclose(value(late.weights[0]), expected(4, learning_rate=0.1).x[0], atol=1e-5)
    assert unchanged == (BACKEND != "torch")


@pytest.mark.parametrize("name, new", [("amsgrad", True), ("state_dtype", "int8"), ("lazy", True)])
def test_what_decides_the_state_cannot_change_once_it_is_built(name, new):
    optimizer = GenericAdam()
    optimizer.build(variables([0.0]))
    with pytest.raises(ValueError, match=f"`{name}` cannot change.*built"):
        setattr(optimizer, name, new)
    assert not getattr(optimizer, name)


def test_learning_rate_callbacks():
    model = small_model(GenericAdam(0.5))
    train(model, 4, callbacks=[keras.callbacks.LearningRateScheduler(lambda epoch: 0.01)])
    assert_close(model.weights, expected(4, learning_rate=0.01).x)
    plateau = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=9)
    train(model, 1, epochs=3, callbacks=[plateau])
    assert float(model.optimizer.learning_rate) == pytest.approx(0.0025)


def test_swap_ema_weights():
    model, data = small_model(GenericAdam(0.05, use_ema=True, ema_momentum=0.8)), batches(1, 30)
    history = train(model, 6, validation_data=data, callbacks=[keras.callbacks.SwapEMAWeights()])
    assert_close(
        model.weights, expected(6, learning_rate=0.05, use_ema=True, ema_momentum=0.8).average
    )
    assert history.history["val_loss"][0] == pytest.approx(
        model.evaluate(*data, verbose=0), rel=1e-5
    )


def test_fit_that_ends_before_the_first_update_keeps_the_weights():
    model = small_model(GenericAdam(use_ema=True, gradient_accumulation_steps=5))
    data, swap = batches(1), keras.callbacks.SwapEMAWeights()
    history = train(model, 2, validation_data=data, callbacks=[swap])
    assert_close(model.weights, small_model().get_weights())
    assert history.history["val_loss"][0] == pytest.approx(model.evaluate(*data, verbose=0))


def test_model_that_is_built_by_its_first_step():
    model = keras.Sequential([keras.layers.Dense(4, kernel_initializer="zeros") for _ in range(2)])
    model.compile(GenericAdam(0.1, use_ema=True, initial_accumulator_value=1e-30), "mse")
    train(model, 1)
    np.testing.assert_allclose(abs(value(model.weights[-1])), 0.1, rtol=1e-5)


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="not in this Keras")
def test_multi_optimizer():
    kernels, biases = GenericAdam(0.01), GenericAdam(0.03)
    routes = keras.optimizers.OptimizerMap(kernels, {".*bias": biases})
    model = small_model(keras.optimizers.MultiOptimizer(routes))
    train(model, 5)
    assert_close(model.weights, expected(5, learning_rate=0.01, factors=[1, 3, 1, 3]).x)


@pytest.mark.skipif(BACKEND == "jax", reason="there, Keras' wrapper only works inside `fit`")
def test_loss_scale_optimizer_skips_what_overflows():
    optimizer = keras.optimizers.LossScaleOptimizer(GenericAdam(0.1, epsilon=1.0), initial_scale=8)
    weights = variables([0.0])
    apply(optimizer, [np.inf], weights)
    apply(optimizer, [4.0], weights)
    assert value(weights[0]) == pytest.approx(-0.05)
    assert int(optimizer.inner_optimizer.iterations) == 1


@pytest.mark.parametrize("calls, final", [(None, 2.0), (3, 5.0)])
def test_overwrite_with_gradient(calls, final):
    weights = variables([0.0, 0.0, 0.0])
    weights[1].overwrite_with_gradient = True
    options = dict(global_clipnorm=2.0, loss_scale_factor=4.0, weight_decay=0.1, use_ema=True)
    options |= dict(epsilon=1.0, learning_rate=0.1, gradient_accumulation_steps=calls)
    optimizer, reference = GenericAdam(**options), Reference([0.0, 0.0], **options)
    for scale in (1.0, 5.0, 2.0):
        apply(optimizer, [8.0, scale, 8.0], weights)
        reference.apply([8.0, 8.0])
    optimizer.finalize_variable_values(weights)
    assert_close(weights, [reference.average[0], final, reference.average[1]])


@ignore_missing_gradients
def test_a_variable_that_joins_late_starts_with_a_normal_step():
    weights, optimizer = variables([0.0, 0.0]), GenericAdam(0.1)
    for _ in range(50):
        apply(optimizer, [1.0, None], weights)
    apply(optimizer, [1.0], weights[1:])
    assert_close(weights, [-5.0, -0.1])


@pytest.mark.parametrize(
    "options, calls, moved",
    [
        (dict(learning_rate=InversePowerDecay(0.1)), 8, 0.170711),
        (dict(learning_rate=0.1, use_ema=True, ema_momentum=0.9), 40, 0.448678),
    ],
)
def test_schedules_and_averages_count_updates_not_calls(options, calls, moved):
    weights, optimizer = variables([0.0]), GenericAdam(gradient_accumulation_steps=4, **options)
    for _ in range(calls):
        apply(optimizer, [1.0], weights)
    optimizer.finalize_variable_values(weights)
    assert_close(weights, [-moved])


@pytest.mark.skipif(BACKEND == "tensorflow", reason="about the other backends")
def test_tensorflow_is_not_imported():
    program = """import sys
sys.modules["tensorflow"] = None  # Keras itself imports it wherever it can.
import keras, tf_generic_adam
x = keras.Variable([1.0])
tf_generic_adam.GenericAdam(0.5).apply([[1.0]], [x])
print(round(float(x.numpy()[0]), 4))"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "0.5\n"


@pytest.mark.parametrize("backend", ["mlx", "openvino", "paddle"])
def test_another_backend_is_refused_by_name(backend, monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: backend)
    with pytest.raises(ImportError, match=f"'tensorflow', 'jax' and 'torch'.*'{backend}'"):
        runpy.run_path(_backend.__file__)


@pytest.mark.skipif(BACKEND != "jax", reason="only there does `fit` take the variables' values")
def test_an_error_in_a_later_fit_is_not_hidden():
    model = small_model(GenericAdam(use_ema=True))
    train(model, 1)
    with pytest.raises(ValueError, match="Input 0.*incompatible"):
        model.fit(np.ones((8, 5)), np.ones((8, 4)), verbose=0)
