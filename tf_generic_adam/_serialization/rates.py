"""Learning rates as a file records them. They tell a resumed run from a new one."""

import json
import math
from typing import TypeAlias, TypedDict

import keras
import numpy as np
from keras.optimizers.schedules import LearningRateSchedule

from tf_generic_adam._options.values import Rate, is_schedule, sample_steps


class ScheduleRecord(TypedDict):
    """A schedule in JSON's types."""

    class_name: str
    config: dict[str, object]


RateRecord: TypeAlias = float | ScheduleRecord


def record(rate: Rate) -> RateRecord:
    if not callable(rate):
        return rate
    if not is_schedule(rate):
        return ScheduleRecord(class_name="function", config={})
    try:
        config = rate.get_config()
    except NotImplementedError:
        # Weights can be saved with a schedule that cannot.
        config = {k: x for k, x in vars(rate).items() if isinstance(x, int | float | str)}
    # Keras' schedules have a `name`, which changes no value.
    config = {key: x for key, x in config.items() if key != "name"}
    plain = json.loads(json.dumps(config, default=_plain))
    return ScheduleRecord(class_name=type(rate).__name__, config=plain)


def same(a: object, b: object) -> bool:
    """Whether two records are of one rate.

    Numbers may have been through float32, and a release may add a key to a config.
    """
    if isinstance(a, dict) and isinstance(b, dict):
        return all(same(a[key], b[key]) for key in a.keys() & b.keys())
    if isinstance(a, int | float) and isinstance(b, int | float):
        return math.isclose(a, b, rel_tol=2e-7)
    return a == b


def describe(rate: RateRecord) -> str:
    if not isinstance(rate, dict):
        return f"{rate:.7g}"
    arguments = ", ".join(f"{key}={x!r}" for key, x in rate["config"].items())
    return f"{rate['class_name']}({arguments})"


def value_at(schedule: LearningRateSchedule, step: int) -> float:
    """NaN where the schedule fails, as a user's table of rates does past its end."""
    try:
        return float(schedule(keras.ops.convert_to_tensor(step, "int")))
    except Exception:
        return math.nan


def is_zero_from(rate: Rate, step: int) -> bool:
    """Whether no update from `step` on would move a weight, as far as samples show."""
    if not is_schedule(rate):
        return rate == 0
    later = [step + 2**i - 1 for i in range(31)] + [x for x in sample_steps(rate) if x > step]
    # Only TensorFlow counts in 64 bits.
    return not any(value_at(rate, x) > 0 for x in later if x == step or x < 2**31)


def _plain(value: object) -> object:
    if is_schedule(value):
        return record(value)
    return np.asarray(value).tolist() if hasattr(value, "dtype") else type(value).__name__
