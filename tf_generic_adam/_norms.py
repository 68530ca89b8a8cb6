"""The gradients' norms, for clipping and for finding NaN or infinity."""

import math

import numpy as np
from keras import ops

from tf_generic_adam import _kernels, _rule
from tf_generic_adam._backend import backend as xp
from tf_generic_adam._backend import wide
from tf_generic_adam._backend.base import Runtime
from tf_generic_adam._blocks import Block, Gradient
from tf_generic_adam._types import Rows, Tensor, Tensors


def of_each(gradients: dict[Block, Gradient], count: int, runtime: Runtime, jit: bool) -> Tensor:
    """The norm for each of `count` variables, which is finite wherever the gradient is."""
    owners = runtime.constant(np.concatenate([np.ravel(block.owner) for block in gradients]))

    def norms(coefficients: Tensors) -> Tensor:
        parts = []
        for block, (value, _) in gradients.items():
            # Rows vary in number, and XLA would compile for each.
            values, compiled = (value.values, False) if isinstance(value, Rows) else (value, jit)
            result = block.run(
                runtime, _kernels.squares, (), coefficients, Gradient(values), jit=compiled
            )
            parts.append(wide(result["squares"]))
        return xp.sqrt(xp.segment_sum(xp.concat(parts, 0), owners, count))

    def rescued() -> Tensor:
        """Measures again, scaled down, where the squares may have overflowed."""
        tiny = np.ones(count)
        for block in gradients:
            tiny[block.members] = 2.0 ** -round(0.75 * math.log2(_rule.largest(block.dtype)))
        small, limit = norms({"gain": wide(tiny)}), _rule.largest(xp.widest_float())
        large = xp.where(xp.isfinite(small), xp.clip(small / wide(tiny), 0.0, limit), small)
        return xp.where(xp.isfinite(plain), plain, large)

    plain = norms({})
    return ops.cond(xp.all(xp.isfinite(plain)), lambda: plain, rescued)


def joined(norms: Tensor) -> Tensor:
    """The norm of all gradients together."""
    unit = xp.maximum(xp.max(norms), wide(1.0))
    return xp.sqrt(xp.sum((norms / unit) ** 2)) * unit
