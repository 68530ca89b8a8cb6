"""A loaded file either resumes its run or starts a new one, and the rate tells which."""

import pickle
import subprocess
import sys

import keras
import pytest
from helpers import (
    BACKEND,
    assert_same,
    no_warnings,
    one_warning,
    small_model,
    tensorflow_only,
    train,
    value,
)
from keras.optimizers.schedules import CosineDecay, LearningRateSchedule

from tf_generic_adam import GenericAdam


def weights_file(model, folder):
    model.save_weights(folder / "run.weights.h5")
    return lambda other: other.load_weights(folder / "run.weights.h5")


def checkpoint(model, folder):
    import tensorflow as tf

    path = tf.train.Checkpoint(model=model).write(str(folder / "run"))
    return lambda other: tf.train.Checkpoint(model=other).read(path).expect_partial()


each_file = pytest.mark.parametrize(
    "save", [weights_file, pytest.param(checkpoint, marks=tensorflow_only)]
)


class Unsaveable(LearningRateSchedule):
    def __init__(self, rate):
        self.rate = rate

    def __call__(self, step):
        return self.rate


def assert_go_on_alike(*models):
    for model in models:
        train(model, 2, start=3)
    assert_same(models[0].weights, models[1].weights)


@each_file
@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(
    "old, new, names",
    [
        (1e-2, 1e-5, "0.01 .* 1e-05"),
        (1e-2, CosineDecay(1e-2, 3), "0.01 .* CosineDecay"),
        (CosineDecay(1e-2, 3), CosineDecay(1e-2, 4), "decay_steps=3.*decay_steps=4"),
        (Unsaveable(0.5), Unsaveable(0.25), "rate=0.5.*rate=0.25"),
    ],
)
def test_another_rate_is_a_new_run(save, built, old, new, names, tmp_path):
    model, tuned, control = (small_model(GenericAdam(rate)) for rate in (old, new, new))
    model.optimizer.beta_1 = 0.5
    train(model, 3)
    control.set_weights(model.get_weights())
    load = save(model, tmp_path)
    if built:
        train(tuned, 1)
    with one_warning(f"{names}.*construct the optimizer with the old rate"):
        load(tuned)
        tuned.optimizer.build(tuned.trainable_variables)
    assert_go_on_alike(tuned, control)


def test_a_new_run_inside_a_wrapper_that_loads_by_position(tmp_path):
    rates = (1e-2, 1e-3, 1e-3)
    model, tuned, control = (
        small_model(keras.optimizers.LossScaleOptimizer(GenericAdam(rate))) for rate in rates
    )
    train(model, 3)
    control.set_weights(model.get_weights())
    tuned.optimizer.build(tuned.trainable_variables)
    with one_warning("starts afresh"):
        weights_file(model, tmp_path)(tuned)
    assert_go_on_alike(tuned, control)


@each_file
@pytest.mark.parametrize("rate", [0.1, 0.03], ids=["first", "latest"])
def test_the_first_and_the_latest_rate_resume_again_and_again(save, rate, tmp_path):
    model, second, third = (small_model(GenericAdam(each)) for each in (0.1, rate, 0.1))
    train(model, 3)
    model.optimizer.learning_rate = 0.03
    with no_warnings():
        save(model, tmp_path)(second)
        assert_go_on_alike(model, second)
        save(second, tmp_path)(third)
        assert_go_on_alike(model, third)


@pytest.mark.parametrize("old", [0.1, CosineDecay(0.1, 100), Unsaveable(0.1)])
def test_the_warnings_way_to_keep_the_moments(old, tmp_path):
    model, tuned = small_model(GenericAdam(old)), small_model(GenericAdam(old))
    train(model, 3)
    with no_warnings():
        weights_file(model, tmp_path)(tuned)
    tuned.optimizer.learning_rate = 0.0
    train(tuned, 1)
    assert_same(tuned.weights, model.weights)
    assert int(tuned.optimizer.iterations) == 4


@each_file
def test_numbers_assigned_since_the_save_are_undone(save, tmp_path):
    model, control = (small_model(GenericAdam(0.1, weight_decay=0.1)) for _ in range(2))
    for each in (model, control):
        each.optimizer.epsilon = 0.25
        train(each, 3)
    load, optimizer = save(model, tmp_path), model.optimizer
    optimizer.beta_1, optimizer.epsilon, optimizer.learning_rate = 0.1, 1.0, 0.7
    load(model)
    assert (optimizer.beta_1, optimizer.epsilon) == (0.9, 0.25)
    assert_go_on_alike(model, control)


def named_model(optimizer):
    layers = [keras.layers.Dense(4, kernel_initializer="ones", name=name) for name in "ab"]
    model = keras.Sequential([keras.Input((4,)), *layers], name="model")
    model.compile(optimizer, "mse")
    model.optimizer.build(model.trainable_variables)
    return model


@pytest.mark.parametrize("assigned, applied", [(None, 0.5), (0.25, 0.25)])
def test_after_a_state_tree_the_optimizer_applies_what_it_reports(assigned, applied):
    model, other, control = (
        named_model(GenericAdam(weight_decay=w)) for w in (0.001, 0.5, applied)
    )
    if assigned:
        model.optimizer.weight_decay = assigned
    other.set_state_tree(model.get_state_tree("numpy_array"))
    assert other.optimizer.weight_decay == other.optimizer.get_config()["weight_decay"] == applied
    assert_go_on_alike(other, control)


ON_ANOTHER_BACKEND = """
import pickle, sys, keras, tf_generic_adam
model = keras.models.load_model(sys.argv[1] + "/model.keras")
pickle.dump(model.get_state_tree("numpy_array"), open(sys.argv[1] + "/tree", "wb"))
"""


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_the_numpy_backend_loads_a_model_and_has_the_same_state_tree(
    state_dtype, tmp_path, monkeypatch
):
    """A state tree is what `OrbaxCheckpoint` saves."""
    pytest.importorskip("jax", reason="Keras' NumPy backend needs it")
    model = named_model(GenericAdam(0.1, state_dtype=state_dtype))
    train(model, 3)
    model.save(tmp_path / "model.keras")
    monkeypatch.setenv("KERAS_BACKEND", "numpy")
    subprocess.run([sys.executable, "-c", ON_ANOTHER_BACKEND, tmp_path], check=True)
    tree = pickle.loads((tmp_path / "tree").read_bytes())
    other = named_model(GenericAdam(0.1, state_dtype=state_dtype))
    other.set_weights(model.get_weights())
    other.set_state_tree({"optimizer_variables": tree["optimizer_variables"]})
    assert_go_on_alike(model, other)


def lora_model():
    model = small_model()
    model.layers[0].enable_lora(2)
    model.compile(GenericAdam(0.1), "mse")
    return model


@pytest.mark.parametrize("built", [False, True])
def test_lora_adapters_that_keras_has_zeroed_get_no_stale_moments(built, tmp_path):
    model, resumed = lora_model(), lora_model()
    train(model, 3)
    if built:
        train(resumed, 1)
    with one_warning("2 LoRA adapters"):
        weights_file(model, tmp_path)(resumed)
        resumed.optimizer.build(resumed.trainable_variables)
    for ours, theirs in zip(resumed.trainable_variables, model.trainable_variables):
        expected = [value(m) * ("lora" not in ours.name) for m in model.optimizer.moments(theirs)]
        assert_same(resumed.optimizer.moments(ours), map(keras.ops.array, expected))


def lists(model, folder):
    def load(other):
        other.set_weights(model.get_weights())
        other.optimizer.build(other.trainable_variables)
        other.optimizer.set_weights(model.optimizer.get_weights())

    return load


@pytest.mark.parametrize("save", [lists, pytest.param(checkpoint, marks=tensorflow_only)])
@pytest.mark.parametrize("built", [False, True])
def test_the_ways_to_resume_lora_exactly(save, built, tmp_path):
    model, resumed = lora_model(), lora_model()
    train(model, 3)
    if built:
        resumed.optimizer.build(resumed.trainable_variables)
    with no_warnings():
        save(model, tmp_path)(resumed)
        assert_go_on_alike(model, resumed)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="needs TensorFlow")
def test_a_checkpoint_of_the_variables_themselves_and_its_status(tmp_path):
    import tensorflow as tf

    model, other = named_model(GenericAdam(0.1)), named_model(GenericAdam(0.1))
    train(model, 3)
    for content in (lambda optimizer: optimizer.variables, lambda optimizer: optimizer):
        other.optimizer.reset()
        path = tf.train.Checkpoint(v=content(model.optimizer)).write(str(tmp_path / "v"))
        tf.train.Checkpoint(v=content(other.optimizer)).read(path).assert_consumed()
        assert_same(other.optimizer.variables, model.optimizer.variables)
    assert int(other.optimizer.iterations) == 3


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(
    "other",
    [keras.optimizers.Adam, lambda: keras.optimizers.LossScaleOptimizer(GenericAdam())],
    ids=["stock", "wrapper"],
)
def test_the_weights_load_under_an_optimizer_that_goes_by_position(other, built, tmp_path):
    def new_model(optimizer):
        model = keras.Sequential([keras.Input((200,)), keras.layers.Dense(170)])
        model.compile(optimizer, "mse")
        return model

    model, loaded = new_model(GenericAdam()), new_model(other())
    for each in (model, loaded) if built else (model,):
        each.optimizer.build(each.trainable_variables)
    weights_file(model, tmp_path)(loaded)
    assert_same(loaded.weights, model.weights)


def test_zeroing_the_variables_drops_a_state_that_waits_for_build(tmp_path):
    model, loaded, control = (small_model(GenericAdam(0.1)) for _ in range(3))
    train(model, 3)
    control.set_weights(model.get_weights())
    weights_file(model, tmp_path)(loaded)
    with pytest.raises(ValueError, match="must already be built"):
        loaded.optimizer.get_weights()
    for variable in loaded.optimizer.variables:
        variable.assign(keras.ops.zeros(variable.shape))
    loaded.optimizer.learning_rate = 0.1
    assert_go_on_alike(loaded, control)
