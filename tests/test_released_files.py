"""Files that a released version wrote open whole, on every backend, and training goes on."""

import pathlib
import pickle
import warnings

import keras
import numpy as np
import pytest
from helpers import (
    KERAS,
    everything,
    no_warnings,
    one_warning,
    small_model,
    tensorflow_only,
    train,
    value,
)

from tf_generic_adam import GenericAdam
from tf_generic_adam._state import remainder

DATA = pathlib.Path(__file__).parent / "data"
FOLDERS = [f for f in sorted(DATA.glob("format_*/*")) if f.name != "loss_scale"]
model_file = pytest.param(
    "model.keras",
    marks=pytest.mark.skipif(KERAS < (3, 16), reason="this Keras cannot read the newer layers"),
)


def flat(variables):
    return np.concatenate([value(v).ravel() for v in variables])


def new_model(folder):
    if folder.name == "assigned":
        return small_model(GenericAdam(0.02), seed=9)
    dtype = "bfloat16" if folder.name == "bfloat16" else "float32"
    return small_model(everything(folder.name), dtype, seed=9)


def load(model, folder, name):
    if name == "model.keras":
        return keras.models.load_model(folder / name)
    if name == "checkpoint":
        import tensorflow as tf

        tf.train.Checkpoint(model=model).read(str(folder / name)).expect_partial()
        if KERAS < (3, 16):  # Which cannot read bfloat16 layers from these checkpoints.
            model.load_weights(folder / "model.weights.h5", objects_to_skip=[model.optimizer])
        return model
    model.load_weights(folder / "model.weights.h5")
    if name == "optimizer.pickle":
        model.compile(pickle.loads((folder / name).read_bytes()), "mse")
    elif name == "set_weights.pickle":
        model.compile(new_model(folder).optimizer, "mse")
        model.optimizer.build(model.trainable_variables)
        model.optimizer.set_weights(pickle.loads((folder / name).read_bytes()))
    return model


def assert_resumes(model, folder):
    train(model, 5, start=7)
    # Each backend and processor rounds a narrow number in its own way.
    tolerance = 2.0**-7 if folder.name in ("bfloat16", "int8") else 1e-5
    expected = np.load(folder / "expected.npz")["weights_after_five_more"]
    np.testing.assert_allclose(flat(model.weights), expected, atol=tolerance)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: "/".join(path.parts[-2:]))
@pytest.mark.parametrize(
    "name",
    [
        model_file,
        "model.weights.h5",
        pytest.param("checkpoint", marks=tensorflow_only),
        "optimizer.pickle",
        "set_weights.pickle",
    ],
)
def test_opens_and_resumes(folder, name):
    with no_warnings():
        warnings.filterwarnings("ignore", ".* resumes the saved run after update 2, where its sch")
        model = load(new_model(folder), folder, name)
        model.optimizer.build(model.trainable_variables)
    assert_resumes(model, folder)


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "assigned"])
def test_version_1_moments_are_exact(kind):
    import h5py

    folder = DATA / "format_1" / kind
    model = load(new_model(folder), folder, "model.weights.h5")
    model.optimizer.build(model.trainable_variables)
    with h5py.File(folder / "model.weights.h5") as file:
        for i, variable in enumerate(model.trainable_variables):
            saved = [file[f"optimizer/vars/{i}.{name}"][()] for name in ("momentum", "root")]
            if kind == "bfloat16":
                saved = [(x.astype("uint32") << 16).view("float32") for x in saved]
            momentum, velocity = map(value, model.optimizer.moments(variable))
            np.testing.assert_array_equal(momentum, saved[0])
            np.testing.assert_array_equal(velocity, saved[1] * saved[1])


def test_version_1_warns_if_it_changes_the_rate():
    folder, model = DATA / "format_1/assigned", small_model(GenericAdam(0.05))
    with one_warning("from 0.05 to 0.02"):
        model.load_weights(folder / "model.weights.h5")
    assert_resumes(model, folder)


@pytest.mark.parametrize("name", [model_file, "model.weights.h5"])
def test_version_1_keeps_its_loss_scale(name):
    folder = DATA / "format_1/loss_scale"
    model = small_model(keras.optimizers.LossScaleOptimizer(GenericAdam(0.05), 8.0, 2))
    model.optimizer.build(model.trainable_variables)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipping variable loading")  # Keras' own.
        model = load(model, folder, name)
    # Seven updates, with a doubling after every second one.
    assert (value(model.optimizer.dynamic_scale), value(model.optimizer.step_counter)) == (64, 1)
    assert_resumes(model, folder)


@pytest.mark.parametrize("name", ["model.weights.h5", "state_tree.pickle"])
def test_version_2_copies_become_remainders_where_keras_assigns_them(name):
    """A wrapper loads by position, and a state tree by paths."""
    folder = DATA / "format_2/loss_scale"
    layers = [keras.layers.Dense(4, dtype="bfloat16", name=each) for each in "ab"]
    model, inner = (
        keras.Sequential([keras.Input((4,)), *layers], name="model"),
        GenericAdam(0.01, use_ema=True),
    )
    model.compile(keras.optimizers.LossScaleOptimizer(inner, 8.0, 2, name="scaler"), "mse")
    model.optimizer.build(model.trainable_variables)
    tree = pickle.loads((folder / "state_tree.pickle").read_bytes())
    with no_warnings():
        model.load_weights(folder / name) if name.endswith("h5") else model.set_state_tree(tree)
    assert int(inner.iterations) == 7
    saved, slots = tree["optimizer_variables"]["generic_adam"], inner._state.slot_variables
    for slot, rounded in (("weights", model.weights), ("average", slots.averages)):
        # The first kernel begins the pack.
        rest = keras.ops.reshape(slots.by_key[f"0.{slot}_remainder"].value, [-1])[:16]
        joined = remainder.join(keras.ops.reshape(rounded[0].value, [-1]), rest)
        np.testing.assert_allclose(
            value(joined), saved[f"pack_0_master_{slot}"].ravel()[:16], 2**-23
        )
