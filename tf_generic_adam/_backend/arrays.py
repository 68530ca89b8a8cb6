"""The array functions of the update. `keras.ops` will not do: it narrows float64."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tf_generic_adam._types import Operand, Shape, Tensor, TensorLike

Unary: TypeAlias = Callable[[Tensor], Tensor]
Binary: TypeAlias = Callable[[Tensor, Operand], Tensor]
Ternary: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]


def call_one(condition: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    return if_true() if condition else if_false()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arrays:
    """One backend's array functions. Each is NumPy's of that name, unless a comment differs."""

    # "float64", unless the device lacks it.
    precise_dtype: Callable[[], str]
    # The integers that the device keeps in its own memory, and indexes with.
    index_dtype: str

    abs: Unary
    sqrt: Unary
    log1p: Unary
    expm1: Unary
    isfinite: Unary
    ones_like: Unary
    zeros_like: Unary
    maximum: Binary
    left_shift: Binary
    right_shift: Binary
    clip: Callable[[Tensor, Operand, Operand], Tensor]
    where: Callable[[Tensor, Operand, Operand], Tensor]
    # Each in one pass, where operations are not fused anyway.
    lerp: Ternary = lambda start, end, weight: start + weight * (end - start)
    multiply_add: Ternary = lambda a, b, c: a * b + c

    all: Unary
    max: Unary
    sum: Callable[[Tensor, int | None], Tensor]
    # The sums of `values` by index, as a tensor of `length` rows: (values, indices, length).
    segment_sum: Callable[[Tensor, Tensor, int], Tensor]
    # Σ x², to a few digits.
    squared_size: Unary

    # Whether operations are being compiled together, and not run one at a time.
    is_fusing: Callable[[], bool] = lambda: True
    # The same tensor, which XLA must compute before whatever uses it.
    barrier: Unary = lambda x: x
    # Whether a kernel may branch on this tensor's values, which a GPU would have to send back.
    may_branch_on: Callable[[Tensor], bool] = lambda x: False
    # Calls one of two functions: (condition, if true, if false).
    cond: Callable[[Tensor, Callable[[], Any], Callable[[], Any]], Any] = call_one

    # Also makes a tensor of a number or a NumPy array.
    cast: Callable[[TensorLike, str], Tensor]
    bitcast: Callable[[Tensor, str], Tensor]
    # The bits of a float16 as an int32 with its sign, and the inverse. Neither is for NaN.
    float16_bits: Unary
    float16_of_bits: Unary
    reshape: Callable[[Tensor, Sequence[int]], Tensor]
    # The int32 tensor start, start + 1, … in a shape: (shape, start, whether it is for a tile).
    count_from: Callable[[Shape, Tensor, bool], Tensor]
    # These work along the first axis. `split` takes the lengths of the parts.
    take: Callable[[Tensor, Tensor], Tensor]
    concat: Callable[[Sequence[Tensor]], Tensor]
    split: Callable[[Tensor, Sequence[int]], Sequence[Tensor]]
    stack: Callable[[Sequence[Tensor]], Tensor]
    unstack: Callable[[Tensor], Sequence[Tensor]]


def count_by_constants(xp: Arrays, shape: Shape, start: Tensor) -> Tensor:
    """`count_from` for XLA on a GPU, as a sum of short constants that are broadcast.

    An `arange` becomes XLA's `iota`, and so does a constant 0, k, 2k, … Around an `iota`, XLA
    keeps the conditional of a `LossScaleOptimizer`, which copies the whole state. A CPU gets the
    `iota`, since it would look these constants up value by value.
    """

    def multiples(length: int, stride: int, offset: Tensor) -> Tensor:
        width = min(max(length, 1), 1024)
        coarse = np.arange(0, length, width)[:, None] * stride - 1
        fine = np.arange(width) * stride + 1
        grid = offset + xp.cast(coarse.astype("int32"), "int32")
        return xp.reshape(grid + xp.cast(fine.astype("int32"), "int32"), [-1])[:length]

    if not shape:
        return start
    # The later axes count from 1, since XLA folds each of them into a constant.
    counts = multiples(shape[0], math.prod(shape[1:]), start - (len(shape) - 1))
    for axis in range(1, len(shape)):
        stride = math.prod(shape[axis + 1 :])
        counts = counts[..., None] + multiples(shape[axis], stride, xp.cast(1, "int32"))
    return counts
