"""All the variables of one optimizer."""

from collections.abc import Collection, Hashable, Sequence

import numpy as np

from tf_generic_adam._backend.runtime import Runtime
from tf_generic_adam._options.options import Options
from tf_generic_adam._state import transfer
from tf_generic_adam._state.layout import Layout
from tf_generic_adam._state.slot_variables import (
    WINDOW,
    ArrayReader,
    SlotVariables,
    VariableMaker,
    afresh,
)
from tf_generic_adam._state.slots import Slots, Storage, WeightSpec
from tf_generic_adam._state.subclass_variables import SubclassVariables
from tf_generic_adam._state.transfer import LazyArray, OldPositions
from tf_generic_adam._types import Variable
from tf_generic_adam._variables import to_array


class OptimizerState:
    """The counters and the options of an optimizer and, once it is built, its slots."""

    def __init__(
        self,
        name: str,
        options: Options,
        runtime: Runtime,
        new_variable: VariableMaker,
        tracked: list[Variable],
    ) -> None:
        """`tracked` is Keras' list of the optimizer's variables, which begins with the step."""
        self.name, self.options, self.runtime = name, options, runtime
        self.new_variable = new_variable
        self.iterations = tracked[0]
        self.subclass_variables = SubclassVariables(tracked, runtime)
        self.skipped_updates = new_variable("skipped_updates", (), "int")
        self.slot_variables: SlotVariables | None = None
        # The position of each trained variable, by its key.
        self.positions: dict[Hashable, int] = {}
        # The `log_products` of each earlier `build`, with their last values. If one changes, a
        # step that was compiled for that build is still in use.
        self._retired: list[tuple[Variable, np.ndarray]] = []

    @property
    def variables(self) -> list[Variable]:
        rate = [] if self.options.rate is None else [self.options.rate]
        slots = self.slot_variables.variables if self.slot_variables else []
        scalars = [self.iterations, *rate, self.skipped_updates, self.options.assigned]
        return scalars + slots + self.subclass_variables.variables

    @property
    def storage(self) -> Storage:
        return Storage.of(self.options.settings)

    @property
    def initial_root(self) -> float:
        """√v before the first update."""
        return float(self.options.settings.initial_accumulator_value**0.5)

    def layout_for(self, weights: Sequence[Variable]) -> Layout:
        return Layout([WeightSpec.of(weight) for weight in weights], self.storage)

    def build(self, weights: list[Variable], layout: Layout, read: ArrayReader) -> SlotVariables:
        """Makes the slots of `weights`. The first time `read` fills them, later the old slots."""
        settings, old, key = self.options.settings, self.slot_variables, self.runtime.key
        self.options.selection.resolve(weights, settings.learning_rate_multipliers or {}, key)
        inherited = {}
        if old:
            old_positions = [self.positions.get(key(weight)) for weight in weights]
            read = self._carried_over(old, weights, layout, old_positions)
            unchanged = transfer.unchanged_keys(old.layout, layout, old_positions)
            inherited = {new: old.by_key[before] for new, before in unchanged.items()}
            self._retired.append((old.log_products, to_array(old.log_products)))
        self.slot_variables = SlotVariables(
            weights, layout, settings, self.runtime, self.new_variable, read, inherited
        )
        self.positions = {key(weight): i for i, weight in enumerate(weights)}
        self.options.is_built = True
        return self.slot_variables

    def reset(self) -> None:
        self.options.reset()
        self.subclass_variables.stop_waiting()
        for counter in (self.iterations, self.skipped_updates):
            self.runtime.initialize(counter, 0)
        if self.slot_variables:
            self.slot_variables.assign_all(afresh)

    def reset_slots(self, positions: Collection[int]) -> None:
        """Starts the variables at `positions` afresh, in place, also within their packs."""
        slots = self.slot_variables
        assert slots is not None
        kept = [None if i in positions else i for i in range(len(slots.weights))]
        read = self._carried_over(slots, slots.weights, slots.layout, kept)
        unchanged = transfer.unchanged_keys(slots.layout, slots.layout, kept)
        for key in slots.by_key.keys() - unchanged.keys():
            slots.assign(key, read(key))

    def has_trained(self) -> bool:
        """Whether there has been an update, or a call towards one."""
        slots = self.slot_variables
        return slots is not None and bool(slots.has_started(self.runtime) or slots.read(WINDOW))

    def check_no_update_was_lost(self) -> None:
        if any(not np.array_equal(to_array(v), last) for v, last in self._retired):
            self._retired.clear()
            raise RuntimeError(
                "A training step that was compiled before the last `optimizer.build(...)` has run "
                "since, on the variables and the state of that time. After `build`, call "
                "`model.compile(...)` again, or make a new `tf.function`."
            )

    def _carried_over(
        self,
        old: SlotVariables,
        weights: Sequence[Variable],
        layout: Layout,
        old_positions: OldPositions,
    ) -> ArrayReader:
        """Reads `old` by the keys of `layout`. A new variable's average starts at its value."""

        def with_average(position: int, slots: Slots[LazyArray]) -> Slots[LazyArray]:
            return slots._replace(average=slots.average or (lambda: to_array(weights[position])))

        return transfer.repack(
            old.read, old.layout, layout, old_positions, with_average, self.initial_root
        )
