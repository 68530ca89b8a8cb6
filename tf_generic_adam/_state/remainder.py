"""The remainder of a 16-bit weight: the digits of its true value that it has no room for.

The weight is the true value rounded to nearest. The remainder is an integer that says how far the
true size lies above or below, in 2¹⁶ or 2⁸ parts of the spacing between 16-bit numbers there.

It never reaches half a spacing upwards. So whatever value a user assigns to the weight, the two
together still round to that value.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from tf_generic_adam._backend import xp
from tf_generic_adam._state import quantize
from tf_generic_adam._types import Tensor
from tf_generic_adam._variables import dtype_of, largest

_SIGN, _EXPONENT = -(2**31), 0x7F800000
# Below this, a remainder's unit would be too small for float32.
_SMALLEST = 2.0**-100


class Split(NamedTuple):
    rounded: Tensor
    remainder: Tensor


def join(rounded: Tensor, remainder: Tensor) -> Tensor:
    """The true value, in float32."""
    dtype, bits = dtype_of(rounded), np.iinfo(dtype_of(remainder)).bits
    pattern = xp.bitcast(xp.cast(rounded, "float32"), "int32")
    size, count = pattern & ~_SIGN, xp.cast(remainder, "int32")
    # Just below a power of two, the spacing is half of what it is above.
    exponent = _exponent(size + xp.right_shift(count, 31), dtype)
    unit = xp.bitcast(exponent - (ml_dtypes.finfo(dtype).nmant + bits << 23), "float32")
    true_size = xp.bitcast(size, "float32") + xp.cast(count, "float32") * unit
    return _signed(xp.where(true_size < 0.0, 0.0, true_size), pattern)


def split(value: Tensor, dtype: str, remainder_dtype: str, counter: Tensor | None) -> Split:
    """The inverse of `join`, for float32 values.

    An 8-bit remainder is rounded at random by the `counter`, or to nearest without one. No cast
    does the rounding, since XLA may drop a cast to 16 bits and back.
    """
    mantissa_bits, bits = ml_dtypes.finfo(dtype).nmant, np.iinfo(remainder_dtype).bits
    pattern, limit = xp.bitcast(value, "int32"), largest(dtype)
    size = xp.where(xp.abs(value) > limit, limit, xp.abs(value))
    exponent = _exponent(xp.bitcast(size, "int32"), dtype)
    # The size in 2¹⁶ parts of the spacing. The factor's exponent is the size's, mirrored.
    mirror = (254 + mantissa_bits + 16 << 23) - 2**32
    count = xp.cast(size * xp.bitcast(mirror - exponent, "float32"), "int32")
    if bits == 8:
        dither = 128 if counter is None else quantize.remainder_dither(counter)
        count = xp.right_shift(count + dither, 8)
    spacings = xp.right_shift(count + 2 ** (bits - 1), bits)
    rounded = xp.cast(spacings, "float32") * xp.bitcast(exponent - (mantissa_bits << 23), "float32")
    return Split(
        # NaN has no integer, and must not turn into a number.
        xp.cast(_signed(xp.where(size <= limit, rounded, size), pattern), dtype),
        xp.cast(count - xp.left_shift(spacings, bits), remainder_dtype),
    )


def of_copy(copy: np.ndarray, dtype: str, remainder_dtype: str) -> np.ndarray:
    """The remainder for a float32 copy of a weight, which formats 1 and 2 had in its place."""
    copy, info = np.asarray(copy, "float32"), ml_dtypes.finfo(dtype)
    size = np.abs(np.nan_to_num(copy)).clip(0, largest(dtype)).astype("float64")
    exponent = np.frexp(np.maximum(size, _least_normal(dtype)))[1] - 1
    spacings = np.ldexp(size, info.nmant - exponent)
    # Those weights were rounded to even, where `split` rounds halves up.
    return _nearest(spacings - np.rint(spacings), remainder_dtype)


def resized(remainder: np.ndarray, remainder_dtype: str) -> np.ndarray:
    """The same remainder in another number of bits."""
    return _nearest(remainder / 2.0 ** np.iinfo(remainder.dtype).bits, remainder_dtype)


def _nearest(spacings: np.ndarray, remainder_dtype: str) -> np.ndarray:
    info = np.iinfo(remainder_dtype)
    return np.asarray(np.rint(spacings * 2.0**info.bits).clip(info.min, info.max), remainder_dtype)


def _least_normal(dtype: str) -> float:
    return max(float(ml_dtypes.finfo(dtype).smallest_normal), _SMALLEST)


def _exponent(size_bits: Tensor, dtype: str) -> Tensor:
    """The bits of the power of two that sets the spacing at a size."""
    least = int(np.float32(_least_normal(dtype)).view("int32"))
    return xp.maximum(size_bits, least) & _EXPONENT


def _signed(size: Tensor, pattern: Tensor) -> Tensor:
    """Goes by bits, so that a value that rounds to 0 keeps its sign."""
    return xp.bitcast(xp.bitcast(size, "int32") | (pattern & _SIGN), "float32")
