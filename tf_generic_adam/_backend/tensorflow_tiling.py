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
TILE_VALUES = 256 if CAN_BE_ONE_KERNEL else 8192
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
        own = map_record(lambda x: _cut(x, start, height) if x.shape.rank else x, operands)
        if length % height:
            is_new = tf.range(height) >= turn * height - start
            is_new = tf.reshape(is_new, [height] + [1] * len(shape[1:]))
            own = own._replace(mask=is_new if own.mask is None else is_new & own.mask)
        return start, own._replace(first_row=start)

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

    late = _left_to_write(function, _tile_of(arrays, 0, height), tile(0)[1])

    def pasted(whole: Record, start: Tensor, pending: list[Tensor]) -> Record:
        new = _refilled(late, pending)
        return map_record(lambda x, y: x if y is None else _paste(x, start, y), whole, new)

    # XLA copies a whole array in each turn unless it can tell that all reads come before the
    # write. So what `function` does not write itself is written at the start of the next turn.
    def turn(i: Tensor, values: list[Tensor], start: Tensor, pending: list[Tensor]) -> Any:
        whole = pasted(_refilled(arrays, values), start, pending)
        start, operands = tile(i)
        writers = map_record(lambda x: _Writer(x, start), whole)
        new = function(_tile_of(whole, start, height), operands._replace(write=writers))
        values = [writer.array for writer in _present(writers)]
        return i + 1, values, start, _present(map_record(lambda _, x: x, late, new))

    def loop(values: list[Tensor]) -> list[Tensor]:
        unchanged = map_record(lambda _, x: _cut(x, 0, height), late, _refilled(arrays, values))
        first = (0, values, 0, _present(unchanged))
        _, values, start, pending = tf.while_loop(lambda i, *_: i < tiles, turn, first)
        return _present(pasted(_refilled(arrays, values), start, pending))

    return _refilled(arrays, as_one_kernel(loop, _present(arrays)))


class _Writer:
    """Stores a tile, and reads it back. XLA then computes it straight into the array."""

    def __init__(self, array: Tensor, start: Tensor) -> None:
        self.array, self._start = array, start

    def __call__(self, tile: Tensor) -> Tensor:
        self.array = _paste(self.array, self._start, tile)
        return _cut(self.array, self._start, tile.shape[0])


def _left_to_write(function: Elementwise[Record], tile: Record, operands: Operands) -> Record:
    """Has an entry for each array that `function` changes but does not write. Nothing runs."""
    writers = map_record(lambda x: _Writer(x, 0), tile)
    new = function(tile, operands._replace(write=writers))
    return map_record(lambda x, old, w: x if w.array is old else None, new, tile, writers)


def _tile_of(arrays: Record, start: Tensor, height: int) -> Record:
    return map_record(lambda x: _cut(x, start, height), arrays)


def _refilled(record: Record, values: list[Tensor]) -> Record:
    """The inverse of `_present`."""
    remaining = iter(values)
    return map_record(lambda _: next(remaining), record)


def _present(record: Record) -> list[Tensor]:
    return [x for x in record if x is not None]


def _corner(x: Tensor, start: Tensor) -> Tensor:
    return tf.stack([start] + [0] * (x.shape.rank - 1))


def _cut(x: Tensor, start: Tensor, height: int) -> Tensor:
    return tf.slice(x, _corner(x, start), [height, *x.shape[1:]])


def _paste(x: Tensor, start: Tensor, tile: Tensor) -> Tensor:
    return tf.ensure_shape(keras.ops.slice_update(x, _corner(x, start), tile), x.shape)
