"""Every private name of Keras that the optimizer relies on. `test_keras_private.py` pins them."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
from keras import ops

from tf_generic_adam._types import Shape, Tensor, Variable


class OptimizerBase(keras.optimizers.Optimizer):
    """Gives Keras' callbacks, wrappers and trainers the attributes that they read."""

    def __init__(self, **kwargs: Any) -> None:
        # TensorFlow would match attributes to a checkpoint by name, whoever wrote it.
        object.__setattr__(self, "_self_setattr_tracking", False)
        # A callable keeps Keras from making a float32 variable for the rate.
        super().__init__(learning_rate=float, **kwargs)
        self._checkpoint_children: dict[str, Any] = {}

    @property
    def _rate_source(self) -> Any:
        """The learning rate's variable, schedule or function."""
        return self._learning_rate

    @_rate_source.setter
    def _rate_source(self, source: Any) -> None:
        self._learning_rate = source

    @property
    def iterations(self) -> Variable:
        """The number of updates so far. Dropped updates and accumulating calls do not count."""
        return self._iterations

    def _key(self, variable: Variable) -> Hashable:
        return self._var_key(variable)

    def _bind(self, variables: list[Variable], averages: list[Variable] | None) -> None:
        self._trainable_variables = variables
        self._trainable_variables_indices = {self._key(v): i for i, v in enumerate(variables)}
        if averages is not None:
            self._model_variables_moving_average = averages
        self.built = True

    def _positions(self, variables: Sequence[Variable]) -> list[int]:
        self._check_variables_are_known(variables)
        return [self._get_variable_index(variable) for variable in variables]

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        if save_type == "checkpoint":
            return dict(self._checkpoint_children)
        return {str(i): variable for i, variable in enumerate(self._variables)}

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        if name == "_iterations":
            self._found_other_checkpoint()
        return self._checkpoint_children.get(name)

    def _found_other_checkpoint(self) -> None:
        """Called when a `tf.train.Checkpoint` holds a stock Keras optimizer in our place."""
        raise NotImplementedError


class Slice(keras.Variable):
    """One variable's part of packed state, which reads and assigns like a variable of its own."""

    def __init__(
        self,
        whole: Variable,
        start: int,
        shape: Shape,
        name: str,
        assign_whole: Callable[[Variable, Tensor], None],
    ) -> None:
        self._whole, self._assign_whole = whole, assign_whole
        self._span = slice(start, start + math.prod(shape))
        super().__init__(ops.zeros, shape, whole.dtype, trainable=False, name=name)

    def _initialize_with_initializer(self, initializer: Any) -> None:
        """The values live in the pack."""

    @property
    def _value(self) -> Tensor:
        return ops.reshape(ops.reshape(self._whole.value, [-1])[self._span], self._shape)

    def _direct_assign(self, value: Tensor) -> None:
        flat = ops.reshape(self._whole.value, [-1])
        flat = ops.slice_update(flat, [self._span.start], ops.reshape(value, [-1]))
        self._assign_whole(self._whole, ops.reshape(flat, self._whole.shape))


def layout_of(variable: Variable) -> dict[str, Any]:
    """Arguments that shard a new variable as `keras.distribution` shards `variable`."""
    layout = getattr(variable, "_layout", None)
    return {} if layout is None else {"layout": layout}


def follows_layers(store: Any) -> bool:
    """Whether `store` is a model's own optimizer, which Keras loads after the layers."""
    return str(getattr(store, "_h5_entry_path", "")).split("/")[0] == "optimizer"


def read_stock_adam(stock: Any) -> dict[str, Any]:
    """The state of a built `keras.optimizers.Adam`, with a list entry for each variable."""
    slots = {
        "momentum": "_momentums",
        "velocity": "_velocities",
        "peak_velocity": "_velocity_hats",
        "gradient_sum": "_accumulated_gradients",
        "average": "_model_variables_moving_average",
    }
    variables = list(stock._trainable_variables)
    return {
        "variables": variables,
        "calls": int(stock._iterations.numpy()),
        "rate": stock._learning_rate,
        "decays": [stock._use_weight_decay(variable) for variable in variables],
    } | {name: getattr(stock, attribute, None) for name, attribute in slots.items()}


def rate_source(optimizer: Any) -> Any:
    """The variable, schedule or function behind any Keras optimizer's learning rate."""
    return optimizer._learning_rate
