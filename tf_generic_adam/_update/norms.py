"""The gradients' norms, for clipping and for finding NaN or infinity."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tf_generic_adam._backend import precise, xp
from tf_generic_adam._backend.tiling import Operands, map_record
from tf_generic_adam._state.layout import Block
from tf_generic_adam._types import Tensor, present
from tf_generic_adam._update import packing
from tf_generic_adam._update.kernel_runner import KernelRunner
from tf_generic_adam._variables import largest, working_dtype


class _PlainAndShrunken(NamedTuple):
    """A gradient or its sum of squares, and the same for a copy scaled down against overflow."""

    plain: Tensor
    shrunken: Tensor | None = None


def of_each(gradients: Mapping[Block, Operands], runner: KernelRunner) -> Tensor:
    """The norm for each variable, which is finite wherever the gradient is."""
    weights, runtime = runner.slot_variables.layout.weights, runner.runtime
    owners = np.concatenate([np.ravel(block.owner) for block in gradients])
    on_cpu = runtime.is_on_cpu(runner.slot_variables.weights[0])

    def by_variable(*sums: Tensor) -> Tensor:
        by_row = xp.concat([*map(runtime.unsharded, sums)])
        return xp.sqrt(packing.sum_by_variable(by_row, owners, len(weights), on_cpu))

    def norms(also_shrunken: bool) -> _PlainAndShrunken:
        sums = []
        for block, operands in gradients.items():
            # Merged rows are few, and XLA would compile for each number of them.
            jit = runner.is_compiled(block) and operands.rows is None
            kernel = _sum_of_squares(also_shrunken, axis=1 if block.is_pack else None)
            gradient = _PlainAndShrunken(present(operands.gradient))
            with runtime.on_device_of(runner.first_weight(block)):
                sums.append(runtime.run(kernel, gradient, jit=jit, flat=not block.is_pack))
        return map_record(by_variable, *sums)

    def without_overflow() -> Tensor:
        both = norms(also_shrunken=True)
        plain, shrunken = both.plain, present(both.shrunken)
        factors = precise([_shrinkage(weight.working_dtype) for weight in weights])
        large = xp.clip(shrunken / factors, 0.0, largest(xp.precise_dtype()))
        return xp.where(xp.isfinite(plain), plain, xp.where(xp.isfinite(shrunken), large, shrunken))

    # At a branch, a GPU would wait for the host. A CPU saves a pass by it.
    if not on_cpu:
        return without_overflow()
    usual = norms(also_shrunken=False).plain
    return xp.cond(xp.all(xp.isfinite(usual)), lambda: usual, without_overflow)


def joined(norms: Tensor) -> Tensor:
    """The norm of all gradients together."""
    unit = xp.maximum(xp.max(norms), precise(1.0))
    return xp.sqrt(xp.sum((norms / unit) ** 2, None)) * unit


def _shrinkage(dtype: str) -> float:
    """A factor after which the largest number can be squared, and many squares be added."""
    return float(2.0 ** -round(0.75 * math.log2(largest(dtype))))


@functools.cache
def _sum_of_squares(also_shrunken: bool, axis: int | None) -> Callable[..., _PlainAndShrunken]:
    def kernel(given: _PlainAndShrunken) -> _PlainAndShrunken:
        dtype = working_dtype(given.plain)
        gradient, shrunken = xp.cast(given.plain, dtype), None
        if also_shrunken:
            # Small values would vanish anyway. Without the `where`, XLA may square first.
            shrunken = xp.where(xp.abs(gradient) < 1.0, 0.0, gradient * _shrinkage(dtype))
        both = _PlainAndShrunken(gradient, shrunken)
        return map_record(lambda x: xp.reshape(precise(xp.sum(x * x, axis)), [-1]), both)

    return kernel
