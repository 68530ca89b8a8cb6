"""Checks of the settings' values. Each returns the value as it will be kept, or raises."""

import inspect
import re
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeGuard

import keras
import numpy as np
from keras.optimizers.schedules import LearningRateSchedule

from tf_generic_adam import _checks, schedules

Check: TypeAlias = Callable[[str, Any], Any]
NumberOrSchedule: TypeAlias = float | LearningRateSchedule
# Keras also takes a function without arguments.
Rate: TypeAlias = NumberOrSchedule | Callable[[], float]

STATE_DTYPES = ("int8", "bfloat16", "float32", "float64")

_WRITE_A_SCHEDULE = """a number or a schedule object, which can be saved with the model. Write:

    @keras.saving.register_keras_serializable()
    class MySchedule({base}):
        def {method}(self, step):
            return ...{comment}

        def get_config(self):
            return {{}}

and pass `MySchedule()`"""


def is_schedule(value: object) -> TypeGuard[LearningRateSchedule]:
    return isinstance(value, LearningRateSchedule)


def sample_steps(schedule: Any) -> list[int]:
    """The steps at which a Keras schedule may turn. A user's own may be for a limited run."""
    if not type(schedule).__module__.startswith("keras."):
        return [0]
    numbers = [n for n in keras.tree.flatten(schedule.get_config()) if isinstance(n, int | float)]
    corners = {int(n) + shift for n in numbers if 1 <= n < 2**30 for shift in (0, 1)}
    return sorted(corners | {0, 10**6})


def rate_or_decay(name: str, value: Any) -> NumberOrSchedule:
    if is_schedule(value):
        for step in sample_steps(value):
            at = float(value(keras.ops.convert_to_tensor(step, "int")))
            # A range test lets the rate grow without bound, and 0·inf is NaN far out.
            if at < -1e-9 or (step == 0 and not np.isfinite(at)):
                wanted = f"finite and at least 0, which its schedule is not at step {step}"
                _checks.refuse(name, at, wanted)
        return value
    if callable(value):
        base = "keras.optimizers.schedules.LearningRateSchedule"
        _checks.refuse(
            name, value, _WRITE_A_SCHEDULE.format(base=base, method="__call__", comment="")
        )
    return _checks.number(name, value, alternative=" or a schedule")


def learning_rate(name: str, value: Any) -> Rate:
    if callable(value) and not is_schedule(value):
        try:
            inspect.signature(value).bind()
            return value
        except TypeError:
            pass
    return rate_or_decay(name, value)


def beta(name: str, value: Any) -> NumberOrSchedule:
    if is_schedule(value):
        for step in sample_steps(value):
            at = keras.ops.convert_to_tensor(step, "int")
            complement = float(schedules.complement_of(value, at))
            if not 0 < complement <= 1:
                _checks.refuse(
                    name, 1 - complement, f"in [0, 1), which its schedule is not at step {step}"
                )
        return value
    if callable(value):
        base, comment = "tf_generic_adam.schedules.BetaSchedule", f"  # 1 - {name}"
        _checks.refuse(
            name, value, _WRITE_A_SCHEDULE.format(base=base, method="complement", comment=comment)
        )
    return _checks.number(name, value, high=1, alternative=" or a schedule")


def state_dtype(name: str, value: Any) -> str:
    try:
        dtype = keras.backend.standardize_dtype(value)
    except (TypeError, ValueError):
        dtype = None
    if dtype not in STATE_DTYPES:
        _checks.refuse(name, value, f"None or one of {STATE_DTYPES}")
    return str(dtype)


def multipliers(name: str, value: Any) -> Mapping[str, float]:
    if not isinstance(value, Mapping):
        _checks.refuse(name, value, "a dict from regular expression to factor, or None")
    factors = {pattern(name, key): _checks.number(f"{name}[{key!r}]", value[key]) for key in value}
    # Read-only, since a change in place would go unnoticed.
    return types.MappingProxyType(factors)


def pattern(name: str, value: Any) -> str:
    try:
        re.search(value, "")
    except (re.error, TypeError) as error:
        _checks.refuse(name, value, f"given valid regular expressions ({error})")
    if not isinstance(value, str):
        _checks.refuse(name, value, "given regular expressions as strings")
    return value


def flag_or_auto(name: str, value: Any) -> bool | str:
    if isinstance(value, str) and value == "auto":
        return value
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        _checks.refuse(name, value, "True, False or 'auto'")
    return bool(value)


def fraction(name: str, value: Any) -> float:
    return _checks.number(name, value, high=1, bounds="[]")


def positive_or_none(name: str, value: Any) -> float | None:
    return None if value is None else _checks.positive(name, value, ", or None")


def count_or_none(least: int) -> Check:
    return optional(lambda name, value: _checks.integer(name, value, least, ", or None"))


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)
