"""TensorFlow's tilings: the ways to take a kernel over a variable, other than all at once.

On a CPU, XLA gives each output a loop of its own, so m, v and x would take three passes over
memory. In a loop over small tiles, those passes stay in the cache.
"""

import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_generic_adam._backend.tiling import Elementwise, Operands, Record, entries_of, map_record
from tf_generic_adam._compat.xla import CAN_BE_ONE_KERNEL, as_one_kernel, dynamic_slice
from tf_generic_adam._types import Tensor, present

# Unless the loop is one kernel, each of its turns has a price.
TILE_VALUES = 256 if CAN_BE_ONE_KERNEL else 8192
# What a tile has beyond a multiple of this is computed one value at a time.
VECTOR_VALUES = 16


def in_tiles(function: Elementwise[Record], arrays: Record, operands: Operands) -> Record:
    """Applies `function` to a few hundred values at a time, on one core. It needs XLA."""
    whole = entries_of(arrays)[0].shape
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
    """Applies `function` to each of `operands.rows` in turn. It is quick only as one kernel."""

    def row(turn: Tensor) -> tuple[Tensor, Operands]:
        own = map_record(lambda x: _cut(x, turn, 1), operands)
        return tf.maximum(present(own.rows)[0], 0), own

    count = tf.reduce_sum(tf.cast(present(operands.rows) >= 0, tf.int32))
    return _loop(function, arrays, row, count, 1)


def gathered_rows(function: Elementwise[Record], arrays: Record, operands: Operands) -> Record:
    """Gathers `operands.rows`, applies `function` to them, and scatters them back."""
    # The first row stands in for the padding: writing one result twice does no harm.
    indices = present(operands.rows)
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
    tiles: Tensor | int,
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
        values = [writer.array for writer in entries_of(writers)]
        return i + 1, values, start, entries_of(map_record(lambda _, x: x, late, new))

    def loop(values: list[Tensor]) -> list[Tensor]:
        unchanged = map_record(lambda _, x: _cut(x, 0, height), late, _refilled(arrays, values))
        first = (0, values, 0, entries_of(unchanged))
        _, values, start, pending = tf.while_loop(lambda i, *_: i < tiles, turn, first)
        return entries_of(pasted(_refilled(arrays, values), start, pending))

    return _refilled(arrays, as_one_kernel(loop, entries_of(arrays)))


class _Writer:
    """Stores a tile, and reads it back. XLA then computes it straight into the array."""

    def __init__(self, array: Tensor, start: Tensor | int) -> None:
        self.array, self._start = array, start

    def __call__(self, tile: Tensor) -> Tensor:
        self.array = _paste(self.array, self._start, tile)
        return _cut(self.array, self._start, tile.shape[0])


def _left_to_write(function: Elementwise[Record], tile: Record, operands: Operands) -> Record:
    """Has an entry for each array that `function` changes without its writer. Nothing runs."""
    writers = map_record(lambda x: _Writer(x, 0), tile)
    new = function(tile, operands._replace(write=writers))
    return map_record(lambda x, old, w: x if w.array is old else None, new, tile, writers)


def _tile_of(arrays: Record, start: Tensor | int, height: int) -> Record:
    return map_record(lambda x: _cut(x, start, height), arrays)


def _refilled(record: Record, values: list[Tensor]) -> Record:
    """The inverse of `entries_of`."""
    remaining = iter(values)
    return map_record(lambda _: next(remaining), record)


def _corner(x: Tensor, start: Tensor | int) -> Tensor:
    return tf.stack([start] + [0] * (x.shape.rank - 1))


def _cut(x: Tensor, start: Tensor | int, height: int) -> Tensor:
    # With `tf.slice`, TensorFlow would compile anew for each value of the ids behind `start`.
    shape = [height, *x.shape[1:]]
    return tf.ensure_shape(dynamic_slice(x, _corner(x, start), shape), shape)


def _paste(x: Tensor, start: Tensor | int, tile: Tensor) -> Tensor:
    return tf.ensure_shape(keras.ops.slice_update(x, _corner(x, start), tile), x.shape)
