"""Reads format version 1, in which each variable had entries of its own."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tf_generic_adam._compat.optimizer import calling_loss_scaler, path_in_file
from tf_generic_adam._options.options import LIVE, Options, to_or_from_stored
from tf_generic_adam._serialization.conversion import convert_moments
from tf_generic_adam._serialization.saved import (
    Header,
    SavedState,
    Scalars,
    from_stored,
    read_header,
    require_entries,
)
from tf_generic_adam._state.layout import Layout
from tf_generic_adam._state.slot_variables import keys_of
from tf_generic_adam._state.slots import Slots, Storage, WeightSpec
from tf_generic_adam._state.transfer import LazyArray, UnpackedState, pack

_NAMES = Slots(
    momentum="momentum",
    velocity_root="root",
    max_velocity_root="peak",
    average="average",
    weights_remainder="weights_master",
    average_remainder="average_master",
    gradient_sum="accumulator",
    touched="touched",
)


def migrate(header: Mapping[str, Any], store: Mapping[str, Any]) -> SavedState:
    """A state of version 1, as if it had been saved in today's format."""
    require_entries(header["keys"], store)
    keys = set(header["keys"])

    def read(key: str) -> Any:
        return from_stored(store[key]) if key in keys else None

    def has(slot: str) -> bool:
        return any(key.endswith(f".{slot}") for key in keys)

    def slots(position: int) -> Slots[LazyArray]:
        own = {slot: f"{position}.{name}" for slot, name in _NAMES.items()}
        return Slots(**{s: functools.partial(read, key) for s, key in own.items() if key in keys})

    weights = header["variables"] and [
        WeightSpec(tuple(v["shape"]), v["dtype"], v["path"], not slots(i).momentum, v["checksum"])
        for i, v in enumerate(header["variables"])
    ]
    # One variable of each dtype shows whether the moments had a dtype of their own.
    samples = {w.working_dtype: i for i, w in enumerate(weights or ()) if not w.is_overwritten}
    dtypes = {read(f"{i}.momentum").dtype.name for i in samples.values()}
    state_dtype = dtypes.pop() if len(dtypes) == 1 else None
    storage = Storage(
        state_dtype, has("peak"), has("average"), has("touched"), header["window_length"], "float32"
    )
    rate = float(read("learning_rate")) if "learning_rate" in keys else None
    counts = int(read("iterations")), int(read("skipped_updates"))
    numbers = Scalars(*counts, rate, header["changed"], None)
    layout = Layout(weights or [], storage)

    def converted(position: int) -> Slots[LazyArray]:
        return convert_moments(slots(position), storage.dtypes(layout.weights[position]))

    state = UnpackedState(converted, read("log_products"), read("window"), read("seen"))
    new_keys = keys_of(layout) if weights else []
    return SavedState(Header(numbers, weights, storage, new_keys), pack(state, layout))


def migrate_list(
    arrays: Sequence[np.ndarray], layout: Layout, options: Options
) -> SavedState | None:
    """The values of version 1's `optimizer.variables`. None if `arrays` are not those."""
    counters = ["iterations", *["learning_rate"] * (options.rate is not None), "skipped_updates"]
    count, calls = len(layout.weights), layout.storage.gradient_accumulation_steps
    shapes = dict.fromkeys(counters, ()) | {"settings": (5,), "log_products": (count, 2)}
    shapes |= {"window": (), "seen": (count,)} if calls else {}
    for i, weight in enumerate(layout.weights):
        dtypes = layout.storage.dtypes(weight)
        if dtypes.momentum_and_velocity:
            dtypes = dtypes._replace(momentum="bfloat16", velocity_root="bfloat16")
        names = [name for name, dtype in zip(_NAMES, dtypes, strict=True) if name and dtype]
        shapes |= {f"{i}.{name}": weight.shape for name in sorted(names)}
    if [array.shape for array in arrays] != list(shapes.values()):
        return None
    store = dict(zip(shapes, arrays, strict=True))
    numbers = {
        n: to_or_from_stored(n, float(x)) for n, x in zip(LIVE, store["settings"], strict=True)
    }
    own = {name: getattr(options.settings, name) for name in LIVE}
    header = {
        "keys": list(store),
        "variables": [vars(weight) for weight in layout.weights],
        "window_length": calls if store.get("window") else None,
        "changed": {
            name: number
            for name, number in numbers.items()
            if isinstance(own[name], float) and not np.isclose(number, own[name], 1e-7, 0)
        },
    }
    return migrate(header, store)


def restore_loss_scale(optimizer: keras.Optimizer, store: Any) -> None:
    """Loads the `LossScaleOptimizer` around `optimizer`, whose own entries are `store`.

    The wrapper loads by position, and gives up since version 1 had another number of variables.
    """
    header, (parent, _, name) = read_header(store), path_in_file(store).rpartition("/")
    if header["version"] != 1 or name != "inner_optimizer" or header["variables"] is None:
        return
    saved = store.h5_file[parent]["vars"]
    if wrapper := calling_loss_scaler(optimizer):
        # The wrapper's own variables come first.
        own = wrapper.variables[: -len(optimizer.variables)] if wrapper.built else []
        for i, variable in enumerate(own):
            variable.assign(saved[str(i)][()])
