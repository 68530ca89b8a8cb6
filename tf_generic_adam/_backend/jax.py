"""Keras' JAX backend."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import keras
import numpy as np
from jax import numpy as jnp

from tf_generic_adam._backend import jax_sharding
from tf_generic_adam._backend.arrays import call_one, count_by_constants
from tf_generic_adam._backend.numpy import arrays_like_numpy
from tf_generic_adam._backend.runtime import Context, Function, Runtime
from tf_generic_adam._compat.optimizer import HAS_LAYOUTS
from tf_generic_adam._types import Rows, Shape, Tensor, TensorLike, Variable


def _cond(condition: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    # Outside a trace, `lax.cond` would compile for each call.
    choose = jax.lax.cond if isinstance(condition, jax.core.Tracer) else call_one
    return choose(condition, if_true, if_false)


def _count_from(shape: Shape, start: Tensor, is_tile: bool) -> Tensor:
    if BackendRuntime().is_on_cpu(cast(Variable, None)):
        return _LIKE_NUMPY.count_from(shape, start, is_tile)
    return count_by_constants(_LIKE_NUMPY, shape, start)


_LIKE_NUMPY = arrays_like_numpy(
    jnp, lambda: str(jax.dtypes.canonicalize_dtype("float64")), jax.ops.segment_sum
)
ARRAYS = dataclasses.replace(
    _LIKE_NUMPY,
    count_from=_count_from,
    cond=_cond,
    barrier=jax.lax.optimization_barrier,
)
_jit = functools.cache(jax.jit)


class BackendRuntime(Runtime):
    def outside_trace(self) -> Context:
        return jax.ensure_compile_time_eval()

    def slot_layout(
        self, weight: Variable, pack: Shape | None, shard_state: bool
    ) -> dict[str, Any]:
        sharding = None if pack else jax_sharding.sharding_of(weight)
        if shard_state:
            sharding = jax_sharding.over_batch_axis(weight, pack)
        if shard_state and sharding and not HAS_LAYOUTS:
            raise ValueError("`shard_state` needs Keras 3.10 or later. Received: shard_state=True")
        if sharding and HAS_LAYOUTS:
            return {"layout": sharding}
        return super().slot_layout(weight, pack, shard_state)

    def keep_layouts(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            if self.is_traced(variable.value) and (sharding := jax_sharding.sharding_of(variable)):
                anywhere = jax.sharding.NamedSharding(sharding.mesh.abstract_mesh, sharding.spec)
                variable.assign(jax.lax.with_sharding_constraint(variable.value, anywhere))

    def initialize(self, variable: Variable, value: TensorLike) -> None:
        # `fit` donates every variable's buffer, so no two may share one.
        if isinstance(value, jax.Array):
            variable.assign(jnp.array(value, variable.dtype, copy=True))
        else:
            variable.assign(jax.device_put(np.array(value, variable.dtype)))

    def has_value(self, variable: Variable) -> bool:
        try:
            return variable.value is not None
        except TypeError:
            return False

    def peek(self, variable: Variable) -> np.ndarray | None:
        # Within an epoch, `fit` takes the values out of the variables, or donates them.
        try:
            return np.asarray(variable.value)
        except (TypeError, RuntimeError):
            return None

    def is_traced(self, value: object) -> bool:
        return isinstance(value, jax.core.Tracer)

    def is_on_cpu(self, variable: Variable) -> bool:
        return jax.default_backend() == "cpu"

    def compiles_by_default(self, variable: Variable) -> bool:
        return True

    def unsharded(self, tensor: Tensor) -> Tensor:
        return jax_sharding.resharded(tensor, None)

    def laid_out_like(self, gradient: Tensor | Rows, variable: Variable) -> Tensor | Rows:
        return jax_sharding.resharded(cast(Tensor, gradient), variable.value)

    def write(self, variable: Variable, value: Tensor) -> None:
        variable.assign(jax_sharding.resharded(value, variable.value))

    def compiled(self, kernel: Function, jit: bool) -> Function:
        return cast(Function, _jit(kernel)) if jit else kernel

    def when(
        self,
        condition: Tensor,
        action: Callable[[], None],
        variables: Sequence[Variable],
        is_nested: bool,
    ) -> None:
        if not self.is_traced(condition):
            return super().when(condition, action, variables, is_nested)

        # JAX needs a pure function, so the action's writes are collected and returned.
        def after(values: list[Tensor]) -> list[Tensor]:
            with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
                action()
            return [scope.get_current_value(variable) for variable in variables]

        # A conditional copies the state even when it does nothing, and a loop of no turns does
        # not. But XLA can only do away with the conditional around us if there is no loop in it.
        before = [variable.value for variable in variables]
        if is_nested and not self.is_on_cpu(variables[0]):
            values = [jnp.where(condition, *x) for x in zip(after(before), before, strict=True)]
        else:
            _, values = jax.lax.while_loop(
                lambda carry: carry[0], lambda carry: (False, after(carry[1])), (condition, before)
            )
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
