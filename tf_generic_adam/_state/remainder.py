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

_SIGN, _NAN = -(2**31), 0x7FC00000


class Split(NamedTuple):
    rounded: Tensor
    remainder: Tensor


def join(rounded: Tensor, remainder: Tensor) -> Tensor:
    """The true value, in float32."""
    dtype, value = dtype_of(rounded), xp.cast(rounded, "float32")
    shift = _dropped_bits(dtype) - np.iinfo(dtype_of(remainder)).bits
    bits = _bits_of(xp.abs(value), dtype) + _shifted(xp.cast(remainder, "int32"), shift)
    return _signed(_size_of(bits, dtype), value)


def split(value: Tensor, dtype: str, remainder_dtype: str, counter: Tensor | None) -> Split:
    """The inverse of `join`, for float32 values.

    An 8-bit remainder is rounded at random by the `counter`, or to nearest without one. No cast
    does the rounding, since XLA may drop a cast to 16 bits and back.
    """
    size, limit, dropped = xp.abs(value), largest(dtype), _dropped_bits(dtype)
    # Rounding some NaNs up would overflow.
    bits = xp.clip(_bits_of(xp.where(size > limit, limit, size), dtype), 0, _NAN)
    shift = dropped - np.iinfo(remainder_dtype).bits
    if shift > 0:
        dither = 2 ** (shift - 1) if counter is None else quantize.remainder_dither(counter, shift)
        bits = (bits + dither) & -(2**shift)
    rounded = (bits + 2 ** (dropped - 1)) & -(2**dropped)
    return Split(
        xp.cast(_signed(_size_of(rounded, dtype), value), dtype),
        xp.cast(_shifted(bits - rounded, -shift), remainder_dtype),
    )


def of_copy(copy: np.ndarray, dtype: str, remainder_dtype: str) -> np.ndarray:
    """The remainder for a float32 copy of a weight, which formats 1 and 2 had in its place."""
    copy, info = np.asarray(copy, "float32"), ml_dtypes.finfo(dtype)
    size = np.abs(np.nan_to_num(copy)).clip(0, largest(dtype)).astype("float64")
    exponent = np.frexp(np.maximum(size, float(info.smallest_normal)))[1] - 1
    spacings = np.ldexp(size, info.nmant - exponent)
    # Those weights were rounded to even, where `split` rounds halves up.
    return _nearest(spacings - np.rint(spacings), remainder_dtype)


def resized(remainder: np.ndarray, remainder_dtype: str) -> np.ndarray:
    """The same remainder in another number of bits."""
    return _nearest(remainder / 2.0 ** np.iinfo(remainder.dtype).bits, remainder_dtype)


def _nearest(spacings: np.ndarray, remainder_dtype: str) -> np.ndarray:
    info = np.iinfo(remainder_dtype)
    return np.asarray(np.rint(spacings * 2.0**info.bits).clip(info.min, info.max), remainder_dtype)


def _dropped_bits(dtype: str) -> int:
    """How many more bits float32's fraction has."""
    return int(23 - ml_dtypes.finfo(dtype).nmant)


def _bits_of(size: Tensor, dtype: str) -> Tensor:
    """The bits of a float32, in which neighbouring 16-bit numbers are always equally far apart.

    bfloat16 is just the upper half. float16's subnormals are first moved up among the normal
    numbers, which are doubled to make room.
    """
    if dtype == "float16":
        size = xp.where(size < 2.0**-14, size + 2.0**-14, size * 2.0)
    return xp.bitcast(size, "int32")


def _size_of(bits: Tensor, dtype: str) -> Tensor:
    """The inverse of `_bits_of`. Below the bits of 0, it is 0."""
    if dtype != "float16":
        return xp.bitcast(xp.maximum(bits, 0), "float32")
    size = xp.bitcast(xp.maximum(bits, 127 - 14 << 23), "float32")
    return xp.where(size < 2.0**-13, size - 2.0**-14, size * 0.5)


def _shifted(bits: Tensor, left: int) -> Tensor:
    return xp.left_shift(bits, left) if left >= 0 else xp.right_shift(bits, -left)


def _signed(size: Tensor, like: Tensor) -> Tensor:
    """Goes by bits, so that a value that rounds to 0 keeps its sign."""
    return xp.bitcast(xp.bitcast(size, "int32") | (xp.bitcast(like, "int32") & _SIGN), "float32")
