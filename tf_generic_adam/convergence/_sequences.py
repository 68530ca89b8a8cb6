"""α, β and θ as sequences: their values, and what their form says about all t."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np
from keras.optimizers import schedules as builtin

from tf_generic_adam import schedules
from tf_generic_adam._compat.optimizer import rate_source
from tf_generic_adam._variables import to_array


@dataclasses.dataclass(frozen=True)
class Form:
    """What is known of a sequence. None stands for "not settled"."""

    # It stays within constant factors of t^−power. ±inf is geometric decay or growth.
    power: float | None = None
    # No value is greater. A `PowerBeta` comes arbitrarily near it.
    top: float | None = None
    never_falls: bool | None = None
    constant: bool = False
    # Values of t at which it may turn, or be zero.
    corners: tuple[float, ...] = ()


class Sequence:
    """One setting of an optimizer, for t = 1, 2, …"""

    def __init__(self, setting: Any) -> None:
        self.setting = setting if callable(setting) else float(setting)
        self.form = _form(self.setting)

    @property
    def complement_power(self) -> float | None:
        """The r for which 1 − value stays within constant factors of t^−r."""
        if type(self.setting) is schedules.PowerBeta:
            return float(self.setting.power)
        return 0.0 if self.form.top is not None and self.form.top < 1 else None

    def values(self, t: np.ndarray) -> np.ndarray:
        if isinstance(self.setting, builtin.LearningRateSchedule):
            return _evaluate(self.setting, t)
        return np.full(len(t), float(self.setting() if callable(self.setting) else self.setting))

    def complements(self, t: np.ndarray) -> np.ndarray:
        if isinstance(self.setting, schedules.BetaSchedule):
            return _evaluate(self.setting.complement, t)
        return 1 - self.values(t)


def unwrap(optimizer: keras.Optimizer) -> keras.Optimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)


def sequences_of(optimizer: keras.Optimizer) -> tuple[Sequence, Sequence, Sequence]:
    """α, β and θ."""
    rate = rate_source(optimizer)
    alpha = Sequence(rate if callable(rate) else float(to_array(rate)))
    return alpha, Sequence(optimizer.beta_1), Sequence(optimizer.beta_2)


def _evaluate(schedule: Any, t: np.ndarray) -> np.ndarray:
    """A schedule at many steps: all at once if it allows, or else one by one."""

    def numbers(value: Any) -> np.ndarray:
        return np.asarray(
            keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else value, float
        )

    def one_by_one(steps: np.ndarray) -> np.ndarray:
        return np.array([numbers(schedule(keras.ops.convert_to_tensor(s, "int"))) for s in steps])

    steps = np.asarray(t, "int64") - 1
    probes = np.unique(np.linspace(0, len(steps) - 1, 5).astype(int))
    expected = one_by_one(steps[probes])
    if len(probes) == len(steps):
        return expected
    for at_once in (schedule, lambda all_steps: keras.ops.vectorized_map(schedule, all_steps)):
        # A schedule that was written for one step can fail on many in any way.
        try:
            result = np.broadcast_to(
                numbers(at_once(keras.ops.convert_to_tensor(steps, "int"))), steps.shape
            )
        except Exception:
            continue
        if np.allclose(result[probes], expected, rtol=1e-4, atol=0):
            return result
    return one_by_one(steps)


def _constant(value: float) -> Form:
    return Form(power=0.0, top=value, never_falls=True, constant=True)


def _through(values: list[float], corners: list[float], repeats: bool = False) -> Form:
    """A sequence that moves steadily from each of `values` to the next, and ends at the last."""
    if len(set(values)) == 1:
        return _constant(values[0])
    rises = values == sorted(values) and not repeats
    return Form(0.0 if min(values) > 0 else None, max(values), rises, corners=tuple(corners))


def _form(s: Any) -> Form:
    """Only exact classes count, since a subclass may compute anything."""
    kind = type(s)
    if not callable(s):
        return _constant(s)
    if kind is schedules.InversePowerDecay:
        if not s.power and s.warmup_steps <= 1:
            return _constant(s.initial_learning_rate)
        corners = (s.min_step, s.warmup_steps)
        return Form(s.power, s.initial_learning_rate, not s.power or None, corners=corners)
    if kind is schedules.PowerBeta:
        return Form(0.0, 1.0, True, corners=(s.min_step,)) if s.power else _constant(1 - s.scale)
    if kind is schedules.GeometricBeta:
        return (
            Form(math.inf, s.beta * s.decay)
            if s.beta and 0 < s.decay < 1
            else _constant(s.beta * s.decay)
        )
    if kind is builtin.PiecewiseConstantDecay:
        return _through(list(s.values), list(s.boundaries))
    start: Any = getattr(s, "initial_learning_rate", None)
    if kind is builtin.ExponentialDecay:
        if s.decay_rate == 1:
            return _constant(start)
        return (
            Form(math.inf, start, corners=(s.decay_steps,)) if s.decay_rate < 1 else Form(-math.inf)
        )
    if kind is builtin.InverseTimeDecay and s.decay_rate >= 0:
        return Form(1.0, start, corners=(s.decay_steps,)) if s.decay_rate else _constant(start)
    if kind is builtin.PolynomialDecay and s.power > 0:
        return _through([start, s.end_learning_rate], [s.decay_steps], s.cycle)
    if kind is builtin.CosineDecay:
        peak, warmup = (start, 0) if s.warmup_target is None else (s.warmup_target, s.warmup_steps)
        values = [start if warmup else peak, peak, peak * s.alpha]
        return _through(values, [warmup, warmup + s.decay_steps])
    if kind is builtin.CosineDecayRestarts:
        config = s.get_config()
        if config["m_mul"] <= 1 <= config["t_mul"]:
            return _through([start, start * s.alpha], [s.first_decay_steps], repeats=True)
    return Form()
