"""Keras' PyTorch backend. It has no XLA, so the kernels run eagerly, in tiles that fit a cache."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch

from tf_generic_adam._backend.arrays import Arrays
from tf_generic_adam._backend.runtime import (
    Elementwise,
    Operands,
    Record,
    Runtime,
    Tiling,
    at_once,
    map_record,
)
from tf_generic_adam._compat.optimizer import in_stateless_scope
from tf_generic_adam._types import Gradient, Rows, Tensor, Variable

# PyTorch gives a thread at least half as many values.
TILE_VALUES_PER_THREAD = 2**17


@functools.cache
def _precise_dtype() -> str:
    return "float32" if keras.ops.zeros(()).is_mps else "float64"


def _cast(x: Tensor, dtype: str) -> Tensor:
    x = x.value if isinstance(x, keras.Variable) else x
    if torch.is_tensor(x):
        return x.to(getattr(torch, dtype))
    return keras.ops.convert_to_tensor(torch.tensor(x, dtype=getattr(torch, dtype)), dtype)


def _squared_size(x: Tensor) -> Tensor:
    flat = x.reshape(-1)
    return torch.dot(flat, flat)


def _segment_sum(x: Tensor, indices: Tensor, length: int) -> Tensor:
    return x.new_zeros((length, *x.shape[1:])).index_add_(0, indices.long(), x)


ARRAYS = Arrays(
    precise_dtype=_precise_dtype,
    abs=torch.abs,
    sqrt=torch.sqrt,
    log1p=torch.log1p,
    expm1=torch.expm1,
    isfinite=torch.isfinite,
    ones_like=torch.ones_like,
    zeros_like=torch.zeros_like,
    maximum=torch.maximum,
    left_shift=torch.bitwise_left_shift,
    right_shift=torch.bitwise_right_shift,
    clip=torch.clip,
    where=torch.where,
    lerp=torch.lerp,
    multiply_add=lambda a, b, c: torch.addcmul(c, a, b),
    all=torch.all,
    max=torch.max,
    sum=torch.sum,
    segment_sum=_segment_sum,
    squared_size=_squared_size,
    is_fusing=torch.compiler.is_compiling,
    cast=_cast,
    bitcast=lambda x, dtype: x.view(getattr(torch, dtype)),
    reshape=torch.reshape,
    take=lambda x, indices: x[indices],
    concat=torch.cat,
    split=torch.split,
    stack=torch.stack,
    unstack=torch.unbind,
)


def _in_tiles(function: Elementwise[Record], arrays: Record, operands: Operands) -> Record:
    """Overwrites `arrays`, and returns them."""
    first = next(x for x in arrays if x is not None)
    # A mask is for whole rows.
    shape = (-1,) if operands.mask is None else (-1, *first.shape[1:])
    views = map_record(lambda x: x.view(shape), arrays)
    operands = map_record(lambda x: x.reshape(shape) if x.shape == first.shape else x, operands)
    width = math.prod(shape[1:])
    height = -(-TILE_VALUES_PER_THREAD * torch.get_num_threads() // width)

    def cut(record: Any, start: int) -> Any:
        return map_record(lambda x: x[start : start + height] if x.ndim else x, record)

    for start in range(0, first.numel() // width, height):
        tile = cut(views, start)
        results = function(tile, cut(operands, start)._replace(first_row=start))
        map_record(lambda new, old: old.copy_(new), results, tile)
    return arrays


def _over_rows(function: Elementwise[Record], arrays: Record, operands: Operands) -> Record:
    rows: Tensor = operands.rows
    results = function(map_record(lambda x: x.index_select(0, rows), arrays), operands)
    put = torch.index_copy if in_stateless_scope() else torch.Tensor.index_copy_
    return map_record(lambda new, old: put(old, 0, rows, new), results, arrays)


def _is_sharded(tensor: Tensor) -> bool:
    """Whether `keras.distribution` has spread it over devices."""
    return hasattr(tensor, "full_tensor")


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if _is_sharded(tensor) else tensor


def _can_overwrite(tensor: Tensor) -> bool:
    return not (in_stateless_scope() or _is_sharded(tensor))


class BackendRuntime(Runtime):
    def as_gradient(self, gradient: Any, dtype: str) -> Tensor | Rows:
        if not torch.is_tensor(gradient):
            return super().as_gradient(gradient, dtype)
        if not gradient.is_sparse:
            return _whole(gradient)
        if gradient.sparse_dim() > 1:
            return gradient.to_dense()
        gradient = gradient.to(getattr(torch, dtype)).coalesce()
        return Rows(gradient.indices()[0], gradient.values())

    def on_each_copy(
        self,
        update: Callable[[Runtime, Sequence[Gradient]], None],
        gradients: Sequence[Gradient],
        variables: Sequence[Variable],
    ) -> None:
        with torch.no_grad():
            update(self, gradients)

    def read(self, variable: Variable) -> Tensor:
        return _whole(variable.value).detach()

    def write(self, variable: Variable, value: Tensor) -> None:
        old = variable.value
        if not _can_overwrite(old):
            variable.assign(value)
        # A walk may have written there already.
        elif value.data_ptr() != old.data_ptr():
            old.detach().copy_(value)

    def add(self, variable: Variable, value: Tensor) -> None:
        old = variable.value
        if _can_overwrite(old):
            old.add_(value)
        else:
            variable.assign(_whole(old) + value)

    def is_on_cpu(self, variable: Variable) -> bool:
        return bool(variable.value.is_cpu)

    def tiling(self, variable: Variable, share: float, jit: bool) -> Tiling:
        value = variable.value
        can_overwrite = value.is_contiguous() and not in_stateless_scope()
        is_eager_cpu = self.is_on_cpu(variable) and not torch.compiler.is_compiling()
        return _in_tiles if can_overwrite and is_eager_cpu else at_once

    def row_tiling(self, variable: Variable, jit: bool) -> Tiling:
        return _over_rows
