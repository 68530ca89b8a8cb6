"""Writes TensorFlow's checkpoints and Keras' weights files a piece at a time.

Their own writers first fetch everything, or make several copies of a variable. A parameter
server's chief does not have the memory for that.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import h5py
import keras
import numpy as np
import tensorflow as tf

from tf_generic_adam._compat.distribute import save_weights_through
from tf_generic_adam._saving import slices

# TensorFlow cannot put a tensor of every dtype together again from its slices.
_SLICEABLE = (tf.float32, tf.float64, tf.bfloat16, tf.int8, tf.uint8, tf.int32, tf.int64)


class _Piece(NamedTuple):
    """A tensor or a slice of one, as `SaveV2` takes it."""

    key: str
    # The whole tensor's shape and this slice's place in it, or "" for all of it.
    place: str
    tensor: tf.Tensor


def write_checkpoint(prefix: str, tensors: Iterable[tuple[str, tf.Tensor]]) -> None:
    """Writes `tensors` under their keys, in data files of about `SLICE_BYTES`.

    This task does the writing, so that a ps needs no access to the folder.
    """
    parts: list[str] = []
    held: list[_Piece] = []
    here = tf.constant("").device

    def write_held() -> None:
        parts.append(f"{prefix}_temp/part-{len(parts)}")
        keys, places, values = map(list, zip(*held, strict=True))
        held.clear()
        with tf.device(here):
            tf.raw_ops.SaveV2(
                prefix=parts[-1], tensor_names=keys, shape_and_slices=places, tensors=values
            )

    size = 0
    for key, tensor in tensors:
        for piece in _pieces(key, tensor):
            if held and size + slices.bytes_of(piece.tensor) > slices.SLICE_BYTES:
                write_held()
                size = 0
            held.append(piece)
            size += slices.bytes_of(piece.tensor)
    write_held()
    with tf.device(here):
        tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=prefix)


def _pieces(key: str, tensor: tf.Tensor) -> Iterator[_Piece]:
    if not slices.is_large(tensor) or tensor.dtype not in _SLICEABLE:
        yield _Piece(key, "", tensor)
        return
    for index, part in slices.slices_of(tensor):
        ranges = ["-" if s == slice(None) else f"{s.start},{s.stop - s.start}" for s in index]
        place = " ".join([*map(str, tensor.shape), ":".join(ranges)])
        yield _Piece(key, place, part)


def write_weights(path: str, model: keras.Model) -> None:
    """Writes what `model.save_weights(path)` does."""
    save_weights_through(model, path, _write_entry)


def _write_entry(group: h5py.Group, key: str, value: Any, whole: Callable[[Any], None]) -> None:
    if isinstance(value, keras.Variable | tf.Variable):
        value = tf.convert_to_tensor(value)
    if not isinstance(value, tf.Tensor | np.ndarray) or not slices.is_large(value):
        whole(value)
        return
    # This shows how Keras stores the dtype.
    whole(np.zeros(1, value.dtype if isinstance(value, np.ndarray) else value.dtype.as_numpy_dtype))
    dtype, attributes = group[key].dtype, dict(group[key].attrs)
    del group[key]
    dataset = group.create_dataset(key, tuple(value.shape), dtype)
    dataset.attrs.update(attributes)
    for index, part in slices.slices_of(value):
        dataset[index] = np.ascontiguousarray(part).view(dtype)
