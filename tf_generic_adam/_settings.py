"""What each setting of the optimizer may be, and until when it may change."""

import functools
import inspect
import re
import types
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras.optimizers.schedules import LearningRateSchedule

from tf_generic_adam import _checks, schedules

# Numbers that live in a variable, so that they can change without a new trace. The flag
# marks those that are stored as their complement.
LIVE = {
    "beta_1": True,
    "beta_2": True,
    "epsilon": False,
    "weight_decay": False,
    "ema_momentum": True,
}
# Settings that decide which state exists.
FIXED_BY_BUILD = (
    "amsgrad",
    "use_ema",
    "gradient_accumulation_steps",
    "initial_accumulator_value",
    "lazy",
    "state_dtype",
    "learning_rate_multipliers",
)
CLIPS = ("clipnorm", "clipvalue", "global_clipnorm")
SCHEDULED = ("learning_rate", "beta_1", "beta_2", "weight_decay")

_WRITE_A_SCHEDULE = """a number or a schedule object, which can be saved with the model. Write:

    @keras.saving.register_keras_serializable()
    class MySchedule({base}):
        def {method}(self, step):
            return ...{comment}

        def get_config(self):
            return {{}}

and pass `MySchedule()`"""


def is_schedule(value: Any) -> bool:
    return isinstance(value, LearningRateSchedule)


def live_numbers(optimizer: Any) -> np.ndarray:
    values = {name: getattr(optimizer, name) for name in LIVE}
    numbers = {name: value if isinstance(value, float) else 0.0 for name, value in values.items()}
    return np.array([1 - numbers[name] if flip else numbers[name] for name, flip in LIVE.items()])


def _sample_steps(schedule: Any) -> list[int]:
    """Steps to check. A user's own schedule may be meant for a limited run."""
    if not type(schedule).__module__.startswith("keras."):
        return [0]
    numbers = [n for n in keras.tree.flatten(schedule.get_config()) if isinstance(n, int | float)]
    corners = {int(n) + shift for n in numbers if 1 <= n < 2**30 for shift in (0, 1)}
    return sorted(corners | {0, 10**6})


def _rate(name: str, value: Any) -> Any:
    if is_schedule(value):
        for step in _sample_steps(value):
            at = float(value(keras.ops.convert_to_tensor(step, "int")))
            # A range test lets the rate grow without bound, and 0·inf is NaN far out.
            if at < -1e-9 or (step == 0 and not np.isfinite(at)):
                _checks.refuse(name, at, f"at least 0, which its schedule is not at step {step}")
        return value
    if callable(value):
        base = "keras.optimizers.schedules.LearningRateSchedule"
        _checks.refuse(
            name, value, _WRITE_A_SCHEDULE.format(base=base, method="__call__", comment="")
        )
    return _checks.number(name, value, alternative=" or a schedule")


def learning_rate(value: Any) -> Any:
    """As `_rate`, but Keras also takes a function without arguments."""
    if callable(value) and not is_schedule(value):
        try:
            inspect.signature(value).bind()
            return value
        except TypeError:
            pass
    return _rate("learning_rate", value)


def _beta(name: str, value: Any) -> Any:
    if is_schedule(value):
        for step in _sample_steps(value):
            rest = float(schedules.complement_of(value, keras.ops.convert_to_tensor(step, "int")))
            if not 0 < rest <= 1:
                _checks.refuse(
                    name, 1 - rest, f"in [0, 1), which its schedule is not at step {step}"
                )
        return value
    if callable(value):
        base, comment = "tf_generic_adam.schedules.BetaSchedule", f"  # 1 - {name}"
        _checks.refuse(
            name, value, _WRITE_A_SCHEDULE.format(base=base, method="complement", comment=comment)
        )
    return _checks.number(name, value, high=1, alternative=" or a schedule")


def _state_dtype(name: str, value: Any) -> str:
    try:
        dtype = keras.backend.standardize_dtype(value)
    except (TypeError, ValueError):
        dtype = None
    if dtype not in ("bfloat16", "float32", "float64"):
        _checks.refuse(name, value, "None, 'bfloat16', 'float32' or 'float64'")
    return str(dtype)


def _multipliers(name: str, value: Any) -> Mapping[str, float]:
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


def _optional(check: Callable[..., Any], **kwargs: Any) -> Callable[[str, Any], Any]:
    return lambda name, value: None if value is None else check(name, value, **kwargs)


CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "beta_1": _beta,
    "beta_2": _beta,
    "epsilon": _checks.number,
    "initial_accumulator_value": _checks.number,
    "weight_decay": _optional(_rate),
    "ema_momentum": functools.partial(_checks.number, high=1, bounds="[]"),
    "ema_overwrite_frequency": _optional(_checks.integer, low=1, alternative=", or None"),
    "gradient_accumulation_steps": _optional(_checks.integer, low=2, alternative=", or None"),
    "state_dtype": _optional(_state_dtype),
    "learning_rate_multipliers": _optional(_multipliers),
    **dict.fromkeys(
        (*CLIPS, "loss_scale_factor"), _optional(_checks.positive, alternative=", or None")
    ),
    **dict.fromkeys(
        ("amsgrad", "bias_correction", "jit_compile", "lazy", "skip_nonfinite", "use_ema"),
        _checks.flag,
    ),
}
