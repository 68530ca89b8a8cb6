"""Bad input is refused by name and changes nothing. Ordinary input is accepted."""

import copy

import keras
import numpy as np
import pytest
from helpers import apply, assert_same, tensorflow_only, value, variables
from keras.optimizers.schedules import PiecewiseConstantDecay, PolynomialDecay

from tf_generic_adam import GenericAdam, presets
from tf_generic_adam._options import settings
from tf_generic_adam.schedules import BetaSchedule, GeometricBeta, InversePowerDecay, PowerBeta

BAD = {
    "learning_rate": [-0.1, np.nan, np.inf, "0.1", None, True, [0.1], 1j],
    "beta_1": [1.0, -0.1, np.nan, None],
    "beta_2": [1, 1.5],
    "epsilon": [-1e-8, np.nan, None],
    "amsgrad": ["no", 0.004],
    "bias_correction": [None],
    "initial_accumulator_value": [-1],
    "jit_compile": ["yes", None],
    "lazy": [2],
    "nesterov": ["yes"],
    "maximize": [None],
    "state_dtype": ["float16", "half an hour"],
    "skip_nonfinite": ["yes"],
    "learning_rate_multipliers": [[0.1]],
    "weight_decay": [-0.1, np.nan],
    "clipnorm": [0, -1.0],
    "clipvalue": [np.nan],
    "global_clipnorm": [-1],
    "ema_momentum": [1.1, np.nan],
    "ema_overwrite_frequency": [0, 1.5],
    "loss_scale_factor": [0.0],
    "gradient_accumulation_steps": [1, 2.5],
}


@pytest.mark.parametrize("name, bad", [(name, bad) for name in BAD for bad in BAD[name]], ids=str)
def test_bad_argument(name, bad):
    with pytest.raises(ValueError) as error:
        GenericAdam(**{name: bad})
    assert f"Received: {name}={bad!r}" in str(error.value)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: InversePowerDecay(-1.0), "initial_learning_rate=-1.0"),
        (lambda: InversePowerDecay(1.0, -0.5), "power=-0.5"),
        (lambda: PowerBeta(2.0), "scale=2.0"),
        (lambda: PowerBeta(0.0), "scale=0.0"),
        (lambda: PowerBeta(min_step=0), "min_step=0"),
        (lambda: GeometricBeta(1.0, 0.5), "beta=1.0"),
        (lambda: GeometricBeta(0.9, 1.1), "decay=1.1"),
        (lambda: presets.generic_adam(0.1, r=-1), "r=-1"),
        (lambda: presets.adaema(-0.1), " learning_rate=-0.1"),
        (lambda: presets.fixed_horizon(0.1, 5), "total_steps=5"),
        (lambda: presets.fixed_horizon(0.1, 10, theta=8, beta_1=0), "total_steps=10"),
        (lambda: GenericAdam(beta_1=PolynomialDecay(0.5, 100, 1.5)), "step 100.*beta_1=1.5"),
        (lambda: GenericAdam(beta_2=PiecewiseConstantDecay([5, 9], [0.5, 1.0, 0.5])), "beta_2=1.0"),
        (lambda: GenericAdam(PolynomialDecay(0.5, 100, -0.5)), "learning_rate=-0.5"),
        (lambda: GenericAdam(lambda step: 0.1), r"(?s)class MySchedule\(.*LearningRateSchedule"),
        (lambda: GenericAdam(beta_2=lambda step: 0.9), r"(?s)class MySchedule\(.*BetaSchedule"),
        (lambda: GenericAdam(learning_rate_multipliers={"(": 1}), "multipliers='\\('"),
        (lambda: GenericAdam(learning_rate_multipliers={"a": -1}), "\\['a'\\]=-1"),
        (lambda: GenericAdam(clipnorm=1, clipvalue=1), "Only one"),
        (lambda: GenericAdam(betas=(0.9, 0.99)), "betas"),
        (lambda: GenericAdam().exclude_from_weight_decay(var_names="bias"), "var_names='bias'"),
        (lambda: GenericAdam().exclude_from_weight_decay(["bias"]), "var_list="),
        (lambda: GenericAdam.from_adam(keras.optimizers.SGD()), "Adam or AdamW"),
        (lambda: GenericAdam.from_adam(keras.optimizers.Adam()), "built"),
    ],
)
def test_bad_call(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    "make",
    [int, np.float32, np.int64, np.array, keras.ops.array, lambda a: lambda: a],
)
def test_any_scalar_is_a_learning_rate(make):
    weights = variables([0.0])
    apply(GenericAdam(make(2.0)), [1.0], weights)
    assert value(weights[0]) == pytest.approx(-2)


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(
    "gradients, positions, message",
    [
        ([np.ones(2)], [0, 1], "1 gradients for 2 variables"),
        ([], [0, 1], "0 gradients for 2 variables"),
        ([np.ones(2), np.ones(1)], [0, 1], r"'w1'.*\(3,\)"),
        ([np.ones(2), np.ones((1, 3))], [0, 1], r"'w1'.*\(3,\)"),
        ([np.ones(2), np.ones(2)], [0, 0], "'w0' is listed twice"),
        ([None, None], [0, 1], "No gradients"),
        ([np.ones(2), np.ones(3, "complex64")], [0, 1], "complex64"),
    ],
)
def test_bad_apply_changes_nothing(built, gradients, positions, message):
    weights, optimizer = variables([np.ones(2), np.ones(3)]), GenericAdam()
    if built:
        optimizer.build(weights)
    before = [value(v) for v in weights + optimizer.variables]
    with pytest.raises(ValueError, match=message):
        optimizer.apply(gradients, [weights[i] for i in positions])
    assert_same(weights + optimizer.variables, before)


def test_unknown_variable():
    optimizer = GenericAdam()
    optimizer.build(variables([0.0]))
    with pytest.raises(ValueError, match=r"Unknown variable.*optimizer\.build"):
        apply(optimizer, [1.0], variables([0.0]))


@pytest.mark.parametrize("dtype", ["int32", pytest.param("complex64", marks=tensorflow_only)])
def test_dtype_outside_the_rule(dtype):
    with pytest.raises(ValueError, match=dtype):
        GenericAdam().build([keras.Variable(np.ones(2, dtype), trainable=False)])


def test_a_users_beta_schedule_is_checked_as_it_runs():
    class Overshoots(BetaSchedule):
        def complement(self, step):
            return 0.5 - keras.ops.cast(step, "float32")

    weights, optimizer = variables([0.0]), GenericAdam(beta_1=Overshoots())
    apply(optimizer, [1.0], weights)
    before = [value(v) for v in weights + optimizer.variables]
    with pytest.raises(Exception, match="`beta_1` has left"):
        apply(optimizer, [1.0], weights)
    assert_same(weights + optimizer.variables, before)


def test_editors_see_every_setting_as_an_attribute():
    assert {"learning_rate", *GenericAdam.__annotations__} == set(settings.NAMES)


def test_from_config_leaves_the_config_alone():
    config = presets.adamnc(0.1, weight_decay=InversePowerDecay(0.1)).get_config()
    before = copy.deepcopy(config)
    assert GenericAdam.from_config(config).get_config() == before == config


def test_an_update_step_that_apply_would_ignore_is_refused():
    class Custom(GenericAdam):
        def update_step(self, gradient, variable, learning_rate):
            pass

    with pytest.raises(TypeError, match="update_step"):
        Custom()
