"""TensorFlow's tilings: the ways to take a kernel over a variable, other than all at once.

On a CPU, XLA gives each output a loop of its own, so m, v and x would take three passes over
memory. In a loop over small tiles, those passes stay in the cache.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_generic_adam._backend.tiling import (
    Elementwise,
    Operands,
    Record,
    Tiling,
    entries_of,
    map_record,
)
from tf_generic_adam._compat.tensorflow import (
    CAN_BE_ONE_KERNEL,
    as_one_kernel,
    dynamic_slice,
    optimization_barrier,
)
from tf_generic_adam._types import Tensor, present

# Unless the loop is one kernel, each of its turns has a price.
TILE_VALUES = 256 if CAN_BE_ONE_KERNEL else 8192
# What a tile has beyond a multiple of this is computed one value at a time.
VECTOR_VALUES = 16
SHARED_TILE_VALUES_PER_THREAD = 2**17


@functools.cache
def in_shared_tiles(threads: int) -> Tiling:
    """A tiling whose tiles are so large that XLA spreads each over the cores.

    That takes several passes over a tile, in the cache. Unlike `at_once`, it makes no float32
    arrays of the variable's size.
    """
    return functools.partial(in_tiles, threads=threads)


def in_tiles(
    function: Elementwise[Record], arrays: Record, operands: Operands, threads: int = 1
) -> Record:
    """Applies `function` to a few hundred values at a time, on one core. It needs XLA."""
    whole = entries_of(arrays)[0].shape
    # A tile holds whole rows of a mask that has one entry for each row.
    width = 1 if operands.mask is None else math.prod(whole) // math.prod(operands.mask.shape)
    length = math.prod(whole) // width
    height = _height(length, width) if threads == 1 else _shared_height(length, width, threads)
    arrays, operands = map_record(_flattened, arrays), map_record(_flattened, operands)

    def tile(turn: Tensor | int) -> tuple[Tensor, Operands]:
        # The last tile overlaps the one before, whose rows it must leave as they are.
        row = tf.minimum(turn * height, length - height)
        mask = None if operands.mask is None else _cut(operands.mask, row, height)
        if length % height:
            is_new = tf.range(height) >= turn * height - row
            mask = is_new if mask is None else is_new & mask
        if mask is not None and min(height, width) > 1:
            mask = _flattened(tf.broadcast_to(mask[:, None], [height, width]))
        gradient, start = operands.gradient, row * width
        if gradient is not None and gradient.shape.rank:
            gradient = _cut(gradient, start, height * width)
        return start, Operands(gradient, mask, first_row=start)

    results = _loop(function, arrays, tile, math.ceil(length / height), height * width, threads)
    return map_record(lambda x: tf.reshape(x, whole), results)


def row_by_row(function: Elementwise[Record], arrays: Record, operands: Operands) -> Record:
    """Applies `function` to each of `operands.rows` in turn. It is quick only as one kernel."""

    def row(turn: Tensor | int) -> tuple[Tensor, Operands]:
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


def _flattened(x: Tensor) -> Tensor:
    return tf.reshape(x, [-1]) if x.shape.rank else x


def _height(length: int, width: int) -> int:
    """The rows in a tile. Whole vectors matter most, and then that no last tile needs a mask."""
    if width >= TILE_VALUES:
        return 1
    ideal = min(length, math.ceil(TILE_VALUES / width))
    heights = range(math.ceil(ideal / 4), min(length, 4 * ideal) + 1)
    return min(heights, key=lambda n: (n * width % VECTOR_VALUES, length % n > 0, abs(n - ideal)))


def _shared_height(length: int, width: int, threads: int) -> int:
    """The rows in a shared tile. Unless the threads divide it, XLA computes value by value."""
    tiles = max(2, math.ceil(length * width / (threads * SHARED_TILE_VALUES_PER_THREAD)))
    # XLA may use fewer threads than there are, so this has many divisors.
    unit = threads * 240 // math.gcd(threads * 240, width)
    return min(length, math.ceil(length / tiles / unit) * unit)


def _loop(
    function: Elementwise[Record],
    arrays: Record,
    tile: Callable[[Tensor | int], tuple[Tensor, Operands]],
    tiles: Tensor | int,
    height: int,
    threads: int = 1,
) -> Record:
    """Applies `function` to `height` rows at a time. `tile(i)` says where, and with what."""

    if threads > 1:
        # XLA computes on one core whatever goes straight into a part of an array.
        function = functools.partial(_without_writers, function)
    late = _left_to_write(function, _tile_of(arrays, 0, height), tile(0)[1])

    def pasted(whole: Record, start: Tensor, pending: list[Tensor]) -> Record:
        new = _refilled(late, pending)
        return map_record(lambda x, y: x if y is None else _paste(x, start, y), whole, new)

    def mask_of(i: Tensor | int) -> list[Tensor]:
        return entries_of((tile(i)[1].mask,))

    # XLA copies a whole array in each turn unless it can tell that all reads come before the
    # write. So what `function` does not write itself is written at the start of the next turn.
    # A mask is made one turn early. Otherwise XLA would look it up value by value.
    def turn(
        i: Tensor, values: list[Tensor], start: Tensor, pending: list[Tensor], mask: list[Tensor]
    ) -> Any:
        whole = pasted(_refilled(arrays, values), start, pending)
        start, operands = tile(i)
        writers = map_record(lambda x: _Writer(x, start), whole)
        operands = operands._replace(write=writers, mask=next(iter(mask), None))
        new = function(_tile_of(whole, start, height), operands)
        values = [writer.array for writer in entries_of(writers)]
        pending = entries_of(map_record(lambda _, x: x, late, new))
        return i + 1, values, start, pending, mask_of(i + 1)

    def loop(values: list[Tensor]) -> list[Tensor]:
        unchanged = map_record(lambda _, x: _cut(x, 0, height), late, _refilled(arrays, values))
        first = (0, values, 0, entries_of(unchanged), mask_of(0))
        _, values, start, pending, _ = tf.while_loop(lambda i, *_: i < tiles, turn, first)
        return entries_of(pasted(_refilled(arrays, values), start, pending))

    if threads == 1:
        return _refilled(arrays, as_one_kernel(loop, entries_of(arrays)))
    # Without the barrier, XLA would copy each array to paste its last tile.
    return _refilled(arrays, list(optimization_barrier(*loop(entries_of(arrays)))))


class _Writer:
    """Stores a tile, and reads it back. XLA then computes it straight into the array."""

    def __init__(self, array: Tensor, start: Tensor | int) -> None:
        self.array, self._start = array, start

    def __call__(self, tile: Tensor) -> Tensor:
        self.array = _paste(self.array, self._start, tile)
        return _cut(self.array, self._start, tile.shape[0])


def _without_writers(function: Elementwise[Record], tile: Record, operands: Operands) -> Record:
    return function(tile, operands._replace(write=None))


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
