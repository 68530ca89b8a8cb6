"""The ways in which a state leaves and reaches the optimizer."""

import io
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tf_generic_adam._serialization import version_1
from tf_generic_adam._serialization.matching import Source
from tf_generic_adam._serialization.saved import Header, Saved, Unreadable, read_header
from tf_generic_adam._state.optimizer_state import OptimizerState
from tf_generic_adam._state.slot_variables import WINDOW
from tf_generic_adam._types import Tensor
from tf_generic_adam._variables import dtype_of, to_array

_ZIP_SIGNATURE = b"PK"


def load(state: OptimizerState, store: Mapping[str, Any], source: Source) -> int | None:
    """Restores from a weights file's entries. Returns their format version, if they were taken."""
    try:
        header = read_header(store)
        is_old = header["version"] == 1
        saved = (
            version_1.migrate(header, store)
            if is_old
            else Saved.of_store(Header.from_json(header), store)
        )
    except Unreadable as problem:
        state.skip(problem)
        return None
    return header["version"] if state.restore(saved, source) else None


def to_bytes(state: OptimizerState) -> bytes:
    store: dict[str, Any] = {}
    state.snapshot().write(store)
    np.savez(buffer := io.BytesIO(), **store)
    return buffer.getvalue()


def load_bytes(state: OptimizerState, data: bytes, source: Source) -> None:
    load(state, np.load(io.BytesIO(data), allow_pickle=False), source)


def load_list(state: OptimizerState, weights: Sequence[Any]) -> None:
    """Sets `state.variables` to `weights`, or raises and changes nothing."""
    if (slot_variables := state.slot_variables) is None:
        raise ValueError(
            "You are calling `set_weights()` on an optimizer that has not yet been built. "
            "Call `optimizer.build(trainable_variables)` first."
        )
    arrays = [w if isinstance(w, np.ndarray) else _as_array(w) for w in weights]
    if old := version_1.migrate_list(arrays, slot_variables.layout, state.options):
        state.restore(old, Source.COPY)
        return
    remedy = (
        "Take them from a GenericAdam with the same options and variables, or see "
        "`GenericAdam.from_adam`."
    )
    variables = state.variables
    if len(arrays) != len(variables):
        raise ValueError(
            f"`weights` must match the {len(variables)} entries of `optimizer.variables`. "
            f"Received {len(arrays)}. {remedy}"
        )
    slots = {id(slot_variables.by_key[key]) for key in slot_variables.layout.entries}
    shape_codes = dict(
        zip(map(id, slot_variables.shape_codes), slot_variables.layout.weights, strict=False)
    )
    calls = slot_variables.layout.storage.gradient_accumulation_steps
    for variable, array in zip(variables, arrays, strict=True):
        shape, dtype = tuple(variable.shape), dtype_of(variable)
        # The widths of the other variables vary with the backend.
        if array.shape != shape or (id(variable) in slots and array.dtype.name != dtype):
            raise ValueError(
                f"`weights` must have the shape {shape} and dtype {dtype} for '{variable.path}'. "
                f"Received the shape {array.shape} and dtype {array.dtype}. {remedy}"
            )
        if id(variable) in shape_codes and array not in (0, shape_codes[id(variable)].shape_code):
            weight = shape_codes[id(variable)]
            raise ValueError(
                f"`weights` must be for the shape {weight.shape} and dtype {weight.dtype} at "
                f"'{weight.path}', but are for another. {remedy}"
            )
        if variable is slot_variables.by_key.get(WINDOW) and array >= calls:
            raise ValueError(
                f"`weights` are {array} calls into an accumulation window, which "
                f"gradient_accumulation_steps={calls} never reaches."
            )
    for variable, array in zip(variables, arrays, strict=True):
        state.runtime.initialize(variable, array)


def _as_array(value: Any) -> np.ndarray:
    return to_array(value) if hasattr(value, "dtype") else np.asarray(value)


class CheckpointContent:
    """The state as entries of a `tf.train.Checkpoint`, which restores the header first."""

    def __init__(self, state: OptimizerState) -> None:
        self._state = state
        self._take: Callable[[str, np.ndarray], None] | None = None

    def checkpoint_keys(self) -> list[str]:
        if self._state.runtime.is_tracing(self._state.iterations):
            raise RuntimeError(
                "A `tf.function` would write GenericAdam's state as it was when traced. Save "
                "the `tf.train.Checkpoint` outside the function."
            )
        return ["", *self._state.snapshot(with_checksums=False).header.keys]

    def checkpoint_value(self, key: str) -> Tensor:
        state = self._state
        if not key:
            return state.snapshot().header.to_bytes()
        if state.slot_variables is None:
            return state.snapshot().whole(key)
        return state.runtime.read(state.slot_variables.by_key[key])

    def restore_entry(self, key: str, value: Any) -> None:
        if key:
            if self._take:
                self._take(key, np.asarray(value))
            return
        self._take = None
        # In version 1 this entry held the whole state.
        if value.startswith(_ZIP_SIGNATURE):
            load_bytes(self._state, value, Source.CHECKPOINT)
            return
        try:
            header = Header.from_json(json.loads(value))
        except Unreadable as problem:
            self._state.skip(problem)
            return
        self._take = self._state.begin_restore(header, Source.CHECKPOINT)

    def found_other_optimizer(self) -> None:
        load(self._state, {}, Source.CHECKPOINT)
