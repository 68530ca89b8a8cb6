"""The equations, as pure functions of tensors. They appear nowhere else.

    m ← β·m + (1 − β)·g          B1 = 1 − Π β
    v ← θ·v + (1 − θ)·g²         B2 = 1 − Π θ
    x ← x·(1 − α·decay) − α·(m / B1) / (√(v / B2) + epsilon)

A beta always arrives as its complement, which keeps its digits when it is close to 1.
The second moment is held as its root √v, which has the range of g where v would overflow.
"""

import ml_dtypes

from tf_generic_adam._backend import backend as xp
from tf_generic_adam._types import Tensor
from tf_generic_adam._variables import dtype_of

# exp() of this is 0 in every dtype. It stands for log 0, to keep the state finite.
LOG_ZERO = -1000.0


def largest(dtype: str) -> float:
    return float(ml_dtypes.finfo(dtype).max)


def log_beta(complement: Tensor) -> Tensor:
    return xp.clip(xp.log1p(-complement), LOG_ZERO, 0.0)


def bias(log_product: Tensor) -> Tensor:
    """B = 1 − Π β, from Σ log β."""
    return -xp.expm1(log_product)


def moving_average(old: Tensor, new: Tensor, complement: Tensor) -> Tensor:
    """β·old + (1 − β)·new, exact for β = 0 and without ever forming a β near 1."""
    slow = complement < 0.5
    keep, drop = xp.where(slow, 1.0, 1.0 - complement), xp.where(slow, complement, 0.0)
    return keep * old + (complement * new - drop * old)


def moving_root(root: Tensor, gradient: Tensor, complement: Tensor) -> Tensor:
    """√(θ·root² + (1 − θ)·g²). Powers of two keep the squares in range and cost no digits."""
    edge = 2.0 ** (ml_dtypes.finfo(dtype_of(root)).maxexp * 5 // 16)
    root = xp.where(complement < 1.0, root, 0.0)  # What θ = 0 erases must not set the scale.
    size, one = xp.maximum(xp.abs(gradient), root), xp.ones_like(complement)
    huge, tiny = size > edge, size < 1 / edge
    scale = xp.where(huge, one / edge**2, xp.where(tiny, one * edge**2, one))
    unscale = xp.where(huge, one * edge**2, xp.where(tiny, one / edge**2, one))
    old, new = root * scale, gradient * scale
    return xp.sqrt(moving_average(old * old, new * new, complement)) * unscale


def denominator(root: Tensor, correction: Tensor, epsilon: Tensor) -> Tensor:
    """√(v / B2) + epsilon, where `correction` is 1 / √B2."""
    return root * correction + epsilon


def change(
    momentum: Tensor, divisor: Tensor, rate: Tensor, shrink: Tensor | None, weights: Tensor | None
) -> Tensor:
    """What to add to the weights, where `rate` is α / B1 and `shrink` is α·decay."""
    # Less than half the spacing of the largest number, so that no weight can overflow.
    info = ml_dtypes.finfo(dtype_of(momentum))
    limit = float(info.max * (info.eps / 8))
    step = -rate * xp.clip(xp.where(divisor == 0.0, 0.0, momentum / divisor), -limit, limit)
    return xp.clip(step if shrink is None else step - shrink * weights, -limit, limit)
