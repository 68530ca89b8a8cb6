"""Fails by name when Keras or TensorFlow changes something private that the optimizer needs."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, apply, small_model, tensorflow_only, variables

from tf_generic_adam._compat import optimizer as compat
from tf_generic_adam._compat.checkpoint import CheckpointArrays


@pytest.mark.parametrize(
    "name",
    [
        *("_learning_rate", "_trainable_variables", "_use_weight_decay", "_variables"),
        "_model_variables_moving_average",
        pytest.param("_iterations", marks=tensorflow_only),
        pytest.param("_trackable_children", marks=tensorflow_only),
        pytest.param("_lookup_dependency", marks=tensorflow_only),
    ],
)
def test_optimizer_attribute(name):
    stock = keras.optimizers.Adam(use_ema=True)
    stock.build(variables([0.0]))
    assert hasattr(stock, name), f"Keras has dropped `{name}`: update `_compat`"


def test_a_variables_layout_and_the_stateless_scope():
    assert compat.layout_arguments(keras.Variable(0.0)) in ({}, {"layout": None})
    with keras.StatelessScope():
        assert compat.in_stateless_scope()
    assert not compat.in_stateless_scope()


def test_a_models_optimizer_is_recognised_and_loaded_after_the_layers(tmp_path):
    seen = []

    class Spy(keras.optimizers.SGD):
        def load_own_variables(self, store):
            seen.append((compat.path_in_file(store), fresh.get_weights()[0]))

    model, fresh = small_model(Spy()), small_model(Spy(), seed=5)
    model.save_weights(tmp_path / "model.weights.h5")
    fresh.load_weights(tmp_path / "model.weights.h5")
    ((path, kernel),) = seen
    assert path == "optimizer" and (kernel == model.get_weights()[0]).all()


def test_an_optimizer_finds_the_loss_scaler_that_updates_or_loads_it(tmp_path):
    seen = []

    class Spy(keras.optimizers.SGD):
        def apply(self, *args, **kwargs):
            seen.append(compat.calling_loss_scaler(self))

        def load_own_variables(self, store):
            seen.append(compat.calling_loss_scaler(self))

    wrapper = keras.optimizers.LossScaleOptimizer(Spy())
    model = small_model(wrapper)
    wrapper.build(model.trainable_variables)
    model.save_weights(tmp_path / "model.weights.h5")
    model.load_weights(tmp_path / "model.weights.h5")
    assert seen == [wrapper], "Keras has changed `_load_state`: update `_compat`"
    if BACKEND == "tensorflow":  # Only there can several replicas overflow.
        apply(wrapper, [np.ones(w.shape) for w in model.weights], model.weights)
        assert seen == [wrapper] * 2, "Keras has renamed `_stateful_handle_finite_grads`"
    assert compat.calling_loss_scaler(wrapper.inner_optimizer) is None


@tensorflow_only
def test_a_restore_defers_the_children_that_it_does_not_find(tmp_path):
    import tensorflow as tf

    path = tf.train.Checkpoint(x=tf.Variable(3.0)).write(str(tmp_path / "x"))
    empty = tf.train.Checkpoint()
    status = empty.read(path)
    (position,) = empty._deferred_dependencies["x"]
    assert CheckpointArrays({"x": position})["x"] == 3
    position.bind_object(child := tf.Module())
    child._maybe_initialize_trackable()
    child._update_uid = position.checkpoint.restore_uid
    assert child in position.checkpoint.object_by_proto_id.values()
    status.assert_consumed()


@tensorflow_only
def test_tensorflows_own():
    import tensorflow as tf
    from tensorflow.python.checkpoint import checkpoint_context

    assert hasattr(tf.train.experimental.PythonState, "_serialize_to_tensors")
    untracked = type("Untracked", (tf.Module,), {"_self_setattr_tracking": False})()
    untracked.values = []
    assert type(untracked.values) is list, "TensorFlow has dropped `_self_setattr_tracking`"
    assert hasattr(tf.Variable(0.0), "_copy_trackable_to_cpu")
    assert not checkpoint_context.in_async_metrics_context()
    assert hasattr(tf.Operation, "_set_attr")
    assert hasattr(tf.Graph, "_variable_creator_scope")
