"""Blocks: the units that a kernel updates. A block is one variable, or a pack of small ones."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from tf_generic_adam import _kernels
from tf_generic_adam._backend import backend as xp
from tf_generic_adam._backend.base import Runtime
from tf_generic_adam._kernels import Inputs
from tf_generic_adam._types import Kernel, Rows, Shape, Tensor, Tensors, Variable
from tf_generic_adam._variables import dtype_of, is_overwritten, shape_of, working_dtype

# Below this many values, copying a variable into a pack costs less than a call of its own.
SMALL = 2**15
# A pack's temporaries stay a few megabytes, however many small variables there are.
PACK_VALUES = 2**20
# Each row of a pack belongs to one variable, so that its coefficients can be broadcast.
ROW = 32
# Assumed for a sparse gradient whose length is not known while tracing.
USUAL_ROWS = 1024


class Gradient(NamedTuple):
    """A block's gradient: dense, perhaps only valid under `mask`, or as merged rows."""

    value: Tensor | Rows
    mask: Tensor | None = None


class Block:
    """One variable, whose state has its shape."""

    def __init__(self, members: list[int], variables: Sequence[Variable]) -> None:
        self.members = members
        self.first = variables[members[0]]
        self.shapes = [shape_of(variables[i]) for i in members]
        self.dtype = working_dtype(self.first)
        self.overwritten = is_overwritten(self.first)
        self.shape: Shape = self.shapes[0]
        self.owner = np.asarray(members[0], "int32")
        # Where each member begins in the block's flattened state.
        self.starts = [0]
        # State in the block's shape, and state with a variable for each member.
        self.stored: dict[str, Variable] = {}
        self.separate: dict[str, list[Variable]] = {}

    def gradient(self, runtime: Runtime, gradients: Sequence[Any], lazy: bool) -> Gradient | None:
        """Takes the block's part from the gradients of all variables."""
        own = gradients[self.members[0]]
        if not isinstance(own, Rows):
            return None if own is None else Gradient(own)
        own = Rows(own.indices, ops.cast(own.values, self.dtype))
        count = USUAL_ROWS if own.indices.shape[0] is None else own.indices.shape[0]
        # Row by row, a value costs about 16 times what making it dense adds, and about 4
        # times the whole dense update that a lazy one would otherwise be spared.
        if self.overwritten or count * (4 if lazy else 16) >= self.shape[0]:
            return Gradient(_dense(own, self.shape), _touched(own, self.shape) if lazy else None)
        return Gradient(runtime.merged(own))

    def run(
        self,
        runtime: Runtime,
        kernel: Kernel,
        names: Sequence[str],
        coefficients: Tensors,
        gradient: Gradient | None = None,
        *,
        jit: bool,
    ) -> Tensors:
        """Runs `kernel` on those of `names` that the block has, and writes its results back."""
        stored = {name: self.stored[name] for name in names if name in self.stored}
        separate = {name: self.separate[name] for name in names if name in self.separate}
        value, mask = gradient or (None, None)
        with runtime.on_device_of(self.first):
            inputs = Inputs(coefficients, runtime.constant(self.owner), value, mask)
            return self._run(runtime, kernel, stored, separate, inputs, jit)

    def _run(
        self,
        runtime: Runtime,
        kernel: Kernel,
        stored: dict[str, Variable],
        separate: dict[str, list[Variable]],
        inputs: Inputs,
        jit: bool,
    ) -> Tensors:
        variables = stored | {name: own for name, (own,) in separate.items()}
        if not isinstance(inputs.gradient, Rows):
            return runtime.run(kernel, variables, {}, inputs, jit=jit)

        def run_rows(rows: Rows) -> None:
            chunk = inputs._replace(gradient=rows.values, rows=rows.indices)
            runtime.run(kernel, variables, {}, chunk, jit=jit)

        runtime.in_chunks(inputs.gradient, run_rows)
        return {}

    def read(self, runtime: Runtime, name: str) -> Tensor | None:
        return runtime.read(self.stored[name]) if name in self.stored else None

    def other_rows(self, rows: Rows) -> Gradient:
        """The zero gradient of all rows but `rows`."""
        return Gradient(ops.zeros((), self.dtype), ~_touched(rows, self.shape))


class Pack(Block):
    """Small variables of one dtype and device, laid end to end in rows."""

    def __init__(self, members: list[int], variables: Sequence[Variable]) -> None:
        super().__init__(members, variables)
        self.sizes = [math.prod(shape) for shape in self.shapes]
        self.pads = [-size % ROW for size in self.sizes]
        padded = np.add(self.sizes, self.pads)
        self.starts = (np.cumsum(padded) - padded).tolist()
        self.owner = np.repeat(members, padded // ROW).astype("int32")[:, None]
        self.shape = (len(self.owner), ROW)

    def gradient(self, runtime: Runtime, gradients: Sequence[Any], lazy: bool) -> Gradient | None:
        own = [(gradients[i], shape) for i, shape in zip(self.members, self.shapes, strict=True)]
        if all(gradient is None for gradient, _ in own):
            return None
        value = self._join([self._dense(gradient, shape) for gradient, shape in own])
        if not (lazy and any(isinstance(gradient, Rows) for gradient, _ in own)):
            return Gradient(value)
        masks = [
            ops.broadcast_to(
                _touched(gradient, shape) if isinstance(gradient, Rows) else True, shape
            )
            for gradient, shape in own
        ]
        return Gradient(value, self._join(masks))

    def _dense(self, gradient: Any, shape: Shape) -> Tensor:
        if gradient is None:
            return ops.zeros(shape, self.dtype)
        if isinstance(gradient, Rows):
            return _dense(Rows(gradient.indices, ops.cast(gradient.values, self.dtype)), shape)
        return gradient if dtype_of(gradient) == self.dtype else ops.cast(gradient, self.dtype)

    def _run(
        self,
        runtime: Runtime,
        kernel: Kernel,
        stored: dict[str, Variable],
        separate: dict[str, list[Variable]],
        inputs: Inputs,
        jit: bool,
    ) -> Tensors:
        columns = {
            name: xp.take(value, inputs.owner) if len(value.shape) else value
            for name, value in inputs.coefficients.items()
        }
        inputs = inputs._replace(coefficients=columns, owner=None)
        if kernel is _kernels.step and self._only_adds(inputs):
            change = runtime.run(kernel, stored, {}, inputs, jit=jit)["change"]
            runtime.in_turn(runtime.add, separate["weights"], self._split(change))
            return {}
        joined = {
            name: self._join(runtime.in_turn(runtime.read, own)) for name, own in separate.items()
        }
        results = runtime.run(kernel, stored, joined, inputs, jit=jit)
        for name in [name for name in separate if name in results]:
            runtime.in_turn(runtime.write, separate[name], self._split(results.pop(name)))
        return results

    def _only_adds(self, inputs: Inputs) -> bool:
        """Whether a step can do without the weights, which saves joining them."""
        same_dtype = dtype_of(self.first) == self.dtype and self.stored["root"].dtype != "float64"
        return same_dtype and "shrink" not in inputs.coefficients

    def _join(self, tensors: Sequence[Tensor]) -> Tensor:
        zeros = {pad: ops.zeros([pad], dtype_of(tensors[0])) for pad in set(self.pads) - {0}}
        parts = []
        for tensor, pad in zip(tensors, self.pads, strict=True):
            parts.append(tensor if len(tensor.shape) == 1 else xp.reshape(tensor, [-1]))
            if pad:
                parts.append(zeros[pad])
        return xp.reshape(xp.concat(parts, 0), self.shape)

    def _split(self, tensor: Tensor) -> Iterator[Tensor]:
        lengths = [n for pair in zip(self.sizes, self.pads, strict=True) for n in pair if n]
        parts = iter(xp.split(xp.reshape(tensor, [-1]), lengths))
        for shape, pad in zip(self.shapes, self.pads, strict=True):
            yield next(parts) if len(shape) == 1 else xp.reshape(next(parts), shape)
            if pad:
                next(parts)


def plan(variables: Sequence[Variable], runtime: Runtime) -> list[Block]:
    """Divides `variables` into blocks."""
    groups: list[list[int]] = []
    open_packs: dict[tuple[str, str], tuple[list[int], int]] = {}
    for i, variable in enumerate(variables):
        size = math.prod(variable.shape)
        if not (runtime.packs and 0 < size < SMALL) or is_overwritten(variable):
            groups.append([i])
            continue
        kind = (dtype_of(variable), runtime.device(variable))
        members, used = open_packs.get(kind, ([], PACK_VALUES))
        if used + size > PACK_VALUES:
            members, used = [], 0
            groups.append(members)
        members.append(i)
        open_packs[kind] = (members, used + size)
    return [(Pack if len(members) > 1 else Block)(members, variables) for members in groups]


def _dense(rows: Rows, shape: Shape) -> Tensor:
    return xp.segment_sum(rows.values, rows.indices, shape[0])


def _touched(rows: Rows, shape: Shape) -> Tensor:
    counts = xp.segment_sum(xp.ones_like(rows.indices), rows.indices, shape[0])
    return xp.reshape(counts > 0, shape[:1] + (1,) * (len(shape) - 1))
