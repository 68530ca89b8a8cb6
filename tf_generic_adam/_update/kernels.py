"""The kernels: the functions of one block's slots, value by value, that get compiled.

Each returns the slots that it changes. The block's dtypes and masks are dealt with here, so that
the rule sees plain numbers.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from tf_generic_adam._backend import xp
from tf_generic_adam._backend.tiling import Operands, Writer, entries_of, map_record
from tf_generic_adam._state import quantize, remainder
from tf_generic_adam._state.slots import Slots
from tf_generic_adam._types import Tensor, present
from tf_generic_adam._update import rule
from tf_generic_adam._variables import dtype_of, largest, working_dtype


class KernelArgs(NamedTuple):
    """The numbers that a kernel needs. Each is a scalar, or has an entry for each variable."""

    coefficients: rule.Coefficients | None = None
    # Which variables may change, if not all.
    active: Tensor | None = None
    # What the gradient has yet to be multiplied by, and then limited to.
    gradient_scale: Tensor | None = None
    clipvalue: Tensor | None = None
    # √v_0 in a variable's first update, and 0 in later ones.
    least_root: Tensor | None = None
    # The number of the update, on which random rounding depends.
    step: Tensor | None = None
    one_minus_ema_momentum: Tensor | None = None
    # True at the end of an accumulation window, whose sums are then emptied.
    empties: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "KernelArgs":
        def one(x: Any) -> Any:
            return map_record(function, x) if isinstance(x, rule.Coefficients) else function(x)

        return map_record(one, self)


Kernel: TypeAlias = Callable[[Slots[Tensor], Operands, KernelArgs], Slots[Tensor]]


def _may_end_window(kernel: Kernel) -> Kernel:
    """Given an accumulated sum, the kernel takes its gradient from there, and empties it."""

    @functools.wraps(kernel)
    def extended(slots: Slots[Tensor], operands: Operands, args: KernelArgs) -> Slots[Tensor]:
        if slots.gradient_sum is None:
            return kernel(slots, operands, args)
        masks = entries_of((operands.mask, slots.touched))
        mask = functools.reduce(lambda a, b: a & b, masks) if masks else None
        new = kernel(slots, operands._replace(gradient=slots.gradient_sum, mask=mask), args)
        window, everywhere = slots.for_window(), args._replace(active=args.empties)
        empty = _masked(map_record(xp.zeros_like, window), window, operands, everywhere)
        return new._replace(gradient_sum=empty.gradient_sum, touched=empty.touched)

    return extended


@_may_end_window
def step(slots: Slots[Tensor], operands: Operands, args: KernelArgs) -> Slots[Tensor]:
    """Moves the moments and the weights. Given no weights, it returns their change instead."""
    dtype = arithmetic_dtype(slots)
    gradient = _scaled_gradient(operands, args, dtype)
    if args.clipvalue is not None:
        gradient = xp.clip(gradient, -args.clipvalue, args.clipvalue)
    weights = slots.weights
    if weights is not None:
        weights = _true_value(weights, slots.weights_remainder, dtype)
    # A tiling may offer to write some slots at once. The rule's `SlotWriters` say why.
    offered: Slots[Writer] = Slots(*operands.write or ())

    def masked(write: Writer | None, before: Tensor | None) -> Writer:
        # What would be rounded is written last, since the rule goes on with all its digits.
        if write is None or before is None or dtype_of(before) != dtype:
            return lambda value: value
        return lambda value: write(_where_allowed(value, before, operands, args))

    writers = rule.SlotWriters(
        masked(offered.momentum, slots.momentum),
        masked(offered.velocity_root, slots.velocity_root),
        masked(offered.max_velocity_root, slots.max_velocity_root),
    )
    old = _moments_in(slots, args, dtype)
    change, moments = rule.adam(weights, old, gradient, present(args.coefficients), writers)
    new = _slots_for(moments, slots, operands, args)
    if weights is None:
        unchanged = slots._replace(weights=xp.zeros_like(change))
        return _masked(new._replace(weights=change), unchanged, operands, args)
    moved = masked(offered.weights, slots.weights)(weights + change)
    rounded, rest = _stored(moved, present(slots.weights), slots.weights_remainder, operands, args)
    return _masked(new._replace(weights=rounded, weights_remainder=rest), slots, operands, args)


def average(slots: Slots[Tensor], operands: Operands, args: KernelArgs) -> Slots[Tensor]:
    """Moves the moving average of the weights."""
    dtype = arithmetic_dtype(slots)
    old = _true_value(present(slots.average), slots.average_remainder, dtype)
    weights = _true_value(present(slots.weights), slots.weights_remainder, dtype)
    value = rule.moving_average(old, weights, present(args.one_minus_ema_momentum))
    rounded, rest = _stored(value, present(slots.average), slots.average_remainder, operands, args)
    return _masked(Slots(average=rounded, average_remainder=rest), slots, operands, args)


def adopt_average(slots: Slots[Tensor], operands: Operands, args: KernelArgs) -> Slots[Tensor]:
    """Sets the weights to their moving average."""
    # A product is a new tensor, where the average itself would share its buffer with the weights.
    new = Slots(weights=slots.average, weights_remainder=slots.average_remainder)
    return _masked(map_record(lambda x: x * 1, new), slots, operands, args)


def accumulate(slots: Slots[Tensor], operands: Operands, args: KernelArgs) -> Slots[Tensor]:
    """Adds the gradient to the window's sum."""
    gradient = _scaled_gradient(operands, args, arithmetic_dtype(slots))
    touched = None if slots.touched is None else xp.ones_like(slots.touched)
    new = Slots(gradient_sum=present(slots.gradient_sum) + gradient, touched=touched)
    return _masked(new, slots, operands, args)


@_may_end_window
def overwrite(slots: Slots[Tensor], operands: Operands, args: KernelArgs) -> Slots[Tensor]:
    """`step` for a variable that is overwritten with its gradient."""
    return _masked(Slots(weights=operands.gradient), slots, operands, args)


def accumulate_maximum(slots: Slots[Tensor], operands: Operands, args: KernelArgs) -> Slots[Tensor]:
    """`accumulate` for a variable that is overwritten with its gradient."""
    gradient = xp.cast(present(operands.gradient), arithmetic_dtype(slots))
    new = Slots(gradient_sum=xp.maximum(present(slots.gradient_sum), gradient))
    return _masked(new, slots, operands, args)


def arithmetic_dtype(slots: Slots[Tensor]) -> str:
    """The dtype in which a kernel computes with these slots."""
    return working_dtype(*entries_of(slots))


def _moments_in(slots: Slots[Tensor], args: KernelArgs, dtype: str) -> rule.Moments:
    if slots.momentum_and_velocity is None:
        momentum, root = present(slots.momentum), present(slots.velocity_root)
    else:
        momentum, root = quantize.decode(slots.momentum_and_velocity)
    moments = rule.Moments(momentum, root, slots.max_velocity_root)
    moments = map_record(lambda x: xp.cast(x, dtype), moments)
    if args.least_root is None:
        return moments
    return moments._replace(velocity_root=xp.maximum(moments.velocity_root, args.least_root))


def _slots_for(
    moments: rule.Moments, old: Slots[Tensor], operands: Operands, args: KernelArgs
) -> Slots[Tensor]:
    """The inverse of `_moments_in`."""
    new = Slots(max_velocity_root=moments.max_velocity_root)
    if (word := old.momentum_and_velocity) is None:
        return new._replace(momentum=moments.momentum, velocity_root=moments.velocity_root)
    dither = quantize.dither(_counters(word, operands, args))
    word = quantize.encode(moments.momentum, moments.velocity_root, dtype_of(word), dither)
    return new._replace(momentum_and_velocity=word)


def _scaled_gradient(operands: Operands, args: KernelArgs, dtype: str) -> Tensor:
    gradient = xp.cast(present(operands.gradient), dtype)
    return gradient if args.gradient_scale is None else gradient * args.gradient_scale


def _masked(
    new: Slots[Tensor], old: Slots[Tensor], operands: Operands, args: KernelArgs
) -> Slots[Tensor]:
    """`new` in the dtypes of `old`, and only where a change is allowed."""

    def one(value: Tensor, before: Tensor) -> Tensor:
        if (dtype := dtype_of(before)) != dtype_of(value):
            limit = min(largest(dtype), largest(dtype_of(value)))
            value = xp.cast(xp.clip(value, -limit, limit), dtype)
        return _where_allowed(value, before, operands, args)

    return map_record(one, new, old)


def _where_allowed(value: Tensor, before: Tensor, operands: Operands, args: KernelArgs) -> Tensor:
    for mask in (operands.mask, args.active):
        if mask is not None:
            value = xp.where(mask, value, before)
    return value


def _true_value(rounded: Tensor, rest: Tensor | None, dtype: str) -> Tensor:
    """A weight or an average, together with its remainder if it has one."""
    return xp.cast(rounded if rest is None else remainder.join(rounded, rest), dtype)


def _stored(
    value: Tensor, old: Tensor, old_rest: Tensor | None, operands: Operands, args: KernelArgs
) -> tuple[Tensor, Tensor | None]:
    """The inverse of `_true_value`, for the slots `old` and `old_rest`."""
    if old_rest is None:
        return value, None
    is_random = dtype_of(old_rest) == "int8" and args.step is not None
    counter = _counters(old, operands, args) if is_random else None
    return remainder.split(xp.cast(value, "float32"), dtype_of(old), dtype_of(old_rest), counter)


def _counters(like: Tensor, operands: Operands, args: KernelArgs) -> Tensor:
    """The input of each value's dither: its place in the flattened block, plus the update's offset.

    It is the same however the block is tiled.
    """
    shape = tuple(like.shape)
    start = xp.cast(present(args.step), "int32") * quantize.COUNTS_PER_UPDATE
    if operands.rows is not None:
        rows = xp.reshape(xp.cast(operands.rows, "int32"), [-1] + [1] * len(shape[1:]))
        return rows * math.prod(shape[1:]) + xp.count_from(shape[1:], start, False)
    if operands.first_row is not None:
        start = start + operands.first_row * math.prod(shape[1:])
    return xp.count_from(shape, start, operands.first_row is not None)
