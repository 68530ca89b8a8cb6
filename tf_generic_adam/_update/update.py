"""The order of one update."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np

from tf_generic_adam._backend import precise, xp
from tf_generic_adam._backend.runtime import Operands, Runtime, map_record
from tf_generic_adam._options.options import Hyperparameters
from tf_generic_adam._state.layout import Block
from tf_generic_adam._state.optimizer_state import OptimizerState
from tf_generic_adam._state.slots import headroom
from tf_generic_adam._types import Gradient, Tensor
from tf_generic_adam._update import coefficients, kernels, norms
from tf_generic_adam._update.kernel_runner import KernelRunner
from tf_generic_adam._update.kernels import Kernel, KernelArgs
from tf_generic_adam._variables import dtype_of, is_overwritten

# So many values of √v are enough to tell whether a user has emptied the moments.
_SAMPLED_VALUES = 4096


class Batch(NamedTuple):
    """The gradients of one update."""

    gradients: dict[Block, Operands]
    # Which variables are to be updated, if not all.
    active: Tensor | None
    # What the gradients have yet to be multiplied by, for all or for each variable.
    scale: Tensor | None = None

    def times(self, factor: Tensor) -> "Batch":
        return self._replace(scale=factor if self.scale is None else self.scale * factor)


class Update:
    """Applies one call's gradients, already summed over replicas, to one copy of the state."""

    def __init__(self, memory: OptimizerState, runtime: Runtime, may_overflow: bool) -> None:
        self._may_overflow = may_overflow
        assert memory.slot_variables is not None
        self.memory, self.state, self.runtime = memory, memory.slot_variables, runtime
        self.options, self.settings = memory.options, memory.options.settings
        self.blocks = KernelRunner(self.state, self.settings, runtime)

    def apply(self, gradients: Sequence[Gradient]) -> None:
        batch = self._batch(gradients)
        if self.settings.loss_scale_factor:
            batch = batch.times(precise(1 / self.settings.loss_scale_factor))
        if self.settings.gradient_accumulation_steps:
            self._accumulate(batch, self.settings.gradient_accumulation_steps, then=self._update)
        else:
            self._update(batch)

    def _update(self, batch: Batch) -> None:
        step = self.runtime.read(self.memory.iterations)
        now = coefficients.numbers_at(step, self.options, self.runtime)
        rate = coefficients.rate_at(step, self.options, self.runtime)
        log_products = self._log_products(step)
        sizes = self._norms(batch)
        goes_ahead = self._goes_ahead(now, sizes)
        batch = self._clipped(batch, sizes)._replace(active=_both(batch.active, goes_ahead))
        self._step(batch, step, rate, now, log_products)
        self._constrain(batch.active)
        if self.settings.use_ema:
            self._average(step, now, xp.all(log_products == 0.0), goes_ahead)
        self._count(goes_ahead)

    def step_only(self, gradients: Sequence[Gradient], learning_rate: Tensor) -> None:
        step, products = map(self.runtime.read, (self.memory.iterations, self.state.log_products))
        now = coefficients.numbers_at(step, self.options, self.runtime)
        batch = self._batch(gradients)
        batch = batch._replace(active=_both(batch.active, self._goes_ahead(now, None)))
        self._step(batch, step, learning_rate, now, products)

    def _batch(self, gradients: Sequence[Gradient]) -> Batch:
        found = {b: x for b in self.state.slots if (x := self.blocks.operands(b, gradients))}
        present = np.array([gradient is not None for gradient in gradients])
        return Batch(found, None if present.all() else xp.cast(present, "bool"))

    def _accumulate(self, batch: Batch, calls: int, then: Callable[[Batch], None]) -> None:
        state, runtime = self.state, self.runtime
        if self.settings.use_ema:
            # A callback may swap the averages into the model before the first update.
            copy = KernelArgs(one_minus_ema_momentum=precise(1.0))
            self._when(
                ~state.has_started(runtime), lambda: self._on_averages(kernels.average, copy)
            )
        batch = batch.times(precise(1 / headroom(calls)))
        numbers = KernelArgs(active=batch.active, gradient_scale=batch.scale)
        for block, operands in batch.gradients.items():
            kernel = (
                kernels.accumulate_maximum if block.first.is_overwritten else kernels.accumulate
            )
            self.blocks.run(kernel, block, state.slots[block].for_window(), operands, numbers)
        had_gradient = runtime.read(state.has_gradient)
        active = xp.ones_like(had_gradient) if batch.active is None else had_gradient | batch.active
        position = runtime.read(state.window) + 1
        is_last = position == calls
        runtime.write(state.window, position % calls)
        runtime.write(state.has_gradient, active & ~is_last)

        def finish() -> None:
            windows = {block: slots.for_window() for block, slots in state.slots.items()}
            sums = {block: map_record(runtime.read, slots) for block, slots in windows.items()}
            gradients = {block: Operands(x.gradient_sum, x.touched) for block, x in sums.items()}
            then(Batch(gradients, active, precise(headroom(calls) / calls)))
            for block, slots in windows.items():
                self.blocks.run(kernels.clear, block, slots, Operands(), KernelArgs(active=active))

        self._when(is_last, finish)

    def _log_products(self, step: Tensor) -> Tensor:
        """The products so far. They start again if a user has zeroed the step and the moments."""
        log_products = self.runtime.read(self.state.log_products)
        if (witness := self.state.smallest_velocity) is None:
            return log_products
        with self.runtime.on_device_of(witness):
            sample = xp.reshape(self.runtime.read(witness), [-1])[:_SAMPLED_VALUES]
            is_empty = xp.all(sample == 0.0)
        return xp.where((step == 0) & is_empty, 0.0, log_products)

    @property
    def _skips_nonfinite(self) -> bool:
        return self.settings.skip_nonfinite or self._may_overflow

    def _norms(self, batch: Batch) -> Tensor | None:
        if not (self._skips_nonfinite or self.settings.clipnorm or self.settings.global_clipnorm):
            return None
        unscaled = norms.of_each(batch.gradients, self.blocks)
        return unscaled if batch.scale is None else unscaled * batch.scale

    def _goes_ahead(self, now: Hyperparameters, sizes: Tensor | None) -> Tensor | None:
        """Whether the update is made, if that is in doubt. A mask serves, and needs no branch."""
        conditions = [
            # Where XLA drops this error, `finalize_variable_values` raises it.
            check._replace(
                one_minus_beta=self.runtime.checked(
                    check.one_minus_beta, check.holds, check.message
                )
            ).holds
            for check in coefficients.beta_checks(self.settings, now)
        ]
        if self._skips_nonfinite and sizes is not None:
            conditions.append(xp.all(xp.isfinite(sizes)))
        return xp.all(xp.stack(conditions)) if conditions else None

    def _clipped(self, batch: Batch, sizes: Tensor | None) -> Batch:
        """Folds clipping by norm into the scale. The kernel clips by value."""
        bound = self.settings.clipnorm or self.settings.global_clipnorm
        if not bound:
            return batch
        if self.settings.global_clipnorm:
            counted = xp.cast(
                [not weight.is_overwritten for weight in self.state.layout.weights], "bool"
            )
            sizes = norms.joined(xp.where(counted, sizes, 0.0))
        return batch.times(bound / xp.maximum(sizes, precise(bound)))

    def _step(
        self, batch: Batch, step: Tensor, rate: Tensor, now: Hyperparameters, log_products: Tensor
    ) -> None:
        settings, state = self.settings, self.state
        logs = coefficients.log_betas(now)
        if batch.active is not None:
            logs = xp.where(xp.reshape(batch.active, [-1, 1]), logs, 0.0)
        self.runtime.write(state.log_products, new_products := log_products + logs)
        numbers = KernelArgs(
            coefficients=coefficients.coefficients(step, rate, now, new_products, self.options),
            active=batch.active,
            gradient_scale=(batch.times(precise(-1.0)) if settings.maximize else batch).scale,
            clipvalue=settings.clipvalue and precise(settings.clipvalue),
            step=step if settings.state_dtype else None,
        )
        if settings.initial_accumulator_value:
            # The slots start at v_0, unless a user has zeroed them.
            root = precise(settings.initial_accumulator_value**0.5)
            numbers = numbers._replace(least_root=xp.where(log_products[:, 1] == 0.0, root, 0.0))
        for block, operands in batch.gradients.items():
            kernel = kernels.overwrite if block.first.is_overwritten else kernels.step
            slots = state.slots[block].for_step()
            self.blocks.run(kernel, block, slots, operands, numbers)
            if operands.rows is not None and not settings.lazy:
                others = self.blocks.other_rows(block, operands.rows)
                self.blocks.run(kernel, block, slots, others, numbers)

    def _constrain(self, active: Tensor | None) -> None:
        for i, weight in enumerate(self.state.weights):
            if weight.constraint is not None and not is_overwritten(weight):
                with self.runtime.on_device_of(weight):
                    old = self.runtime.read(weight)
                    new = keras.ops.convert_to_tensor(weight.constraint(old), dtype_of(weight))
                    if active is not None:
                        new = xp.where(active[i] if len(active.shape) else active, new, old)
                    self.runtime.write(weight, new)

    def _average(
        self, step: Tensor, now: Hyperparameters, is_first: Tensor, goes_ahead: Tensor | None
    ) -> None:
        weight = xp.where(is_first, 1.0, now.one_minus_ema_momentum)
        # Before the first update the averages are copies, even if this one is dropped.
        active = None if goes_ahead is None else goes_ahead | is_first
        self._on_averages(kernels.average, KernelArgs(active=active, one_minus_ema_momentum=weight))
        if period := self.settings.ema_overwrite_frequency:
            is_due = _both((step + 1) % period == 0, goes_ahead)
            self._when(is_due, lambda: self._on_averages(kernels.adopt_average, KernelArgs()))

    def _on_averages(self, kernel: Kernel, numbers: KernelArgs) -> None:
        for block, slots in self.state.slots.items():
            if slots.average is not None:
                self.blocks.run(kernel, block, slots.for_average(), Operands(), numbers)

    def _count(self, goes_ahead: Tensor | None) -> None:
        iterations = self.memory.iterations
        if goes_ahead is None:
            self.runtime.add(iterations, 1)
            return
        self.runtime.add(iterations, xp.cast(goes_ahead, dtype_of(iterations)))
        self.runtime.add(self.memory.skipped_updates, xp.cast(~goes_ahead, dtype_of(iterations)))

    def _when(self, condition: Tensor, action: Callable[[], None]) -> None:
        self.runtime.when(condition, action, self.memory.variables + self.state.weights)


def _both(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """a and b, where None stands for true."""
    return b if a is None else a if b is None else a & b
