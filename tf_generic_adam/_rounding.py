"""Keeps small changes alive in 16-bit storage."""

import ml_dtypes
from keras import ops

from tf_generic_adam import _rule
from tf_generic_adam._backend import backend as xp
from tf_generic_adam._types import Tensor
from tf_generic_adam._variables import dtype_of

# Odd multipliers that mix the bits of an int32.
_MIXERS = (0x7FEB352D, 0x046CA68B)
_STEP_STRIDE = 0x61C88647


def precise(weights: Tensor, master: Tensor) -> Tensor:
    """The float32 value behind 16-bit `weights`.

    The master copy counts only where it still rounds to the weight, so whatever a user,
    a constraint or a callback has assigned in the meantime prevails.
    """
    info = ml_dtypes.finfo(dtype_of(weights))
    weights = ops.cast(weights, dtype_of(master))
    size = xp.clip(xp.abs(weights), float(info.smallest_normal), float(info.max))
    return xp.where(xp.abs(master - weights) <= size * float(info.eps / 2), master, weights)


def saturate(value: Tensor, dtype: str) -> Tensor:
    """Limits `value` to what `dtype` can hold. NaN stays NaN."""
    limit = min(_rule.largest(dtype), _rule.largest(dtype_of(value)))
    return xp.clip(value, -limit, limit)


def random_bits(position: Tensor, step: Tensor) -> Tensor:
    """32 bits that depend on a value's position and the step alone, so all replicas agree."""
    bits = position + step * _STEP_STRIDE
    for mixer in _MIXERS:
        bits = (bits ^ (xp.right_shift(bits, 16) & 0xFFFF)) * mixer
    return bits ^ (xp.right_shift(bits, 16) & 0xFFFF)


def to_bfloat16(value: Tensor, bits: Tensor) -> Tensor:
    """Rounds to either neighbour with the odds that make the expected result `value`."""
    # An infinity becomes NaN first, or saturating would hide it.
    value = ops.cast(saturate(value + (value - value), "bfloat16"), "float32")
    rounded = (xp.bitcast(value, "int32") + (bits & 0xFFFF)) & -0x10000
    return ops.cast(xp.bitcast(rounded, "float32"), "bfloat16")
