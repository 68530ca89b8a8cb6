"""The equations, as pure functions of tensors. They appear nowhere else.

m ← β·m + (1 − β)·g          B1 = 1 − Π β
v ← θ·v + (1 − θ)·g²         B2 = 1 − Π θ
u = max(u, v) if amsgrad else v
x ← x·(1 − α·decay) − α·(m / B1) / (√(u / B2) + epsilon)
"""

import math
from typing import NamedTuple

import ml_dtypes

from tf_generic_adam._backend import xp
from tf_generic_adam._types import Tensor
from tf_generic_adam._variables import dtype_of


class Moments(NamedTuple):
    """m, √v and, with AMSGrad, √u."""

    momentum: Tensor
    velocity_root: Tensor
    max_velocity_root: Tensor | None


class Coefficients(NamedTuple):
    """The numbers of one update. A beta keeps its digits as its distance from 1."""

    one_minus_beta_1: Tensor
    one_minus_beta_2: Tensor
    # α / B1
    step_size: Tensor
    # 1 / √B2
    root_correction: Tensor
    epsilon: Tensor
    # α·decay
    decay: Tensor | None
    # With Nesterov momentum: B1·β' / (1 − β'·Π β), where β' is the next update's β.
    lookahead: Tensor | None


def adam(
    weights: Tensor | None, moments: Moments, gradient: Tensor, c: Coefficients
) -> tuple[Tensor, Moments]:
    """What to add to the weights, and the new moments. Only decay needs `weights`."""
    arithmetic = _arithmetic_for(gradient, moments.velocity_root, c)
    momentum = arithmetic.moving_average(moments.momentum, gradient, c.one_minus_beta_1)
    root = arithmetic.moving_root(moments.velocity_root, gradient, c.one_minus_beta_2)
    max_root = moments.max_velocity_root
    if max_root is not None:
        max_root = xp.maximum(max_root, root)

    numerator = momentum
    if c.lookahead is not None:
        numerator = c.lookahead * momentum + c.one_minus_beta_1 * gradient
    divisor = xp.multiply_add(root if max_root is None else max_root, c.root_correction, c.epsilon)
    change = -c.step_size * arithmetic.divide(numerator, divisor)
    if c.decay is not None:
        change = xp.multiply_add(-c.decay, weights, change)
    return change, Moments(momentum, root, max_root)


def moving_average(old: Tensor, new: Tensor, one_minus_beta: Tensor) -> Tensor:
    """β·old + (1 − β)·new, exact for β = 0 and without ever forming a β near 1."""
    is_slow = one_minus_beta < 0.5
    keep, drop = (
        xp.where(is_slow, 1.0, 1.0 - one_minus_beta),
        xp.where(is_slow, one_minus_beta, 0.0),
    )
    return keep * old + (one_minus_beta * new - drop * old)


class _Plain:
    """The arithmetic for numbers of moderate size."""

    def moving_average(self, old: Tensor, new: Tensor, one_minus_beta: Tensor) -> Tensor:
        return xp.lerp(old, new, one_minus_beta)

    def moving_root(self, root: Tensor, gradient: Tensor, one_minus_beta: Tensor) -> Tensor:
        """√(θ·root² + (1 − θ)·g²)."""
        return xp.sqrt(self.moving_average(root * root, gradient * gradient, one_minus_beta))

    def divide(self, numerator: Tensor, divisor: Tensor) -> Tensor:
        return numerator / divisor


class _Guarded(_Plain):
    """The same for any finite numbers. Where operations are fused, this costs little more."""

    def moving_average(self, old: Tensor, new: Tensor, one_minus_beta: Tensor) -> Tensor:
        return moving_average(old, new, one_minus_beta)

    def moving_root(self, root: Tensor, gradient: Tensor, one_minus_beta: Tensor) -> Tensor:
        # What θ = 0 erases must not set the scale.
        root = root * xp.where(one_minus_beta < 1.0, xp.ones_like(one_minus_beta), 0.0)
        # A power of two keeps the squares in range, and costs no digits.
        unit, inverse = _power_of_two_below(xp.abs(gradient) * 0.25 + root * 0.25)
        return super().moving_root(root * inverse, gradient * inverse, one_minus_beta) * unit

    def divide(self, numerator: Tensor, divisor: Tensor) -> Tensor:
        # A divisor so small that a weight could overflow counts as 0, and gives no step.
        vanishes = divisor * _edge(divisor) ** 1.5 <= xp.abs(numerator)
        return numerator / xp.where(vanishes, math.inf, divisor)


def _power_of_two_below(size: Tensor) -> tuple[Tensor, Tensor]:
    """That power and its inverse, which are the exponent's bits and their mirror image."""
    dtype = dtype_of(size)
    info = ml_dtypes.finfo(dtype)
    all_ones = 2**info.nexp - 1
    exponent = xp.bitcast(size, f"int{info.bits}") & (all_ones << info.nmant)
    return xp.bitcast(exponent, dtype), xp.bitcast((all_ones - 1 << info.nmant) - exponent, dtype)


def _edge(like: Tensor) -> float:
    """Between this and its inverse, a number can safely be squared."""
    return float(2.0 ** (ml_dtypes.finfo(dtype_of(like)).maxexp * 5 // 16))


def _arithmetic_for(gradient: Tensor, root: Tensor, c: Coefficients) -> _Plain:
    """A backend that runs each operation on its own first looks whether it needs the guards."""
    edge = _edge(root)
    # Beside an epsilon of this size, a square that underflows does not matter.
    is_moderate = all(xp.size_bound(x) < edge for x in (gradient, root)) and (
        xp.size_bound(c.root_correction / c.epsilon) < edge
    )
    return _Plain() if is_moderate else _Guarded()
