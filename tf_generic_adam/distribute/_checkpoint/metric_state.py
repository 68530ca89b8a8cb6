"""Saves and restores what the metrics have gathered so far in an epoch."""

import keras
import numpy as np
import tensorflow as tf

from tf_generic_adam.distribute._step.changes import copy_of
from tf_generic_adam.distribute._step.metrics import metrics_of


def describe(model: keras.Model) -> list[str]:
    """Each metric's class and its variables' shapes. Keras numbers the names afresh."""
    return [
        f"{type(metric).__name__} {[tuple(variable.shape) for variable in metric.variables]}"
        for metric in metrics_of(model)
    ]


def values_of(model: keras.Model) -> list[np.ndarray]:
    return [total.numpy() for total in _totals(model)]


def restore(model: keras.Model, values: list[np.ndarray]) -> None:
    """Assigns `values` to metrics that have just been reset."""
    for total, value in zip(_totals(model), values, strict=True):
        total.assign(value)


def _totals(model: keras.Model) -> list[tf.Variable]:
    # The first copy keeps the total, and any others stay 0.
    return [copy_of(variable) for metric in metrics_of(model) for variable in metric.variables]
