"""The optimizer's variables: which there are, and where they are stored."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tf_generic_adam import _blocks
from tf_generic_adam._backend import backend
from tf_generic_adam._backend.base import Runtime
from tf_generic_adam._keras_private import Slice, layout_of
from tf_generic_adam._types import Shape, Tensor, Variable
from tf_generic_adam._variables import dtype_of, is_overwritten, path_of, shape_of, working_dtype

Arrays = dict[str, np.ndarray]

# State that is all zeros between two accumulation windows.
WINDOW = ("window", "seen", "accumulator", "touched")


def headroom(calls: int) -> int:
    """What an accumulator divides each of `calls` gradients by, so that it cannot overflow.

    A power of two divides exactly, so gradients that cancel leave nothing behind.
    """
    return 1 << (calls - 1).bit_length()


class Slot(NamedTuple):
    """State with the shape of its variable."""

    dtype: str
    fill: float = 0.0


def slots_of(variable: Variable, options: Any) -> dict[str, Slot]:
    """The state that an optimizer with `options` keeps for `variable`."""
    dtype, working = dtype_of(variable), working_dtype(variable)
    accumulates = bool(options.gradient_accumulation_steps)
    slots = {"accumulator": Slot(working)} if accumulates else {}
    if is_overwritten(variable):
        return slots
    moments = options.state_dtype or working
    slots["momentum"] = Slot(moments)
    slots["root"] = Slot(moments, options.initial_accumulator_value**0.5)
    if options.amsgrad:
        slots["peak"] = Slot(moments)
    if accumulates and options.lazy:
        slots["touched"] = Slot("bool")
    if options.use_ema:
        slots["average"] = Slot(dtype)
    if dtype != working:
        slots["weights_master"] = Slot(working)
        if options.use_ema:
            slots["average_master"] = Slot(working)
    return slots


class State:
    """The state of a built optimizer.

    `named` has one entry for each slot of each variable, however the blocks pack them, so
    nothing outside this class depends on the packing.
    """

    def __init__(
        self,
        weights: Sequence[Variable],
        options: Any,
        runtime: Runtime,
        add_variable: Callable[..., Variable],
    ) -> None:
        self.weights, self.runtime = list(weights), runtime
        self._add_variable = add_variable
        self._fills: list[tuple[Variable, float]] = []
        # Σ log β and Σ log θ, over the updates in which each variable had a gradient.
        self.named = {"log_products": self._add("log_products", (len(weights), 2), None)}
        if options.gradient_accumulation_steps:
            self.named["window"] = self._add("window", (), "int32")
            self.named["seen"] = self._add("seen", (len(weights),), "bool")
        self.blocks = _blocks.plan(weights, runtime)
        slots: dict[tuple[int, str], Variable] = {}
        for block in self.blocks:
            block.separate["weights"] = [weights[i] for i in block.members]
            for name, slot in slots_of(block.first, options).items():
                own = self._add_slot(block, name, slot)
                slots |= {(i, name): v for i, v in zip(block.members, own, strict=True)}
        self.named |= {f"{i}.{name}": slots[i, name] for i, name in sorted(slots)}
        self.averages = [slots.get((i, "average")) for i in range(len(weights))]

    def _add(
        self, name: str, shape: Shape, dtype: str | None, fill: float = 0.0, **where: Any
    ) -> Variable:
        dtype = dtype or backend.widest_float()
        variable = self._add_variable(shape, dtype=dtype, name=name, **where)
        if fill:
            self._fill(variable, fill)
        self._fills.append((variable, fill))
        return variable

    def _fill(self, variable: Variable, fill: float) -> None:
        self.runtime.initialize(variable, np.full(variable.shape, fill, variable.dtype))

    def _add_slot(self, block: _blocks.Block, name: str, slot: Slot) -> list[Variable]:
        weights = block.separate["weights"]
        labels = [f"{path_of(w)}_{name}".replace("/", "_").replace(":", "_") for w in weights]
        with self.runtime.beside(block.first):
            # `SwapEMAWeights` needs each average to be a real variable.
            if name == "average" or len(weights) == 1:
                own = [
                    self._add(label, shape_of(w), *slot, **layout_of(w))
                    for label, w in zip(labels, weights, strict=True)
                ]
                if len(weights) == 1:
                    block.stored[name] = own[0]
                else:
                    block.separate[name] = own
                return own
            whole = block.stored[name] = self._add(f"pack_{name}", block.shape, *slot)
        parts = zip(block.starts, block.shapes, labels, strict=True)
        return [Slice(whole, *part, self.runtime.initialize) for part in parts]

    def started(self, runtime: Runtime) -> Tensor:
        """Whether there has been an update. The step cannot tell, since users assign it."""
        return ~backend.all(runtime.read(self.named["log_products"]) == 0.0)

    def assign(self, arrays: Arrays) -> None:
        """Sets the state to `arrays`, by name. What they lack starts afresh."""
        for variable, fill in self._fills:
            self._fill(variable, fill)
        for name, variable in self.named.items():
            if name in arrays and not isinstance(variable, Slice):
                self.runtime.initialize(variable, arrays[name])
        # A pack is assigned once: slice by slice, the time would be quadratic.
        for block in self.blocks:
            for name, whole in block.stored.items() if isinstance(block, _blocks.Pack) else ():
                flat = np.array(whole.numpy()).ravel()
                for i, start in zip(block.members, block.starts, strict=True):
                    part = np.ravel(arrays.get(f"{i}.{name}", []))
                    flat[start : start + part.size] = part
                self.runtime.initialize(whole, flat.reshape(block.shape))
