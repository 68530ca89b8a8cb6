"""Moves slots from one layout to another, by way of each variable's own arrays.

Small variables share packs, so another list of variables means other packs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tf_generic_adam._state.layout import Layout, SlotSpec
from tf_generic_adam._state.slot_variables import (
    HAS_GRADIENT,
    LOG_PRODUCTS,
    WINDOW,
    ArrayReader,
    keys_of,
)
from tf_generic_adam._state.slots import Slots

# For each variable of a new layout, its position in the old one. None if it starts afresh.
OldPositions: TypeAlias = Sequence[int | None]
# Reads an array when it is needed, so that only one is in memory at a time.
LazyArray: TypeAlias = Callable[[], np.ndarray]
# Given a variable's new position and its old slots, the slots that it is to have.
SlotConverter: TypeAlias = Callable[[int, Slots[LazyArray]], Slots[LazyArray]]


class UnpackedState(NamedTuple):
    """The arrays of a built optimizer, variable by variable. What is None starts afresh."""

    # The slots of the variable at a position.
    slots: Callable[[int], Slots[LazyArray]]
    log_products: np.ndarray | None
    window: np.ndarray | None
    has_gradient: np.ndarray | None


def repack(
    read: ArrayReader,
    old: Layout,
    new: Layout,
    old_positions: OldPositions,
    convert: SlotConverter,
    initial_root: float,
) -> ArrayReader:
    """Turns a reader of the arrays of `old` into a reader of the arrays of `new`."""
    unchanged = unchanged_keys(old, new, old_positions)
    state = _unpack(read, old, old_positions)
    converted = state._replace(slots=lambda position: convert(position, state.slots(position)))
    read_changed = pack(converted, new, initial_root)
    return lambda key: read(unchanged[key]) if key in unchanged else read_changed(key)


def unchanged_keys(old: Layout, new: Layout, old_positions: OldPositions) -> dict[str, str]:
    """For each array of `new` that `old` has too, its key there."""
    keys = {}
    for key, spec in new.entries.items():
        members = [old_positions[i] for i in spec.block.members]
        if members[0] is not None:
            before = old.entries_by_member[members[0]].get(spec.slot)
            if before and (before.block.members, before.dtype) == (members, spec.dtype):
                keys[key] = before.key
    return keys


def pack(state: UnpackedState, layout: Layout, initial_root: float = 0.0) -> ArrayReader:
    """A reader of `state` by the keys of `layout`. `initial_root` is √v_0."""
    keys = set(keys_of(layout))
    tables = {
        LOG_PRODUCTS: state.log_products,
        WINDOW: state.window,
        HAS_GRADIENT: state.has_gradient,
    }

    def read(key: str) -> np.ndarray | None:
        if (spec := layout.entries.get(key)) is None:
            return tables[key] if key in keys else None
        block = spec.block
        parts = [dict(state.slots(member).items()).get(spec.slot) for member in block.members]
        if not block.is_pack:
            return parts[0]().astype(spec.dtype, copy=False) if parts[0] else None
        packed = np.full(block.shape, spec.initial_value(initial_root), spec.dtype)
        for part, start, size in zip(parts, block.starts, block.sizes, strict=True):
            if part:
                packed.reshape(-1)[start : start + size] = part().reshape(-1)
        return packed

    return read


def _unpack(read: ArrayReader, old: Layout, old_positions: OldPositions) -> UnpackedState:
    """The arrays of `old`, with the variables in their new order."""
    read_pack = functools.cache(read)

    def part(spec: SlotSpec, member: int) -> np.ndarray:
        array = read_pack(spec.key) if spec.block.is_pack else read(spec.key)
        assert array is not None
        return array.reshape(-1)[spec.block.span(member)].reshape(old.weights[member].shape)

    def slots(position: int) -> Slots[LazyArray]:
        if (member := old_positions[position]) is None:
            return Slots()
        specs = old.entries_by_member[member]
        return Slots(**{slot: functools.partial(part, x, member) for slot, x in specs.items()})

    def rows(key: str) -> np.ndarray | None:
        if (table := read(key)) is None:
            return None
        fresh = np.zeros((1, *table.shape[1:]), table.dtype)
        return np.concatenate([table, fresh])[[-1 if i is None else i for i in old_positions]]

    return UnpackedState(slots, rows(LOG_PRODUCTS), read(WINDOW), rows(HAS_GRADIENT))
