"""Builds, saves and restores the optimizer's state."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import keras
import numpy as np

from tf_generic_adam import _gradients, _keras_private
from tf_generic_adam._backend import backend
from tf_generic_adam._configurable import Configurable
from tf_generic_adam._saved_state import SavedState, describe
from tf_generic_adam._state import WINDOW, Arrays, State
from tf_generic_adam._types import Variable
from tf_generic_adam._variables import dtype_of, to_array

# A state that does not fit is an error for a copy. A file's weights must still load, and
# a model's file shows by the weights which variables its state belongs to.
Origin = Literal["copy", "file", "model file"]


class _Unbound(NamedTuple):
    """A state that waits for `build`."""

    saved: SavedState
    origin: Origin
    # The counters and settings to go back to if it turns out not to fit.
    before: SavedState


class Persistent(Configurable):
    """The part of `GenericAdam` that holds state."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._state: State | None = None
        self._unbound: _Unbound | None = None
        self.skipped_updates = self.add_variable((), dtype="int", name="skipped_updates")
        self._checkpoint_children["generic_adam"] = self._runtime.checkpoint_entry(
            self._to_bytes, self._from_bytes
        )

    @backend.as_written
    def build(self, variables: Sequence[Variable]) -> None:
        """Creates the state for `variables`, and binds any state that was loaded before."""
        if self.built:
            return
        variables = list(variables)
        _gradients.check_variables(variables, self._key)
        with self._runtime.outside_trace():
            for variable in variables:
                self._runtime.check_placement(variable)
            unbound = self._unbound
            problem = unbound and self._problem(unbound.saved, unbound.origin, variables)
            self._selection.resolve(variables, self.learning_rate_multipliers, self._key)
            self._state = State(variables, self, self._runtime, self.add_variable)
            self._bind(variables, self._state.averages if self.use_ema else None)
            self._unbound = None
            if unbound and problem:
                self._take_back(unbound)
                self._ignore(problem)
            elif unbound:
                self._state.assign(unbound.saved.arrays)

    @property
    def variables(self) -> list[Variable]:
        """The counters, the settings, and each slot of each variable."""
        return list(self._named().values())

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Sets the state to the values of another `GenericAdam`'s `variables`, or raises."""
        if self._state is None:
            raise ValueError(
                "You are calling `set_weights()` on an optimizer that has not yet been built. "
                "Call `optimizer.build(trainable_variables)` first."
            )
        named = self._named()
        if len(weights) != len(named):
            raise ValueError(
                f"`weights` must match the {len(named)} entries of `optimizer.variables`. Received "
                f"{len(weights)}. Take them from a GenericAdam with the same options and "
                "variables, or see `GenericAdam.from_adam`."
            )
        given = [to_array(w) if hasattr(w, "dtype") else np.asarray(w) for w in weights]
        arrays = dict(zip(named, given, strict=True))
        for key, variable in named.items():
            array, shape, dtype = arrays[key], tuple(variable.shape), dtype_of(variable)
            # The counters' widths vary with the backend.
            if array.shape != shape or ("." in key and array.dtype.name != dtype):
                raise ValueError(
                    f"`weights` must have the shape {shape} and dtype {dtype} for "
                    f"'{variable.path}'. Received the shape {array.shape} and dtype {array.dtype}."
                )
        if arrays.get("window", 0) >= (self.gradient_accumulation_steps or 1):
            raise ValueError(
                f"`weights` are {arrays['window']} calls into an accumulation window, which "
                f"gradient_accumulation_steps={self.gradient_accumulation_steps} never reaches."
            )
        self._set_scalars(SavedState(arrays, None))
        self._state.assign(arrays)

    def save_own_variables(self, store: Any) -> None:
        self._snapshot().write(store)

    def load_own_variables(self, store: Any) -> None:
        if len(store.keys()):
            origin: Origin = "model file" if _keras_private.follows_layers(store) else "file"
            self._restore(SavedState.read(store), origin)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), self._plain_config(), self._to_bytes())

    def _to_bytes(self) -> bytes:
        return self._snapshot().to_bytes()

    def _from_bytes(self, data: bytes, origin: Origin = "file") -> None:
        self._restore(SavedState.from_bytes(data), origin)

    def _found_other_checkpoint(self) -> None:
        self._restore(SavedState.read({}), "file")

    def _scalars(self) -> dict[str, Variable]:
        scalars = {"iterations": self.iterations}
        if isinstance(self._rate_source, keras.Variable):
            scalars["learning_rate"] = self._rate_source
        return scalars | {"skipped_updates": self.skipped_updates}

    def _named(self) -> dict[str, Variable]:
        slots = self._state.named if self._state else {}
        return self._scalars() | {"settings": self._live_numbers} | slots

    def _snapshot_scalars(self) -> SavedState:
        arrays = {key: to_array(variable) for key, variable in self._scalars().items()}
        return SavedState(arrays, None, {name: getattr(self, name) for name in self._changed()})

    def _snapshot(self) -> SavedState:
        scalars = self._snapshot_scalars()
        if self._unbound:
            saved = self._unbound.saved
            return dataclasses.replace(
                saved, arrays=saved.arrays | scalars.arrays, changed=scalars.changed
            )
        if self._state is None:
            # An optimizer that never ran has no rate to hand on.
            scalars.arrays.pop("learning_rate", None)
            return scalars
        named = self._state.named
        is_open = "window" in named and bool(to_array(named["window"]))
        slots: Arrays = {
            key: to_array(variable)
            for key, variable in named.items()
            if is_open or key.split(".")[-1] not in WINDOW
        }
        length = self.gradient_accumulation_steps if is_open else None
        variables = describe(self._state.weights)
        return SavedState(scalars.arrays | slots, variables, scalars.changed, length)

    def _restore(self, saved: SavedState | str, origin: Origin) -> None:
        if isinstance(saved, str):
            self._ignore(saved)
        elif self._state is None:
            self._unbound = _Unbound(saved, origin, self._snapshot_scalars())
            self._set_scalars(saved)
        elif problem := self._problem(saved, origin, self._state.weights):
            if saved.mismatch(self._state.weights, self) is None:
                # With the same shapes, a wrapper has already assigned it by position.
                self._restore(SavedState({"iterations": np.array(0)}, None), "file")
            self._ignore(problem)
        else:
            self._set_scalars(saved)
            self._state.assign(saved.arrays)

    def _problem(self, saved: SavedState, origin: Origin, variables: list[Variable]) -> str | None:
        problem = saved.mismatch(variables, self)
        if problem and origin == "copy":
            raise ValueError(
                f"The state of '{self.name}' does not fit these variables: {problem}. Build it "
                "on variables of the original order and shapes, or make a new optimizer."
            )
        return problem or (saved.stranger(variables) if origin == "model file" else None)

    def _ignore(self, problem: str) -> None:
        warnings.warn(
            f"Skipping the saved state for optimizer '{self.name}': {problem}.", stacklevel=4
        )

    def _set_scalars(self, saved: SavedState) -> None:
        for key, variable in self._scalars().items():
            if key in saved.arrays:
                self._runtime.initialize(variable, saved.arrays[key])
        for name, value in saved.changed.items():
            if isinstance(getattr(self, name), float):
                setattr(self, name, value)
        self._write_live_numbers()

    def _take_back(self, unbound: _Unbound) -> None:
        """Undoes what loading set, unless the user has set it again since."""
        now, loaded, before = self._snapshot_scalars(), unbound.saved, unbound.before
        arrays = {
            key: before.arrays[key]
            for key, value in now.arrays.items()
            if key in before.arrays and value == loaded.arrays.get(key)
        }
        changed = {
            name: before.changed.get(name, self._constructed[name])
            for name, value in now.changed.items()
            if value == loaded.changed.get(name)
        }
        self._set_scalars(SavedState(arrays, None, changed))


def _rebuild(cls: type[Persistent], config: dict[str, Any], state: bytes) -> Persistent:
    optimizer = cls.from_config(config)
    optimizer._from_bytes(state, "copy")
    return optimizer
