"""Joins the tensors of small variables into a pack, and splits a pack again."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tf_generic_adam._backend import xp
from tf_generic_adam._state.layout import Block
from tf_generic_adam._types import Tensor
from tf_generic_adam._variables import dtype_of


def join(pack: Block, tensors: Sequence[Tensor]) -> Tensor:
    """One tensor for each member, end to end in the pack's shape."""
    dtype = dtype_of(tensors[0])
    zeros = {count: xp.cast(np.zeros(count), dtype) for count in set(pack.paddings) - {0}}
    parts = []
    for tensor, padding in zip(tensors, pack.paddings, strict=True):
        parts.append(tensor if len(tensor.shape) == 1 else xp.reshape(tensor, [-1]))
        if padding:
            parts.append(zeros[padding])
    return xp.reshape(xp.concat(parts), pack.shape)


def split(pack: Block, tensor: Tensor) -> Iterator[Tensor]:
    """The inverse of `join`."""
    lengths = [n for pair in zip(pack.sizes, pack.paddings, strict=True) for n in pair if n]
    parts = iter(xp.split(xp.reshape(tensor, [math.prod(pack.shape)]), lengths))
    for shape, padding in zip(pack.shapes, pack.paddings, strict=True):
        yield next(parts) if len(shape) == 1 else xp.reshape(next(parts), shape)
        if padding:
            next(parts)


# A GPU's XLA gets sums over a mask in place of a gather and a scatter. Around those two, it would
# keep the conditional of a `LossScaleOptimizer`, which copies the whole state.


def to_rows(by_variable: Tensor, owners: np.ndarray, on_cpu: bool) -> Tensor:
    """From a number for each variable, a column with that of each row's owner."""
    if on_cpu or not xp.is_fusing():
        return xp.take(by_variable, xp.cast(owners, xp.index_dtype))
    dtype = dtype_of(by_variable)
    numbers = xp.cast(by_variable, "float32") if dtype == "bool" else by_variable
    chosen = xp.where(_is_owner(owners, by_variable.shape[0]), numbers, 0.0)
    return xp.cast(xp.sum(chosen, 1)[:, None], dtype)


def sum_by_variable(by_row: Tensor, owners: np.ndarray, variables: int, on_cpu: bool) -> Tensor:
    """From a number for each row, the sum over the rows that each variable owns."""
    if on_cpu or not xp.is_fusing():
        return xp.segment_sum(by_row, xp.cast(owners, xp.index_dtype), variables)
    return xp.sum(xp.where(_is_owner(owners, variables), by_row[:, None], 0.0), 0)


def _is_owner(owners: np.ndarray, variables: int) -> Tensor:
    # Counting from 1 keeps XLA from making an `iota` of either: see `count_by_constants`.
    column, row = np.reshape(owners, (-1, 1)) + 1, np.arange(variables) + 1
    return xp.cast(column, "int32") == xp.cast(row, "int32")
