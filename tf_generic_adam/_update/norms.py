"""The gradients' norms, for clipping and for finding NaN or infinity."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tf_generic_adam._backend import precise, xp
from tf_generic_adam._backend.runtime import Operands, map_record
from tf_generic_adam._state.layout import Block
from tf_generic_adam._types import Tensor
from tf_generic_adam._update.kernel_runner import KernelRunner
from tf_generic_adam._variables import largest, working_dtype


class _Versions(NamedTuple):
    """Something about a gradient, and the same about a shrunken one, in case it overflows."""

    plain: Tensor
    shrunken: Tensor | None = None


def of_each(gradients: dict[Block, Operands], blocks: KernelRunner) -> Tensor:
    """The norm for each variable, which is finite wherever the gradient is."""
    weights, runtime = blocks.state.layout.weights, blocks.runtime
    owners = xp.cast(np.concatenate([np.ravel(block.owner) for block in gradients]), "int32")

    def by_variable(*sums: Tensor) -> Tensor:
        return xp.sqrt(xp.segment_sum(xp.concat(sums), owners, len(weights)))

    def norms(also_shrunken: bool) -> _Versions:
        sums = []
        for block, operands in gradients.items():
            # Merged rows are few, and XLA would compile for each number of them.
            jit = blocks.is_compiled(block) and operands.rows is None
            kernel = _sum_of_squares(also_shrunken, axis=1 if block.is_pack else None)
            with runtime.on_device_of(blocks.state.weights[block.members[0]]):
                sums.append(runtime.run(kernel, _Versions(operands.gradient), jit=jit))
        return map_record(by_variable, *sums)

    def without_overflow() -> Tensor:
        plain, shrunken = norms(also_shrunken=True)
        factors = precise([_shrinkage(weight.working_dtype) for weight in weights])
        large = xp.clip(shrunken / factors, 0.0, largest(xp.precise_dtype()))
        return xp.where(xp.isfinite(plain), plain, xp.where(xp.isfinite(shrunken), large, shrunken))

    # At a branch, a GPU would wait for the host. A CPU saves a pass by it.
    if not runtime.is_on_cpu(blocks.state.weights[0]):
        return without_overflow()
    usual = norms(also_shrunken=False).plain
    return xp.cond(xp.all(xp.isfinite(usual)), lambda: usual, without_overflow)


def joined(norms: Tensor) -> Tensor:
    """The norm of all gradients together."""
    unit = xp.maximum(xp.max(norms), precise(1.0))
    return xp.sqrt(xp.sum((norms / unit) ** 2, None)) * unit


def _shrinkage(dtype: str) -> float:
    return float(2.0 ** -round(0.75 * math.log2(largest(dtype))))


@functools.cache
def _sum_of_squares(also_shrunken: bool, axis: int | None) -> Callable[[_Versions], _Versions]:
    def kernel(given: _Versions) -> _Versions:
        dtype = working_dtype(given.plain)
        gradient, shrunken = xp.cast(given.plain, dtype), None
        if also_shrunken:
            # Small values would vanish anyway. Without the `where`, XLA may square first.
            shrunken = xp.where(xp.abs(gradient) < 1.0, 0.0, gradient * _shrinkage(dtype))
        versions = _Versions(gradient, shrunken)
        return map_record(lambda x: xp.reshape(precise(xp.sum(x * x, axis)), [-1]), versions)

    return kernel
