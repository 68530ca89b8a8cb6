"""How the slots are laid out in the optimizer's variables, on every backend and in files.

A block is the unit that a kernel updates: one variable, or a pack of small ones. The constants
here are part of the file format.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tf_generic_adam._state import quantize
from tf_generic_adam._state.slots import Slots, Storage, WeightSpec

# Below this many values, copying a variable into a pack costs less than a call of its own.
SMALL = 2**15
# A pack's temporaries stay a few megabytes, however many small variables there are.
PACK_VALUES = 2**20
# Each row of a pack belongs to one variable, so that its coefficients can be broadcast.
ROW = 32


class Block:
    """The variables at the positions `members`. In a pack they lie end to end, in whole rows."""

    def __init__(self, members: list[int], weights: Sequence[WeightSpec]) -> None:
        self.members, self.first = members, weights[members[0]]
        self.is_pack = len(members) > 1
        self.shapes = [weights[i].shape for i in members]
        self.sizes = [math.prod(shape) for shape in self.shapes]
        self.paddings = [-size % ROW if self.is_pack else 0 for size in self.sizes]
        padded = np.add(self.sizes, self.paddings)
        self.starts: list[int] = (np.cumsum(padded) - padded).tolist()
        # The position of the block's variable, or a column with that of each row's.
        self.owner = np.asarray(members[0], "int32")
        self.shape = self.shapes[0]
        if self.is_pack:
            self.owner = np.repeat(members, padded // ROW).astype("int32")[:, None]
            self.shape = (len(self.owner), ROW)

    def span(self, member: int) -> slice:
        """Where a member lies in the flattened block."""
        i = self.members.index(member)
        return slice(self.starts[i], self.starts[i] + self.sizes[i])


class SlotSpec(NamedTuple):
    """One variable of the optimizer that holds a slot."""

    slot: str
    block: Block
    dtype: str

    @property
    def key(self) -> str:
        return f"{self.block.members[0]}.{self.slot}"

    def initial_value(self, initial_root: float) -> float:
        """What the slot holds before the first update, given √v_0."""
        slots = Slots(**{self.slot: True})
        if slots.momentum_and_velocity and initial_root:
            return float(
                quantize.encode_nearest(np.zeros(1), np.full(1, initial_root), self.dtype)[0]
            )
        return initial_root if slots.velocity_root else 0.0


class Layout:
    def __init__(self, weights: Sequence[WeightSpec], storage: Storage) -> None:
        self.weights, self.storage = list(weights), storage
        self.blocks = [Block(members, weights) for members in _groups(weights)]
        self.values = sum(sum(block.sizes) for block in self.blocks)
        # `SwapEMAWeights` needs a variable for each average, so averages are never packed.
        entries = [
            SlotSpec(slot, block, dtype)
            for block in self.blocks
            for slot, dtype in storage.dtypes(block.first)._replace(average=None).items()
        ] + [
            SlotSpec(slot, Block([i], weights), dtype)
            for i, weight in enumerate(weights)
            for slot, dtype in Slots(average=storage.dtypes(weight).average).items()
        ]
        self.entries = {entry.key: entry for entry in entries}

    @functools.cached_property
    def entries_by_member(self) -> list[dict[str, SlotSpec]]:
        """For each variable, the entry that holds each of its slots."""
        found: list[dict[str, SlotSpec]] = [{} for _ in self.weights]
        for entry in self.entries.values():
            for member in entry.block.members:
                found[member][entry.slot] = entry
        return found


def _groups(weights: Sequence[WeightSpec]) -> list[list[int]]:
    groups: list[list[int]] = []
    open_packs: dict[str, tuple[list[int], int]] = {}
    for i, weight in enumerate(weights):
        size = math.prod(weight.shape)
        if not 0 < size < SMALL or weight.is_overwritten:
            groups.append([i])
            continue
        members, used = open_packs.get(weight.dtype, ([], PACK_VALUES))
        if used + size > PACK_VALUES:
            members, used = [], 0
            groups.append(members)
        members.append(i)
        open_packs[weight.dtype] = (members, used + size)
    return groups
