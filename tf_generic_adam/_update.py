"""The order of one update."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from tf_generic_adam import _coefficients, _kernels, _norms
from tf_generic_adam._backend import backend as xp
from tf_generic_adam._backend import wide
from tf_generic_adam._backend.base import Runtime
from tf_generic_adam._blocks import Block, Gradient
from tf_generic_adam._state import State, headroom
from tf_generic_adam._types import Kernel, Rows, Tensor, Tensors
from tf_generic_adam._variables import is_overwritten

_STEPPED = ("weights", "weights_master", "momentum", "root", "peak")
_AVERAGED = ("weights", "weights_master", "average", "average_master")
_ACCUMULATED = ("accumulator", "touched")


class Batch(NamedTuple):
    """The gradients of one update."""

    gradients: dict[Block, Gradient]
    # Which variables have a gradient, if not all.
    active: Tensor | None
    # A factor that the gradients have yet to be multiplied by, for all or for each variable.
    gain: Tensor | None = None

    def coefficients(self) -> Tensors:
        both = {"active": self.active, "gain": self.gain}
        return {name: value for name, value in both.items() if value is not None}


class Update:
    """Applies one call's gradients, already summed over replicas, to one copy of the state."""

    def __init__(self, optimizer: Any, state: State, runtime: Runtime) -> None:
        self.options, self.state, self.runtime = optimizer, state, runtime

    def apply(self, gradients: Sequence[Any]) -> None:
        scale, calls = self.options.loss_scale_factor, self.options.gradient_accumulation_steps
        if self.options.use_ema and (calls or self.options.skip_nonfinite):
            # A callback may swap the averages into the model before the first update.
            self._when(~self.state.started(self.runtime), lambda: self._average(wide(1.0)))
        batch = self._batch(gradients)
        if scale or calls:
            batch = batch._replace(gain=wide(1 / ((scale or 1) * headroom(calls or 1))))
        if not calls:
            self._finish(batch)
            return
        self._accumulate(batch)
        window = self.state.named["window"]
        position = self.runtime.read(window) + 1
        self.runtime.write(window, position % calls)
        self._when(position == calls, self._finish_window)

    def step_only(self, gradients: Sequence[Any], learning_rate: Any) -> None:
        self._step(self._batch(gradients), learning_rate)

    def _batch(self, gradients: Sequence[Any]) -> Batch:
        found = {}
        for block in self.state.blocks:
            with self.runtime.on_device_of(block.first):
                if gradient := block.gradient(self.runtime, gradients, self.options.lazy):
                    found[block] = gradient
        present = np.array([gradient is not None for gradient in gradients])
        return Batch(found, None if present.all() else self.runtime.constant(present))

    def _accumulate(self, batch: Batch) -> None:
        for block, gradient in batch.gradients.items():
            kernel = _kernels.accumulate_maximum if block.overwritten else _kernels.accumulate
            self._run(block, kernel, _ACCUMULATED, batch.coefficients(), gradient)
        seen = self.state.named["seen"]
        present = ops.ones(seen.shape, "bool") if batch.active is None else batch.active
        self.runtime.write(seen, self.runtime.read(seen) | present)

    def _finish_window(self) -> None:
        seen = self.state.named["seen"]
        gradients = {
            block: Gradient(*(block.read(self.runtime, name) for name in _ACCUMULATED))
            for block in self.state.blocks
        }
        calls = self.options.gradient_accumulation_steps
        self._finish(Batch(gradients, self.runtime.read(seen), wide(headroom(calls) / calls)))
        for block in self.state.blocks:
            self._run(block, _kernels.clear, _ACCUMULATED, {"active": self.runtime.read(seen)})
        self.runtime.write(seen, ops.zeros(seen.shape, "bool"))

    def _finish(self, batch: Batch) -> None:
        options = self.options
        measure = options.skip_nonfinite or options.clipnorm or options.global_clipnorm
        norms = self._norms(batch) if measure else None

        def update() -> None:
            started = self.state.started(self.runtime) if options.use_ema else None
            self._step(self._clip(batch, norms), None)
            self._constrain(batch.active)
            if options.use_ema:
                rest = _coefficients.live_numbers(options, self.runtime)["ema_momentum"]
                self._average(xp.where(started, rest, 1.0))
                if period := options.ema_overwrite_frequency:
                    due = (self.runtime.read(options.iterations) + 1) % period == 0
                    self._when(due, self._adopt_averages)
            self.runtime.add(options.iterations, 1)

        if options.skip_nonfinite:
            finite = xp.all(xp.isfinite(norms))
            skipped = options.skipped_updates
            self.runtime.add(skipped, ops.cast(~finite, skipped.dtype))
            self._when(finite, update)
        else:
            update()

    def _norms(self, batch: Batch) -> Tensor:
        count, jit = len(self.state.weights), self.options.jit_compile
        norms = _norms.of_each(batch.gradients, count, self.runtime, jit)
        return norms if batch.gain is None else norms * batch.gain

    def _clip(self, batch: Batch, norms: Tensor | None) -> Batch:
        """Folds clipping by norm into the gain. The kernel clips by value."""
        bound = self.options.clipnorm or self.options.global_clipnorm
        if not bound:
            return batch
        if self.options.global_clipnorm:
            counted = np.array([not is_overwritten(weight) for weight in self.state.weights])
            norms = _norms.joined(xp.where(self.runtime.constant(counted), norms, 0.0))
        gain = bound / xp.maximum(norms, wide(bound))
        return batch._replace(gain=gain if batch.gain is None else gain * batch.gain)

    def _step(self, batch: Batch, learning_rate: Any) -> None:
        coefficients = batch.coefficients() | _coefficients.advance(
            self.options, self.state, self.runtime, batch.active, learning_rate
        )
        for block, gradient in batch.gradients.items():
            kernel = _kernels.overwrite if block.overwritten else _kernels.step
            self._run(block, kernel, _STEPPED, coefficients, gradient)
            if isinstance(gradient.value, Rows) and not self.options.lazy:
                with self.runtime.on_device_of(block.first):
                    others = block.other_rows(gradient.value)
                self._run(block, kernel, _STEPPED, coefficients, others)

    def _constrain(self, active: Tensor | None) -> None:
        for i, weight in enumerate(self.state.weights):
            if weight.constraint is not None and not is_overwritten(weight):
                with self.runtime.on_device_of(weight):
                    old = self.runtime.read(weight)
                    new = ops.convert_to_tensor(weight.constraint(old), weight.dtype)
                    new = new if active is None else xp.where(active[i], new, old)
                    self.runtime.write(weight, new)

    def _average(self, complement: Tensor) -> None:
        for block in self.state.blocks:
            if not block.overwritten:
                self._run(block, _kernels.average, _AVERAGED, {"ema_momentum": complement})

    def _adopt_averages(self) -> None:
        for block in self.state.blocks:
            if not block.overwritten:
                self._run(block, _kernels.adopt_average, _AVERAGED, {})

    def _run(self, block: Block, kernel: Kernel, *args: Any) -> None:
        block.run(self.runtime, kernel, *args, jit=self.options.jit_compile)

    def _when(self, condition: Tensor, action: Callable[[], None]) -> None:
        self.runtime.when(condition, action, self.options.variables + self.state.weights)
