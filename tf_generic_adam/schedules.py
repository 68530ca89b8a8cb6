"""Schedules for the learning rate and the betas.

Each is called with Keras' zero-based step. In the formulas, t = step + 1.
"""

from typing import Any

import keras
from keras.optimizers.schedules import LearningRateSchedule

from tf_generic_adam import _checks
from tf_generic_adam._backend import precise, xp
from tf_generic_adam._types import Tensor

__all__ = ["BetaSchedule", "GeometricBeta", "InversePowerDecay", "PowerBeta"]

_register = keras.saving.register_keras_serializable("tf_generic_adam")


@_register
class InversePowerDecay(LearningRateSchedule):
    """The learning rate `initial_learning_rate * (min_step / max(t, min_step))**power`.

    In the first `warmup_steps` updates it is also multiplied by `t / warmup_steps`.

    >>> float(InversePowerDecay(0.5)(3))
    0.25
    """

    # Pickles of format version 1 lack these.
    min_step: float = 1
    warmup_steps: float = 0

    def __init__(
        self,
        initial_learning_rate: float,
        power: float = 0.5,
        min_step: float = 1,
        warmup_steps: float = 0,
    ) -> None:
        self.initial_learning_rate = _checks.number("initial_learning_rate", initial_learning_rate)
        self.power = _checks.number("power", power)
        self.min_step = _checks.number("min_step", min_step, low=1)
        self.warmup_steps = _checks.number("warmup_steps", warmup_steps)

    def __call__(self, step: Any) -> Tensor:
        t = precise(step) + 1.0
        slowdown = xp.maximum(t / self.min_step, precise(1.0)) ** self.power
        rate = self.initial_learning_rate / slowdown
        return rate * xp.clip(t / self.warmup_steps, 0.0, 1.0) if self.warmup_steps else rate

    def get_config(self) -> dict[str, Any]:
        names = ("initial_learning_rate", "power", "min_step", "warmup_steps")
        return {name: getattr(self, name) for name in names}


class BetaSchedule(LearningRateSchedule):
    """Base class for a schedule of `beta_1` or `beta_2`.

    Implement `complement`, which is 1 − beta. The optimizer never forms a beta near 1,
    where float32 would lose the digits that matter.

    >>> class Harmonic(BetaSchedule):
    ...     def complement(self, step):
    ...         return 1 / keras.ops.cast(step + 1, "float32")
    ...     def get_config(self):
    ...         return {}
    >>> float(Harmonic()(3))
    0.75
    """

    def complement(self, step: Any) -> Tensor:
        """1 − beta at `step`, in (0, 1]."""
        raise NotImplementedError(f"{type(self).__name__} must implement `complement(step)`.")

    def __call__(self, step: Any) -> Tensor:
        return 1.0 - precise(self.complement(step))


@_register
class PowerBeta(BetaSchedule):
    """The beta `1 − scale / max(t, min_step)**power`.

    >>> float(PowerBeta()(3))
    0.75
    """

    def __init__(self, scale: float = 1.0, power: float = 1.0, min_step: float = 1) -> None:
        self.power = _checks.number("power", power)
        self.min_step = _checks.number("min_step", min_step, low=1)
        why = " (at most min_step**power, or the first beta is negative)"
        self.scale = _checks.number("scale", scale, 0, self.min_step**self.power, "(]", why)

    def complement(self, step: Any) -> Tensor:
        t = xp.maximum(precise(step) + 1.0, precise(self.min_step))
        # Rounding must not push a first beta of 0 below 0.
        return xp.clip(self.scale / t**self.power, 0.0, 1.0)

    def get_config(self) -> dict[str, Any]:
        return {"scale": self.scale, "power": self.power, "min_step": self.min_step}


@_register
class GeometricBeta(BetaSchedule):
    """The beta `beta * decay**t`.

    >>> float(GeometricBeta(0.5, 0.5)(1))
    0.125
    """

    def __init__(self, beta: float, decay: float) -> None:
        self.beta = _checks.number("beta", beta, high=1)
        self.decay = _checks.number("decay", decay, high=1, bounds="[]")

    def complement(self, step: Any) -> Tensor:
        decayed = -xp.expm1((precise(step) + 1.0) * xp.log1p(precise(self.decay - 1)))
        return xp.clip((1 - self.beta) + self.beta * decayed, 0.0, 1.0)

    def get_config(self) -> dict[str, Any]:
        return {"beta": self.beta, "decay": self.decay}


def complement_of(schedule: LearningRateSchedule, step: Any) -> Tensor:
    """1 − beta at `step`, for any Keras schedule that serves as a beta."""
    if isinstance(schedule, BetaSchedule):
        return precise(schedule.complement(step))
    return 1.0 - precise(schedule(step))
