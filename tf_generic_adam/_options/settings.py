"""Every setting of the optimizer, declared once with its check and when it may change."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, Self

import keras

from tf_generic_adam import _checks
from tf_generic_adam._options import values
from tf_generic_adam._options.values import Check, NumberOrSchedule, Rate


class Until(enum.Enum):
    """How long a setting may change."""

    BUILT = "the optimizer is built"
    TRACED = "a compiled training step uses the optimizer"


def _setting(check: Check, until: Until = Until.TRACED) -> Any:
    return dataclasses.field(metadata={Check: check, Until: until})


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `GenericAdam`, which documents them and has their defaults."""

    learning_rate: Rate = _setting(values.learning_rate)
    beta_1: NumberOrSchedule = _setting(values.beta)
    beta_2: NumberOrSchedule = _setting(values.beta)
    epsilon: float = _setting(_checks.number)
    amsgrad: bool = _setting(_checks.flag, Until.BUILT)
    bias_correction: bool = _setting(_checks.flag)
    initial_accumulator_value: float = _setting(_checks.number, Until.BUILT)
    nesterov: bool = _setting(_checks.flag)
    maximize: bool = _setting(_checks.flag)
    jit_compile: bool | str = _setting(values.flag_or_auto)
    lazy: bool = _setting(_checks.flag, Until.BUILT)
    state_dtype: str | None = _setting(values.optional(values.state_dtype), Until.BUILT)
    shard_state: bool = _setting(_checks.flag, Until.BUILT)
    skip_nonfinite: bool = _setting(_checks.flag)
    learning_rate_multipliers: Mapping[str, float] | None = _setting(
        values.optional(values.multipliers), Until.BUILT
    )
    weight_decay: NumberOrSchedule | None = _setting(values.optional(values.rate_or_decay))
    clipnorm: float | None = _setting(values.positive_or_none)
    clipvalue: float | None = _setting(values.positive_or_none)
    global_clipnorm: float | None = _setting(values.positive_or_none)
    use_ema: bool = _setting(_checks.flag, Until.BUILT)
    ema_momentum: float = _setting(values.fraction)
    ema_overwrite_frequency: int | None = _setting(values.count_or_none(1))
    loss_scale_factor: float | None = _setting(values.positive_or_none)
    gradient_accumulation_steps: int | None = _setting(values.count_or_none(2), Until.BUILT)

    def __post_init__(self) -> None:
        clips = {
            "clipnorm": self.clipnorm,
            "clipvalue": self.clipvalue,
            "global_clipnorm": self.global_clipnorm,
        }
        if sum(bound is not None for bound in clips.values()) > 1:
            received = ", ".join(f"{name}={bound}" for name, bound in clips.items())
            raise ValueError(
                f"Only one of {list(clips)} can be set. Leave the others None. Received: {received}"
            )

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        return cls(**{name: checked(name, arguments[name]) for name in NAMES})

    def as_arguments(self) -> dict[str, Any]:
        arguments = {name: getattr(self, name) for name in NAMES}
        return {name: dict(x) if isinstance(x, Mapping) else x for name, x in arguments.items()}


_FIELDS = {field.name: field for field in dataclasses.fields(Settings)}
NAMES = tuple(_FIELDS)


def checked(name: str, value: Any) -> Any:
    if hasattr(value, "assign") and hasattr(value, "dtype"):
        expected = (
            "a value, not a Variable, whose later changes the optimizer would miss. Pass "
            f"`float(variable)`, and assign new values to `optimizer.{name}`"
        )
        _checks.refuse(name, value, expected)
    return _FIELDS[name].metadata[Check](name, value)


def changes_until(name: str) -> Until:
    return Until(_FIELDS[name].metadata[Until])


def serialized(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments with each schedule as its config."""
    serialize = keras.saving.serialize_keras_object
    return {name: serialize(x) if callable(x) else x for name, x in arguments.items()}


def deserialized(config: Mapping[str, Any], custom_objects: Any) -> dict[str, Any]:
    def one(x: Any) -> Any:
        is_object = isinstance(x, dict) and {"class_name", "config"} <= x.keys()
        return keras.saving.deserialize_keras_object(x, custom_objects) if is_object else x

    return {name: one(x) for name, x in config.items()}
