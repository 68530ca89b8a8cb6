"""One update, step by step. Start at `Update._update`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import keras
import numpy as np

from tf_generic_adam._backend import precise, xp
from tf_generic_adam._backend.runtime import Runtime
from tf_generic_adam._backend.tiling import Operands
from tf_generic_adam._options.options import Hyperparameters
from tf_generic_adam._state.layout import Block
from tf_generic_adam._state.optimizer_state import OptimizerState
from tf_generic_adam._state.slots import headroom
from tf_generic_adam._types import Gradient, Tensor, Variable, present
from tf_generic_adam._update import coefficients, kernels, norms
from tf_generic_adam._update.kernel_runner import KernelRunner
from tf_generic_adam._update.kernels import Kernel, KernelArgs
from tf_generic_adam._variables import dtype_of, is_overwritten


class BlockGradients(NamedTuple):
    """The gradients of one update, in the form of blocks."""

    by_block: dict[Block, Operands]
    # Which variables are to be updated, if not all.
    active: Tensor | None
    # What the gradients have yet to be multiplied by, for all or for each variable.
    scale: Tensor | None = None
    # Whether the gradients are the sums of an accumulation window, which kernels find in the slots.
    ends_window: bool = False

    def times(self, factor: Tensor) -> "BlockGradients":
        return self._replace(scale=factor if self.scale is None else self.scale * factor)

    def only_if(self, condition: Tensor | None) -> "BlockGradients":
        return self._replace(active=_both(self.active, condition))


class Update:
    """Applies one call's gradients, already summed over replicas, to one copy of the state.

    `is_loss_scaled` says that the call comes from a `LossScaleOptimizer`.
    """

    def __init__(self, state: OptimizerState, runtime: Runtime, is_loss_scaled: bool) -> None:
        self.state, self.runtime = state, runtime
        self.slot_variables = present(state.slot_variables)
        self.options, self.settings = state.options, state.options.settings
        self.runner = KernelRunner(self.slot_variables, self.settings, runtime, is_loss_scaled)
        self._is_loss_scaled = is_loss_scaled
        # That wrapper looks for overflow on the first replica only.
        may_overflow = is_loss_scaled and runtime.replicas() > 1
        self._skips_nonfinite = self.settings.skip_nonfinite or may_overflow

    def apply(self, given: Sequence[Gradient]) -> None:
        """Makes an update, or one call towards it."""
        gradients = self._in_blocks(given)
        if self.settings.loss_scale_factor:
            gradients = gradients.times(precise(1 / self.settings.loss_scale_factor))
        if self.settings.gradient_accumulation_steps:
            self._accumulate(gradients, self.settings.gradient_accumulation_steps)
        else:
            self._update(gradients)
        if self.settings.shard_state:
            self.runtime.keep_layouts(self.slot_variables.weights + self.slot_variables.variables)

    def _update(self, gradients: BlockGradients) -> None:
        step = self.runtime.read(self.state.iterations)
        now = coefficients.hyperparameters_at(step, self.options, self.runtime)
        rate = coefficients.rate_at(step, self.options, self.runtime)
        gradient_norms = self._norms(gradients)
        goes_ahead = self._goes_ahead(now, rate, gradient_norms)
        gradients = self._clipped(gradients, gradient_norms).only_if(goes_ahead)
        log_products = self._log_products(step)
        self._step(gradients, step, rate, now, log_products)
        self._constrain(gradients.active)
        if self.settings.use_ema:
            self._average(step, now, xp.all(log_products == 0.0), goes_ahead)
        self._count(goes_ahead)

    def step_only(self, given: Sequence[Gradient], learning_rate: Tensor) -> None:
        """The rule alone, for `update_step`."""
        step = self.runtime.read(self.state.iterations)
        now = coefficients.hyperparameters_at(step, self.options, self.runtime)
        gradients = self._in_blocks(given).only_if(self._goes_ahead(now, None, None))
        log_products = self.runtime.read(self.slot_variables.log_products)
        self._step(gradients, step, precise(learning_rate), now, log_products)

    def _in_blocks(self, given: Sequence[Gradient]) -> BlockGradients:
        blocks = self.slot_variables.slots
        found = {block: x for block in blocks if (x := self.runner.operands(block, given))}
        is_given = np.array([gradient is not None for gradient in given])
        return BlockGradients(found, None if is_given.all() else xp.cast(is_given, "bool"))

    def _accumulate(self, gradients: BlockGradients, calls: int) -> None:
        """Adds the gradients to the window's sums, and updates if this call is its last."""
        runtime, slots = self.runtime, self.slot_variables.slots
        window = present(self.slot_variables.window)
        has_gradient = present(self.slot_variables.has_gradient)
        position = runtime.read(window) + 1
        if self.settings.use_ema:
            self._when(position == 1, self._start_averages)
        gradients = gradients.times(precise(1 / headroom(calls)))
        args = KernelArgs(active=gradients.active, gradient_scale=gradients.scale)
        for block, operands in gradients.by_block.items():
            overwrites = block.first.is_overwritten
            kernel = kernels.accumulate_maximum if overwrites else kernels.accumulate
            self.runner.run(kernel, block, slots[block].for_window(), operands, args)
        had_sum = runtime.read(has_gradient)
        has_sum = xp.ones_like(had_sum) if gradients.active is None else had_sum | gradients.active
        is_last = position == calls
        runtime.write(window, position % calls)
        runtime.write(has_gradient, has_sum & ~is_last)
        scale = precise(headroom(calls) / calls)
        sums = BlockGradients(dict.fromkeys(slots, Operands()), has_sum, scale, ends_window=True)
        self._when(is_last, lambda: self._update(sums))

    def _norms(self, gradients: BlockGradients) -> Tensor | None:
        """The norm of each variable's gradient, if anything needs it."""
        if not (self._skips_nonfinite or self.settings.clipnorm or self.settings.global_clipnorm):
            return None
        by_block = gradients.by_block
        if gradients.ends_window:
            sums = {b: cast(Variable, s.gradient_sum) for b, s in self.slot_variables.slots.items()}
            by_block = {block: Operands(self.runtime.read(x)) for block, x in sums.items()}
        unscaled = norms.of_each(by_block, self.runner)
        return unscaled if gradients.scale is None else unscaled * gradients.scale

    def _goes_ahead(
        self, now: Hyperparameters, rate: Tensor | None, gradient_norms: Tensor | None
    ) -> Tensor | None:
        """Whether the update is made, or None if it surely is. It masks, and needs no branch."""
        goes_ahead = None
        for check in coefficients.range_checks(self.settings, now, rate):
            # Where this cannot raise, `finalize_variable_values` does.
            goes_ahead = _both(goes_ahead, self.runtime.require(*check))
        if self._skips_nonfinite and gradient_norms is not None:
            goes_ahead = _both(goes_ahead, xp.all(xp.isfinite(gradient_norms)))
        return goes_ahead

    def _clipped(self, gradients: BlockGradients, gradient_norms: Tensor | None) -> BlockGradients:
        """Folds clipping by norm into the scale. The kernel clips by value."""
        bound = self.settings.clipnorm or self.settings.global_clipnorm
        if not bound:
            return gradients
        size = present(gradient_norms)
        if self.settings.global_clipnorm:
            counted = [not weight.is_overwritten for weight in self.slot_variables.layout.weights]
            size = norms.joined(xp.where(xp.cast(counted, "bool"), size, 0.0))
        return gradients.times(bound / xp.maximum(size, precise(bound)))

    def _log_products(self, step: Tensor) -> Tensor:
        """The products so far. They start again if a user has zeroed the step and the moments."""
        were_zeroed = self.slot_variables.take_were_zeroed(self.runtime)
        log_products = self.runtime.read(self.slot_variables.log_products)
        return xp.where((step == 0) & were_zeroed, 0.0, log_products)

    def _step(
        self,
        gradients: BlockGradients,
        step: Tensor,
        rate: Tensor,
        now: Hyperparameters,
        log_products: Tensor,
    ) -> None:
        """Advances the products, and runs the rule on every block."""
        settings, logs = self.settings, coefficients.log_betas(now)
        if gradients.active is not None:
            logs = xp.where(xp.reshape(gradients.active, [-1, 1]), logs, 0.0)
        new_products = log_products + logs
        self.runtime.write(self.slot_variables.log_products, new_products)
        args = KernelArgs(
            coefficients=coefficients.coefficients(step, rate, now, new_products, self.options),
            active=gradients.active,
            gradient_scale=(gradients.times(precise(-1)) if settings.maximize else gradients).scale,
            clipvalue=precise(settings.clipvalue) if settings.clipvalue else None,
            step=step if settings.state_dtype else None,
        )
        if gradients.ends_window:
            args = args._replace(empties=_opaque_true(present(gradients.scale), new_products))
        if settings.initial_accumulator_value:
            # The slots start at v_0, unless a user has zeroed them.
            root = precise(settings.initial_accumulator_value**0.5)
            args = args._replace(least_root=xp.where(log_products[:, 1] == 0.0, root, 0.0))
        for block, operands in gradients.by_block.items():
            kernel = kernels.overwrite if block.first.is_overwritten else kernels.step
            slots = self.slot_variables.slots[block].for_step(gradients.ends_window)
            self.runner.run(kernel, block, slots, operands, args)
            if operands.rows is not None and not settings.lazy:
                others = self.runner.other_rows(block, operands.rows)
                self.runner.run(kernel, block, slots, others, args)

    def _constrain(self, active: Tensor | None) -> None:
        for i, weight in enumerate(self.slot_variables.weights):
            if weight.constraint is not None and not is_overwritten(weight):
                with self.runtime.on_device_of(weight):
                    old = self.runtime.read(weight)
                    new = keras.ops.convert_to_tensor(weight.constraint(old), dtype_of(weight))
                    if active is not None:
                        new = xp.where(active[i] if len(active.shape) else active, new, old)
                    self.runtime.write(weight, new)

    def _start_averages(self) -> None:
        """Before the first update, copies the weights: a callback may swap the averages in."""
        is_fresh = ~self.slot_variables.has_started(self.runtime)
        copy = KernelArgs(one_minus_ema_momentum=precise(1.0))
        self._seldom_on_averages(is_fresh, kernels.average, copy)

    def _average(
        self, step: Tensor, now: Hyperparameters, is_first: Tensor, goes_ahead: Tensor | None
    ) -> None:
        weight = xp.where(is_first, 1.0, now.one_minus_ema_momentum)
        # Before the first update the averages are copies, even if this one is dropped.
        active = None if goes_ahead is None else goes_ahead | is_first
        args = KernelArgs(active=active, step=step, one_minus_ema_momentum=weight)
        self._on_averages(kernels.average, args)
        if period := self.settings.ema_overwrite_frequency:
            is_due = present(_both((step + 1) % period == 0, goes_ahead))
            self._seldom_on_averages(is_due, kernels.adopt_average, KernelArgs())

    def _seldom_on_averages(self, condition: Tensor, kernel: Kernel, args: KernelArgs) -> None:
        """Branches on the condition, or masks with it where a GPU would wait for the host."""
        waits_anyway = self.settings.gradient_accumulation_steps and xp.is_fusing()
        if waits_anyway or self.runtime.is_on_cpu(self.slot_variables.weights[0]):
            self._when(condition, lambda: self._on_averages(kernel, args))
        else:
            self._on_averages(kernel, args._replace(active=condition))

    def _on_averages(self, kernel: Kernel, args: KernelArgs) -> None:
        for block, slots in self.slot_variables.slots.items():
            if slots.average is not None:
                self.runner.run(kernel, block, slots.for_average(), Operands(), args)

    def _count(self, goes_ahead: Tensor | None) -> None:
        iterations = self.state.iterations
        if goes_ahead is None:
            self.runtime.add(iterations, 1)
            return
        self.runtime.add(iterations, xp.cast(goes_ahead, dtype_of(iterations)))
        self.runtime.add(self.state.skipped_updates, xp.cast(~goes_ahead, dtype_of(iterations)))

    def _when(self, condition: Tensor, action: Callable[[], None]) -> None:
        variables = self.slot_variables.weights + self.state.variables
        self.runtime.when(condition, action, variables, is_nested=self._is_loss_scaled)


def _opaque_true(scale: Tensor, log_products: Tensor) -> Tensor:
    """True, in a form that XLA can only compute once it has the gradients' scale.

    Given plain zeros for a window's sums, XLA would write them before the step has read the sums,
    and keep a copy for it. A scale is never negative and the logs are never positive.
    """
    product = scale * xp.max(log_products)
    return (product <= 0.0) | ~xp.isfinite(product)


def _both(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """a and b, where None stands for true."""
    return b if a is None else a if b is None else a & b
