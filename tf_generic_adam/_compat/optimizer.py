"""The private names of Keras that the optimizer relies on."""

import functools
import inspect
import traceback
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, TypeAlias, cast

import h5py
import keras
import numpy as np
from keras.src.backend.common.stateless_scope import in_stateless_scope

from tf_generic_adam._compat.versions import at_least
from tf_generic_adam._types import Shape, Variable

__all__ = ["in_stateless_scope"]

# The entries of one object in a weights file.
Store: TypeAlias = MutableMapping[str, Any]

HAS_LAYOUTS = {
    "jax": at_least(keras.__version__, 3, 10),
    "torch": at_least(keras.__version__, 3, 16),
}.get(keras.backend.backend(), False)


def rate_source(optimizer: keras.Optimizer) -> Any:
    """The variable, schedule or function behind any Keras optimizer's learning rate."""
    return optimizer._learning_rate


def set_rate_source(optimizer: keras.Optimizer, source: Any) -> None:
    vars(optimizer)["_learning_rate"] = source


def show_variables(
    optimizer: keras.Optimizer, weights: list[Variable], averages: list[Variable | None] | None
) -> None:
    """Sets what `stateless_apply` and `SwapEMAWeights` read."""
    # Past Keras' tracking, which would keep the variables of every earlier `build` alive.
    vars(optimizer)["_trainable_variables"] = weights
    if averages is not None:
        vars(optimizer)["_model_variables_moving_average"] = averages
    if averages is not None and keras.backend.backend() == "tensorflow" and not optimizer.built:
        from tf_generic_adam._compat.swap import SwapsExactly

        vars(optimizer)["_distribution_strategy"] = SwapsExactly(optimizer._distribution_strategy)


def tracked_variables(optimizer: keras.Optimizer) -> list[Variable]:
    """Keras' own list, to which `add_variable` appends."""
    return cast(list[Variable], optimizer._variables)


def weights_of(optimizer: keras.Optimizer) -> list[Variable]:
    return list(optimizer._trainable_variables)


def decays(optimizer: keras.Optimizer, variable: Variable) -> bool:
    return bool(optimizer._use_weight_decay(variable))


def calling_loss_scaler(optimizer: keras.Optimizer) -> keras.optimizers.LossScaleOptimizer | None:
    """The `LossScaleOptimizer` around `optimizer`, if Keras is now updating or loading through it.

    Keras gives the inner optimizer no reference to its wrapper, so this looks up the call stack.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name.endswith(("_handle_finite_grads", "_load_state")):
            caller: Any = frame.f_locals.get("self", frame.f_locals.get("saveable"))
            is_scaler = isinstance(caller, keras.optimizers.LossScaleOptimizer)
            if is_scaler and caller.inner_optimizer is optimizer:
                return caller
    return None


def layout_of(variable: Any) -> Any:
    """The layout that `keras.distribution` or an argument has given a variable, or None."""
    return getattr(variable, "_layout", None)


def layout_arguments(variable: Variable) -> dict[str, Any]:
    """Arguments that shard a new variable as `keras.distribution` shards `variable`.

    Before Keras 3.10, a variable's name alone decides.
    """
    return {"layout": layout_of(variable)} if HAS_LAYOUTS else {}


def path_in_file(store: Store) -> str:
    """Where in a weights file `store` lies, such as "optimizer"."""
    if isinstance(store, Mapping):
        return ""
    return str(store._h5_entry_path if at_least(keras.__version__, 3, 10) else store.path)


def across_loss_scaler(store: Any, key: str) -> Store:
    """`store`, or the part of its file that has `key` if only one side has a `LossScaleOptimizer`.

    `mixed_float16` adds that wrapper, which moves the optimizer one level down in the file.
    """
    if not (path := path_in_file(store)):
        return store
    is_wrapped = path.endswith("/inner_optimizer")
    other = path.removesuffix("/inner_optimizer") if is_wrapped else f"{path}/inner_optimizer"
    if f"{path}/vars/{key}" in store.h5_file or f"{other}/vars/{key}" not in store.h5_file:
        return store
    if at_least(keras.__version__, 3, 10):
        return store.get(other)
    return type(store)(store.h5_file, other, mode="r")


def arrays_in_file(store: Store, shape: Shape) -> list[Callable[[], np.ndarray]]:
    """A reader for each array of `shape` in the whole weights file that `store` is part of."""
    found: list[Callable[[], np.ndarray]] = []

    def visit(name: str, item: object) -> None:
        if isinstance(item, h5py.Dataset) and item.shape == shape and not item.dtype.hasobject:
            found.append(functools.partial(np.asarray, item))

    if not isinstance(store, Mapping):
        store.h5_file.visititems(visit)
    return found
