"""Takes a snapshot of the optimizer's state, to be written."""

import dataclasses
import io
from typing import Any

import numpy as np

from tf_generic_adam._serialization.restore import Restorer
from tf_generic_adam._serialization.saved import SUBCLASS_PREFIX, Header, SavedState, checksum
from tf_generic_adam._state.layout import Layout
from tf_generic_adam._state.slot_variables import WINDOW, afresh, keys_of


def snapshot(restorer: Restorer, with_checksums: bool = True) -> SavedState:
    """The state of `restorer`'s optimizer. Each array is read only when it is asked for.

    A loaded state that still waits for `build` is saved again as it came.
    """
    state = restorer.state
    state.check_no_update_was_lost()
    header, read_slots = _without_subclass(restorer, with_checksums)

    def read(key: str) -> np.ndarray | None:
        if key.startswith(SUBCLASS_PREFIX):
            return state.subclass_variables.read(int(key.removeprefix(SUBCLASS_PREFIX)))
        return read_slots(key)

    specs = state.subclass_variables.specs()
    return SavedState(dataclasses.replace(header, subclass_variables=specs), read)


def _without_subclass(restorer: Restorer, with_checksums: bool) -> SavedState:
    state, slots, scalars = restorer.state, restorer.state.slot_variables, restorer.scalars()
    if pending := restorer.pending:
        return SavedState(dataclasses.replace(pending.header, scalars=scalars), pending.arrays.get)
    if slots is None:
        return SavedState(Header(scalars, None, state.storage, []), afresh)
    weights = slots.layout.weights
    if with_checksums:
        pairs = zip(weights, slots.weights, strict=True)
        weights = [dataclasses.replace(w, checksum=checksum(variable)) for w, variable in pairs]
    storage = state.storage.saved_at(int(slots.read(WINDOW) or 0))
    keys = keys_of(Layout(weights, storage))
    return SavedState(Header(scalars, weights, storage, keys), slots.read)


def to_archive(saved: SavedState) -> bytes:
    """The state as an `.npz` archive, for a pickle."""
    store: dict[str, Any] = {}
    saved.write(store)
    np.savez(buffer := io.BytesIO(), **store)
    return buffer.getvalue()
