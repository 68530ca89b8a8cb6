"""Fails by name when Keras changes something private that the package relies on."""

import keras
import pytest
from helpers import small_model, tensorflow_only, variables

from tf_generic_adam import _keras_private


@pytest.mark.parametrize(
    "name",
    [
        *("_iterations", "_learning_rate", "_variables", "_var_key", "_get_variable_index"),
        *("_trainable_variables", "_trainable_variables_indices", "_check_variables_are_known"),
        *("_model_variables_moving_average", "_accumulated_gradients", "_use_weight_decay"),
        *("_momentums", "_velocities", "_velocity_hats"),
        pytest.param("_trackable_children", marks=tensorflow_only),
        pytest.param("_lookup_dependency", marks=tensorflow_only),
    ],
)
def test_optimizer_attribute(name):
    stock = keras.optimizers.Adam(amsgrad=True, use_ema=True, gradient_accumulation_steps=2)
    stock.build(variables([0.0]))
    assert hasattr(stock, name), f"Keras has dropped `{name}`: update _keras_private.py"


@pytest.mark.parametrize(
    "name", ["_initialize_with_initializer", "_value", "_direct_assign", "_shape", "_layout"]
)
def test_variable_attribute(name):
    assert hasattr(keras.Variable(0.0), name), f"Keras has dropped `{name}`"


def test_a_models_optimizer_is_recognised_and_loaded_after_the_layers(tmp_path):
    seen = []

    class Spy(keras.optimizers.SGD):
        def load_own_variables(self, store):
            seen.append((_keras_private.follows_layers(store), fresh.get_weights()[0]))

    model, fresh = small_model(Spy()), small_model(Spy(), seed=5)
    model.save_weights(tmp_path / "model.weights.h5")
    fresh.load_weights(tmp_path / "model.weights.h5")
    ((follows, kernel),) = seen
    assert follows and (kernel == model.get_weights()[0]).all()


@tensorflow_only
def test_what_distribute_and_serving_rely_on():
    from tf_generic_adam._compat import distribute as private

    model = small_model("sgd")
    model.evaluate(keras.ops.ones((1, 4)), keras.ops.ones((1, 4)), verbose=0)
    extended = private.collective_all_reduce_strategy.CollectiveAllReduceExtended
    for owner, names in [
        (model, "_symbolic_build _flatten_layers _call_has_training_arg _compute_loss"),
        (model, "_loss_tracker _build_shapes_dict"),
        (model._compile_loss, "_call_loss"),
        (private.tf.Graph(), "_add_device_to_stack"),
        (extended, "_enable_check_health"),
        (
            private.context.context(),
            "update_server_def configure_coordination_service remove_function",
        ),
        (private.distribute_lib, "_push_per_thread_mode _get_default_replica_mode"),
    ]:
        for name in names.split():
            assert hasattr(owner, name), f"`{name}` is gone: update _compat"
    assert private.is_seed(keras.random.SeedGenerator().state)
