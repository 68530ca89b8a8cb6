"""The optimizer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import keras
from keras.optimizers.schedules import LearningRateSchedule

from tf_generic_adam import _checks, _gradients, _stock
from tf_generic_adam._backend import backend
from tf_generic_adam._backend.base import Runtime
from tf_generic_adam._keras_private import read_stock_adam
from tf_generic_adam._persistent import Persistent
from tf_generic_adam._types import Variable
from tf_generic_adam._update import Update


@keras.saving.register_keras_serializable("tf_generic_adam")
class GenericAdam(Persistent):
    """Kingma and Ba's Adam, with schedules for its betas and an update compiled by XLA.

    With t = 1, 2, … counting updates:

        m ← β_t·m + (1 − β_t)·g
        v ← θ_t·v + (1 − θ_t)·g²
        u = max(u, v) if amsgrad else v
        B1 = 1 − Π β_i,  B2 = 1 − Π θ_i
        x ← x·(1 − α_t·weight_decay) − α_t·(m / B1) / (√(u / B2) + epsilon)

    >>> x = keras.Variable([1.0, -1.0])
    >>> GenericAdam(learning_rate=0.25).apply([[3.0, -0.5]], [x])
    >>> x.numpy().round(6)
    array([ 0.75, -0.75], dtype=float32)

    Args:
        learning_rate: α, a number or a schedule.
        beta_1: β, a number in [0, 1) or a schedule.
        beta_2: θ, a number in [0, 1) or a schedule.
        epsilon: Added after the bias correction. May be 0: a zero denominator gives no step.
        amsgrad: Divide by the running maximum of v.
        bias_correction: If False, B1 = B2 = 1.
        initial_accumulator_value: v before the first update.
        jit_compile: Compile the update with XLA, whatever the model's own setting.
        lazy: A sparse gradient changes only its own rows of m, v and x.
        state_dtype: Storage of the moments: "bfloat16", "float32" or "float64". None is
            float32, or float64 for float64 weights.
        skip_nonfinite: Drop an update that holds NaN or infinity, and count it in
            `skipped_updates`.
        learning_rate_multipliers: `{regular expression: factor}`. The first expression found
            in a variable's path scales its α, in the decay too.
        **kwargs: The arguments of `keras.optimizers.Optimizer`. `weight_decay` may be a
            schedule.
    """

    def __init__(
        self,
        learning_rate: float | LearningRateSchedule = 1e-3,
        beta_1: float | LearningRateSchedule = 0.9,
        beta_2: float | LearningRateSchedule = 0.999,
        epsilon: float = 1e-8,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        initial_accumulator_value: float = 0.0,
        jit_compile: bool = True,
        lazy: bool = False,
        state_dtype: str | None = None,
        skip_nonfinite: bool = False,
        learning_rate_multipliers: Mapping[str, float] | None = None,
        **kwargs: Any,
    ) -> None:
        if type(self).update_step is not GenericAdam.update_step:
            raise TypeError(
                f"{type(self).__name__} overrides `update_step`, but `apply` updates variables "
                "in batches and would not call it. Override `apply` instead."
            )
        own = {
            "beta_1": beta_1,
            "beta_2": beta_2,
            "epsilon": epsilon,
            "amsgrad": amsgrad,
            "bias_correction": bias_correction,
            "initial_accumulator_value": initial_accumulator_value,
            "jit_compile": jit_compile,
            "lazy": lazy,
            "state_dtype": state_dtype,
            "skip_nonfinite": skip_nonfinite,
            "learning_rate_multipliers": learning_rate_multipliers,
        }
        super().__init__(learning_rate=learning_rate, own=own, **kwargs)

    @classmethod
    def from_adam(cls, stock_optimizer: keras.optimizers.Adam) -> Self:
        """Continues a built stock `Adam` or `AdamW`: its settings, step and moments.

        The state binds at `build` to any variables of the same order and shapes.

        >>> x, stock = keras.Variable([1.0]), keras.optimizers.Adam()
        >>> stock.apply([keras.ops.ones(1)], [x])
        >>> int(GenericAdam.from_adam(stock).iterations)
        1
        """
        name, adam = "stock_optimizer", stock_optimizer
        if not isinstance(adam, keras.optimizers.Adam):
            _checks.refuse(name, adam, "a Keras Adam or AdamW (of a wrapper, `inner_optimizer`)")
        if not adam.built:
            _checks.refuse(name, adam, "built. Train or load it first, or start a new GenericAdam")
        stock = read_stock_adam(adam)
        config = keras.optimizers.Adam.get_config(adam) | {"learning_rate": stock["rate"]}
        # To stock Keras, 0 means "off" for these.
        for off in ("clipnorm", "clipvalue", "global_clipnorm", "gradient_accumulation_steps"):
            config[off] = config[off] or None
        optimizer = cls(**(config | {"name": None}))
        optimizer._selection.remember(stock["variables"], stock["decays"])
        optimizer._restore(_stock.translate(stock, optimizer), "copy")
        return optimizer

    @backend.as_written
    def apply(
        self, grads: Sequence[Any], trainable_variables: Sequence[Variable] | None = None
    ) -> None:
        """Makes one update, or with `gradient_accumulation_steps` one call towards it."""
        if trainable_variables is None and len(grads):
            if self._state is None:
                raise ValueError(
                    "When passing `grads` without `variables`, the optimizer must already be "
                    "built. Call `optimizer.build(trainable_variables)` first."
                )
            trainable_variables = self._state.weights
        grads, variables = (
            list(grads),
            list(() if trainable_variables is None else trainable_variables),
        )
        if grads or variables:
            self._dispatch(Update.apply, grads, variables)

    @backend.as_written
    def update_step(self, gradient: Any, variable: Variable, learning_rate: Any) -> None:
        """Moves one variable and its moments by the rule, weight decay included.

        Scaling, accumulating, clipping, constraints, averages and counting belong to `apply`.
        """
        self._dispatch(lambda u, g: u.step_only(g, learning_rate), [gradient], [variable])

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """With `use_ema`, sets the variables to their moving averages."""
        if self.use_ema and self._state is not None:
            started = self._state.started(self._runtime)
            for variable, i in zip(var_list, self._positions(var_list), strict=True):
                if (average := self._state.averages[i]) is not None:
                    value = self._runtime.read(average), self._runtime.read(variable)
                    self._runtime.initialize(variable, backend.where(started, *value))

    def _divisors(self) -> Iterator[tuple[float, Variable]]:
        """Each variable's learning rate multiplier, and the √v or √u that divides its step."""
        named = self._named()
        for i, factor in enumerate(self._selection.factors):
            if (root := named.get(f"{i}.{'peak' if self.amsgrad else 'root'}")) is not None:
                yield factor, root

    def _dispatch(
        self,
        action: Callable[[Update, list[Any]], None],
        grads: list[Any],
        variables: list[Variable],
    ) -> None:
        _gradients.check_variables(variables, self._key)
        gradients = _gradients.convert(grads, variables, self._runtime)
        self.build(variables)
        state, positions = self._state, self._positions(variables)
        assert state is not None

        def update(runtime: Runtime, gradients: Sequence[Any]) -> None:
            by_position = dict(zip(positions, gradients, strict=True))
            ordered = [by_position.get(i) for i in range(len(state.weights))]
            action(Update(self, state, runtime), ordered)

        if self._runtime.is_tracing(self.iterations):
            self._traced = True
        self._runtime.on_each_copy(update, gradients, variables)
