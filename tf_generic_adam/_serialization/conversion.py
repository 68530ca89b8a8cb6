"""Converts saved slots to those that the optimizer has now, under another `state_dtype` say."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from tf_generic_adam._backend import xp
from tf_generic_adam._serialization.saved import SavedState
from tf_generic_adam._serialization.saved_weights import SavedWeights
from tf_generic_adam._state import quantize, remainder, transfer
from tf_generic_adam._state.layout import Layout
from tf_generic_adam._state.slot_variables import ArrayReader
from tf_generic_adam._state.slots import Slots
from tf_generic_adam._state.transfer import LazyArray, OldPositions
from tf_generic_adam._types import Tensor, Variable, present
from tf_generic_adam._variables import to_array

# Quantizing makes a dozen temporaries on the device, so it takes this many values at a time.
_CHUNK = 2**20


def convert(
    saved: SavedState,
    saved_weights: SavedWeights,
    saved_positions: OldPositions,
    weights: Sequence[Variable],
    layout: Layout,
    initial_root: float,
) -> ArrayReader:
    """A reader of `saved` by the keys of `layout`, which is that of `weights`.

    An array that both layouts have, with one dtype, is passed on as it is. The others are put
    together from what `convert_slots` gives for each variable.
    """
    old, keys = saved.header.layout, set(saved.header.keys)

    def read(key: str) -> np.ndarray | None:
        return saved.array(key) if key in keys else None

    def convert_one(position: int, slots: Slots[LazyArray]) -> Slots[LazyArray]:
        spec = None if (i := saved_positions[position]) is None else old.weights[i]
        weight = functools.partial(saved_weights.value, weights[position], spec)
        own = layout.weights[position]
        return convert_slots(slots, layout.storage.dtypes(own)._replace(weights=own.dtype), weight)

    return transfer.repack(read, old, layout, saved_positions, convert_one, initial_root)


def convert_slots(
    saved: Slots[LazyArray], dtypes: Slots[str], weight: LazyArray
) -> Slots[LazyArray]:
    """One variable's slots, from those that were saved for it and from its loaded value.

    Of the result, only the slots in `dtypes` are read, and they are cast to those dtypes. A slot
    that is None starts afresh.
    """
    slots = convert_moments(saved, dtypes)
    if not saved.max_velocity_root:
        slots = slots._replace(max_velocity_root=slots.velocity_root)
    if not saved.average:
        slots = slots._replace(average=weight, average_remainder=saved.weights_remainder)
    return slots._replace(
        weights_remainder=_remainder(slots.weights_remainder, dtypes),
        average_remainder=_remainder(slots.average_remainder, dtypes),
    )


def _remainder(saved: LazyArray | None, dtypes: Slots[str]) -> LazyArray | None:
    """A saved remainder of any width, or a float32 copy, as the remainder that `dtypes` has."""
    if saved is None:
        return None

    def converted(array: np.ndarray) -> np.ndarray:
        wanted = present(dtypes.weights_remainder)
        if array.dtype == "float32":
            return remainder.of_copy(array, present(dtypes.weights), wanted)
        return remainder.resized(array, wanted)

    return lambda: _in_chunks(converted, saved())


def convert_moments(saved: Slots[LazyArray], dtypes: Slots[str]) -> Slots[LazyArray]:
    """Gives m and √v both apart and, if `dtypes` asks for that, quantized into one word."""
    word, dtype = saved.momentum_and_velocity, dtypes.momentum_and_velocity
    momentum, root = saved.momentum, saved.velocity_root
    if word:
        momentum, root = (functools.partial(_decoded, word, part) for part in (0, 1))
    if not (momentum and root):
        return saved

    def encoded() -> np.ndarray:
        assert dtype is not None
        if word and (array := word()).dtype == dtype:
            return array
        return _in_chunks(lambda m, r: quantize.encode_nearest(m, r, dtype), momentum(), root())

    return saved._replace(momentum=momentum, velocity_root=root, momentum_and_velocity=encoded)


def _decoded(word: LazyArray, part: int) -> np.ndarray:
    return _in_chunks(lambda x: quantize.decode(xp.cast(x, x.dtype.name))[part], word())


def _in_chunks(function: Callable[..., Tensor | np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """Applies an elementwise function of the backend to arrays of one shape."""
    flat = [array.reshape(-1) for array in arrays]
    starts = range(0, max(flat[0].size, 1), _CHUNK)
    chunks = [to_array(function(*(x[i : i + _CHUNK] for x in flat))) for i in starts]
    return np.concatenate(chunks).reshape(arrays[0].shape)
