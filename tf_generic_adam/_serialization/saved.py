"""The saved form of the optimizer's state: a header, and the arrays of a `Layout`.

`docs/formats.md` describes the format. Changing it takes a new `VERSION` and a migration.
"""

import dataclasses
import functools
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np

from tf_generic_adam._compat.optimizer import Store
from tf_generic_adam._serialization.rates import RateRecord
from tf_generic_adam._state.layout import Layout
from tf_generic_adam._state.slot_variables import ArrayReader
from tf_generic_adam._state.slots import Storage, WeightSpec
from tf_generic_adam._state.subclass_variables import ArraySpec
from tf_generic_adam._state.transfer import LazyArray
from tf_generic_adam._types import Variable
from tf_generic_adam._variables import to_array

VERSION = 3
HEADER = "generic_adam"
SUBCLASS_PREFIX = "subclass."
OTHER_OPTIMIZER = (
    "it was saved by another kind of optimizer (see `GenericAdam.from_adam`), or by a wrapper "
    "such as the `LossScaleOptimizer` of mixed_float16"
)


class Unreadable(Exception):
    """A file holds no state that can be read. The message says why."""


@dataclasses.dataclass(frozen=True)
class Scalars:
    """The state that an optimizer has even before it is built."""

    iterations: int
    skipped_updates: int
    learning_rate: RateRecord | None
    # The settings that were assigned a number after construction, by a callback for instance.
    assigned: dict[str, float]
    # The rates that the run's optimizers were constructed with. Version 1 did not keep them.
    first_rates: list[RateRecord] | None


@dataclasses.dataclass(frozen=True)
class Header:
    """Describes a saved state. It is stored as JSON."""

    scalars: Scalars
    # None if the optimizer was not built.
    weights: list[WeightSpec] | None
    # `gradient_accumulation_steps` is None unless a window is open.
    storage: Storage
    # The names of the arrays of `layout`.
    keys: list[str]
    subclass_variables: Sequence[ArraySpec] = ()

    @property
    def subclass_keys(self) -> list[str]:
        return [f"{SUBCLASS_PREFIX}{i}" for i in range(len(self.subclass_variables))]

    @property
    def all_keys(self) -> list[str]:
        return self.keys + self.subclass_keys

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(self.weights or [], self.storage)

    def with_rate(self, learning_rate: float | None) -> Self:
        """The same header with another latest rate, if one is given."""
        if learning_rate is None:
            return self
        scalars = dataclasses.replace(self.scalars, learning_rate=learning_rate)
        return dataclasses.replace(self, scalars=scalars)

    def to_bytes(self) -> bytes:
        return json.dumps({"version": VERSION} | dataclasses.asdict(self)).encode()

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        if (version := data["version"]) > VERSION:
            raise Unreadable(
                f"it has format version {version}, so upgrade tf-generic-adam to read it"
            )
        weights = data["weights"] and [
            WeightSpec(**weight | {"shape": tuple(weight["shape"])}) for weight in data["weights"]
        ]
        added = [ArraySpec(tuple(shape), dtype) for shape, dtype in data["subclass_variables"]]
        scalars, storage = Scalars(**data["scalars"]), Storage(**data["storage"])
        return cls(scalars, weights, storage, data["keys"], added)


class SavedState(NamedTuple):
    """The state of an optimizer as it is saved: a header, and a reader of its arrays."""

    header: Header
    read: ArrayReader

    def arrays(self) -> dict[str, np.ndarray]:
        return {key: self.array(key) for key in self.header.keys}

    def array(self, key: str) -> np.ndarray:
        """The array under one of the header's keys. Only a slot of zeros can be missing."""
        if (array := self.read(key)) is not None:
            return array
        spec = self.header.layout.entries[key]
        return np.zeros(spec.block.shape, spec.dtype)

    def subclass_values(self) -> list[LazyArray]:
        def value(key: str, spec: ArraySpec) -> np.ndarray:
            # Unlike a slot, this may be a real uint16.
            return self.array(key).view(spec.dtype)

        pairs = zip(self.header.subclass_keys, self.header.subclass_variables, strict=True)
        return [functools.partial(value, key, spec) for key, spec in pairs]

    def write(self, store: Store) -> None:
        store[HEADER] = np.frombuffer(self.header.to_bytes(), np.uint8)
        for key in self.header.all_keys:
            store[key] = _to_stored(self.array(key))
        # A stock optimizer or wrapper that finds as many entries as it has variables reads them
        # by position, and fails. It has up to 8, and up to 6 for each trained variable.
        count, trained = 1 + len(self.header.all_keys), len(self.header.weights or ())
        while any(0 < count - slots * trained <= 8 for slots in range(7)):
            store[f"padding_{count}"] = np.zeros((), np.uint8)
            count += 1

    @classmethod
    def of_store(cls, header: Header, store: Mapping[str, Any]) -> Self:
        require_entries(header.all_keys, store)
        keys = set(header.all_keys)
        return cls(header, lambda key: from_stored(store[key]) if key in keys else None)


def read_header(store: Mapping[str, Any]) -> dict[str, Any]:
    if HEADER not in store.keys():  # noqa: SIM118, as older stores have no `in`.
        raise Unreadable(OTHER_OPTIMIZER)
    return dict(json.loads(np.asarray(store[HEADER]).tobytes()))


def require_entries(keys: Sequence[str], store: Mapping[str, Any]) -> None:
    if missing := set(keys) - set(store.keys()):
        raise Unreadable(f"it lacks the entries {sorted(missing)}")


def _to_stored(array: np.ndarray) -> np.ndarray:
    """bfloat16 as uint16, since NumPy's file format does not know it. No slot is a real uint16."""
    return array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array


def from_stored(entry: Any) -> np.ndarray:
    array = np.asarray(entry)
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array


def checksum(values: Variable | np.ndarray) -> int:
    """The CRC-32 of the values' bytes."""
    if not isinstance(values, np.ndarray):
        values = to_array(values)
    return zlib.crc32(values.reshape(-1).view(np.uint8).data)
