"""What a checkpoint folder holds, how it is written and read, and what a kill leaves of it."""

import collections

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same, small_model
from test_checkpoints import Killed, assert_same_run, run

from tf_generic_adam import GenericAdam
from tf_generic_adam._saving import slices
from tf_generic_adam.distribute._checkpoint import files, pieces


def test_the_next_run_clears_up_after_a_killed_save(tmp_path, monkeypatch):
    def killed(folder, kept):
        if tf.io.gfile.exists(f"{folder}/ckpt-3.index"):
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(files, "remove_all_but", killed)
        run(tmp_path, 3)
    (tmp_path / "ckpt-4_temp").mkdir()
    for name in ("ckpt-4_temp/part-0.index", "ckpt-4.data-00000-of-00001", "ckpt-notes.txt"):
        (tmp_path / name).touch()
    model, _ = run(tmp_path, 3)
    kept = [f"ckpt-{n}.{part}" for n in (2, 3) for part in ("data-00000-of-00001", "index")]
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        *("checkpoint", *kept, "ckpt-notes.txt", "latest.weights.h5")
    ]
    opened = small_model(seed=3)
    opened.load_weights(tmp_path / "latest.weights.h5")
    assert_same(opened.weights, model.weights)


def test_a_remote_checkpoint_is_fetched_once(tmp_path, monkeypatch):
    folder, fetched, copy = f"ram://{tmp_path.name}/run", collections.Counter(), tf.io.gfile.copy
    run(folder, 2)

    def fetch_and_remove(source, target, **options):
        copy(source, target, **options)
        if source.startswith(folder):
            fetched[source.rpartition("/")[2]] += 1
            # Any further reading would find nothing.
            tf.io.write_file(source, "")

    monkeypatch.setattr(tf.io.gfile, "copy", fetch_and_remove)
    assert_same_run(run(folder, 3), run(None, 3))
    assert fetched == {"ckpt-2.index": 1, "ckpt-2.data-00000-of-00001": 1}


def test_a_run_that_is_saved_in_pieces_resumes(tmp_path, monkeypatch):
    def make():
        return small_model(GenericAdam(0.01))

    monkeypatch.setattr(slices, "SLICE_BYTES", 48)
    run(tmp_path, 1, make)
    assert len([*tmp_path.glob("ckpt-1.data-*")]) > 4
    assert_same_run(run(tmp_path, 2, make), run(None, 2, make))


def test_pieces_make_up_tensors_of_any_dtype(tmp_path, monkeypatch):
    monkeypatch.setattr(slices, "SLICE_BYTES", 16)
    values = tf.reshape(tf.range(42), (2, 7, 3))
    dtypes = [*pieces._SLICEABLE, tf.float16, tf.uint32, tf.bool]
    tensors = {dtype.name: tf.cast(values, dtype) for dtype in dtypes}
    pieces.write_checkpoint(f"{tmp_path}/ckpt", tensors.items())
    for key, tensor in tensors.items():
        np.testing.assert_array_equal(tf.train.load_variable(f"{tmp_path}/ckpt", key), tensor)


def test_the_weights_file_is_the_one_that_keras_writes(tmp_path, monkeypatch):
    def content(path):
        entries = {}

        def note(name, node):
            if isinstance(node, h5py.Dataset):
                entries[name] = node.shape, node.dtype, dict(node.attrs), node[()].tobytes()

        with h5py.File(path) as file:
            file.visititems(note)
        return entries

    monkeypatch.setattr(slices, "SLICE_BYTES", 16)
    model = small_model()
    model.add(keras.layers.Dense(9, dtype="bfloat16"))
    model.layers[0].enable_lora(2)
    model.compile(GenericAdam(), "mse")
    model.optimizer.build(model.trainable_weights)
    pieces.write_weights(f"{tmp_path}/ours.weights.h5", model)
    model.save_weights(tmp_path / "keras.weights.h5")
    assert content(tmp_path / "ours.weights.h5") == content(tmp_path / "keras.weights.h5")
