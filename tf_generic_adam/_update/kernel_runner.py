"""Runs a kernel on one block: a variable with its own slots, or a pack of small ones."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tf_generic_adam._backend import xp
from tf_generic_adam._backend.runtime import Operands, Runtime, Tiling, at_once, map_record
from tf_generic_adam._options.settings import Settings
from tf_generic_adam._state.layout import SMALL, Block
from tf_generic_adam._state.slot_variables import Held, SlotVariables
from tf_generic_adam._state.slots import Slots
from tf_generic_adam._types import Gradient, Rows, Shape, Tensor
from tf_generic_adam._update import kernels
from tf_generic_adam._update.kernels import Kernel, KernelArgs
from tf_generic_adam._variables import dtype_of

# Assumed for a sparse gradient whose length is not known while tracing.
USUAL_ROWS = 1024


class KernelRunner(NamedTuple):
    """One copy of the state, as kernels see it."""

    state: SlotVariables
    settings: Settings
    runtime: Runtime

    def is_compiled(self, block: Block) -> bool:
        if self.settings.jit_compile != "auto":
            return bool(self.settings.jit_compile)
        return self.runtime.has_xla(self.state.weights[block.members[0]])

    def operands(self, block: Block, gradients: Sequence[Gradient]) -> Operands | None:
        """The block's part of the gradients of all variables: dense, or as merged rows."""
        own = [gradients[i] for i in block.members]
        if all(gradient is None for gradient in own):
            return None
        dtype, lazy = block.first.working_dtype, self.settings.lazy
        with self.runtime.on_device_of(self.state.weights[block.members[0]]):
            if isinstance(own[0], Rows) and self._goes_by_rows(block, own[0]):
                rows = self.runtime.merged(Rows(own[0].indices, xp.cast(own[0].values, dtype)))
                return Operands(rows.values, rows=rows.indices)
            if not (block.is_pack or isinstance(own[0], Rows)):
                return Operands(own[0])
            pairs = list(zip(own, block.shapes, strict=True))
            gradient = _join(block, [_dense(g, shape, dtype) for g, shape in pairs])
            if not (lazy and any(isinstance(g, Rows) for g in own)):
                return Operands(gradient)
            masks = [_touched(g.indices, s) if isinstance(g, Rows) else True for g, s in pairs]
            if block.is_pack:
                masks = [
                    _filled(s, True) & mask for s, mask in zip(block.shapes, masks, strict=True)
                ]
            return Operands(gradient, _join(block, masks))

    def other_rows(self, block: Block, rows: Tensor) -> Operands:
        """The zero gradient of all rows but `rows`."""
        with self.runtime.on_device_of(self.state.weights[block.members[0]]):
            return Operands(xp.cast(0, block.first.working_dtype), ~_touched(rows, block.shape))

    def run(
        self,
        kernel: Kernel,
        block: Block,
        slots: Slots[Held],
        operands: Operands,
        numbers: KernelArgs,
    ) -> None:
        """Writes the kernel's results to `slots`."""
        runtime, jit = self.runtime, self.is_compiled(block)
        with runtime.on_device_of(self.state.weights[block.members[0]]):
            owner = xp.cast(block.owner, "int32")
            if not block.is_pack:
                walk = self._tiling(kernel, block, operands, jit)
                runtime.run(_on_block(kernel, walk), slots, operands, numbers, owner, jit=jit)
                return
            # Inside XLA, each value would look its row's numbers up again.
            numbers = _map_numbers(lambda x: _own(x, owner), numbers)
            only_adds = kernel is kernels.step and _can_step_without_weights(block, slots, numbers)
            joined = map_record(
                lambda x: _join(block, runtime.in_turn(runtime.read, x)) if type(x) is list else x,
                slots._replace(weights=None) if only_adds else slots,
            )
            results = runtime.run(
                _on_block(kernel, at_once), joined, operands, numbers, None, jit=jit
            )
            write = runtime.add if only_adds else runtime.write
            map_record(lambda x, own: runtime.in_turn(write, own, _split(block, x)), results, slots)

    def _goes_by_rows(self, block: Block, rows: Rows) -> bool:
        if block.is_pack or block.first.is_overwritten or not block.sizes[0]:
            return False
        count = rows.indices.shape[0]
        if self.settings.lazy:
            # Row by row, a value costs about 4 times as much as in a dense update.
            return count is None or bool(count * 4 < block.shape[0])
        # And about 16 times what making the gradient dense adds.
        return bool((USUAL_ROWS if count is None else count) * 16 < block.shape[0])

    def _tiling(self, kernel: Kernel, block: Block, operands: Operands, jit: bool) -> Tiling:
        weight = self.state.weights[block.members[0]]
        if operands.rows is not None:
            return self.runtime.row_tiling(weight, jit)
        # The other kernels have one loop anyway.
        if kernel is not kernels.step or block.sizes[0] < SMALL:
            return at_once
        # Narrow moments go by tiles however large they are, so that no float32 copy arises.
        is_narrow = self.state.slots[block].momentum_and_velocity is not None
        share = 0.0 if is_narrow else block.sizes[0] / self.state.layout.values
        return self.runtime.tiling(weight, share, jit)


@functools.cache
def _on_block(kernel: Kernel, walk: Tiling) -> Callable[..., Slots[Tensor]]:
    """The function to compile. All blocks of one shape share it, since `owner` is a tensor."""

    def on_block(
        slots: Slots[Tensor], operands: Operands, numbers: KernelArgs, owner: Tensor | None
    ) -> Slots[Tensor]:
        dtype = kernels.arithmetic_dtype(slots)
        own = _map_numbers(lambda x: x if owner is None else _own(x, owner), numbers)
        own = _map_numbers(lambda x: xp.cast(x, dtype) if "float" in dtype_of(x) else x, own)
        results: Slots[Tensor] = walk(lambda part, with_: kernel(part, with_, own), slots, operands)
        return results

    return on_block


def _map_numbers(function: Callable[[Tensor], Tensor], numbers: KernelArgs) -> KernelArgs:
    mapped = map_record(function, numbers._replace(coefficients=None))
    return mapped._replace(
        coefficients=numbers.coefficients and map_record(function, numbers.coefficients)
    )


def _own(number: Tensor, owner: Tensor) -> Tensor:
    return xp.take(number, owner) if len(number.shape) else number


def _can_step_without_weights(block: Block, slots: Slots[Held], numbers: KernelArgs) -> bool:
    """If so, a pack's weights need not be joined."""
    has_decay = numbers.coefficients is not None and numbers.coefficients.decay is not None
    return not has_decay and block.first.dtype == kernels.arithmetic_dtype(
        slots._replace(weights=None)
    )


def _join(block: Block, tensors: Sequence[Tensor]) -> Tensor:
    if not block.is_pack:
        return tensors[0]
    dtype = dtype_of(tensors[0])
    zeros = {count: xp.cast(np.zeros(count), dtype) for count in set(block.paddings) - {0}}
    parts = []
    for tensor, padding in zip(tensors, block.paddings, strict=True):
        parts.append(tensor if len(tensor.shape) == 1 else xp.reshape(tensor, [-1]))
        if padding:
            parts.append(zeros[padding])
    return xp.reshape(xp.concat(parts), block.shape)


def _split(block: Block, pack: Tensor) -> Iterator[Tensor]:
    lengths = [n for pair in zip(block.sizes, block.paddings, strict=True) for n in pair if n]
    parts = iter(xp.split(xp.reshape(pack, [-1]), lengths))
    for shape, padding in zip(block.shapes, block.paddings, strict=True):
        yield next(parts) if len(shape) == 1 else xp.reshape(next(parts), shape)
        if padding:
            next(parts)


def _dense(gradient: Gradient, shape: Shape, dtype: str) -> Tensor:
    if gradient is None:
        return xp.cast(np.zeros(shape), dtype)
    if isinstance(gradient, Rows):
        return xp.segment_sum(xp.cast(gradient.values, dtype), gradient.indices, shape[0])
    return gradient if dtype_of(gradient) == dtype else xp.cast(gradient, dtype)


def _touched(rows: Tensor, shape: Shape) -> Tensor:
    """A column that marks `rows`."""
    counts = xp.segment_sum(xp.cast(xp.ones_like(rows), "float32"), rows, shape[0])
    return xp.reshape(counts > 0, shape[:1] + (1,) * (len(shape) - 1))


def _filled(shape: Shape, value: bool) -> Tensor:
    return xp.reshape(xp.cast(np.full(math.prod(shape), value), "bool"), shape)
