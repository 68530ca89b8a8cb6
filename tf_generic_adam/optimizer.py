"""The optimizer."""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, cast

import keras
import numpy as np
from keras.optimizers.schedules import LearningRateSchedule

from tf_generic_adam import _checks, _persistent
from tf_generic_adam._backend import BackendRuntime, xp
from tf_generic_adam._backend.runtime import Runtime
from tf_generic_adam._compat import checkpoint
from tf_generic_adam._compat import optimizer as compat
from tf_generic_adam._options import settings
from tf_generic_adam._options.options import Options, refuse_foreign_name
from tf_generic_adam._serialization import saving, stock, version_1, weight_lists
from tf_generic_adam._serialization.checkpoint import CheckpointContent
from tf_generic_adam._serialization.matching import LoadKind
from tf_generic_adam._serialization.restore import Restorer
from tf_generic_adam._serialization.saved import HEADER
from tf_generic_adam._serialization.saved_weights import SavedWeights
from tf_generic_adam._state.optimizer_state import OptimizerState
from tf_generic_adam._state.slot_variables import SlotVariables, VariableMaker
from tf_generic_adam._types import Gradient, Tensor, Variable
from tf_generic_adam._update import arguments, coefficients
from tf_generic_adam._update.update import Update
from tf_generic_adam._variables import is_overwritten, path_of, to_array, working_dtype


@keras.saving.register_keras_serializable("tf_generic_adam")
@checkpoint.checkpointed_through(lambda optimizer: optimizer._checkpoint_children)
class GenericAdam(keras.optimizers.Optimizer):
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
        nesterov: Look one update ahead with the momentum, as in Dozat's Nadam.
        maximize: Climb: the gradient is negated.
        jit_compile: Compile the update with XLA, whatever the model's own setting. "auto" does
            so wherever the device has XLA. On PyTorch it is `torch.compile`, which "auto" uses
            on a GPU that has Triton.
        lazy: A sparse gradient changes only its own rows of m, v and x.
        state_dtype: Storage of the moments: "int8", "bfloat16", "float32" or "float64". None is
            float32, or float64 for float64 weights.
        shard_state: Under `keras.distribution` on JAX, each device keeps only its part of the
            state.
        skip_nonfinite: Drop an update that holds NaN or infinity, and count it in
            `skipped_updates`.
        learning_rate_multipliers: `{regular expression: factor}`. The first expression found
            in a variable's path scales its α, in the decay too.
        weight_decay: A number or a schedule.
        clipnorm: Limit the norm of each variable's gradient.
        clipvalue: Limit each value of the gradient.
        global_clipnorm: Limit the norm of all gradients together.
        use_ema: Keep a moving average of the weights, which `fit` ends with.
        ema_momentum: How much of that average each update keeps.
        ema_overwrite_frequency: Set the weights to their average after so many updates.
        loss_scale_factor: Multiplies the loss, and divides the gradients again.
        gradient_accumulation_steps: Average the gradients of so many calls for one update.
        name: The start of the paths of the optimizer's variables.
    """

    # Each setting is also an attribute. These lines are for editors and type checkers: the
    # properties are made at the end of this file.
    beta_1: float | LearningRateSchedule
    beta_2: float | LearningRateSchedule
    epsilon: float
    amsgrad: bool
    bias_correction: bool
    initial_accumulator_value: float
    nesterov: bool
    maximize: bool
    jit_compile: bool | str
    lazy: bool
    state_dtype: str | None
    shard_state: bool
    skip_nonfinite: bool
    learning_rate_multipliers: Mapping[str, float] | None
    weight_decay: float | LearningRateSchedule | None
    clipnorm: float | None
    clipvalue: float | None
    global_clipnorm: float | None
    use_ema: bool
    ema_momentum: float
    ema_overwrite_frequency: int | None
    loss_scale_factor: float | None
    gradient_accumulation_steps: int | None

    def __init__(
        self,
        learning_rate: float | LearningRateSchedule | Callable[[], float] = 1e-3,
        beta_1: float | LearningRateSchedule = 0.9,
        beta_2: float | LearningRateSchedule = 0.999,
        epsilon: float = 1e-8,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        initial_accumulator_value: float = 0.0,
        nesterov: bool = False,
        maximize: bool = False,
        jit_compile: bool | str = "auto",
        lazy: bool = False,
        state_dtype: str | None = None,
        shard_state: bool = False,
        skip_nonfinite: bool = False,
        learning_rate_multipliers: Mapping[str, float] | None = None,
        weight_decay: float | LearningRateSchedule | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        given = dict(locals())
        if type(self).update_step is not GenericAdam.update_step:
            raise TypeError(
                f"{type(self).__name__} overrides `update_step`, but `apply` updates variables "
                "in batches and would not call it. Override `apply` instead."
            )
        for key in kwargs.keys() - {"decay"}:  # Keras itself warns of that one.
            refuse_foreign_name(key, kwargs[key], ValueError, or_misspelt=True)
        runtime = BackendRuntime()
        with runtime.outside_trace():
            checked = settings.Settings.of(given)
            # A callable keeps Keras from making a float32 variable for the rate. The name is
            # not numbered, since a state tree is matched by paths.
            super().__init__(learning_rate=float, name=name or "generic_adam", **kwargs)
            new_variable = VariableMaker(self.name, runtime)
            options = Options(checked, runtime, new_variable)
            tracked = compat.tracked_variables(self)
            self._state = OptimizerState(self.name, options, runtime, new_variable, tracked)
        self._restorer = Restorer(self._state)
        self._checkpoint_children = checkpoint.Children(CheckpointContent(self._restorer))
        self._has_checked_lazy = False
        if type(self).build is not GenericAdam.build:
            self.__dict__["build"] = self._build_subclass
        compat.set_rate_source(self, options.rate_source)

    @classmethod
    def from_adam(cls, stock_optimizer: keras.optimizers.Adam, **changes: Any) -> Self:
        """Continues a built stock `Adam` or `AdamW`: its settings, step and moments.

        `changes` replace settings, as in `state_dtype="int8"`. The state binds at `build` to any
        variables of the same order and shapes.

        >>> x, stock = keras.Variable([1.0]), keras.optimizers.Adam()
        >>> _ = stock.apply([keras.ops.ones(1)], [x])
        >>> int(GenericAdam.from_adam(stock).iterations.numpy())
        1
        """
        optimizer = cls(**stock.arguments_of(stock_optimizer) | changes)
        state, weights = optimizer._state, compat.weights_of(stock_optimizer)
        excluded = [not compat.decays(stock_optimizer, weight) for weight in weights]
        state.options.selection.exclude_by_position(weights, excluded)
        saved = stock.state_of(stock_optimizer, state.options.settings)
        optimizer._restorer.restore(saved, LoadKind.COPY)
        return optimizer

    # Updating

    @BackendRuntime.as_written
    def apply(
        self, grads: Sequence[Any], trainable_variables: Sequence[Variable] | None = None
    ) -> None:
        """Makes one update, or with `gradient_accumulation_steps` one call towards it."""
        if trainable_variables is None:
            trainable_variables = self._built_state("apply").weights if len(grads) else ()
        grads, variables = list(grads), list(trainable_variables)
        if grads or variables:
            self._dispatch(Update.apply, grads, variables)

    @BackendRuntime.as_written
    def update_step(self, gradient: Any, variable: Variable, learning_rate: Any) -> None:
        """Moves one variable and its moments by the rule, weight decay included.

        Scaling, accumulating, clipping, constraints, averages and counting belong to `apply`.
        """
        self._dispatch(lambda u, g: u.step_only(g, learning_rate), [gradient], [variable])

    def _dispatch(
        self,
        action: Callable[[Update, list[Gradient]], None],
        grads: list[Any],
        variables: list[Variable],
    ) -> None:
        state = self._state
        arguments.check_variables(variables, state.runtime.key)
        gradients = arguments.convert(grads, variables, state.runtime)
        if not self.built:
            self.build(variables)
        positions = [self._position(variable) for variable in variables]
        if state.options.settings.lazy and not self._has_checked_lazy:
            self._has_checked_lazy = True
            if message := arguments.why_not_lazy(gradients, variables):
                warnings.warn(message, stacklevel=3)
        is_tracing = state.runtime.is_tracing(state.iterations)
        state.options.is_traced |= is_tracing
        # A plain eager update has no use for this, and is spared the search.
        is_relevant = is_tracing or state.runtime.replicas() > 1
        is_loss_scaled = is_relevant and bool(compat.calling_loss_scaler(self))

        def update(runtime: Runtime, summed: Sequence[Gradient]) -> None:
            by_position = dict(zip(positions, summed, strict=True))
            in_order = [by_position.get(i) for i in state.positions.values()]
            action(Update(state, runtime, is_loss_scaled), in_order)

        state.runtime.on_each_copy(update, gradients, variables)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """With `use_ema`, sets the variables to their moving averages. `fit` calls it last.

        It also raises what a compiled step could not: that a schedule has left its range.
        """
        state, runtime = self._state, self._state.runtime
        # `fit` also calls this as it fails, and that error must not be hidden by another.
        if state.slot_variables is None or not runtime.has_value(state.iterations):
            return
        if not runtime.is_tracing(state.iterations):
            state.check_no_update_was_lost()
            coefficients.raise_if_stuck(state)
        if state.options.settings.use_ema:
            has_started, averages = (
                state.slot_variables.has_started(runtime),
                state.slot_variables.averages,
            )
            for variable in var_list:
                if (average := averages[self._position(variable)]) is not None:
                    choices = runtime.read(average), runtime.read(variable)
                    runtime.initialize(variable, xp.where(has_started, *choices))

    # State

    @BackendRuntime.as_written
    def build(self, variables: Sequence[Variable]) -> None:
        """Creates the state for `variables`, and binds any state that was loaded before.

        Called again with another list, as after unfreezing layers, it keeps the state of the
        variables that it knows and starts the others afresh. Compile the model again afterwards.

        >>> x, y, optimizer = keras.Variable(0.0), keras.Variable(0.0), GenericAdam(beta_1=0.5)
        >>> optimizer.apply([1.0], [x])
        >>> optimizer.build([y, x])
        >>> [float(optimizer.moments(each)[0]) for each in (x, y)]
        [0.5, 0.0]
        """
        variables, state = list(variables), self._state
        arguments.check_variables(variables, state.runtime.key)
        keys = [state.runtime.key(variable) for variable in variables]
        if state.slot_variables and keys == list(state.positions):
            return
        with state.runtime.outside_trace():
            if state.options.settings.shard_state:
                state.runtime.check_can_shard_state()
            for variable in variables:
                state.runtime.check_placement(variable)
            slot_variables = self._restorer.build(variables)
        use_ema = state.options.settings.use_ema
        compat.show_variables(
            self, slot_variables.weights, slot_variables.averages if use_ema else None
        )
        self.built = True
        if type(self).build is GenericAdam.build:
            state.subclass_variables.finish_build()

    def _build_subclass(self, *args: Any, **kwargs: Any) -> None:
        """Stands in for a subclass's `build`, to give the variables that it adds their state."""
        type(self).build(self, *args, **kwargs)
        self._state.subclass_variables.finish_build()

    def reset(self, variables: Sequence[Variable] | None = None) -> None:
        """Returns to the state, the step and the numbers of a newly constructed optimizer.

        With `variables`, only those start afresh, as after initializing a layer again. The step
        and the numbers then stay. Either way, a compiled training step stays valid.

        >>> optimizer = GenericAdam(0.5)
        >>> optimizer.learning_rate = 0.25
        >>> optimizer.reset()
        >>> float(optimizer.learning_rate.numpy())
        0.5
        """
        if variables is None:
            self._state.options.restore_schedules()
            self._restorer.reset()
            compat.set_rate_source(self, self._state.options.rate_source)
            return
        is_variable = self._state.runtime.is_variable
        is_list = isinstance(variables, Iterable) and not is_variable(variables)
        if not (is_list and all(map(is_variable, variables := list(variables)))):
            shown = path_of(cast(Variable, variables)) if is_variable(variables) else variables
            _checks.refuse("variables", shown, "a list such as `layer.trainable_variables`")
        self._built_state("reset")
        self._state.reset_slots({self._position(variable) for variable in variables})

    def moments(self, variable: Variable) -> tuple[Tensor, Tensor]:
        """m and v, as tensors of the variable's shape, however they are stored.

        >>> x, optimizer = keras.Variable(0.0), GenericAdam(beta_1=0.5, beta_2=0.75)
        >>> optimizer.apply([4.0], [x])
        >>> [float(moment) for moment in optimizer.moments(x)]
        [2.0, 4.0]
        """
        slot_variables, position = self._built_state("moments"), self._position(variable)
        if is_overwritten(variable):
            _checks.refuse("variable", variable, "one that is not overwritten with its gradient")
        momentum, root, _ = slot_variables.moments(position)
        dtype = working_dtype(variable, root)
        return xp.cast(momentum, dtype) * 1.0, xp.cast(root, dtype) * xp.cast(root, dtype)

    @property
    def iterations(self) -> Variable:
        """The number of updates so far. Dropped updates and accumulating calls do not count."""
        return self._state.iterations

    @property
    def skipped_updates(self) -> Variable:
        """The number of updates that were dropped."""
        return self._state.skipped_updates

    @property
    def variables(self) -> list[Variable]:
        """The counters, the assigned numbers, the slots, and the variables that a subclass adds.

        Small variables share their slots.
        """
        return self._state.variables + self._restorer.variables

    def get_weights(self) -> list[np.ndarray]:
        """The values of `variables`, as `set_weights` takes them."""
        self._built_state("get_weights")
        self._state.check_no_update_was_lost()
        return [to_array(variable) for variable in self.variables]

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Sets the state to another `GenericAdam`'s `get_weights()`, or raises."""
        weight_lists.load_list(self._restorer, weights)

    def save_own_variables(self, store: compat.Store) -> None:
        saving.snapshot(self._restorer).write(store)

    def load_own_variables(self, store: compat.Store) -> None:
        store = compat.across_loss_scaler(store, HEADER)
        # Keras loads a model's own optimizer after its layers. Any other may come before them, and
        # must find the weights in the file, to start new averages at them.
        if compat.path_in_file(store).split("/")[0] == "optimizer":
            kind, weights = LoadKind.WEIGHTS_FILE_AFTER_LAYERS, None
        else:
            kind = LoadKind.WEIGHTS_FILE
            weights = SavedWeights(functools.partial(compat.arrays_in_file, store))
        if self._restorer.load(store, kind, weights):
            # This does nothing for a later version.
            version_1.restore_loss_scale(self, store)

    def __reduce__(self) -> tuple[Any, ...]:
        state = saving.to_archive(saving.snapshot(self._restorer))
        return _persistent._rebuild, (type(self), self._arguments(), state)

    def _position(self, variable: Variable) -> int:
        if (key := self._state.runtime.key(variable)) not in self._state.positions:
            raise ValueError(
                f"Unknown variable: '{path_of(variable)}'. The optimizer was built on other "
                "variables. Call `optimizer.build(variables)` with all that are to be trained "
                "now: those that it knows keep their state."
            )
        return self._state.positions[key]

    def _built_state(self, method: str) -> SlotVariables:
        if self._state.slot_variables is None:
            raise ValueError(
                f"For this call of `{method}`, the optimizer must already be built. Call "
                "`optimizer.build(trainable_variables)` first."
            )
        return self._state.slot_variables

    # Settings

    @property
    def learning_rate(self) -> Any:
        """The rate of the next update: its variable, or the value of its schedule."""
        return super().learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self._state.options.set_rate(value)
        compat.set_rate_source(self, self._state.options.rate_source)

    def __setattr__(self, name: str, value: Any) -> None:
        is_constructed = "_state" in vars(self)
        if name in _PLAIN_SETTINGS:
            # Before that, Keras' constructor assigns its defaults.
            if is_constructed:
                self._state.options.set(name, value)
            return
        is_new = name not in vars(self) and not hasattr(type(self), name)
        if is_constructed and is_new and not name.startswith("_"):
            refuse_foreign_name(name, value, AttributeError, or_misspelt=type(self) is GenericAdam)
        super().__setattr__(name, value)

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """Exempts variables, and those that match one of `var_names`, from decay.

        Each of `var_names` is a regular expression. It is searched in the variables' names, or
        in their paths if no name matches. Calls add up, are saved, and must precede `build`.
        """
        if self.built:
            raise ValueError(
                "`exclude_from_weight_decay()` can only be configured before the optimizer is "
                "built. Call it before the first update, or on a new optimizer."
            )
        self._state.options.selection.exclude(var_list, var_names)

    def _arguments(self) -> dict[str, Any]:
        """The config, with schedules as objects."""
        options = self._state.options
        selection = options.selection.get_config()
        config = {"name": self.name} | options.current().as_arguments()
        return config | ({"selection": selection} if selection else {})

    def get_config(self) -> dict[str, Any]:
        return settings.serialized(self._arguments())

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        given = settings.deserialized(config, custom_objects)
        selection = given.pop("selection", None)
        optimizer = cls(**given)
        if selection:
            optimizer._state.options.selection.set_config(selection)
        return optimizer


def _reading(name: str) -> property:
    return property(lambda optimizer: optimizer._state.options.get(name))


# Each of these reads as an attribute, and is assigned through `__setattr__`.
_PLAIN_SETTINGS = set(settings.NAMES) - {"learning_rate"}
for _name in _PLAIN_SETTINGS:
    setattr(GenericAdam, _name, _reading(_name))
