"""Moves state between layouts, by way of each variable's own slots."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tf_generic_adam._state import quantize
from tf_generic_adam._state.layout import Layout, Read, SlotSpec
from tf_generic_adam._state.slot_variables import HAS_GRADIENT, LOG_PRODUCTS, WINDOW, keys_of
from tf_generic_adam._state.slots import Slots
from tf_generic_adam._types import Variable
from tf_generic_adam._variables import to_array

# For each variable of a layout, its position in an earlier one. None if it is new.
Origins: TypeAlias = Sequence[int | None]
# Reads an array when it is needed, so that only one is in memory at a time.
Lazy: TypeAlias = Callable[[], np.ndarray | None]


class Unpacked(NamedTuple):
    """A state in which nothing is packed."""

    # The slots of the variable at a position. What it lacks starts afresh.
    slots: Callable[[int], Slots[Lazy]]
    log_products: np.ndarray | None
    window: np.ndarray | None = None
    has_gradient: np.ndarray | None = None


def packed(state: Unpacked, layout: Layout, initial_root: float = 0.0) -> Read:
    """Reads `state` by the keys of `layout`."""
    keys = set(keys_of(layout))
    whole = {
        LOG_PRODUCTS: state.log_products,
        WINDOW: state.window,
        HAS_GRADIENT: state.has_gradient,
    }

    def part(entry: SlotSpec, member: int) -> np.ndarray | None:
        slots = state.slots(member)
        if slots.momentum and slots.velocity_root:
            moments = slots.momentum, slots.velocity_root
            slots = slots._replace(momentum_and_velocity=lambda: _word(*moments, entry.dtype))
        lazy = dict(slots.items()).get(entry.slot)
        return lazy() if lazy else None

    def read(key: str) -> np.ndarray | None:
        if (entry := layout.entries.get(key)) is None:
            return whole[key] if key in keys else None
        block = entry.block
        if not block.is_pack:
            values = part(entry, block.members[0])
            return None if values is None else values.astype(entry.dtype, copy=False)
        pack = np.full(block.shape, entry.initial_value(initial_root), entry.dtype)
        for member, start in zip(block.members, block.starts, strict=True):
            if (values := part(entry, member)) is not None:
                pack.reshape(-1)[start : start + values.size] = values.reshape(-1)
        return pack

    return read


def rearranged(read: Read, old: Layout, origins: Origins, weights: Sequence[Variable]) -> Unpacked:
    """The state in `read`, for `weights`. The average of a new one starts at its value."""
    read_pack = functools.cache(read)

    def part(entry: SlotSpec, member: int) -> np.ndarray | None:
        if not entry.block.is_pack:
            return read(entry.key)
        pack, span = read_pack(entry.key), entry.block.span(member)
        return None if pack is None else pack.reshape(-1)[span].reshape(old.weights[member].shape)

    def slots(position: int) -> Slots[Lazy]:
        if (origin := origins[position]) is None:
            return Slots(average=lambda: to_array(weights[position]))
        entries = old.entries_by_member[origin]
        return Slots(**{s: functools.partial(part, e, origin) for s, e in entries.items()})

    def rows(key: str) -> np.ndarray | None:
        if (table := read(key)) is None:
            return None
        fresh = np.zeros((1, *table.shape[1:]), table.dtype)
        return np.concatenate([table, fresh])[[-1 if i is None else i for i in origins]]

    return Unpacked(slots, rows(LOG_PRODUCTS), read(WINDOW), rows(HAS_GRADIENT))


def unchanged_keys(new: Layout, old: Layout, origins: Origins) -> dict[str, str]:
    """For each entry of `new` that is the same array as one of `old`, the key there."""
    keys = {}
    for key, entry in new.entries.items():
        members = [origins[i] for i in entry.block.members]
        if members[0] is not None:
            before = old.entries_by_member[members[0]].get(entry.slot)
            if before and before.block.members == members:
                keys[key] = before.key
    return keys


def _word(momentum: Lazy, root: Lazy, dtype: str) -> np.ndarray:
    return to_array(quantize.encode_nearest(np.asarray(momentum()), np.asarray(root()), dtype))
