"""Ways over a variable on TensorFlow, other than all at once.

On a CPU, XLA gives each output a loop of its own, so m, v and x would take three passes over
memory. In a loop over small tiles, those passes stay in the cache.
"""

import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_generic_adam._backend.runtime import Elementwise, Operands, Record, map_record
from tf_generic_adam._compat.xla import CAN_BE_ONE_KERNEL, as_one_kernel
from tf_generic_adam._types import Tensor

# Unless the loop is one kernel, each of its turns has a price.
TILE_VALUES = 128 if CAN_BE_ONE_KERNEL else 8192
# What a tile has beyond a multiple of this is computed one value at a time.
VECTOR_VALUES = 16


def in_tiles(function: Elementwise[Record], arrays: Record, operands: Operands) -> Record:
    """Needs XLA."""
    whole = next(x for x in arrays if x is not None).shape
    # A mask is for whole rows.
    shape = [-1] if operands.mask is None else [-1, *whole[1:]]
    arrays = map_record(lambda x: tf.reshape(x, shape), arrays)
    operands = map_record(lambda x: tf.reshape(x, shape) if x.shape == whole else x, operands)
    length = whole.num_elements() // math.prod(shape[1:])
    height = _height(length, min(length, math.ceil(TILE_VALUES / math.prod(shape[1:]))))

    def tile(turn: Tensor) -> tuple[Tensor, Operands]:
        # The last tile overlaps the one before, whose rows it must leave as they are.
        start = tf.minimum(turn * height, length - height)
        rows = start + tf.range(height)
        own = map_record(lambda x: _cut(x, start, height) if x.shape.rank else x, operands)
        if length % height:
            is_new = tf.reshape(rows >= turn * height, [height] + [1] * len(shape[1:]))
            own = own._replace(mask=is_new if own.mask is None else is_new & own.mask)
        return start, own._replace(rows=rows)

    results = _loop(function, arrays, tile, math.ceil(length / height), height)
    return map_record(lambda x: tf.reshape(x, whole), results)


def row_by_row(function: Elementwise[Record], arrays: Record, operands: Operands) -> Record:
    """Needs XLA, and is quick only as one kernel."""

    def row(turn: Tensor) -> tuple[Tensor, Operands]:
        own = map_record(lambda x: _cut(x, turn, 1), operands)
        rows: Tensor = own.rows
        return tf.maximum(rows[0], 0), own

    rows: Tensor = operands.rows
    return _loop(function, arrays, row, tf.reduce_sum(tf.cast(rows >= 0, tf.int32)), 1)


def gathered_rows(function: Elementwise[Record], arrays: Record, operands: Operands) -> Record:
    # The first row stands in for the padding: writing one result twice does no harm.
    indices: Tensor = operands.rows
    places = tf.where(indices >= 0, tf.range(tf.size(indices)), 0)
    rows = tf.maximum(tf.gather(indices, places), 0)
    own = Operands(tf.gather(operands.gradient, places), indices[0] >= 0, rows)
    results = function(map_record(lambda x: tf.gather(x, rows), arrays), own)
    return map_record(
        lambda new, old: tf.tensor_scatter_nd_update(old, rows[:, None], new), results, arrays
    )


def _height(length: int, ideal: int) -> int:
    """Near `ideal`, and if possible a divisor of `length`, which spares the last tile's mask."""
    divisors = [n for n in range(math.ceil(ideal / 4), 4 * ideal) if length % n == 0]
    return min(divisors, key=lambda n: (n % VECTOR_VALUES > 0, abs(n - ideal)), default=ideal)


def _loop(
    function: Elementwise[Record],
    arrays: Record,
    tile: Callable[[Tensor], tuple[Tensor, Operands]],
    tiles: Tensor,
    height: int,
) -> Record:
    """Applies `function` to `height` rows at a time. `tile(i)` says where, and with what."""

    def read(values: list[Tensor], start: Tensor) -> list[Tensor]:
        return [_cut(x, start, height) for x in values]

    def as_record(values: list[Tensor]) -> Record:
        remaining = iter(values)
        return map_record(lambda _: next(remaining), arrays)

    # A turn writes what the turn before has computed, and only then reads. Otherwise XLA
    # could not rule out a read after a write, and would copy whole arrays in every turn.
    def turn(i: Tensor, values: list[Tensor], start: Tensor, pending: list[Tensor]) -> Any:
        values = [_paste(x, start, new) for x, new in zip(values, pending, strict=True)]
        start, operands = tile(i)
        old = as_record(read(values, start))
        new = map_record(lambda x, y: x if y is None else y, old, function(old, operands))
        return i + 1, values, start, _present(new)

    def loop(values: list[Tensor]) -> list[Tensor]:
        first = (0, values, 0, read(values, 0))
        return list(tf.while_loop(lambda i, *_: i <= tiles, turn, first)[1])

    return as_record(as_one_kernel(loop, _present(arrays)))


def _present(record: Record) -> list[Tensor]:
    return [x for x in record if x is not None]


def _corner(x: Tensor, start: Tensor) -> Tensor:
    return tf.stack([start] + [0] * (x.shape.rank - 1))


def _cut(x: Tensor, start: Tensor, height: int) -> Tensor:
    return tf.slice(x, _corner(x, start), [height, *x.shape[1:]])


def _paste(x: Tensor, start: Tensor, tile: Tensor) -> Tensor:
    return tf.ensure_shape(keras.ops.slice_update(x, _corner(x, start), tile), x.shape)
