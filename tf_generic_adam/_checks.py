"""Checks of single arguments. Each returns the value as a plain Python object, or raises."""

import math
from typing import Any, NoReturn

import keras
import numpy as np

from tf_generic_adam._variables import to_array


def refuse(name: str, value: Any, expected: str) -> NoReturn:
    raise ValueError(f"Argument `{name}` must be {expected}. Received: {name}={value!r}")


def number(
    name: str,
    value: Any,
    low: float = 0.0,
    high: float = math.inf,
    bounds: str = "[)",
    alternative: str = "",
) -> float:
    """A Python, NumPy or tensor scalar in the interval from `low` to `high`."""
    is_tensor = keras.ops.is_tensor(value) or isinstance(value, keras.Variable)
    array = to_array(value) if is_tensor else value
    is_scalar = isinstance(array, int | float | np.number | np.ndarray) and np.ndim(array) == 0
    if is_scalar and np.asarray(array).dtype.kind in "iufV":
        result = float(array)
        above = result >= low if bounds[0] == "[" else result > low
        below = result <= high if bounds[1] == "]" else result < high
        if above and below:
            return result
    refuse(name, value, f"a number in {bounds[0]}{low:g}, {high:g}{bounds[1]}{alternative}")


def positive(name: str, value: Any, alternative: str = "") -> float:
    return number(name, value, bounds="()", alternative=alternative)


def integer(name: str, value: Any, low: int, alternative: str = "") -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < low:
        refuse(name, value, f"an integer of at least {low}{alternative}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        refuse(name, value, "True or False")
    return bool(value)
