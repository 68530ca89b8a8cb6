"""What `fit` cannot honour."""

from typing import NoReturn

import keras
import tensorflow as tf

from tf_generic_adam._compat import distribute as _private
from tf_generic_adam._variables import is_overwritten
from tf_generic_adam.distribute._share import is_synchronized


def _refuse(what: str, remedy: str) -> NoReturn:
    raise ValueError(f"`distribute.fit` cannot honour {what}. {remedy}")


def check(model: keras.Model, callbacks: list[keras.callbacks.Callback], validates: bool) -> None:
    strategy = model.distribute_strategy
    on_servers = isinstance(strategy, tf.distribute.ParameterServerStrategy)
    if not getattr(model, "compiled", False) or model.optimizer is None:
        _refuse(
            "a model without an optimizer", "Call `model.compile(...)` in the strategy's scope."
        )
    if tf.distribute.has_strategy():
        _refuse("a call inside `strategy.scope()`", "Call it after the `with` block.")
    for step in ("train_step", "test_step") if validates else ("train_step",):
        if getattr(getattr(model, step), "__func__", None) is not getattr(keras.Model, step):
            _refuse(f"a custom `{step}`", "Override `compute_loss` instead, or use `model.fit`.")
    if model.run_eagerly:
        _refuse("`run_eagerly=True`", "Debug with `model.fit` in one process.")
    if _private.has_partitioner(strategy):
        _refuse("a `variable_partitioner`", "Keras 3 finds no gradient for a sharded variable.")
    if any(map(is_overwritten, model.variables)):
        _refuse("`overwrite_with_gradient` (float8)", "Use `model.fit`.")
    if any(isinstance(callback, keras.callbacks.BackupAndRestore) for callback in callbacks):
        _refuse("`BackupAndRestore`", "Pass `checkpoint_dir` instead.")
    if is_synchronized(model) and (on_servers or model.jit_compile):
        where = "on a parameter server" if on_servers else "with `jit_compile=True`"
        _refuse(f"`synchronized=True` {where}", "Use plain batch normalization.")
    for variable in (*model.weights, *model.optimizer.variables[:1]):
        if not strategy.extended.variable_created_in_scope(variable.value):
            _refuse(
                f"'{variable.path}', which was made outside the model's strategy",
                "Create the model and the optimizer inside the same `strategy.scope()`.",
            )
