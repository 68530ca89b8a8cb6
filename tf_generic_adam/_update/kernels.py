"""What XLA compiles: functions of one block's slots, value by value.

Each returns the slots that it changes. The block's dtypes and masks are dealt with here, so that
the rule sees plain numbers.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from tf_generic_adam._backend import xp
from tf_generic_adam._backend.runtime import Operands, map_record
from tf_generic_adam._state import quantize
from tf_generic_adam._state.slots import Slots
from tf_generic_adam._types import Tensor
from tf_generic_adam._update import rule
from tf_generic_adam._variables import dtype_of, largest, working_dtype


class KernelArgs(NamedTuple):
    """What a kernel needs beside the slots. Each is a scalar, or has an entry for each variable."""

    coefficients: rule.Coefficients | None = None
    # Which variables may change, if not all.
    active: Tensor | None = None
    # What the gradient has yet to be multiplied by, and then limited to.
    gradient_scale: Tensor | None = None
    clipvalue: Tensor | None = None
    # √v_0 in a variable's first update, and 0 in later ones.
    least_root: Tensor | None = None
    # The number of the update, on which narrow moments' rounding depends.
    step: Tensor | None = None
    one_minus_ema_momentum: Tensor | None = None


Kernel: TypeAlias = Callable[[Slots[Tensor], Operands, KernelArgs], Slots[Tensor]]


def step(slots: Slots[Tensor], operands: Operands, numbers: KernelArgs) -> Slots[Tensor]:
    """Moves the moments and the weights. Given no weights, it returns their change instead."""
    assert numbers.coefficients is not None
    dtype = dtype_of(numbers.coefficients.epsilon)
    gradient = _scaled_gradient(operands, numbers, dtype)
    if numbers.clipvalue is not None:
        gradient = xp.clip(gradient, -numbers.clipvalue, numbers.clipvalue)
    word = slots.momentum_and_velocity
    momentum, root = (
        (slots.momentum, slots.velocity_root) if word is None else quantize.decode(word)
    )
    moments = rule.Moments(momentum, root, slots.max_velocity_root)
    moments = map_record(lambda x: xp.cast(x, dtype), moments)
    if numbers.least_root is not None:
        moments = moments._replace(velocity_root=xp.maximum(moments[1], numbers.least_root))
    weights = None if slots.weights is None else _read(slots.weights, slots.master_weights, dtype)
    write = operands.write or Slots()

    def keeper(before: Tensor, store: Callable[[Tensor], Tensor] | None) -> Callable[..., Tensor]:
        # What would be rounded is stored last, since the rule goes on with all its digits.
        if store is None or dtype_of(before) != dtype:
            return lambda value: value
        return lambda value: store(_where_allowed(value, before, operands, numbers))

    keep = rule.SlotWriters(
        keeper(slots.momentum, write.momentum),
        keeper(slots.velocity_root, write.velocity_root),
        keeper(slots.max_velocity_root, write.max_velocity_root),
    )
    change, moments = rule.adam(weights, moments, gradient, numbers.coefficients, keep)

    new: Slots[Tensor] = Slots(max_velocity_root=moments.max_velocity_root)
    if word is None:
        new = new._replace(momentum=moments.momentum, velocity_root=moments.velocity_root)
    else:
        dither = quantize.dither(_positions(word, operands), xp.cast(numbers.step, "int32"))
        word = quantize.encode(moments.momentum, moments.velocity_root, dtype_of(word), dither)
        new = new._replace(momentum_and_velocity=word)
    if weights is None:
        unchanged = slots._replace(weights=xp.zeros_like(change))
        return _masked(new._replace(weights=change), unchanged, operands, numbers)
    moved = keeper(slots.weights, write.weights)(weights + change)
    return _masked(_with_weights(new, moved, slots), slots, operands, numbers)


def average(slots: Slots[Tensor], operands: Operands, numbers: KernelArgs) -> Slots[Tensor]:
    """Moves the moving average of the weights."""
    dtype = dtype_of(numbers.one_minus_ema_momentum)
    old = _read(slots.average, slots.master_average, dtype)
    weights = _read(slots.weights, slots.master_weights, dtype)
    value = rule.moving_average(old, weights, numbers.one_minus_ema_momentum)
    new = Slots(average=value, master_average=None if slots.master_average is None else value)
    return _masked(new, slots, operands, numbers)


def adopt_average(slots: Slots[Tensor], operands: Operands, numbers: KernelArgs) -> Slots[Tensor]:
    value = _read(slots.average, slots.master_average, arithmetic_dtype(slots))
    return _masked(_with_weights(Slots(), value, slots), slots, operands, numbers)


def accumulate(slots: Slots[Tensor], operands: Operands, numbers: KernelArgs) -> Slots[Tensor]:
    total = slots.gradient_sum + _scaled_gradient(operands, numbers, arithmetic_dtype(slots))
    touched = None if slots.touched is None else xp.ones_like(slots.touched)
    return _masked(Slots(gradient_sum=total, touched=touched), slots, operands, numbers)


def clear(slots: Slots[Tensor], operands: Operands, numbers: KernelArgs) -> Slots[Tensor]:
    # Through the mask, XLA clears the old buffer where it would allocate a new one.
    return _masked(map_record(xp.zeros_like, slots), slots, operands, numbers)


def overwrite(slots: Slots[Tensor], operands: Operands, numbers: KernelArgs) -> Slots[Tensor]:
    """`step` for a variable that is overwritten with its gradient."""
    return _masked(Slots(weights=operands.gradient), slots, operands, numbers)


def accumulate_maximum(
    slots: Slots[Tensor], operands: Operands, numbers: KernelArgs
) -> Slots[Tensor]:
    """`accumulate` for a variable that is overwritten with its gradient."""
    gradient = xp.cast(operands.gradient, arithmetic_dtype(slots))
    return _masked(
        Slots(gradient_sum=xp.maximum(slots.gradient_sum, gradient)), slots, operands, numbers
    )


def arithmetic_dtype(slots: Slots[Tensor]) -> str:
    return working_dtype(*(x for _, x in slots.items()))


def _scaled_gradient(operands: Operands, numbers: KernelArgs, dtype: str) -> Tensor:
    gradient = xp.cast(operands.gradient, dtype)
    return gradient if numbers.gradient_scale is None else gradient * numbers.gradient_scale


def _masked(
    new: Slots[Tensor], old: Slots[Tensor], operands: Operands, numbers: KernelArgs
) -> Slots[Tensor]:
    """`new` in the dtypes of `old`, and only where a change is allowed."""

    def one(value: Tensor, before: Tensor) -> Tensor:
        if (dtype := dtype_of(before)) != dtype_of(value):
            limit = min(largest(dtype), largest(dtype_of(value)))
            value = xp.cast(xp.clip(value, -limit, limit), dtype)
        return _where_allowed(value, before, operands, numbers)

    return map_record(one, new, old)


def _where_allowed(
    value: Tensor, before: Tensor, operands: Operands, numbers: KernelArgs
) -> Tensor:
    for mask in (operands.mask, numbers.active):
        if mask is not None:
            value = xp.where(mask, value, before)
    return value


def _read(value: Tensor, master: Tensor | None, dtype: str) -> Tensor:
    """`value`, or the float32 behind it if it has 16 bits.

    The master copy counts only where it still rounds to the value, so whatever a user,
    a constraint or a callback has assigned in the meantime prevails.
    """
    if master is not None:
        info = ml_dtypes.finfo(dtype_of(value))
        value = xp.cast(value, dtype_of(master))
        size = xp.clip(xp.abs(value), float(info.smallest_normal), float(info.max))
        value = xp.where(xp.abs(master - value) <= size * float(info.eps / 2), master, value)
    return xp.cast(value, dtype)


def _with_weights(new: Slots[Tensor], value: Tensor, old: Slots[Tensor]) -> Slots[Tensor]:
    if old.master_weights is None:
        return new._replace(weights=value)
    limit = largest(dtype_of(old.weights))
    return new._replace(weights=value, master_weights=xp.clip(value, -limit, limit))


def _positions(like: Tensor, operands: Operands) -> Tensor:
    """Each value's place in its flattened block, however the block is walked."""
    shape = tuple(like.shape) or (1,)
    width = math.prod(shape[1:])
    rows = xp.cast(np.arange(shape[0]) if operands.rows is None else operands.rows, "int32")
    if operands.first_row is not None:
        rows = rows + operands.first_row
    if width > 1:
        rows = rows[:, None] * width + xp.cast(np.arange(width), "int32")
    return xp.reshape(rows, [-1, *shape[1:]] if like.shape else [])
