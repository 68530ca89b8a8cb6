"""The order of one update."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from tf_generic_adam import _kernels, _rule, schedules
from tf_generic_adam._backend import backend as xp
from tf_generic_adam._backend.base import Runtime
from tf_generic_adam._blocks import Block, Gradient
from tf_generic_adam._settings import LIVE, is_schedule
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
            self._when(~self.state.started(self.runtime), lambda: self._average(_wide(1.0)))
        batch = self._batch(gradients)
        if scale or calls:
            batch = batch._replace(gain=_wide(1 / ((scale or 1) * headroom(calls or 1))))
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
        self._finish(Batch(gradients, self.runtime.read(seen), _wide(headroom(calls) / calls)))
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
                self._average(xp.where(started, self._live()["ema_momentum"], 1.0))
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
        """Each variable's gradient norm, which is finite wherever the gradient is."""
        count = len(self.state.weights)
        owners = np.concatenate([np.ravel(block.owner) for block in batch.gradients])

        def norms(coefficients: Tensors) -> Tensor:
            parts = []
            for block, gradient in batch.gradients.items():
                # Rows vary in number, and XLA would compile for each.
                sparse = isinstance(gradient.value, Rows)
                values = Gradient(gradient.value.values if sparse else gradient.value)
                jit = self.options.jit_compile and not sparse
                result = block.run(
                    self.runtime, _kernels.squares, (), coefficients, values, jit=jit
                )
                parts.append(_wide(result["squares"]))
            return xp.sqrt(
                xp.segment_sum(xp.concat(parts, 0), self.runtime.constant(owners), count)
            )

        def rescued() -> Tensor:
            tiny = np.ones(count)
            for block in self.state.blocks:
                tiny[block.members] = 2.0 ** -round(0.75 * math.log2(_rule.largest(block.dtype)))
            small = norms({"gain": _wide(tiny)})
            limit = _rule.largest(xp.widest_float())
            large = xp.where(xp.isfinite(small), xp.clip(small / _wide(tiny), 0.0, limit), small)
            return xp.where(xp.isfinite(plain), plain, large)

        plain = norms({})
        result = ops.cond(xp.all(xp.isfinite(plain)), lambda: plain, rescued)
        return result if batch.gain is None else result * batch.gain

    def _clip(self, batch: Batch, norms: Tensor | None) -> Batch:
        """Folds clipping by norm into the gain. The kernel clips by value."""
        bound = self.options.clipnorm or self.options.global_clipnorm
        if not bound:
            return batch
        if self.options.global_clipnorm:
            counted = np.array([not is_overwritten(weight) for weight in self.state.weights])
            norms = xp.where(self.runtime.constant(counted), norms, 0.0)
            unit = xp.maximum(xp.max(norms), _wide(bound))
            norms = xp.sqrt(xp.sum((norms / unit) ** 2)) * unit
        gain = bound / xp.maximum(norms, _wide(bound))
        return batch._replace(gain=gain if batch.gain is None else gain * batch.gain)

    def _step(self, batch: Batch, learning_rate: Any) -> None:
        coefficients = self._coefficients(batch, learning_rate)
        for block, gradient in batch.gradients.items():
            kernel = _kernels.overwrite if block.overwritten else _kernels.step
            self._run(block, kernel, _STEPPED, coefficients, gradient)
            if isinstance(gradient.value, Rows) and not self.options.lazy:
                with self.runtime.on_device_of(block.first):
                    others = block.other_rows(gradient.value)
                self._run(block, kernel, _STEPPED, coefficients, others)

    def _coefficients(self, batch: Batch, learning_rate: Any) -> Tensors:
        """Computes, once for all blocks, everything that does not vary within a variable."""
        options, selection = self.options, self.options._selection
        step = self.runtime.read(options.iterations)
        now = self._settings(step, learning_rate)
        given = now | batch.coefficients() | {"factors": _wide(selection.factors)}
        if options.weight_decay is not None:
            given["decays"] = _wide(selection.decays)
        kernel = _corrected if options.bias_correction else _uncorrected
        logs = {"log_products": self.state.named["log_products"]}
        result = self.runtime.run(kernel, logs, given, jit=False) | batch.coefficients()
        result |= {name: now[name] for name in ("beta_1", "beta_2", "epsilon")}
        if options.clipvalue:
            result["clipvalue"] = _wide(options.clipvalue)
        if options.state_dtype == "bfloat16":
            result |= {"step": step, "origin": self.runtime.constant(self._origins())}
        return result

    def _settings(self, step: Tensor, learning_rate: Any = None) -> Tensors:
        """The rate and the live settings at `step`. Betas are given as their complements."""
        now = self._live()
        for name in ("beta_1", "beta_2"):
            if is_schedule(beta := getattr(self.options, name)):
                rest = _wide(schedules.complement_of(beta, step))
                message = f"The schedule for `{name}` has left [0, 1). Received 1 - {name}:"
                now[name] = self.runtime.checked(rest, (rest > 0.0) & (rest <= 1.0), message)
        if is_schedule(self.options.weight_decay):
            now["weight_decay"] = _wide(self.options.weight_decay(step))
        rate = self.options._rate_source if learning_rate is None else learning_rate
        if callable(rate):
            rate = rate(step) if is_schedule(rate) else rate()
        elif learning_rate is None:
            rate = self.runtime.read(rate)
        return now | {"learning_rate": _wide(rate)}

    def _live(self) -> Tensors:
        numbers = self.runtime.read(self.options._live_numbers)
        return dict(zip(LIVE, xp.unstack(numbers), strict=True))

    def _origins(self) -> np.ndarray:
        """For each variable, what turns a place in its block into a number of its own."""
        origins = np.arange(len(self.state.weights)) * 0x2545F491
        for block in self.state.blocks:
            origins[block.members] -= block.starts
        return origins.astype("int32")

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


def _per_variable(state: Tensors, given: Tensors, bias_correction: bool) -> Tensors:
    logs = _rule.log_beta(xp.stack([given["beta_1"], given["beta_2"]]))
    if "active" in given:
        logs = xp.where(given["active"][:, None], logs, 0.0)
    logs = state["log_products"] + logs
    biases = _rule.bias(logs) if bias_correction else xp.ones_like(logs)
    first, second = ops.unstack(biases, axis=1)
    rate = given["learning_rate"] * given["factors"]
    result = {"log_products": logs, "rate": rate / first, "correction": 1.0 / xp.sqrt(second)}
    if "decays" in given:
        result["shrink"] = rate * given["weight_decay"] * given["decays"]
    return result


_corrected = functools.partial(_per_variable, bias_correction=True)
_uncorrected = functools.partial(_per_variable, bias_correction=False)


def _wide(value: Any) -> Tensor:
    return ops.convert_to_tensor(value, xp.widest_float())
