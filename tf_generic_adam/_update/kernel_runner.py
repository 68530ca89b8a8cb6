"""Runs a kernel on one block: a variable with its own slots, or a pack of small ones."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tf_generic_adam._backend import xp
from tf_generic_adam._backend.runtime import Runtime
from tf_generic_adam._backend.tiling import (
    Operands,
    Tiling,
    Workload,
    at_once,
    entries_of,
    map_record,
)
from tf_generic_adam._options.settings import Settings
from tf_generic_adam._state.layout import SMALL, Block
from tf_generic_adam._state.slot_variables import BlockVariables, SlotVariables
from tf_generic_adam._state.slots import Slots
from tf_generic_adam._types import Gradient, Rows, Shape, Tensor, Variable
from tf_generic_adam._update import kernels, packing
from tf_generic_adam._update.kernels import Kernel, KernelArgs
from tf_generic_adam._variables import dtype_of

# Assumed for a sparse gradient whose length is not known while tracing.
USUAL_ROWS = 1024


class KernelRunner(NamedTuple):
    """Brings gradients into the form of blocks, and runs kernels on one copy of the slots."""

    slot_variables: SlotVariables
    settings: Settings
    runtime: Runtime
    # Whether the update runs inside the conditional of a `LossScaleOptimizer`.
    is_loss_scaled: bool

    def first_weight(self, block: Block) -> Variable:
        """The variable whose device the block lives on."""
        return self.slot_variables.weights[block.members[0]]

    def is_compiled(self, block: Block) -> bool:
        if self.settings.jit_compile != "auto":
            return bool(self.settings.jit_compile)
        return self.runtime.compiles_by_default(self.first_weight(block))

    def operands(self, block: Block, gradients: Sequence[Gradient]) -> Operands | None:
        """The block's part of the gradients of all variables: dense, or as merged rows."""
        own, weight = [gradients[i] for i in block.members], self.first_weight(block)
        if all(gradient is None for gradient in own):
            return None
        if not (block.is_pack or isinstance(own[0], Rows)):
            return Operands(own[0])
        dtype = block.first.working_dtype
        with self.runtime.on_device_of(weight):
            if isinstance(own[0], Rows) and self._goes_by_rows(block, own[0]):
                rows = own[0]._replace(values=xp.cast(own[0].values, dtype))
                rows = self.runtime.merged(rows, weight)
                return Operands(rows.values, rows=rows.indices)
            pairs = list(zip(own, block.shapes, strict=True))
            gradient = self._joined(block, [_dense(g, shape, dtype) for g, shape in pairs])
            if not (self.settings.lazy and any(isinstance(g, Rows) for g in own)):
                return Operands(gradient)
            masks = [_touched(g.indices, s) if isinstance(g, Rows) else None for g, s in pairs]
            if not block.is_pack:
                return Operands(gradient, masks[0])
            return Operands(gradient, packing.join(block, [*map(_spread, masks, block.shapes)]))

    def other_rows(self, block: Block, rows: Tensor) -> Operands:
        """The zero gradient of all rows but `rows`."""
        with self.runtime.on_device_of(self.first_weight(block)):
            return Operands(xp.cast(0, block.first.working_dtype), ~_touched(rows, block.shape))

    def run(
        self,
        kernel: Kernel,
        block: Block,
        slots: Slots[BlockVariables],
        operands: Operands,
        args: KernelArgs,
    ) -> None:
        """Writes the kernel's results to `slots`."""
        with self.runtime.on_device_of(self.first_weight(block)):
            if block.is_pack:
                self._run_on_pack(kernel, block, slots, operands, args)
                return
            jit, owner = self.is_compiled(block), xp.cast(block.owner, xp.index_dtype)
            tiling = self._tiling(kernel, block, operands, jit)
            function = _on_block(kernel, tiling, self._keeps_apart(block))
            flat = operands.rows is None and operands.mask is None
            self.runtime.run(function, slots, operands, args, owner, jit=jit, flat=flat)

    def _run_on_pack(
        self,
        kernel: Kernel,
        pack: Block,
        slots: Slots[BlockVariables],
        operands: Operands,
        args: KernelArgs,
    ) -> None:
        """A pack's moments are one variable each. Its weights and averages must be joined."""
        runtime, on_cpu = self.runtime, self.runtime.is_on_cpu(self.first_weight(pack))
        # Inside the kernel, each value would look its row's numbers up again.
        args = args.map(lambda x: packing.to_rows(x, pack.owner, on_cpu) if len(x.shape) else x)
        only_adds = kernel is kernels.step and _can_step_without_weights(pack, slots, args)
        joined: Slots[Any] = map_record(
            lambda x: self._joined(pack, runtime.read_all(x)) if isinstance(x, list) else x,
            slots._replace(weights=None) if only_adds else slots,
        )
        function, jit = _on_block(kernel, at_once, False), self.is_compiled(pack)
        results = runtime.run(function, joined, operands, args, None, jit=jit, flat=False)
        write = runtime.add_all if only_adds else runtime.write_all
        map_record(lambda x, own: write(own, list(packing.split(pack, x))), results, slots)

    def _keeps_apart(self, block: Block) -> bool:
        """Whether the kernel gets its numbers through a barrier.

        In a whole training step on a GPU, XLA would merge the kernels that read the same vector of
        numbers, and hold their gradients until the last is ready. A `LossScaleOptimizer` holds
        them anyway, and a barrier would make XLA keep its conditional.
        """
        on_cpu = self.runtime.is_on_cpu(self.first_weight(block))
        return xp.is_fusing() and not (on_cpu or self.is_loss_scaled)

    def _joined(self, block: Block, tensors: Sequence[Tensor]) -> Tensor:
        if not block.is_pack:
            return tensors[0]
        return packing.join(block, [*map(self.runtime.unsharded, tensors)])

    def _goes_by_rows(self, block: Block, rows: Rows) -> bool:
        """Whether a sparse gradient is better kept as rows than made dense."""
        if block.is_pack or block.first.is_overwritten or not block.sizes[0]:
            return False
        if not self.runtime.can_scatter(self.first_weight(block)):
            return False
        if (count := rows.indices.shape[0]) is None:
            count = 0 if self.settings.lazy else USUAL_ROWS
        # Rows pay if they are this small a part of the table. For the exact rule, the choice
        # is only how to read the gradient, and a GPU makes it dense cheaply.
        ratio = 4 if self.settings.lazy or self.runtime.is_on_cpu(self.first_weight(block)) else 16
        return bool(block.shape[0] > count * ratio)

    def _tiling(self, kernel: Kernel, block: Block, operands: Operands, jit: bool) -> Tiling:
        weight = self.first_weight(block)
        if operands.rows is not None:
            return self.runtime.row_tiling(weight, jit)
        # The other kernels have one result, and so one loop anyway.
        if kernel is not kernels.step or block.sizes[0] < SMALL:
            return at_once
        share = block.sizes[0] / self.slot_variables.layout.values
        slots = self.slot_variables.slots[block]
        is_quantized = bool(entries_of((slots.momentum_and_velocity, slots.weights_remainder)))
        workload = Workload(share, is_quantized, self.settings.state_dtype == "int8")
        return self.runtime.tiling(weight, workload, jit)


@functools.cache
def _on_block(kernel: Kernel, tiling: Tiling, with_barrier: bool) -> Callable[..., Slots[Any]]:
    """The function to compile. Blocks can share it, since `owner`, their position, is a tensor."""

    def on_block(
        slots: Slots[Tensor], operands: Operands, args: KernelArgs, owner: Tensor | None
    ) -> Slots[Tensor]:
        dtype = kernels.arithmetic_dtype(slots)

        def own(number: Tensor) -> Tensor:
            if owner is not None and len(number.shape):
                number = xp.take(number, owner)
            number = xp.cast(number, dtype) if "float" in dtype_of(number) else number
            return xp.barrier(number) if with_barrier else number

        own_args = args.map(own)
        return tiling(lambda tile, with_tile: kernel(tile, with_tile, own_args), slots, operands)

    return on_block


def _can_step_without_weights(pack: Block, slots: Slots[BlockVariables], args: KernelArgs) -> bool:
    """Whether the step is a plain addition to the weights, which then need not be joined."""
    has_decay = args.coefficients is not None and args.coefficients.decay is not None
    moments: Slots[Any] = slots._replace(weights=None)
    return not has_decay and pack.first.dtype == kernels.arithmetic_dtype(moments)


def _dense(gradient: Gradient, shape: Shape, dtype: str) -> Tensor:
    if gradient is None:
        return xp.cast(np.zeros(shape), dtype)
    if isinstance(gradient, Rows):
        return xp.segment_sum(xp.cast(gradient.values, dtype), gradient.indices, shape[0])
    return gradient if dtype_of(gradient) == dtype else xp.cast(gradient, dtype)


def _touched(rows: Tensor, shape: Shape) -> Tensor:
    """A column that marks `rows`."""
    counts = xp.segment_sum(xp.ones_like(xp.cast(rows, "float32")), rows, shape[0])
    return xp.reshape(counts > 0, shape[:1] + (1,) * (len(shape) - 1))


def _spread(column: Tensor | None, shape: Shape) -> Tensor:
    """A mask of rows as a mask of values. None stands for all rows."""
    everywhere = xp.cast(np.ones(shape, bool), "bool")
    return everywhere if column is None else everywhere & column
