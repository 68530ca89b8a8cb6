"""The variables that a subclass of `GenericAdam` adds, as by `add_variable`."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tf_generic_adam._backend.runtime import Runtime
from tf_generic_adam._state.transfer import LazyArray
from tf_generic_adam._types import Shape, Variable
from tf_generic_adam._variables import dtype_of, shape_of, to_array


class ArraySpec(NamedTuple):
    shape: Shape
    dtype: str


class SubclassVariables:
    """Reads and assigns them by position, as Keras does for a stock optimizer."""

    def __init__(self, tracked: list[Variable], runtime: Runtime) -> None:
        """`tracked` is Keras' own list, which begins with the step and grows in place."""
        self._tracked, self._runtime = tracked, runtime
        # Values that were loaded for the variables that the subclass's `build` has yet to add,
        # and the position of the first. None if nothing waits for `build`.
        self._waiting: list[np.ndarray] | None = None
        self._first_waiting = 0

    @property
    def variables(self) -> list[Variable]:
        return self._tracked[1:]

    def specs(self) -> list[ArraySpec]:
        return [ArraySpec(tuple(x.shape), dtype_of(x)) for x in self._all()]

    def read(self, position: int) -> np.ndarray:
        return to_array(self._all()[position])

    def assign(self, values: Sequence[LazyArray], wait_for_build: bool) -> None:
        """Assigns the variables that exist. With `wait_for_build`, `finish_build` does the rest."""
        variables = self.variables
        for variable, value in zip(variables, values, strict=False):
            self._runtime.initialize(variable, value())
        self._first_waiting = len(variables)
        self._waiting = [value() for value in values[len(variables) :]] if wait_for_build else None

    def finish_build(self) -> None:
        waiting, self._waiting = self._waiting, None
        added = self.variables[self._first_waiting :]
        if waiting is not None and shapes_fit([x.shape for x in waiting], added):
            with self._runtime.outside_trace():
                for variable, value in zip(added, waiting, strict=True):
                    self._runtime.initialize(variable, value)

    def stop_waiting(self) -> None:
        self._waiting = None

    def _all(self) -> list[Variable | np.ndarray]:
        return [*self.variables, *(self._waiting or ())]


def shapes_fit(saved: list[Shape], variables: Sequence[Variable]) -> bool:
    """Whether values of the `saved` shapes are for `variables`. Warns if not."""
    ours = [shape_of(variable) for variable in variables]
    if saved != ours:
        warnings.warn(
            "Skipping the saved values of the variables that a subclass adds to GenericAdam: they "
            f"have the shapes {saved}, not {ours}. The rest of the state is restored.",
            stacklevel=5,
        )
    return saved == ours
