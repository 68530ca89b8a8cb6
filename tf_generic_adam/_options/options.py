"""The settings of a live optimizer. A change either takes effect or raises."""

import dataclasses
import difflib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tf_generic_adam._backend import precise, xp
from tf_generic_adam._backend.runtime import Runtime
from tf_generic_adam._options import settings as declared
from tf_generic_adam._options.selection import Selection
from tf_generic_adam._options.settings import Settings, Until
from tf_generic_adam._types import Shape, Tensor, Variable

# What other libraries, and Keras 2, call our settings.
_FOREIGN_NAMES = {
    "lr": "learning_rate",
    "decay": "weight_decay",
    "wd": "weight_decay",
    "eps": "epsilon",
    "momentum": "beta_1",
    "betas": "beta_1` and `beta_2",
    "b1": "beta_1",
    "b2": "beta_2",
}


class Hyperparameters(NamedTuple):
    """The settings that a compiled step reads from a variable, so that they can always change.

    A number that may lie close to 1 keeps its digits as its distance from 1.
    """

    one_minus_beta_1: Tensor
    one_minus_beta_2: Tensor
    epsilon: Tensor
    weight_decay: Tensor
    one_minus_ema_momentum: Tensor


# The names of those settings.
LIVE = tuple(field.removeprefix("one_minus_") for field in Hyperparameters._fields)


def to_or_from_stored(name: str, number: float) -> float:
    """Converts between a setting and its field of `Hyperparameters`, either way."""
    return number if name in Hyperparameters._fields else 1 - number


def refuse_foreign_name(
    name: str, value: object, error: type[Exception], or_misspelt: bool
) -> None:
    """Stops an argument or an assignment that was meant for a setting, and would do nothing."""
    close = difflib.get_close_matches(name, declared.NAMES, 1, 0.85) if or_misspelt else []
    if meant := _FOREIGN_NAMES.get(name) or next(iter(close), None):
        raise error(
            f"GenericAdam has no setting `{name}`. Use `{meant}`. Received: {name}={value!r}"
        )


class Options:
    """An optimizer's settings, and the variables that hold the numbers assigned since."""

    def __init__(
        self,
        settings: Settings,
        runtime: Runtime,
        new_variable: Callable[[str, Shape, str], Variable],
    ) -> None:
        # As constructed. Numbers that were assigned since are in `rate` and `assigned`.
        self.settings = settings
        self.selection = Selection()
        self.is_built = self.is_traced = False
        # A run that was loaded may go on at a number although it had a schedule.
        self.is_resumed = False
        self._runtime, self._new_variable = runtime, new_variable
        self.rate: Variable | None = None
        # For each live number: 1 if it was assigned, and its value. So zeros mean "as constructed".
        self.assigned = new_variable("settings", (2, len(LIVE)), xp.precise_dtype())
        # The same in Python, since the variable may have fewer digits, or be out of reach.
        self._last_assigned: dict[str, float] = {}
        # What a setting was before a number was assigned to it: None, or a schedule.
        self._displaced: dict[str, Any] = {}
        self._reset_rate()

    @property
    def rate_source(self) -> Any:
        """The learning rate's variable, schedule or function."""
        return self.settings.learning_rate if self.rate is None else self.rate

    def read(self, runtime: Runtime) -> Hyperparameters:
        """The hyperparameters as tensors. One that is a schedule or None reads as 0."""
        numbers = {name: getattr(self.settings, name) for name in LIVE}
        constructed = _stored({n: x for n, x in numbers.items() if isinstance(x, float)})[1]
        flags, assigned = xp.unstack(runtime.read(self.assigned))
        return Hyperparameters(*xp.unstack(xp.where(flags > 0, assigned, precise(constructed))))

    def assigned_numbers(self) -> dict[str, float]:
        """The numbers that were assigned since construction, or restored by a state tree."""
        stored = self._runtime.peek(self.assigned)
        if stored is not None:
            expected = _stored(self._last_assigned).astype(stored.dtype)
            self._last_assigned = {
                name: self._last_assigned[name]
                if np.array_equal(stored[:, i], expected[:, i])
                else to_or_from_stored(name, float(stored[1, i]))
                for i, name in enumerate(LIVE)
                if stored[0, i] > 0 and isinstance(getattr(self.settings, name), float)
            }
        return dict(self._last_assigned)

    def assign_numbers(self, numbers: Mapping[str, float]) -> None:
        """Makes these the assigned numbers. All others are as constructed again."""
        for name in numbers:
            if getattr(self.settings, name) is None and not self.is_traced:
                self._make_numeric(name, numbers[name])
        self._last_assigned = dict(numbers)
        self._runtime.initialize(self.assigned, _stored(numbers))

    def reset(self) -> None:
        self.assign_numbers({})
        self._reset_rate()

    def restore_schedules(self) -> None:
        """Puts back each schedule that a number displaced, unless a compiled step uses that."""
        for name, before in list(self._displaced.items()):
            if before is not None and not self.is_traced:
                self._replace(name, before)

    def current(self) -> Settings:
        """The settings that the next update will apply."""
        numbers = self._live_values()
        if self.rate is not None:
            numbers["learning_rate"] = float(self._runtime.read(self.rate))
        return dataclasses.replace(self.settings, **numbers)

    def get(self, name: str) -> Any:
        assigned = self._live_values() if name in LIVE else {}
        return assigned.get(name, getattr(self.settings, name))

    def set(self, name: str, value: Any) -> None:
        value, old = declared.checked(name, value), getattr(self.settings, name)
        is_number = name in LIVE and isinstance(value, float)
        if is_number:
            if not isinstance(old, float):
                self._make_numeric(name, value)
            self.assign_numbers(self.assigned_numbers() | {name: value})
        elif value is None and self._displaced.get(name, ...) is None:
            self.assign_numbers({n: x for n, x in self.assigned_numbers().items() if n != name})
        elif value != old:
            self._replace(name, value)

    def set_rate(self, value: Any) -> None:
        if value is self.rate_source:
            return
        if not self._runtime.is_traced(value):
            value = declared.checked("learning_rate", value)
        if self.rate is not None and not callable(value):
            self.rate.assign(value)
        elif callable(value):
            self._replace("learning_rate", value)
            self._reset_rate()
        elif self.is_resumed and not self.is_traced:
            self._make_numeric("learning_rate", value)
            self._reset_rate()
        else:
            raise TypeError(
                "This optimizer follows a `LearningRateSchedule`, so its learning rate is not "
                f"settable. Received: learning_rate={value!r}. Construct it with a number."
            )

    def _live_values(self) -> dict[str, Any]:
        """The hyperparameters whose values are not those in `settings`."""
        unset = {name: None for name, before in self._displaced.items() if before is None}
        return unset | self.assigned_numbers()

    def _make_numeric(self, name: str, number: float) -> None:
        """Makes a number of a setting that is None or a schedule.

        None becomes 0, which a compiled step falls back on when the assigned number is undone.
        """
        before = getattr(self.settings, name)
        self._check_may_change(name, number)
        self._replace(name, 0.0 if before is None else number)
        self._displaced[name] = before

    def _replace(self, name: str, value: Any) -> None:
        self._check_may_change(name, value)
        self.settings = dataclasses.replace(self.settings, **{name: value})
        self._displaced.pop(name, None)

    def _check_may_change(self, name: str, value: Any) -> None:
        until = declared.changes_until(name)
        if self.is_built if until is Until.BUILT else self.is_traced:
            raise ValueError(
                f"`{name}` cannot change this way once {until.value}. Received: {name}={value!r}. "
                f"Pass it to a new optimizer. Only a number for {('learning_rate', *LIVE)} can "
                "always be replaced by another number."
            )

    def _reset_rate(self) -> None:
        if callable(self.settings.learning_rate):
            self.rate = None
            return
        if self.rate is None:
            self.rate = self._new_variable("learning_rate", (), xp.precise_dtype())
        self._runtime.initialize(self.rate, self.settings.learning_rate)


def _stored(numbers: Mapping[str, float]) -> np.ndarray:
    """The value of `Options.assigned` for these numbers."""
    columns = [(1, to_or_from_stored(n, numbers[n])) if n in numbers else (0, 0) for n in LIVE]
    return np.array(columns, "float64").T
