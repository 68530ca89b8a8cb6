"""What XLA compiles: the rule applied to one block of state, or to some of its rows.

Each kernel takes `(state, inputs)` and returns the entries of `state` that it changes.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from keras import ops

from tf_generic_adam import _rounding, _rule
from tf_generic_adam._backend import backend as xp
from tf_generic_adam._types import Kernel, Tensor, Tensors
from tf_generic_adam._variables import dtype_of


class Inputs(NamedTuple):
    """All that a kernel reads beside the block's own state."""

    # Scalars, vectors with an entry for each variable, or columns with one for each row.
    coefficients: Tensors
    # The block's entry in the vectors. A pack has columns instead.
    owner: Tensor | None
    gradient: Tensor | None = None
    # Where the block may change, if not everywhere.
    mask: Tensor | None = None
    # The rows that `gradient` is for, if not all.
    rows: Tensor | None = None

    def coefficient(self, name: str, dtype: str) -> Tensor | None:
        if name not in self.coefficients:
            return None
        value = ops.cast(self.coefficients[name], dtype)
        return xp.take(value, self.owner) if len(value.shape) == 1 else value

    def scaled_gradient(self, dtype: str) -> Tensor:
        gradient, gain = ops.cast(self.gradient, dtype), self.coefficient("gain", dtype)
        return gradient if gain is None else gradient * gain

    def masked(self, new: Tensor, old: Tensor) -> Tensor:
        new = ops.cast(new, dtype_of(old))
        for mask in (self.mask, self.coefficient("active", "bool")):
            if mask is not None:
                new = xp.where(mask, new, old)
        return new


def on_block(function: Callable[[Tensors, Inputs], Tensors]) -> Kernel:
    """A kernel whose state is `stored` in variables or `joined` from several."""

    def kernel(stored: Tensors, joined: Tensors, inputs: Inputs) -> Tensors:
        if inputs.rows is None:
            return function(stored | joined, inputs)
        rows = function({name: xp.take(x, inputs.rows) for name, x in stored.items()}, inputs)
        return {name: xp.put(stored[name], inputs.rows, x) for name, x in rows.items()}

    return kernel


@on_block
def step(state: Tensors, inputs: Inputs) -> Tensors:
    """Moves the moments, then the weights. Without weights, it returns their "change"."""
    dtype = _working_dtype(state)
    gradient = inputs.scaled_gradient(dtype)
    if (bound := inputs.coefficient("clipvalue", dtype)) is not None:
        gradient = xp.clip(gradient, -bound, bound)

    momentum, root = (ops.cast(state[name], dtype) for name in ("momentum", "root"))
    momentum = _rule.moving_average(momentum, gradient, inputs.coefficient("beta_1", dtype))
    root = _rule.moving_root(root, gradient, inputs.coefficient("beta_2", dtype))
    if dtype_of(state["root"]) == "bfloat16":
        bits = _rounding.random_bits(_positions(root, inputs), inputs.coefficient("step", "int32"))
        momentum = _rounding.to_bfloat16(momentum, bits)
        root = _rounding.to_bfloat16(root, xp.right_shift(bits, 16))

    # The weights follow the moments as stored, so XLA needs no temporary for them.
    new = {
        "momentum": inputs.masked(momentum, state["momentum"]),
        "root": inputs.masked(root, state["root"]),
    }
    if "peak" in state:
        new["peak"] = inputs.masked(xp.maximum(state["peak"], new["root"]), state["peak"])
    divisor = _rule.denominator(
        ops.cast(new.get("peak", new["root"]), dtype),
        inputs.coefficient("correction", dtype),
        inputs.coefficient("epsilon", dtype),
    )
    weights = _read(state, "weights", dtype) if "weights" in state else None
    rate, shrink = inputs.coefficient("rate", dtype), inputs.coefficient("shrink", dtype)
    change = _rule.change(ops.cast(new["momentum"], dtype), divisor, rate, shrink, weights)
    if weights is None:
        return new | {"change": inputs.masked(change, xp.zeros_like(change))}
    return new | _write(state, "weights", weights + change, inputs)


@on_block
def average(state: Tensors, inputs: Inputs) -> Tensors:
    """Moves the moving average of the weights."""
    dtype = _working_dtype(state)
    old, new = _read(state, "average", dtype), _read(state, "weights", dtype)
    value = _rule.moving_average(old, new, inputs.coefficient("ema_momentum", dtype))
    return _write(state, "average", value, inputs)


@on_block
def adopt_average(state: Tensors, inputs: Inputs) -> Tensors:
    return _write(state, "weights", _read(state, "average", _working_dtype(state)), inputs)


@on_block
def accumulate(state: Tensors, inputs: Inputs) -> Tensors:
    total = state["accumulator"]
    new = {"accumulator": total + inputs.scaled_gradient(dtype_of(total))}
    if "touched" in state:
        new["touched"] = xp.ones_like(state["touched"])
    return {name: inputs.masked(value, state[name]) for name, value in new.items()}


@on_block
def clear(state: Tensors, inputs: Inputs) -> Tensors:
    # Through the mask, XLA clears the old buffer where it would allocate a new one.
    return {name: inputs.masked(xp.zeros_like(value), value) for name, value in state.items()}


@on_block
def overwrite(state: Tensors, inputs: Inputs) -> Tensors:
    """`step` for a variable that is overwritten with its gradient."""
    return {"weights": inputs.masked(inputs.gradient, state["weights"])}


@on_block
def accumulate_maximum(state: Tensors, inputs: Inputs) -> Tensors:
    """`accumulate` for a variable that is overwritten with its gradient."""
    total = state["accumulator"]
    return {"accumulator": xp.maximum(total, ops.cast(inputs.gradient, dtype_of(total)))}


@on_block
def squares(state: Tensors, inputs: Inputs) -> Tensors:
    """Σ g², of the block or of each row of a pack."""
    gradient = inputs.scaled_gradient(_working_dtype({"gradient": inputs.gradient}))
    if inputs.owner is None:
        return {"squares": xp.sum(gradient * gradient, 1)}
    return {"squares": xp.sum(gradient * gradient)[None]}


def _working_dtype(state: Tensors) -> str:
    return "float64" if "float64" in map(dtype_of, state.values()) else "float32"


def _read(state: Tensors, name: str, dtype: str) -> Tensor:
    master = state.get(f"{name}_master")
    value = state[name] if master is None else _rounding.precise(state[name], master)
    return ops.cast(value, dtype)


def _write(state: Tensors, name: str, value: Tensor, inputs: Inputs) -> Tensors:
    if dtype_of(value) != dtype_of(state[name]):
        value = _rounding.saturate(value, dtype_of(state[name]))
    new = {}
    if (master := f"{name}_master") in state:
        value = new[master] = inputs.masked(value, state[master])
    return new | {name: inputs.masked(value, state[name])}


def _positions(like: Tensor, inputs: Inputs) -> Tensor:
    """A number for each value, which does not depend on packing or on the rows chosen."""
    shape = tuple(like.shape) or (1,)
    width = math.prod(shape[1:])
    rows = ops.arange(shape[0], dtype="int32") if inputs.rows is None else inputs.rows
    flat = ops.cast(rows, "int32")[:, None] * width + ops.arange(width, dtype="int32")
    return xp.reshape(flat, like.shape) + inputs.coefficient("origin", "int32")
