"""Writes TensorFlow's checkpoints and Keras' weights files a piece at a time.

Their own writers first fetch everything, or make several copies of a variable. A parameter
server's chief does not have the memory for that.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import h5py
import keras
import numpy as np
import tensorflow as tf

from tf_generic_adam._compat.distribute import save_weights_through

PIECE_BYTES = 2**26
# TensorFlow cannot put a tensor of every dtype together again from its slices.
_SLICEABLE = (tf.float32, tf.float64, tf.bfloat16, tf.int8, tf.uint8, tf.int32, tf.int64)


class _Piece(NamedTuple):
    """A tensor or a slice of one, as `SaveV2` takes it."""

    key: str
    # The whole tensor's shape and this slice's place in it, or "" for all of it.
    place: str
    tensor: tf.Tensor


def write_checkpoint(prefix: str, tensors: Iterable[tuple[str, tf.Tensor]]) -> None:
    """Writes `tensors` under their keys, in data files of about `PIECE_BYTES`.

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
            if held and size + _bytes_of(piece.tensor) > PIECE_BYTES:
                write_held()
                size = 0
            held.append(piece)
            size += _bytes_of(piece.tensor)
    write_held()
    with tf.device(here):
        tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=prefix)


def _pieces(key: str, tensor: tf.Tensor) -> Iterator[_Piece]:
    if _bytes_of(tensor) <= PIECE_BYTES or tensor.dtype not in _SLICEABLE:
        yield _Piece(key, "", tensor)
        return
    for index in _slices(tensor):
        ranges = ["-" if s == slice(None) else f"{s.start},{s.stop - s.start}" for s in index]
        place = " ".join([*map(str, tensor.shape), ":".join(ranges)])
        yield _Piece(key, place, _sliced(tensor, index))


def write_weights(path: str, model: keras.Model) -> None:
    """Writes what `model.save_weights(path)` does."""
    save_weights_through(model, path, _write_entry)


def _write_entry(group: h5py.Group, key: str, value: Any, whole: Callable[[Any], None]) -> None:
    if isinstance(value, keras.Variable | tf.Variable):
        value = tf.convert_to_tensor(value)
    if not isinstance(value, tf.Tensor | np.ndarray) or _bytes_of(value) <= PIECE_BYTES:
        whole(value)
        return
    # A corner of it shows how Keras stores the dtype.
    whole(_sliced(value, (slice(1),) * len(value.shape)))
    dtype, attributes = group[key].dtype, dict(group[key].attrs)
    del group[key]
    dataset = group.create_dataset(key, tuple(value.shape), dtype)
    dataset.attrs.update(attributes)
    for index in _slices(value):
        dataset[index] = np.ascontiguousarray(_sliced(value, index)).view(dtype)


def _bytes_of(value: tf.Tensor | np.ndarray) -> int:
    size = value.itemsize if isinstance(value, np.ndarray) else value.dtype.size
    return int(math.prod(value.shape) * size)


def _slices(value: tf.Tensor | np.ndarray) -> Iterator[tuple[slice, ...]]:
    """Indexes that divide `value` along its longest axis, into parts of up to `PIECE_BYTES`."""
    shape = tuple(value.shape)
    axis = shape.index(length := max(shape))
    step = max(1, length * PIECE_BYTES // _bytes_of(value))
    for start in range(0, length, step):
        part = slice(start, min(start + step, length))
        yield tuple(part if i == axis else slice(None) for i in range(len(shape)))


def _sliced(value: tf.Tensor | np.ndarray, index: tuple[slice, ...]) -> tf.Tensor | np.ndarray:
    """`value[index]`, taken on the task that has the tensor."""
    with tf.device(value.device if isinstance(value, tf.Tensor) else None):
        return value[index]
