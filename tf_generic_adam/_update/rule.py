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
from tf_generic_adam._backend.tiling import Writer
from tf_generic_adam._types import Tensor, present
from tf_generic_adam._variables import dtype_of


class Moments(NamedTuple):
    """m, √v and, with AMSGrad, √u."""

    momentum: Tensor
    velocity_root: Tensor
    max_velocity_root: Tensor | None


class SlotWriters(NamedTuple):
    """A callback for each moment, which gets its new value and returns the value to go on with.

    Usually that is the same value. In a loop over tiles on a CPU, the callback stores the tile
    and reads it back. XLA then computes the moment straight into its array. If the rule only
    returned its results, XLA would compute them twice or copy whole arrays in each turn.
    """

    momentum: Writer
    velocity_root: Writer
    max_velocity_root: Writer


class Coefficients(NamedTuple):
    """The numbers of one update. A beta keeps its digits as its distance from 1."""

    one_minus_beta_1: Tensor
    one_minus_beta_2: Tensor
    # α·√B2 / B1 and epsilon·√B2, so that no value of √u needs a correction of its own.
    step_size: Tensor
    epsilon: Tensor
    # α·decay
    decay: Tensor | None
    # With Nesterov momentum: B1·β' / (1 − β'·Π β), where β' is the next update's β.
    lookahead: Tensor | None


def adam(
    weights: Tensor | None, old: Moments, gradient: Tensor, c: Coefficients, write: SlotWriters
) -> tuple[Tensor, Moments]:
    """What to add to the weights, and the new moments. Only decay needs `weights`."""

    def update(by: _Plain) -> tuple[Tensor, Moments]:
        momentum = write.momentum(by.moving_average(old.momentum, gradient, c.one_minus_beta_1))
        root = write.velocity_root(by.moving_root(old.velocity_root, gradient, c.one_minus_beta_2))
        max_root = old.max_velocity_root
        if max_root is not None:
            max_root = write.max_velocity_root(xp.maximum(max_root, root))

        numerator = momentum
        if c.lookahead is not None:
            numerator = c.lookahead * momentum + c.one_minus_beta_1 * gradient
        divisor = (root if max_root is None else max_root) + c.epsilon
        change = by.divide(numerator, divisor) * -c.step_size
        if c.decay is not None:
            change = xp.multiply_add(-c.decay, present(weights), change)
        return change, Moments(momentum, root, max_root)

    if not xp.may_branch_on(gradient):
        return update(_Guarded())
    # One operation at a time, the guards cost more than a look at whether they are needed.
    is_moderate = _is_moderate(gradient, old.velocity_root, c.epsilon)
    return xp.cond(is_moderate, lambda: update(_Plain()), lambda: update(_Guarded()))


def moving_average(old: Tensor, new: Tensor, one_minus_beta: Tensor) -> Tensor:
    """β·old + (1 − β)·new, exact for β = 0 and without ever forming a β near 1."""
    is_slow = one_minus_beta < 0.5
    keep = xp.where(is_slow, 1.0, 1.0 - one_minus_beta)
    drop = xp.where(is_slow, -one_minus_beta, 0.0)
    return xp.multiply_add(keep, old, xp.multiply_add(drop, old, one_minus_beta * new))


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
        size, edge = xp.maximum(xp.abs(gradient), root), _edge(root)
        scale = xp.where(size > edge, edge**-2, xp.ones_like(size))
        scale = xp.where(size < 1 / edge, edge**2, scale)
        # XLA keeps a quotient, where it would compute a product again for each of its uses.
        return super().moving_root(root * scale, gradient * scale, one_minus_beta) / scale

    def divide(self, numerator: Tensor, divisor: Tensor) -> Tensor:
        # A divisor so small that a weight could overflow counts as 0, and gives no step.
        vanishes = divisor * _edge(divisor) ** 1.5 <= xp.abs(numerator)
        return numerator / xp.where(vanishes, math.inf, divisor)


def _edge(like: Tensor) -> float:
    """Between this and its inverse, a number can safely be squared."""
    return float(2.0 ** (ml_dtypes.finfo(dtype_of(like)).maxexp * 5 // 16))


def _is_moderate(gradient: Tensor, root: Tensor, epsilon: Tensor) -> Tensor:
    edge = _edge(root)
    # Beside an epsilon of this size, a square that underflows does not matter.
    return (xp.squared_size(gradient) + xp.squared_size(root) < edge**2) & xp.all(
        epsilon > 1 / edge
    )
