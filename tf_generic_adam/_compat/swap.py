"""Makes `SwapEMAWeights` exact for 16-bit weights on TensorFlow.

There it swaps a weight and its average by `a += b; b = a - b; a -= b`, through the optimizer's
private `_distribution_strategy`. In 16 bits that changes half of the weights at each validation.
The same three steps on the numbers' bits, as integers that wrap around, lose nothing.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


class SwapsExactly:
    """Stands in for a strategy, and for its `extended`. Only `update` differs."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._original, name)
        return SwapsExactly(found) if name == "extended" else found

    def update(self, var: tf.Variable, fn: Callable[..., Any], args: Any = (), **more: Any) -> Any:
        if var.dtype.size == 2 and len(args) == 1 and isinstance(args[0], tf.Variable):
            return self._original.update(var, lambda a, b: fn(_Bits(a), _Bits(b)), args, **more)
        return self._original.update(var, fn, args, **more)


class _Bits:
    """A 16-bit variable, read and assigned as int16."""

    def __init__(self, variable: tf.Variable) -> None:
        self._variable, self.value = variable, tf.bitcast(variable, tf.int16)

    def __sub__(self, other: "_Bits") -> tf.Tensor:
        return self.value - other.value

    def assign(self, bits: "_Bits | tf.Tensor") -> Any:
        value = bits.value if isinstance(bits, _Bits) else bits
        return self._variable.assign(tf.bitcast(value, self._variable.dtype))

    def assign_add(self, other: "_Bits") -> Any:
        return self.assign(self.value + other.value)
