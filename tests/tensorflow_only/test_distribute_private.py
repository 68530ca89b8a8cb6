"""Fails by name when Keras or TensorFlow changes something private that `distribute` uses."""

import importlib
import inspect
import re

import keras
import pytest
import tensorflow as tf
from helpers import batches, small_model
from scripts import ROOT

from tf_generic_adam import _objects
from tf_generic_adam._compat import distribute as private


@pytest.fixture(scope="module")
def model():
    model = small_model("sgd")
    model.test_on_batch(*batches(1))
    return model


OWNERS = {
    "_distribute_strategy": lambda model: model,
    "_compile_loss": lambda model: model,
    "_flat_losses": lambda model: model._compile_loss,
    "_loss_ids": lambda model: model.layers[0],
    "_value": lambda model: model.weights[0],
    "configure_coordination_service": lambda model: private.context(),
    "abort_collective_ops": lambda model: private.context(),
    "_futures": lambda model: keras.callbacks.CallbackList(),
    "_saver": lambda model: tf.train.Checkpoint(),
    "_gather_serialized_tensors": lambda model: tf.train.Checkpoint()._saver,
    "_save_state": lambda model: private.saving_lib,
    "H5IOStore": lambda model: private.saving_lib,
}


@pytest.mark.parametrize("name", OWNERS)
def test_attribute(name, model):
    assert hasattr(OWNERS[name](model), name), f"`{name}` is gone: update _compat/distribute.py"


@pytest.mark.parametrize(
    "name, module",
    [
        ("_cluster_resolver", "parameter_server_strategy_v2"),
        ("_check_health_thread_should_stop", "collective_all_reduce_strategy"),
    ],
)
def test_attribute_that_only_a_cluster_has(name, module):
    source = inspect.getsource(importlib.import_module(f"tensorflow.python.distribute.{module}"))
    assert f"self.{name} = " in source, f"`{name}` is gone: update _compat/distribute.py"


def test_keras_hands_its_dataset_to_the_strategy(model):
    seen = []
    with private.dataset_intercepted(model, lambda dataset: seen.append(dataset) or dataset):
        model.evaluate(*batches(1), verbose=0)
    assert [isinstance(dataset, tf.data.Dataset) for dataset in seen] == [True]


def test_layers_and_optimizers_keep_the_order_in_which_checkpoints_number_them():
    inner, outer = keras.layers.Identity(), keras.layers.Identity()
    nested = keras.Sequential([inner])
    model = keras.Sequential([nested, outer])
    model.compile("sgd")
    nested.optimizers = {"a": [first := keras.optimizers.SGD(), model.optimizer]}
    inner.optimizer = second = keras.optimizers.SGD()
    assert _objects.layers_of(model) == [model, nested, outer, inner]
    assert _objects.optimizers_of(model) == [model.optimizer, first, second]


def test_seeds_are_recognised():
    before = private.global_seed().numpy()
    keras.random.normal(())
    assert private.is_seed(private.global_seed()) and any(private.global_seed().numpy() != before)


def test_distribute_imports_nothing_private():
    for path in (ROOT / "tf_generic_adam/distribute").rglob("*.py"):
        assert not re.search(r"keras\.src|tensorflow\.python", path.read_text()), path
