"""All that one optimizer remembers: builds it, takes snapshots of it, and restores it."""

import dataclasses
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tf_generic_adam._backend.runtime import Runtime
from tf_generic_adam._options.options import Options
from tf_generic_adam._serialization import rates
from tf_generic_adam._serialization.matching import Mismatch, Source, match
from tf_generic_adam._serialization.saved import Header, Saved, Scalars, checksum
from tf_generic_adam._state import transfer
from tf_generic_adam._state.layout import Layout, Read
from tf_generic_adam._state.slot_variables import WINDOW, SlotVariables, VariableMaker, keys_of
from tf_generic_adam._state.slots import Storage, WeightSpec
from tf_generic_adam._state.transfer import Origins
from tf_generic_adam._types import Variable
from tf_generic_adam._variables import to_array


class _Unbound(NamedTuple):
    """A state that waits for `build`."""

    header: Header
    arrays: dict[str, np.ndarray]
    source: Source
    # The numbers to go back to if it turns out not to fit.
    before: Scalars
    # Stands for the arrays among the optimizer's variables, so that zeroing those drops them.
    marker: Variable


def _afresh(key: str) -> None:
    return None


class OptimizerState:
    def __init__(
        self,
        name: str,
        options: Options,
        runtime: Runtime,
        new_variable: VariableMaker,
        iterations: Variable,
    ) -> None:
        self.name, self.options, self.runtime = name, options, runtime
        self._new_variable = new_variable
        self.iterations = iterations
        self.skipped_updates = new_variable("skipped_updates", (), "int")
        self.slot_variables: SlotVariables | None = None
        # The position of each trained variable, by its key.
        self.positions: dict[Hashable, int] = {}
        self._unbound: _Unbound | None = None
        # What the optimizers before this one, in the same run, were constructed with.
        self._earlier_rates: list[rates.RateRecord] = []
        # The products of each earlier `build`, with their last values.
        self._retired: list[tuple[Variable, np.ndarray]] = []

    @property
    def variables(self) -> list[Variable]:
        rate = [] if self.options.rate is None else [self.options.rate]
        waiting = [self._unbound.marker] if self._unbound else []
        built = self.slot_variables.variables if self.slot_variables else waiting
        return [self.iterations, *rate, self.skipped_updates, self.options.assigned, *built]

    def build(self, weights: list[Variable]) -> SlotVariables:
        """Gives each variable the state that it had, or that was loaded for it."""
        settings, old, key = self.options.settings, self.slot_variables, self.runtime.key
        layout = Layout([WeightSpec.of(weight) for weight in weights], Storage.of(settings))
        unbound, origins = self._loaded(), None
        if unbound and unbound.header.weights is not None:
            origins = self._match(unbound.header, weights, unbound.source)
        self.options.selection.resolve(weights, settings.learning_rate_multipliers or {}, key)

        read: Read = _afresh
        inherited = {}
        if old:
            origins = [self.positions.get(key(weight)) for weight in weights]
            read = self._moved(old.read, old.layout, layout, origins, weights)
            unchanged = transfer.unchanged_keys(layout, old.layout, origins)
            inherited = {new: old.by_key[before] for new, before in unchanged.items()}
            self._retired.append((old.log_products, to_array(old.log_products)))
        elif unbound and origins is not None:
            arrays, saved = unbound.arrays, unbound.header.layout
            read = self._moved(lambda name: arrays.pop(name, None), saved, layout, origins, weights)
        elif unbound and unbound.header.weights is not None:
            self._take_back(unbound)
        velocity = settings.initial_accumulator_value
        self.slot_variables = SlotVariables(
            weights, layout, velocity, self.runtime, self._new_variable, read, inherited
        )
        self.positions = {key(weight): i for i, weight in enumerate(weights)}
        self._unbound, self.options.is_built = None, True
        return self.slot_variables

    def reset(self) -> None:
        self._unbound, self._earlier_rates = None, []
        self.options.reset()
        for counter in (self.iterations, self.skipped_updates):
            self.runtime.initialize(counter, 0)
        if self.slot_variables:
            self.slot_variables.assign_all(_afresh)

    def check_no_update_was_lost(self) -> None:
        if any(not np.array_equal(to_array(v), last) for v, last in self._retired):
            self._retired.clear()
            raise RuntimeError(
                "A training step that was compiled before the last `optimizer.build(...)` has run "
                "since, on the variables and the state of that time. After `build`, call "
                "`model.compile(...)` again, or make a new `tf.function`."
            )

    def snapshot(self, with_checksums: bool = True) -> Saved:
        """Reads each array only when it is asked for."""
        self.check_no_update_was_lost()
        if unbound := self._loaded():
            header = dataclasses.replace(unbound.header, scalars=self._scalars())
            return Saved(header, unbound.arrays.get)
        if self.slot_variables is None:
            return Saved(Header(self._scalars(), None, self._storage, []), _afresh)
        weights = self.slot_variables.layout.weights
        if with_checksums:
            pairs = zip(weights, self.slot_variables.weights, strict=True)
            weights = [dataclasses.replace(w, checksum=checksum(variable)) for w, variable in pairs]
        storage = self._storage.saved_at(int(self.slot_variables.read(WINDOW) or 0))
        keys = keys_of(Layout(weights, storage))
        return Saved(Header(self._scalars(), weights, storage, keys), self.slot_variables.read)

    def restore(self, saved: Saved, source: Source) -> bool:
        """Takes a saved state, or says why not. Returns whether it was taken."""
        take = self.begin_restore(saved.header, source)
        for key in saved.header.keys if take else ():
            assert take is not None
            take(key, saved.whole(key))
        return take is not None

    def begin_restore(
        self, header: Header, source: Source
    ) -> Callable[[str, np.ndarray], None] | None:
        """If the state is wanted, returns the function that takes each of the header's keys."""
        if source is not Source.COPY and not self._is_same_run(header):
            return None
        slot_variables, before = self.slot_variables, self._scalars()
        arrays: dict[str, np.ndarray] = {}
        if slot_variables is None:
            self._set_scalars(header.scalars, source)
            marker = self._new_variable("loaded_momentum_and_velocity", (), "float32")
            self.runtime.initialize(marker, 1)
            self._unbound = _Unbound(header, arrays, source, before, marker)
            return arrays.__setitem__
        if header.weights is None:
            slot_variables.assign_all(_afresh)
        elif (origins := self._match(header, slot_variables.weights, source)) is None:
            return None
        self._set_scalars(header.scalars, source)
        if header.weights is None or origins == list(range(len(header.weights))):
            slot_variables.write_shape_codes()
            for key in slot_variables.by_key.keys() - set(header.keys):
                slot_variables.assign(key, None)
            return slot_variables.assign

        def collect(key: str, array: np.ndarray) -> None:
            arrays[key] = array
            if len(arrays) == len(header.keys):
                assert origins is not None
                layouts = header.layout, slot_variables.layout
                slot_variables.assign_all(
                    self._moved(arrays.get, *layouts, origins, slot_variables.weights)
                )
                arrays.clear()

        return collect

    def skip(self, problem: object) -> None:
        """Leaves a saved state aside."""
        if self.slot_variables:
            # A wrapper with as many variables may have assigned it by position already.
            self.reset()
        self._warn_skipped(problem)

    def _warn_skipped(self, problem: object) -> None:
        message = f"Skipping the saved state for optimizer '{self.name}': {problem}."
        warnings.warn(message, stacklevel=5)

    @property
    def _storage(self) -> Storage:
        return Storage.of(self.options.settings)

    def _loaded(self) -> _Unbound | None:
        return self._unbound if self._unbound and to_array(self._unbound.marker) else None

    def _match(self, header: Header, weights: Sequence[Variable], source: Source) -> Origins | None:
        try:
            return match(header, weights, self._storage, source)
        except Mismatch as problem:
            if source is Source.COPY:
                raise ValueError(
                    f"The state of '{self.name}' does not fit these variables: {problem}. Build it "
                    "on variables of the original order and shapes, or make a new optimizer."
                ) from None
            self.skip(problem)
            return None

    def _moved(
        self, read: Read, old: Layout, new: Layout, origins: Origins, weights: Sequence[Variable]
    ) -> Read:
        root = self.options.settings.initial_accumulator_value**0.5
        return transfer.packed(transfer.rearranged(read, old, origins, weights), new, root)

    def _is_same_run(self, header: Header) -> bool:
        scalars, ours = header.scalars, rates.record(self.options.settings.learning_rate)
        if scalars.first_rates is None or scalars.learning_rate is None:
            return True
        if any(rates.same(ours, rate) for rate in [*scalars.first_rates, scalars.learning_rate]):
            return True
        # Numbers that were assigned to an optimizer that has no state yet stay.
        if self._unbound or self.slot_variables:
            self.reset()
        if header.weights is not None:
            old, new = rates.describe(scalars.first_rates[0]), rates.describe(ours)
            self._warn_skipped(
                f"that run had learning_rate={old} and this one has {new}, so it starts afresh "
                "from the loaded weights. To keep the moments and the step, construct the "
                "optimizer with the old rate, load, and then assign `optimizer.learning_rate`"
            )
        return False

    def _scalars(self) -> Scalars:
        own = rates.record(self.options.settings.learning_rate)
        earlier = self._earlier_rates
        return Scalars(
            iterations=int(to_array(self.iterations)),
            skipped_updates=int(to_array(self.skipped_updates)),
            learning_rate=rates.record(self.options.current().learning_rate),
            assigned=self.options.assigned_numbers(),
            first_rates=earlier if any(rates.same(own, x) for x in earlier) else [*earlier, own],
        )

    def _set_scalars(self, scalars: Scalars, source: Source) -> None:
        self.runtime.initialize(self.iterations, scalars.iterations)
        self.runtime.initialize(self.skipped_updates, scalars.skipped_updates)
        self.options.assign_numbers(scalars.assigned)
        self.options.is_resumed = True
        self._earlier_rates = scalars.first_rates or []
        ours, theirs = self.options.settings.learning_rate, scalars.learning_rate
        if self.options.rate is not None and isinstance(theirs, float):
            self.runtime.initialize(self.options.rate, theirs)
            is_blind = scalars.first_rates is None and source is not Source.COPY
            if is_blind and not rates.same(ours, theirs):
                warnings.warn(
                    f"Optimizer '{self.name}' resumes the saved run, which changes its learning "
                    f"rate from {ours:.7g} to {theirs:.7g}. To start a new run from these weights, "
                    "call `optimizer.reset()`.",
                    stacklevel=6,
                )

    def _take_back(self, unbound: _Unbound) -> None:
        """Undoes what loading set, unless the user has set it again since."""
        now, loaded, before = self._scalars(), unbound.header.scalars, unbound.before
        kept = {n: x for n, x in now.assigned.items() if x != loaded.assigned.get(n)}
        set_again = {
            name: getattr(now, name)
            for name in ("iterations", "learning_rate")
            if not rates.same(getattr(now, name), getattr(loaded, name))
        }
        scalars = dataclasses.replace(before, assigned=before.assigned | kept, **set_again)
        self._set_scalars(scalars, Source.COPY)
