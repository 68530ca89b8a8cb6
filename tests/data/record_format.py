"""Writes the files of a new format version. Those of a released version never change.

Run from the project's root: `PYTHONPATH=tests python tests/data/record_format.py`.
"""

import pathlib
import pickle

import numpy as np
import tensorflow as tf
from helpers import everything, small_model, train, value

from tf_generic_adam._serialization.saved import VERSION

for dtype in ("float32", "bfloat16", "int8"):
    folder = pathlib.Path(__file__).with_name(f"format_{VERSION}") / dtype
    folder.mkdir(parents=True)
    model = small_model(everything(dtype), "bfloat16" if dtype == "bfloat16" else "float32")
    train(model, 7)  # Two updates, and one call into the third window.
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    tf.train.Checkpoint(model=model).write(str(folder / "checkpoint"))
    (folder / "optimizer.pickle").write_bytes(pickle.dumps(model.optimizer))
    (folder / "set_weights.pickle").write_bytes(pickle.dumps(model.optimizer.get_weights()))
    train(model, 5, start=7)
    weights = np.concatenate([value(w).ravel() for w in model.weights])
    np.savez(folder / "expected.npz", weights_after_five_more=weights)
