"""Everything in an update that does not vary within a variable, computed once for all blocks."""

from typing import Any

import numpy as np
from keras import ops

from tf_generic_adam import _rule, schedules
from tf_generic_adam._backend import backend as xp
from tf_generic_adam._backend import wide
from tf_generic_adam._backend.base import Runtime
from tf_generic_adam._settings import LIVE, is_schedule
from tf_generic_adam._state import State
from tf_generic_adam._types import Tensor, Tensors


def live_numbers(options: Any, runtime: Runtime) -> Tensors:
    """The settings that can change at any time. Betas are given as their complements."""
    return dict(zip(LIVE, xp.unstack(runtime.read(options._live_numbers)), strict=True))


def advance(
    options: Any, state: State, runtime: Runtime, active: Tensor | None, learning_rate: Any
) -> Tensors:
    """Moves on the products of the `active` variables, and returns what the step kernel needs."""
    step = runtime.read(options.iterations)
    now = _settings_at(step, options, runtime)
    logs = _rule.log_beta(xp.stack([now["beta_1"], now["beta_2"]]))
    if active is not None:
        logs = xp.where(active[:, None], logs, 0.0)
    logs = runtime.read(state.named["log_products"]) + logs
    runtime.write(state.named["log_products"], logs)

    biases = _rule.bias(logs) if options.bias_correction else xp.ones_like(logs)
    first, second = ops.unstack(biases, axis=1)
    alpha = _rate_at(step, options, runtime) if learning_rate is None else learning_rate
    alpha = wide(alpha) * wide(options._selection.factors)
    result = {name: now[name] for name in ("beta_1", "beta_2", "epsilon")}
    result |= {"rate": alpha / first, "correction": 1.0 / xp.sqrt(second)}
    if options.weight_decay is not None:
        result["shrink"] = alpha * now["weight_decay"] * wide(options._selection.decays)
    if options.clipvalue:
        result["clipvalue"] = wide(options.clipvalue)
    if options.state_dtype == "bfloat16":
        result |= {"step": step, "origin": runtime.constant(_origins(state))}
    return result


def _settings_at(step: Tensor, options: Any, runtime: Runtime) -> Tensors:
    now = live_numbers(options, runtime)
    for name in ("beta_1", "beta_2"):
        if is_schedule(beta := getattr(options, name)):
            rest = schedules.complement_of(beta, step)
            message = f"The schedule for `{name}` has left [0, 1). Received 1 - {name}:"
            now[name] = runtime.checked(rest, (rest > 0.0) & (rest <= 1.0), message)
    if is_schedule(options.weight_decay):
        now["weight_decay"] = wide(options.weight_decay(step))
    return now


def _rate_at(step: Tensor, options: Any, runtime: Runtime) -> Tensor:
    rate = options._rate_source
    if is_schedule(rate):
        return rate(step)
    return rate() if callable(rate) else runtime.read(rate)


def _origins(state: State) -> np.ndarray:
    """For each variable, what turns a place in its block into a number of its own."""
    origins = np.arange(len(state.weights)) * 0x2545F491
    for block in state.blocks:
        origins[block.members] -= block.starts
    return origins.astype("int32")
