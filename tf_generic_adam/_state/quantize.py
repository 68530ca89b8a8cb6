"""Both moments of a value in one word, of 32 bits for "bfloat16" and of 16 bits for "int8".

One word halves the loops of an update. It has a float dtype and is always a finite number, since
GPUs and collectives refuse most integer dtypes. Zero stands for m = v = 0.

    "bfloat16"    √v: 16 bits                              m: 16 bits
    "int8"        sign of m: 1 bit    √v: 9 bits           |m| / √v: 6 bits

Every value is coded on its own, so a tiny v loses nothing to a large neighbour, and rounding
cannot change the size of m / √v by much.
"""

from typing import NamedTuple

import numpy as np

from tf_generic_adam._backend import xp
from tf_generic_adam._types import Tensor
from tf_generic_adam._variables import dtype_of, largest


class Dither(NamedTuple):
    """Two int32 whose leading bits say where between two codes a number starts to round up."""

    momentum: Tensor
    velocity_root: Tensor


# How far a value's counter moves in an update. It turns m's dither by √2 − 1 of its range.
COUNTS_PER_UPDATE = 0x19214777


def dither(counter: Tensor) -> Dither:
    """The random bits for rounding, from a counter that differs for each value and update.

    They are uniform, so that rounding has no bias, and the same on every replica and in every run.
    For m they turn by an irrational angle in each step, so that successive errors cancel. That
    would bias √v, which stays on one code for many steps, so there the bits are mixed.
    """
    turning = counter * 0x2545F491
    mixed = (turning ^ _leading(turning, 16)) * 0x7FEB352D
    return Dither(turning, (mixed ^ _leading(mixed, 17)) * 0x046CA68B)


def remainder_dither(counter: Tensor) -> Tensor:
    """Eight random bits. They turn by the golden ratio in each update, so that errors cancel."""
    return _leading(counter * -0x5EEC0BB1, 8)


class _Code(NamedTuple):
    """KernelArgs from 0 up, as the leading bits of the float32 `number + offset`."""

    offset: float
    mantissa_bits: int
    levels: int

    @property
    def dropped_bits(self) -> int:
        return 23 - self.mantissa_bits

    @property
    def first(self) -> int:
        return int(np.float32(self.offset).view("int32"))

    def encode(self, number: Tensor, dither: Tensor) -> Tensor:
        last = float(np.int32(self.first + (self.levels - 1 << self.dropped_bits)).view("float32"))
        shifted = number + self.offset
        # Written so that NaN, too, becomes the last code.
        bits = xp.bitcast(xp.where(shifted < last, shifted, last), "int32") - self.first
        return xp.right_shift(bits + _leading(dither, self.dropped_bits), self.dropped_bits)

    def decode(self, code: Tensor) -> Tensor:
        bits = xp.left_shift(code, self.dropped_bits) + self.first
        return xp.bitcast(bits, "float32") - self.offset


_RATIO_BITS = 6
# Up to 15.
_RATIO = _Code(offset=2.0**-4, mantissa_bits=3, levels=2**_RATIO_BITS)
# From about 1e-12 to 4e6. More codes would be float16's infinity and NaN.
_ROOT = _Code(offset=2.0**-40, mantissa_bits=3, levels=0x7C00 >> _RATIO_BITS)
_SIGN = -0x8000


def encode(momentum: Tensor, root: Tensor, word_dtype: str, dither: Dither) -> Tensor:
    if word_dtype == "float32":
        low = _leading(_bfloat16_bits(momentum, dither.momentum), 16)
        return xp.bitcast(_bfloat16_bits(root, dither.velocity_root) | low, "float32")
    ratio = xp.cast(xp.abs(momentum) / xp.where(root == 0.0, 1.0, root), "float32")
    root_code = _ROOT.encode(xp.cast(root, "float32"), dither.velocity_root)
    word = xp.left_shift(root_code, _RATIO_BITS) | _RATIO.encode(ratio, dither.momentum)
    return xp.bitcast(xp.cast(xp.where(momentum < 0.0, word | _SIGN, word), "int16"), "float16")


def decode(word: Tensor) -> tuple[Tensor, Tensor]:
    """m and √v, in float32."""
    if dtype_of(word) == "float32":
        bits = xp.bitcast(word, "int32")
        return xp.bitcast(xp.left_shift(bits, 16), "float32"), xp.bitcast(
            bits & -0x10000, "float32"
        )
    bits = xp.cast(xp.bitcast(word, "int16"), "int32")
    root = _ROOT.decode(xp.right_shift(bits & ~_SIGN, _RATIO_BITS))
    size = _RATIO.decode(bits & (2**_RATIO_BITS - 1)) * root
    return xp.where(bits < 0, -size, size), root


def encode_nearest(momentum: np.ndarray, root: np.ndarray, word_dtype: str) -> Tensor:
    half = xp.cast(-(2**31), "int32")
    tensors = (xp.cast(x.astype("float32"), "float32") for x in (momentum, root))
    return encode(next(tensors), next(tensors), word_dtype, Dither(half, half))


def _leading(bits: Tensor, count: int) -> Tensor:
    return xp.right_shift(bits, 32 - count) & (2**count - 1)


def _bfloat16_bits(value: Tensor, dither: Tensor) -> Tensor:
    limit = largest("bfloat16")
    bits = xp.bitcast(xp.cast(xp.clip(value, -limit, limit), "float32"), "int32")
    return (bits + _leading(dither, 16)) & -0x10000
