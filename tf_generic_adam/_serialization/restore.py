"""The order of one load: read, decide, convert, assign.

Every way of loading comes here with a *store*, a mapping from names to arrays. An optimizer that
is not built has no slots to assign, so it keeps the saved arrays, and `build` does the rest.
"""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tf_generic_adam._serialization import rates, reading
from tf_generic_adam._serialization.conversion import convert
from tf_generic_adam._serialization.decision import Action, Decision, decide
from tf_generic_adam._serialization.matching import LoadKind, Mismatch, match
from tf_generic_adam._serialization.saved import Header, SavedState, Scalars, Unreadable
from tf_generic_adam._serialization.saved_weights import SavedWeights
from tf_generic_adam._state.optimizer_state import OptimizerState
from tf_generic_adam._state.slot_variables import ArrayReader, SlotVariables, afresh
from tf_generic_adam._state.slots import Storage
from tf_generic_adam._state.subclass_variables import shapes_fit
from tf_generic_adam._state.transfer import OldPositions
from tf_generic_adam._types import Variable
from tf_generic_adam._variables import to_array


class PendingState(NamedTuple):
    """A state that was loaded before `build`, and waits in memory for its variables."""

    header: Header
    arrays: dict[str, np.ndarray]
    kind: LoadKind
    # What to go back to if the state turns out not to fit.
    scalars_before: Scalars
    subclass_values_before: list[np.ndarray]
    # Holds 1, and is listed in `optimizer.variables`. Code that resets an optimizer by zeroing
    # those thereby drops this state too.
    flag: Variable

    def consumed(self, storage: Storage) -> SavedState:
        """The state, freeing each array as it is read. A conversion may read one twice."""
        # An accumulation window is never converted, so it is left out of the comparison.
        if self.header.storage.saved_at(window=0) != storage.saved_at(window=0):
            return SavedState(self.header, self.arrays.get)
        return SavedState(self.header, lambda key: self.arrays.pop(key, None))


class Restorer:
    """Loads saved states into one optimizer."""

    def __init__(self, state: OptimizerState) -> None:
        self.state = state
        self._pending: PendingState | None = None
        # The rates that earlier optimizers of the same run were constructed with.
        self._earlier_rates: list[rates.RateRecord] = []

    def load(
        self, store: Mapping[str, Any], kind: LoadKind, in_file: SavedWeights | None = None
    ) -> bool:
        """Restores the state in `store`, or warns why not. Returns whether it did.

        `in_file` has the model's weights in the same file, if they may not have been loaded yet.
        """
        try:
            saved = reading.read(store)
        except Unreadable as problem:
            self.skip(str(problem))
            return False
        return self.restore(saved, kind, in_file)

    def restore(
        self, saved: SavedState | None, kind: LoadKind, in_file: SavedWeights | None = None
    ) -> bool:
        """As `load`, for a state that has been read."""
        state, slots = self.state, self.state.slot_variables

        # Decide. A copy always resumes.
        decision = Decision(Action.RESUME)
        if kind is not LoadKind.COPY:
            has_progress = bool(self.pending) or state.has_trained()
            decision = decide(saved.header if saved else None, state, has_progress)
        # Numbers that were assigned to an optimizer without state are meant for the new run.
        if decision.action is Action.NEW_RUN and (slots or self._pending):
            self.reset()
        if decision.action is not Action.RESUME or saved is None:
            self._warn(decision)
            return False
        header = saved.header.with_rate(decision.learning_rate)

        # Convert and assign the slots, one array at a time.
        if header.weights is None:
            pass  # The saved optimizer had none.
        elif slots is None:
            self._keep_until_build(header, saved.arrays(), kind)
        elif (positions := self._match(header, slots.weights, kind)) is None:
            return False
        else:
            in_file, root = in_file or SavedWeights(), state.initial_root
            slots.assign_all(convert(saved, in_file, positions, slots.weights, slots.layout, root))

        self._assign_scalars(header.scalars)
        self._assign_subclass_variables(saved)
        self._warn(decision)
        return True

    def build(self, weights: list[Variable]) -> SlotVariables:
        """Builds the optimizer's slots, and fills them from the pending state if there is one."""
        state, pending, layout = self.state, self.pending, self.state.layout_for(weights)
        read: ArrayReader = afresh
        if pending is None:
            state.subclass_variables.stop_waiting()
        elif (positions := self._match(pending.header, weights, pending.kind)) is None:
            self._take_back(pending)
        else:
            saved = pending.consumed(state.storage)
            read = convert(saved, SavedWeights(), positions, weights, layout, state.initial_root)
        slots = state.build(weights, layout, read)
        self._pending = None
        return slots

    def reset(self) -> None:
        """Resets the optimizer, and forgets what was loaded."""
        self._pending, self._earlier_rates = None, []
        self.state.reset()

    def skip(self, problem: str) -> None:
        """Leaves aside a saved state that cannot be used, and resets a built optimizer."""
        if self.state.slot_variables:
            # A wrapper with as many variables may have assigned them by position already.
            self.reset()
        message = f"Skipping the saved state for optimizer '{self.state.name}': {problem}."
        warnings.warn(message, stacklevel=5)

    @property
    def pending(self) -> PendingState | None:
        return self._pending if self._pending and to_array(self._pending.flag) else None

    @property
    def variables(self) -> list[Variable]:
        """What stands for the pending state in `optimizer.variables`."""
        return [self._pending.flag] if self._pending else []

    def scalars(self) -> Scalars:
        """The optimizer's counters and numbers, as a file records them."""
        state, earlier = self.state, self._earlier_rates
        own = rates.record(state.options.settings.learning_rate)
        return Scalars(
            iterations=int(to_array(state.iterations)),
            skipped_updates=int(to_array(state.skipped_updates)),
            learning_rate=rates.record(state.options.current().learning_rate),
            assigned=state.options.assigned_numbers(),
            first_rates=earlier if any(rates.same(own, x) for x in earlier) else [*earlier, own],
        )

    def _match(
        self, header: Header, weights: Sequence[Variable], kind: LoadKind
    ) -> OldPositions | None:
        """Each variable's position in the saved state. If that does not fit, warns or raises."""
        try:
            return match(header, weights, self.state.storage, kind)
        except Mismatch as problem:
            if kind is LoadKind.COPY:
                raise ValueError(
                    f"The state of '{self.state.name}' does not fit these variables: {problem}. "
                    "Build it on variables of the original order and shapes, or make a new "
                    "optimizer."
                ) from None
            self.skip(str(problem))
            return None

    def _keep_until_build(
        self, header: Header, arrays: dict[str, np.ndarray], kind: LoadKind
    ) -> None:
        state = self.state
        # Named so that code that zeroes the moments by their names finds it too.
        flag = state.new_variable("loaded_momentum_and_velocity", (), "float32")
        state.runtime.initialize(flag, 1)
        added = [to_array(variable) for variable in state.subclass_variables.variables]
        self._pending = PendingState(header, arrays, kind, self.scalars(), added, flag)

    def _assign_scalars(self, scalars: Scalars) -> None:
        state, options = self.state, self.state.options
        state.runtime.initialize(state.iterations, scalars.iterations)
        state.runtime.initialize(state.skipped_updates, scalars.skipped_updates)
        options.assign_numbers(scalars.assigned)
        options.is_resumed = True
        self._earlier_rates = scalars.first_rates or []
        if options.rate is not None and isinstance(scalars.learning_rate, float):
            state.runtime.initialize(options.rate, scalars.learning_rate)

    def _assign_subclass_variables(self, saved: SavedState) -> None:
        subclass, shapes = self.state.subclass_variables, saved.header.subclass_variables
        was_built, is_built = saved.header.weights is not None, bool(self.state.slot_variables)
        theirs, ours = [spec.shape for spec in shapes], subclass.variables
        # An optimizer that is not built lacks the variables that `build` adds.
        theirs = theirs if is_built else theirs[: len(ours)]
        ours = ours if was_built else ours[: len(theirs)]
        if shapes_fit(theirs, ours):
            subclass.assign(saved.subclass_values(), wait_for_build=was_built and not is_built)

    def _take_back(self, pending: PendingState) -> None:
        """Undoes the load of a state that does not fit. Numbers that were assigned since stay."""
        now, loaded, before = self.scalars(), pending.header.scalars, pending.scalars_before
        numbers = {name: x for name, x in now.assigned.items() if x != loaded.assigned.get(name)}
        others = {
            name: getattr(now, name)
            for name in ("iterations", "learning_rate")
            if not rates.same(getattr(now, name), getattr(loaded, name))
        }
        assigned = before.assigned | numbers
        self._assign_scalars(dataclasses.replace(before, assigned=assigned, **others))
        values = [array.copy for array in pending.subclass_values_before]
        self.state.subclass_variables.assign(values, wait_for_build=False)

    def _warn(self, decision: Decision) -> None:
        if decision.warning:
            warnings.warn(f"Optimizer '{self.state.name}' {decision.warning}", stacklevel=5)
