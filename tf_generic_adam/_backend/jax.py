"""Keras' JAX backend."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import keras
from jax import numpy as jnp

from tf_generic_adam._backend import base
from tf_generic_adam._types import Kernel, Tensor, Variable

abs, sqrt, log1p, expm1, isfinite = jnp.abs, jnp.sqrt, jnp.log1p, jnp.expm1, jnp.isfinite
clip, maximum, where, right_shift = jnp.clip, jnp.maximum, jnp.where, jnp.right_shift
all, max, sum, segment_sum = jnp.all, jnp.max, jnp.sum, jax.ops.segment_sum
concat, reshape, stack, unstack = jnp.concatenate, jnp.reshape, jnp.stack, jnp.unstack
ones_like, zeros_like, as_written = jnp.ones_like, jnp.zeros_like, base.as_written


def widest_float() -> str:
    return str(jax.dtypes.canonicalize_dtype("float64"))


def bitcast(x: Tensor, dtype: str) -> Tensor:
    return x.view(dtype)


def take(x: Tensor, indices: Tensor) -> Tensor:
    return x[indices]


def put(x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    return x.at[indices].set(rows)


class Runtime(base.Runtime):
    def outside_trace(self) -> contextlib.AbstractContextManager[Any]:
        return jax.ensure_compile_time_eval()

    def initialize(self, variable: Variable, value: Tensor) -> None:
        # `fit` donates every variable's buffer, so no two may share one.
        variable.assign(jnp.array(value, variable.dtype, copy=True))

    def is_traced(self, value: Tensor) -> bool:
        return isinstance(value, jax.core.Tracer)

    def compile(self, kernel: Kernel, jit: bool) -> Kernel:
        return jax.jit(kernel) if jit else kernel

    def when(
        self, condition: Tensor, action: Callable[[], None], variables: list[Variable]
    ) -> None:
        if not self.is_traced(condition):
            return super().when(condition, action, variables)
        # A branch must be pure, so its writes are collected and returned.
        before = [variable.value for variable in variables]

        def after() -> list[Tensor]:
            with keras.StatelessScope(list(zip(variables, before, strict=True))) as scope:
                action()
            return [scope.get_current_value(variable) for variable in variables]

        values = jax.lax.cond(condition, after, lambda: before)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
