"""Translates the settings and the state of a stock Keras Adam."""

import functools
from typing import Any, Self

import keras
import numpy as np
from keras.optimizers.schedules import LearningRateSchedule

from tf_generic_adam import _checks
from tf_generic_adam._compat import optimizer as compat
from tf_generic_adam._options.settings import Settings
from tf_generic_adam._options.values import is_schedule
from tf_generic_adam._serialization import rates
from tf_generic_adam._serialization.saved import Header, SavedState, Scalars
from tf_generic_adam._state.layout import Layout
from tf_generic_adam._state.slot_variables import LOG_ZERO, keys_of
from tf_generic_adam._state.slots import Slots, Storage, WeightSpec, headroom
from tf_generic_adam._state.transfer import LazyArray, UnpackedState, pack
from tf_generic_adam._types import Tensor, Variable
from tf_generic_adam._variables import to_array


@keras.saving.register_keras_serializable("tf_generic_adam")
class CountingCalls(LearningRateSchedule):
    """A schedule as stock Keras applies it under accumulation: at each window's last call."""

    def __init__(self, schedule: LearningRateSchedule, calls: int) -> None:
        self.schedule, self.calls = schedule, calls

    def __call__(self, step: Tensor) -> Tensor:
        return self.schedule((step + 1) * self.calls - 1)

    def get_config(self) -> dict[str, Any]:
        return {
            "schedule": keras.optimizers.schedules.serialize(self.schedule),
            "calls": self.calls,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(keras.optimizers.schedules.deserialize(config["schedule"]), config["calls"])


def arguments_of(stock: keras.optimizers.Adam) -> dict[str, Any]:
    """The arguments of a `GenericAdam` with the settings of `stock`."""
    name = "stock_optimizer"
    if not isinstance(stock, keras.optimizers.Adam):
        _checks.refuse(name, stock, "a Keras Adam or AdamW (of a wrapper, `inner_optimizer`)")
    if not stock.built:
        remedy = "built. Train it, or call its `build(variables)` before you load its weights"
        _checks.refuse(name, stock, remedy)
    arguments = keras.optimizers.Adam.get_config(stock) | {"name": None}
    if callable(rate := compat.rate_source(stock)):
        arguments["learning_rate"] = rate
    # To stock Keras, 0 means "off" for these.
    for off in ("clipnorm", "clipvalue", "global_clipnorm", "gradient_accumulation_steps"):
        arguments[off] = arguments[off] or None
    if is_schedule(rate) and (calls := arguments["gradient_accumulation_steps"]):
        arguments["learning_rate"] = CountingCalls(rate, calls)
    return {key: float(x) if hasattr(x, "assign") else x for key, x in arguments.items()}


def state_of(stock: keras.optimizers.Adam, settings: Settings) -> SavedState:
    """The state of `stock`, for a `GenericAdam` with `settings`, which may differ from its own."""
    weights = [WeightSpec.of(variable) for variable in compat.weights_of(stock)]
    calls = stock.gradient_accumulation_steps or 1
    updates, window = divmod(int(to_array(stock.variables[0])), calls)

    def slot(ending: str) -> dict[int, Variable]:
        """Stock's variables of one kind, by position. Some releases skip overwritten weights."""
        own = [variable for variable in stock.variables if variable.name.endswith(ending)]
        trained = [
            i for i, w in enumerate(weights) if len(own) == len(weights) or not w.is_overwritten
        ]
        return dict(zip(trained, own, strict=False))

    momentum, velocity, maximum = slot("_momentum"), slot("_velocity"), slot("_velocity_hat")
    average, gradient_sum = slot("_average"), slot("_gradient_accumulator")

    def slots(i: int) -> Slots[LazyArray]:
        def values(kind: dict[int, Variable]) -> np.ndarray:
            return to_array(kind[i]).astype("float64")

        return Slots(
            momentum=functools.partial(values, momentum),
            velocity_root=lambda: np.sqrt(values(velocity)),
            max_velocity_root=lambda: np.sqrt(values(maximum)),
            average=functools.partial(values, average),
            gradient_sum=lambda: (
                values(gradient_sum) / (1 if weights[i].is_overwritten else headroom(calls))
            ),
        )

    with np.errstate(divide="ignore"):
        logs = np.maximum(np.log([float(stock.beta_1), float(stock.beta_2)]), LOG_ZERO)
    log_products = np.tile(updates * logs, (len(weights), 1))
    state = UnpackedState(slots, log_products, np.array(window), np.ones(len(weights), bool))
    storage = Storage(None, bool(stock.amsgrad), bool(stock.use_ema), False, calls)
    layout = Layout(weights, storage.saved_at(window))
    rate = rates.record(settings.learning_rate)
    header = Header(Scalars(updates, 0, rate, {}, [rate]), weights, layout.storage, keys_of(layout))
    return SavedState(header, pack(state, layout))
