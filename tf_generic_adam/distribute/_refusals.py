"""Errors for models, optimizers and callbacks that cannot work on several replicas."""

from typing import NoReturn

import keras
import tensorflow as tf

from tf_generic_adam._objects import layers_of
from tf_generic_adam._variables import is_overwritten


def refuse(what: str, remedy: str) -> NoReturn:
    raise ValueError(f"`distribute` cannot honour {what}. {remedy}")


def check_model(model: keras.Model) -> None:
    """Raises for a model that no loop can run under its strategy."""
    strategy = model.distribute_strategy
    if tf.distribute.has_strategy():
        refuse("a call inside `strategy.scope()`", "Call it after the `with` block.")
    if model.run_eagerly:
        refuse("`run_eagerly=True`", "Debug with `model.fit` in one process.")
    is_shared = strategy.num_replicas_in_sync > 1 or isinstance(
        strategy, tf.distribute.ParameterServerStrategy
    )
    for layer in layers_of(model) if is_shared else ():
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            refuse(
                f"`stateful=True` in '{layer.name}', whose state is for the whole batch",
                "Pass the state in and out with `initial_state` and `return_state`.",
            )
    for variable in model.weights:
        if hasattr(variable.value, "variables"):
            refuse("a `variable_partitioner`", "Keras 3 finds no gradient for a sharded variable.")
        check_scope(strategy, variable)


def check_scope(strategy: tf.distribute.Strategy, variable: keras.Variable) -> None:
    """Raises unless `variable` was made in the strategy's scope."""
    if not strategy.extended.variable_created_in_scope(variable.value):
        refuse(
            f"'{variable.path}', which was made outside the model's strategy",
            "Create the model and the optimizer inside the same `strategy.scope()`.",
        )


def check_training(
    model: keras.Model, optimizers: list[keras.Optimizer], callbacks: list[keras.callbacks.Callback]
) -> None:
    """Raises for what only `fit` cannot work with."""
    if not model.compiled or not optimizers:
        refuse("a model without an optimizer", "Call `model.compile(...)` in the strategy's scope.")
    for optimizer in optimizers:
        for variable in optimizer.variables[:1]:
            check_scope(model.distribute_strategy, variable)
    if any(map(is_overwritten, model.variables)):
        refuse("`overwrite_with_gradient` (float8)", "Use `model.fit`.")
    if any(isinstance(callback, keras.callbacks.BackupAndRestore) for callback in callbacks):
        refuse("`BackupAndRestore`", "Pass `checkpoint_dir` instead.")
