"""The two kinds of file that load into a compiled model. Each saves, and returns how to load."""

import pytest
from helpers import tensorflow_only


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
