"""Keras' PyTorch backend: kernels that update each rank's own shard in place.

On a GPU an update never waits for it. Nothing is read back, and constants are uploaded once.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import keras
import numpy as np
import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from tf_generic_adam._backend import torch_compile
from tf_generic_adam._backend import torch_tiling as tilings
from tf_generic_adam._backend.arrays import Arrays
from tf_generic_adam._backend.runtime import Context, Function, Runtime
from tf_generic_adam._backend.tiling import (
    Operands,
    Record,
    Tiling,
    Workload,
    at_once,
    entries_of,
    map_record,
)
from tf_generic_adam._compat.optimizer import in_stateless_scope
from tf_generic_adam._compat.torch import add_each, copy_each, device_scope, has_triton
from tf_generic_adam._types import Gradient, Rows, Shape, Tensor, TensorLike, Variable

# Larger arrays are state that is being loaded, not constants of the update.
_LARGEST_CONSTANT = 2**17


@functools.cache
def _device(scope: str | None) -> torch.device:
    """Where Keras makes new tensors in that scope."""
    return keras.ops.zeros(()).device


def _cast(x: TensorLike, dtype: str) -> Tensor:
    value: Any = x.value if isinstance(x, keras.Variable) else x
    if torch.is_tensor(value):
        wanted = getattr(torch, dtype)
        return value if value.dtype is wanted else value.to(wanted)
    array, device = np.asarray(value), _device(device_scope())
    make = _constant if array.size <= _LARGEST_CONSTANT else _constant.__wrapped__
    return make(array.tobytes(), array.dtype, array.shape, dtype, device)


@functools.lru_cache(maxsize=4096)
def _constant(data: bytes, given: np.dtype, shape: Shape, dtype: str, device: Any) -> Tensor:
    array = np.frombuffer(data, given).reshape(shape)
    if not shape:
        # A single number travels as an argument of the call, with no upload to wait for.
        return torch.full((), array.item(), dtype=getattr(torch, dtype), device=device)
    return torch.tensor(array, dtype=getattr(torch, dtype), device=device)


def _take(x: Any, indices: Any) -> Tensor:
    # `x[index]` would read a single index back from the device.
    return x[indices] if indices.ndim else x.index_select(0, indices).squeeze(0)


def _count_from(shape: Shape, start: Any, is_tile: bool) -> Tensor:
    return (
        torch.arange(math.prod(shape), dtype=torch.int32, device=start.device).view(shape) + start
    )


def _squared_size(x: Any) -> Tensor:
    flat = x.reshape(-1)
    return torch.dot(flat, flat)


def _segment_sum(x: Any, indices: Any, length: int) -> Tensor:
    return x.new_zeros((length, *x.shape[1:])).index_add_(0, indices, x)


# Inductor has no vector code for int16 on a CPU, so there these two go through float32. Its
# exponent is 112 higher and its fraction 13 bits longer. A subnormal counts units of 2⁻²⁴.


def _float16_bits(x: Any) -> Tensor:
    if not (x.is_cpu and torch_compile.is_tracing.get()):
        return x.view(torch.int16).int()
    size, sign = x.float().abs(), (x.float().view(torch.int32) >> 16) & -0x8000
    normal = (size.view(torch.int32) >> 13) - (112 << 10)
    return torch.where(size < 2**-14, (size * 2**24).int(), normal) | sign


def _float16_of_bits(bits: Any) -> Tensor:
    if not (bits.is_cpu and torch_compile.is_tracing.get()):
        return bits.short().view(torch.float16)
    code = bits & 0x7FFF
    normal = (code + (112 << 10) << 13).view(torch.float32)
    size = torch.where(code < 2**10, code.float() * 2**-24, normal)
    return torch.where(bits < 0, -size, size).half()


def _maximum(x: Any, y: Any) -> Tensor:
    return torch.maximum(x, y) if torch.is_tensor(y) else x.clamp_min(y)


ARRAYS = Arrays(
    precise_dtype=lambda: "float32" if _device(device_scope()).type == "mps" else "float64",
    index_dtype="int64",
    abs=torch.abs,
    sqrt=torch.sqrt,
    log1p=torch.log1p,
    expm1=torch.expm1,
    isfinite=torch.isfinite,
    ones_like=torch.ones_like,
    zeros_like=torch.zeros_like,
    maximum=_maximum,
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
    is_fusing=torch_compile.is_tracing.get,
    may_branch_on=lambda x: cast(Any, x).is_cpu and not torch_compile.is_tracing.get(),
    cast=_cast,
    bitcast=lambda x, dtype: cast(Any, x).view(getattr(torch, dtype)),
    float16_bits=_float16_bits,
    float16_of_bits=_float16_of_bits,
    reshape=torch.reshape,
    count_from=_count_from,
    take=_take,
    concat=torch.cat,
    split=torch.split,
    stack=torch.stack,
    unstack=torch.unbind,
)


def _whole(tensor: Any) -> Any:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _local(tensor: Any) -> Any:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _sharded_like(tensor: Any, like: Any) -> Any:
    """A tensor that every rank has whole is cut without a collective."""
    if not isinstance(like, DTensor):
        return _whole(tensor)
    if isinstance(tensor, DTensor):
        return tensor.redistribute(like.device_mesh, like.placements)
    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


class BackendRuntime(Runtime):
    @staticmethod
    def as_written(function: Function) -> Function:
        # In a model with `jit_compile=True`, the update still compiles its own kernels.
        return cast(Function, torch.compiler.disable(function))

    def check_can_shard_state(self) -> None:
        if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
            raise ValueError(
                "On PyTorch, the state is sharded only as its variable is. Shard the variables "
                "with `keras.distribution.ModelParallel`, or use Keras' JAX backend. "
                "Received: shard_state=True"
            )

    def placed_for_branching(self) -> Context:
        return cast(Context, keras.device("cpu"))

    def as_gradient(self, gradient: Any, dtype: str) -> Tensor | Rows:
        if not torch.is_tensor(gradient):
            return super().as_gradient(gradient, dtype)
        if not gradient.is_sparse:
            return gradient.detach() if gradient.requires_grad else gradient
        if gradient.sparse_dim() > 1:
            return gradient.to_dense()
        gradient = gradient.to(getattr(torch, dtype)).coalesce()
        return Rows(gradient.indices()[0], gradient.values())

    def laid_out_like(self, gradient: Tensor | Rows, variable: Variable) -> Tensor | Rows:
        if not isinstance(gradient, Rows):
            return _sharded_like(gradient, variable.value)
        if not isinstance(variable.value, DTensor):
            return gradient
        dense = _segment_sum(gradient.values, gradient.indices, variable.shape[0])
        return _sharded_like(dense, variable.value)

    def unsharded(self, tensor: Tensor) -> Tensor:
        return _whole(tensor)

    def is_on_cpu(self, variable: Variable) -> bool:
        return bool(variable.value.is_cpu)

    def compiles_by_default(self, variable: Variable) -> bool:
        return bool(variable.value.is_cuda and has_triton())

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
        self.write_all([variable], [value])

    def add(self, variable: Variable, value: Tensor | int) -> None:
        if in_stateless_scope():
            super().add(variable, value)
        else:
            variable.value.add_(value)

    def read_all(self, variables: Sequence[Variable]) -> list[Tensor]:
        return [variable.value for variable in variables]

    def write_all(self, variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
        if in_stateless_scope():
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
        else:
            copy_each(*self._own_shards(variables, values))

    def add_all(self, variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
        if in_stateless_scope():
            super().add_all(variables, values)
        else:
            add_each(*self._own_shards(variables, values))

    def _own_shards(
        self, variables: Sequence[Variable], values: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        olds = self.read_all(variables)
        return [*map(_local, olds)], [*map(_local, map(_sharded_like, values, olds))]

    def tiling(self, variable: Variable, workload: Workload, jit: bool) -> Tiling:
        value = variable.value
        can_overwrite = value.is_contiguous() and not in_stateless_scope()
        return tilings.in_tiles if can_overwrite and value.is_cpu and not jit else at_once

    def row_tiling(self, variable: Variable, jit: bool) -> Tiling:
        return tilings.gathered_rows

    def run(
        self, kernel: Callable[..., Record], record: Record, *args: Any, jit: bool, flat: bool
    ) -> Record:
        targets = map_record(self.is_variable, record)
        values = map_record(lambda x, is_target: x.value if is_target else x, record, targets)
        if in_stateless_scope():
            args = _with_operands(_whole, args)
            return super().run(kernel, record, *args, jit=False, flat=flat)
        if not any(targets) and isinstance(entries_of(values)[0], DTensor):
            # A sum over a sharded tensor. PyTorch knows which ranks' parts belong together.
            return kernel(values, *args)
        values, args = map_record(_local, values), _with_operands(_local, args)
        if not jit:
            return torch_compile.in_place(kernel, targets, values, *args)
        args = _with_operands(torch.Tensor.contiguous, args)
        # Flattened, variables of all ranks share one compiled function.
        if flat and all(x.is_contiguous() for x in entries_of(values)):
            values, args = map_record(torch.ravel, values), _with_operands(torch.ravel, args)
        return torch_compile.compiled_in_place(kernel, targets, values, *args)

    def require(self, condition: Tensor, message: str, value: Tensor) -> Tensor | None:
        is_on_cpu = cast(Any, condition).is_cpu
        return super().require(condition, message, value) if is_on_cpu else condition


def _with_operands(function: Callable[[Any], Any], args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(map_record(function, x) if isinstance(x, Operands) else x for x in args)
