"""The gradients' norms, for clipping and for finding NaN or infinity."""

import math
from typing import NamedTuple

import numpy as np

from tf_generic_adam._backend import precise, xp
from tf_generic_adam._backend.runtime import Operands
from tf_generic_adam._state.layout import Block
from tf_generic_adam._types import Tensor
from tf_generic_adam._update.blocks import Blocks
from tf_generic_adam._variables import largest, working_dtype


class _Squares(NamedTuple):
    """Σ g², and the same for a shrunken g, in case that overflows.

    Choosing between them afterwards needs no branch, for which a GPU would wait for the host.
    """

    plain: Tensor
    shrunken: Tensor | None = None


def of_each(gradients: dict[Block, Operands], blocks: Blocks) -> Tensor:
    """The norm for each variable, which is finite wherever the gradient is."""
    layout, runtime = blocks.state.layout, blocks.runtime
    sums = []
    for block, operands in gradients.items():
        # Merged rows are few, and XLA would compile for each number of them.
        jit = blocks.is_compiled(block) and operands.rows is None
        with runtime.on_device_of(blocks.state.weights[block.members[0]]):
            kernel = _squares_by_row if block.is_pack else _squares
            sums.append(runtime.run(kernel, _Squares(operands.gradient), jit=jit))
    owners = xp.cast(np.concatenate([np.ravel(block.owner) for block in gradients]), "int32")
    plain, shrunken = (
        xp.sqrt(xp.segment_sum(xp.concat(parts), owners, len(layout.weights)))
        for parts in zip(*sums, strict=True)
    )
    factors = precise([_shrinkage(weight.working_dtype) for weight in layout.weights])
    large = xp.clip(shrunken / factors, 0.0, largest(xp.precise_dtype()))
    return xp.where(xp.isfinite(plain), plain, xp.where(xp.isfinite(shrunken), large, shrunken))


def joined(norms: Tensor) -> Tensor:
    """The norm of all gradients together."""
    unit = xp.maximum(xp.max(norms), precise(1.0))
    return xp.sqrt(xp.sum((norms / unit) ** 2, None)) * unit


def _shrinkage(dtype: str) -> float:
    return float(2.0 ** -round(0.75 * math.log2(largest(dtype))))


def _squares(given: _Squares, axis: int | None = None) -> _Squares:
    dtype = working_dtype(given.plain)
    gradient = xp.cast(given.plain, dtype)
    sums = (xp.sum(x * x, axis) for x in (gradient, gradient * _shrinkage(dtype)))
    return _Squares(*(xp.reshape(precise(total), [-1]) for total in sums))


def _squares_by_row(given: _Squares) -> _Squares:
    return _squares(given, axis=1)
