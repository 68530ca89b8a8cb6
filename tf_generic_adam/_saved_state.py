"""The saved form of the optimizer's state, and whether a saved state fits.

`docs/state.md` describes the format. Changing it takes a new `VERSION` and a migration.
"""

import dataclasses
import io
import json
import zlib
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from tf_generic_adam._state import WINDOW, Arrays, slots_of
from tf_generic_adam._types import Variable
from tf_generic_adam._variables import dtype_of, path_of, to_array

VERSION = 1
_HEADER = "generic_adam"


@dataclasses.dataclass
class SavedState:
    """The state of an optimizer, bound to no variables."""

    arrays: Arrays
    # Shape, dtype, path and checksum of each variable. None if the optimizer was not built.
    variables: list[dict[str, Any]] | None
    # Numbers that were assigned after construction, by a callback for instance.
    changed: dict[str, float] = dataclasses.field(default_factory=dict)
    # `gradient_accumulation_steps`, if a window was open.
    window_length: int | None = None

    def mismatch(self, variables: Sequence[Variable], options: Any) -> str | None:
        """Why this is not the state of an optimizer with `options` on `variables`."""
        if self.variables is None:
            return None
        if len(self.variables) != len(variables):
            return f"it is for {len(self.variables)} trainable variables, not {len(variables)}"
        if self.window_length not in (None, length := options.gradient_accumulation_steps):
            window = f"gradient_accumulation_steps={self.window_length}"
            return f"it is inside a window of {window}, not {length}"
        saved_slots: list[dict[str, str]] = [{} for _ in variables]
        for key, array in self.arrays.items():
            if "." in key:
                position, name = key.split(".")
                saved_slots[int(position)][name] = array.dtype.name
        for saved, slots, variable in zip(self.variables, saved_slots, variables, strict=True):
            expected = {
                name: slot.dtype
                for name, slot in slots_of(variable, options).items()
                if self.window_length or name not in WINDOW
            }
            for what, theirs, ours in (
                ("shape", tuple(saved["shape"]), tuple(variable.shape)),
                ("dtype", saved["dtype"], dtype_of(variable)),
                ("slots", slots, expected),
            ):
                if theirs != ours:
                    return f"for '{path_of(variable)}' it has the {what} {theirs}, not {ours}"
        return None

    def stranger(self, variables: Sequence[Variable]) -> str | None:
        """Finds a variable with neither the path nor the values of the one that was saved."""
        for saved, variable in zip(self.variables or (), variables, strict=False):
            if saved["path"] != path_of(variable) and saved["checksum"] != _checksum(variable):
                return f"it is for the variable '{saved['path']}', not '{path_of(variable)}'"
        return None

    def write(self, store: Any) -> None:
        # NumPy's file format does not know bfloat16.
        narrow = [key for key, array in self.arrays.items() if array.dtype == ml_dtypes.bfloat16]
        header = {name: value for name, value in vars(self).items() if name != "arrays"}
        header |= {"version": VERSION, "keys": list(self.arrays), "bfloat16": narrow}
        store[_HEADER] = np.frombuffer(json.dumps(header).encode(), np.uint8)
        for key, array in self.arrays.items():
            store[key] = array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array

    @classmethod
    def read(cls, store: Any) -> "SavedState | str":
        """The state in `store`, or why there is none that can be read."""
        keys = set(store.keys())
        if _HEADER not in keys:
            return "it was saved by another kind of optimizer (see `GenericAdam.from_adam`)"
        header = json.loads(np.asarray(store[_HEADER]).tobytes())
        if (version := header.pop("version")) > VERSION:
            return f"it has format version {version}, so upgrade tf-generic-adam to read it"
        names = header.pop("keys")
        if missing := set(names) - keys:
            return f"it lacks the entries {sorted(missing)}"
        arrays = {key: np.asarray(store[key]) for key in names}
        for key in header.pop("bfloat16"):
            arrays[key] = arrays[key].view(ml_dtypes.bfloat16)
        return cls(arrays, **header)

    def to_bytes(self) -> bytes:
        store: dict[str, Any] = {}
        self.write(store)
        np.savez(buffer := io.BytesIO(), **store)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "SavedState | str":
        return cls.read(np.load(io.BytesIO(data), allow_pickle=False))


def describe(variables: Sequence[Variable]) -> list[dict[str, Any]]:
    return [
        {"shape": list(v.shape), "dtype": dtype_of(v), "path": path_of(v), "checksum": _checksum(v)}
        for v in variables
    ]


def _checksum(variable: Variable) -> int:
    return zlib.crc32(to_array(variable).reshape(-1).view(np.uint8).data)
