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
from tf_generic_adam._state.optimizer_state import OptimizerState
from tf_generic_adam._state.slot_variables import ArrayReader, SlotVariables, afresh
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
    # Holds 1, and is listed in `optimizer.variables`. Code that resets an optimizer by zeroing
    # those thereby drops this state too.
    flag: Variable


class Restorer:
    """Loads saved states into one optimizer."""

    def __init__(self, state: OptimizerState) -> None:
        self.state = state
        self._pending: PendingState | None = None
        # The rates that earlier optimizers of the same run were constructed with.
        self._earlier_rates: list[rates.RateRecord] = []

    def load(self, store: Mapping[str, Any], kind: LoadKind) -> bool:
        """Restores the state in `store`, or warns why not. Returns whether it did."""
        try:
            saved = reading.read(store)
        except Unreadable as problem:
            self._skip(problem)
            return False
        return self.restore(saved, kind)

    def restore(self, saved: SavedState, kind: LoadKind) -> bool:
        """As `load`, for a state that has been read."""
        state, header, slots = self.state, saved.header, self.state.slot_variables

        decision = Decision(Action.RESUME) if kind is LoadKind.COPY else decide(header, state)
        if decision.action is Action.NEW_RUN:
            # Numbers that were assigned to an optimizer without state are meant for the new run.
            if slots or self._pending:
                self.reset()
            _warn(decision.warning)
            return False

        if slots is None:
            flag = state.new_variable("loaded_momentum_and_velocity", (), "float32")
            state.runtime.initialize(flag, 1)
            self._pending = PendingState(header, saved.arrays(), kind, self.scalars(), flag)
        elif header.weights is None:
            slots.assign_all(afresh)
        elif (positions := self._match(header, slots.weights, kind)) is None:
            return False
        else:
            read = convert(saved, slots.weights, slots.layout, positions, state.initial_root)
            slots.assign_all(read)
        self._assign_scalars(header.scalars)
        _warn(decision.warning)
        return True

    def build(self, weights: list[Variable]) -> SlotVariables:
        """Builds the optimizer's slots, and fills them from the pending state if there is one."""
        state, pending, layout = self.state, self.pending, self.state.layout_for(weights)
        read: ArrayReader = afresh
        if pending and pending.header.weights is not None:
            if (positions := self._match(pending.header, weights, pending.kind)) is None:
                self._unassign_scalars(pending)
            else:
                # Each array is freed as its slot is filled.
                saved = SavedState(pending.header, lambda key: pending.arrays.pop(key, None))
                read = convert(saved, weights, layout, positions, state.initial_root)
        slots = state.build(weights, layout, read)
        self._pending = None
        return slots

    def reset(self) -> None:
        """Resets the optimizer, and forgets what was loaded."""
        self._pending, self._earlier_rates = None, []
        self.state.reset()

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
            self._skip(problem)
            return None

    def _skip(self, problem: Exception) -> None:
        if self.state.slot_variables:
            # A wrapper with as many variables may have assigned them by position already.
            self.reset()
        _warn(f"Skipping the saved state for optimizer '{self.state.name}': {problem}.")

    def _assign_scalars(self, scalars: Scalars) -> None:
        state, options = self.state, self.state.options
        state.runtime.initialize(state.iterations, scalars.iterations)
        state.runtime.initialize(state.skipped_updates, scalars.skipped_updates)
        options.assign_numbers(scalars.assigned)
        options.is_resumed = True
        self._earlier_rates = scalars.first_rates or []
        if options.rate is not None and isinstance(scalars.learning_rate, float):
            state.runtime.initialize(options.rate, scalars.learning_rate)

    def _unassign_scalars(self, pending: PendingState) -> None:
        """Takes back the scalars of a state that does not fit, except those assigned since."""
        now, loaded, before = self.scalars(), pending.header.scalars, pending.scalars_before
        numbers = {name: x for name, x in now.assigned.items() if x != loaded.assigned.get(name)}
        others = {
            name: getattr(now, name)
            for name in ("iterations", "learning_rate")
            if not rates.same(getattr(now, name), getattr(loaded, name))
        }
        assigned = before.assigned | numbers
        self._assign_scalars(dataclasses.replace(before, assigned=assigned, **others))


def _warn(message: str | None) -> None:
    if message:
        warnings.warn(message, stacklevel=5)
