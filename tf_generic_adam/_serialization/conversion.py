"""Converts saved slots to those that the optimizer has now."""

import functools
from collections.abc import Sequence

import numpy as np

from tf_generic_adam._serialization.saved import SavedState
from tf_generic_adam._state import quantize, transfer
from tf_generic_adam._state.layout import Layout
from tf_generic_adam._state.slot_variables import ArrayReader
from tf_generic_adam._state.slots import Slots
from tf_generic_adam._state.transfer import LazyArray, OldPositions
from tf_generic_adam._types import Variable
from tf_generic_adam._variables import to_array


def convert(
    saved: SavedState,
    weights: Sequence[Variable],
    layout: Layout,
    saved_positions: OldPositions,
    initial_root: float,
) -> ArrayReader:
    """A reader of `saved` by the keys of `layout`, which is that of `weights`."""

    def convert_one(position: int, slots: Slots[LazyArray]) -> Slots[LazyArray]:
        dtypes = layout.storage.dtypes(layout.weights[position])
        return convert_slots(slots, dtypes, functools.partial(to_array, weights[position]))

    keys = set(saved.header.keys)

    def read(key: str) -> np.ndarray | None:
        return saved.array(key) if key in keys else None

    return transfer.repack(
        read, saved.header.layout, layout, saved_positions, convert_one, initial_root
    )


def convert_slots(
    saved: Slots[LazyArray], dtypes: Slots[str], weight: LazyArray
) -> Slots[LazyArray]:
    """One variable's slots, from those that were saved for it and from its own value.

    Of the result, only the slots in `dtypes` are read, and they are cast to those dtypes. A slot
    that is None starts afresh.
    """
    return convert_moments(saved, dtypes)._replace(average=saved.average or weight)


def convert_moments(saved: Slots[LazyArray], dtypes: Slots[str]) -> Slots[LazyArray]:
    """Adds m and √v in one word, if `dtypes` asks for that."""
    momentum, root, dtype = saved.momentum, saved.velocity_root, dtypes.momentum_and_velocity
    if momentum and root and dtype:
        return saved._replace(momentum_and_velocity=lambda: _encoded(momentum(), root(), dtype))
    return saved


def _encoded(momentum: np.ndarray, root: np.ndarray, dtype: str) -> np.ndarray:
    return to_array(quantize.encode_nearest(momentum, root, dtype))
