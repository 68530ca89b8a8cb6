"""The variables that a subclass adds are saved and restored, as with a stock optimizer."""

import copy

import keras
import numpy as np
import pytest
from helpers import assert_same, no_warnings, one_warning, small_model, train, value
from loading import each_file, weights_file

from tf_generic_adam import GenericAdam


@keras.saving.register_keras_serializable("tests")
class Tracking(GenericAdam):
    """Adds variables both when it is constructed and when it is built."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.calls = self.add_variable((), name="calls")

    def build(self, variables):
        super().build(variables)
        self.sums = [self.add_variable_from_reference(v, "sum") for v in variables]
        for total, variable in zip(self.sums, variables):
            total.assign(variable + 0.0)

    def apply(self, grads, trainable_variables=None):
        super().apply(grads, trainable_variables)
        self.calls.assign_add(1.0)
        for total, gradient in zip(self.sums, grads):
            total.assign_add(gradient)


@pytest.fixture(scope="module")
def model():
    model = small_model(Tracking(0.1))
    train(model, 3)
    assert value(model.optimizer.calls) == 3
    assert model.optimizer.variables[-1] is model.optimizer.sums[-1]
    return model


@each_file
@pytest.mark.parametrize("built", [False, True])
def test_from_a_file(model, save, built, tmp_path):
    other, third = small_model(Tracking(0.1)), small_model(Tracking(0.1))
    with no_warnings():
        if built:
            other.optimizer.build(other.weights)
        save(model, tmp_path)(other)
        assert value(other.optimizer.calls) == 3
        save(other, tmp_path)(third)
        third.optimizer.build(third.weights)
    assert_same(third.optimizer.variables, model.optimizer.variables)


def test_from_a_model_a_copy_and_a_list(model, tmp_path):
    model.save(tmp_path / "model.keras")
    copied, listed = copy.deepcopy(model.optimizer), Tracking(0.1)
    for optimizer in (copied, listed):
        optimizer.build(model.weights)
    # Earlier releases wrote lists without them.
    listed.set_weights(model.optimizer.get_weights()[:-5])
    assert (int(listed.iterations), value(listed.calls)) == (3, 0)
    listed.set_weights(model.optimizer.get_weights())
    for optimizer in (keras.models.load_model(tmp_path / "model.keras").optimizer, copied, listed):
        assert_same(optimizer.variables, model.optimizer.variables)


@pytest.mark.parametrize("built", [False, True])
def test_another_class_gets_the_rest_of_the_state(model, built, tmp_path):
    plain, other = small_model(GenericAdam(0.1)), small_model(Tracking(0.1))
    for source, target in [(model, plain), (plain, other)]:
        with one_warning("variables that a subclass adds"):
            if built:
                target.optimizer.build(target.weights)
            weights_file(source, tmp_path)(target)
            if not built:
                target.optimizer.build(target.weights)
    assert_same(other.optimizer.variables[:-5], model.optimizer.variables[:-5])
    assert value(other.optimizer.calls) == 0


def test_a_state_that_does_not_fit_leaves_them_alone(model, tmp_path):
    other = small_model(Tracking(0.1))
    weights_file(model, tmp_path)(other)
    with one_warning("4 trainable variables, not 2"):
        other.optimizer.build(other.weights[:2])
    assert value(other.optimizer.calls) == 0
    np.testing.assert_array_equal(value(other.optimizer.sums[0]), value(other.weights[0]))
