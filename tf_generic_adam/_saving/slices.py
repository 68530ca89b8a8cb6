"""Moves a large tensor between tasks slice by slice. TensorFlow would hold three to five copies."""

import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import tensorflow as tf

SLICE_BYTES = 2**26
Index: TypeAlias = tuple[slice, ...]


def bytes_of(value: tf.Tensor | np.ndarray) -> int:
    size = value.itemsize if isinstance(value, np.ndarray) else value.dtype.size
    return int(math.prod(value.shape) * size)


def is_large(value: tf.Tensor | np.ndarray) -> bool:
    return bytes_of(value) > SLICE_BYTES


def slices_of(value: tf.Tensor | np.ndarray) -> Iterator[tuple[Index, tf.Tensor | np.ndarray]]:
    """Divides a large `value` along its longest axis. Each slice is taken where `value` lies."""
    shape, axis = tuple(value.shape), _longest_axis(value)
    step = max(1, shape[axis] * SLICE_BYTES // bytes_of(value))
    for start in range(0, shape[axis], step):
        part = slice(start, min(start + step, shape[axis]))
        index = tuple(part if i == axis else slice(None) for i in range(len(shape)))
        with tf.device(value.device if isinstance(value, tf.Tensor) else None):
            taken = value[index]
        yield index, taken


def _longest_axis(value: tf.Tensor | np.ndarray) -> int:
    return int(np.argmax(tuple(value.shape)))


def fetched(value: tf.Tensor | tf.Variable) -> np.ndarray:
    """A copy of `value`, from whichever task has it."""
    tensor = tf.convert_to_tensor(value)
    if not is_large(tensor):
        return np.asarray(tensor.numpy())
    array = np.empty(tensor.shape, tensor.dtype.as_numpy_dtype)
    for index, part in slices_of(tensor):
        array[index] = part
    return array


def sent(array: np.ndarray, device: str) -> tf.Tensor | np.ndarray:
    """`array`, to be assigned to a variable on `device`. A large one is moved to a ps first."""
    if not (is_large(array) and "/job:ps/" in device):
        return array
    parts = []
    for _, part in slices_of(array):
        local = tf.constant(part)
        with tf.device(device):
            parts.append(tf.raw_ops.DeepCopy(x=local))
            # Waits for it, or all slices would queue up in this process.
            tf.size(parts[-1]).numpy()
    with tf.device(device):
        return tf.concat(parts, _longest_axis(array))
