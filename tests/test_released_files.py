"""Files that a released version wrote open whole, on every backend, and training goes on."""

import pathlib

import keras
import numpy as np
import pytest
from helpers import everything, no_warnings, small_model, tensorflow_only, train, value

FOLDERS = sorted((pathlib.Path(__file__).parent / "data").glob("format_*/*"))


def flat(variables):
    return np.concatenate([value(v).ravel() for v in variables])


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: "/".join(path.parts[-2:]))
@pytest.mark.parametrize(
    "name", ["model.keras", "model.weights.h5", pytest.param("checkpoint", marks=tensorflow_only)]
)
def test_opens_and_resumes(folder, name):
    model = small_model(everything(folder.name), folder.name, seed=9)
    with no_warnings():
        if name == "model.keras":
            model = keras.models.load_model(folder / name)
        elif name == "model.weights.h5":
            model.load_weights(folder / name)
        else:
            import tensorflow as tf

            tf.train.Checkpoint(model=model).read(str(folder / name)).expect_partial()
        model.optimizer.build(model.trainable_variables)
    expected = np.load(folder / "expected.npz")
    # JAX holds the counters and settings in float32.
    np.testing.assert_allclose(flat(model.optimizer.variables), expected["state"], rtol=1e-7)
    train(model, 5, start=7)
    # Each backend and processor rounds a bfloat16 model in its own way.
    tolerance = {"float32": 1e-5, "bfloat16": 2.0**-7}[folder.name]
    np.testing.assert_allclose(
        flat(model.weights), expected["weights_after_five_more"], atol=tolerance
    )
