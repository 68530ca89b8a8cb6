"""The variables that an optimizer gets when it is built."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np

from tf_generic_adam._backend import xp
from tf_generic_adam._backend.runtime import Runtime
from tf_generic_adam._options.settings import Settings
from tf_generic_adam._state import quantize
from tf_generic_adam._state.layout import Block, Layout, SlotSpec
from tf_generic_adam._state.slots import Slots
from tf_generic_adam._state.variable_classes import RemainderVariable, SlotVariable
from tf_generic_adam._types import Shape, Tensor, Variable
from tf_generic_adam._variables import to_array

# The keys of the state that has a row, not a slot, for each variable.
LOG_PRODUCTS, HAS_GRADIENT = "log_products", "has_gradient"
# The key of the number of calls in the open accumulation window.
WINDOW = "window"
# exp() of this is 0 in every dtype. It stands for log 0, to keep the state finite.
LOG_ZERO = -1000.0
# A state tree is matched by paths, so the remainders keep those of the copies in format 2.
_NAMES = {"weights_remainder": "master_weights", "average_remainder": "master_average"}

# A block's slot is one variable, or for a pack's weights and averages one for each member.
BlockVariables: TypeAlias = Variable | list[Variable]
# Gives the array under one of `keys_of(layout)`, or None where that starts afresh.
ArrayReader: TypeAlias = Callable[[str], np.ndarray | None]


def afresh(key: str, /) -> np.ndarray | None:
    """The `ArrayReader` of an optimizer that has made no update."""
    return None


def keys_of(layout: Layout) -> list[str]:
    """The names of all arrays of a built optimizer."""
    window = [WINDOW, HAS_GRADIENT] if layout.storage.gradient_accumulation_steps else []
    return [LOG_PRODUCTS, *window, *layout.entries]


def _count_of_shape_codes(layout: Layout) -> int:
    """How many `shape_codes` there are: one for each trained variable, and perhaps a spare.

    A Keras wrapper loads by position from any file with as many variables as it has. The spare
    keeps that number from being the one of format version 1, whose shapes would make it fail.
    """
    slots = [layout.storage.dtypes(weight) for weight in layout.weights]
    in_version_1 = sum(len(s.items()) + bool(s.momentum_and_velocity) for s in slots)
    return len(slots) + (len(slots) + len(layout.entries) == in_version_1)


class VariableMaker:
    """Makes variables of zeros, with paths that do not depend on who builds the optimizer."""

    def __init__(self, optimizer_name: str, runtime: Runtime) -> None:
        self._scope, self._runtime = optimizer_name, runtime

    def __call__(
        self, name: str, shape: Shape, dtype: str, kind: type = keras.Variable, **more: Any
    ) -> Variable:
        with self._runtime.outside_trace(), keras.name_scope(self._scope, override_parent=""):
            return kind(
                self._zeros, shape, dtype, trainable=False, autocast=False, name=name, **more
            )

    @staticmethod
    def _zeros(shape: Shape, dtype: str) -> Tensor:
        return keras.ops.zeros(shape, dtype)


class SlotVariables:
    """The slots of all trained variables, their products of betas, and the accumulation window.

    All zeros are a state that has made no update.
    """

    def __init__(
        self,
        weights: Sequence[Variable],
        layout: Layout,
        settings: Settings,
        runtime: Runtime,
        new_variable: VariableMaker,
        read: ArrayReader,
        inherited: Mapping[str, Variable],
    ) -> None:
        """Takes over the variables in `inherited`, and fills the others by `read`."""
        self.weights, self.layout = list(weights), layout
        self._runtime, self._initial_root = runtime, settings.initial_accumulator_value**0.5
        self._shards = settings.shard_state
        self.by_key: dict[str, Variable] = {}

        def add(key: str, variable: Variable) -> Variable:
            self.by_key[key] = variable
            # Filled at once, so that what has been read can be freed.
            if (value := read(key)) is not None or self._initial_root:
                self.assign(key, value)
            return variable

        def add_named(key: str, shape: Shape, dtype: str) -> Variable:
            return add(key, new_variable(key, shape, dtype))

        # Packs hide the shapes and the number of the trained variables from whoever loads
        # `variables` by position. These show both, to `set_weights` and to Keras' wrappers.
        names = [f"shape_code_{i}" for i in range(_count_of_shape_codes(layout))]
        names[:1] = ["velocity_marker"] if names else []
        self.shape_codes = [new_variable(name, (), "float32") for name in names]
        self._write_shape_codes()
        # Σ log β and Σ log θ, over the updates in which each variable had a gradient.
        self.log_products = add_named(LOG_PRODUCTS, (len(weights), 2), xp.precise_dtype())
        self.window = self.has_gradient = None
        if layout.storage.gradient_accumulation_steps:
            # On TensorFlow "int" is int64. An int32 variable could not live on a GPU.
            with runtime.placed_for_branching():
                self.window = add_named(WINDOW, (), "int")
            self.has_gradient = add_named(HAS_GRADIENT, (len(weights),), "bool")
        for key, spec in layout.entries.items():
            if key in inherited:
                self.by_key[key] = inherited[key]
            else:
                add(key, self._new_slot(spec, new_variable))
        self.slots = {block: self._slots_of(block) for block in layout.blocks}

    @property
    def variables(self) -> list[Variable]:
        return [*self.by_key.values(), *self.shape_codes]

    @property
    def averages(self) -> list[Variable | None]:
        return [self._variables_of(i).average for i in range(len(self.weights))]

    def take_were_zeroed(self, runtime: Runtime) -> Tensor:
        """Whether a user has zeroed the moments since this was last asked, inside an update.

        Reading v to find out would take a pass over it. But code that finds v by its name also
        finds the first shape code, which is named "velocity_marker" for that, and is never 0.
        """
        marker = self.shape_codes[0]
        were_zeroed = runtime.read(marker) == 0.0
        runtime.write(marker, xp.cast(self.layout.weights[0].shape_code, "float32"))
        return were_zeroed

    def read(self, key: str) -> np.ndarray | None:
        return to_array(self.by_key[key]) if key in self.by_key else None

    def assign(self, key: str, value: np.ndarray | None) -> None:
        """Sets a variable to `value`, or to what it holds before the first update."""
        variable = self.by_key[key]
        if value is None:
            spec = self.layout.entries.get(key)
            fill = spec.initial_value(self._initial_root) if spec else 0
            value = np.full(variable.shape, fill, variable.dtype)
        self._runtime.initialize(variable, value)

    def _write_shape_codes(self) -> None:
        for variable, weight in zip(self.shape_codes, self.layout.weights, strict=False):
            self._runtime.initialize(variable, weight.shape_code)

    def assign_all(self, read: ArrayReader) -> None:
        self._write_shape_codes()
        for key in self.by_key:
            self.assign(key, read(key))

    def has_started(self, runtime: Runtime) -> Tensor:
        """Whether there has been an update. The step cannot tell, since users assign it."""
        return ~xp.all(runtime.read(self.log_products) == 0.0)

    def moments(self, position: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """m, √v and √u of one variable, in its shape. An overwritten variable has none."""
        weight, entries = self.layout.weights[position], self.layout.entries_by_member[position]

        def part(slot: str, variable: Variable) -> Tensor:
            whole = self._runtime.read(variable)
            if not (block := entries[slot].block).is_pack:
                return whole
            return xp.reshape(xp.reshape(whole, [-1])[block.span(position)], weight.shape)

        variables = self._variables_of(position).for_step().items()
        own: Slots[Tensor] = Slots(**{slot: part(slot, x) for slot, x in variables})
        if own.momentum_and_velocity is not None:
            return *quantize.decode(own.momentum_and_velocity), own.max_velocity_root
        assert own.momentum is not None and own.velocity_root is not None
        return own.momentum, own.velocity_root, own.max_velocity_root

    def _variables_of(self, position: int) -> Slots[Variable]:
        entries = self.layout.entries_by_member[position]
        return Slots(**{slot: self.by_key[spec.key] for slot, spec in entries.items()})

    def _slots_of(self, block: Block) -> Slots[BlockVariables]:
        weights = [self.weights[i] for i in block.members]
        slots = Slots[BlockVariables](*self._variables_of(block.members[0]))
        if not block.is_pack:
            return slots._replace(weights=weights[0])
        averages = [x for i in block.members if (x := self._variables_of(i).average) is not None]
        return slots._replace(weights=weights, average=averages or None)

    def _new_slot(self, spec: SlotSpec, new_variable: VariableMaker) -> Variable:
        block = spec.block
        first = self.weights[block.members[0]]
        owner = f"pack_{block.members[0]}" if block.is_pack else block.first.path
        name = f"{owner}_{_NAMES.get(spec.slot, spec.slot)}".replace("/", "_").replace(":", "_")
        pack = block.shape if block.is_pack else None
        more = self._runtime.slot_layout(first, pack, self._shards)
        if spec.slot in _NAMES:
            more |= {"kind": RemainderVariable, "weight_dtype": block.first.dtype}
        with self._runtime.placed_with(first):
            return new_variable(name, block.shape, spec.dtype, **{"kind": SlotVariable} | more)
