"""Scales each replica's loss, so that their mean by examples is the whole batch's loss.

An ordinary loss, a mean over the examples, needs nothing. One that sums, or that averages over a
mask or over sample weights, needs a factor. One that couples the examples, such as Dice or a
contrastive loss, needs the outputs of all replicas.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_generic_adam.distribute._step.context import (
    NO_STRATEGY,
    StepContext,
    step_context,
    with_gradient_of,
)
from tf_generic_adam.distribute._step.graphs import declared_mean
from tf_generic_adam.distribute._step.masks import joined, mask_of
from tf_generic_adam.distribute._step.probe import Probe, Whole, can_probe
from tf_generic_adam.distribute._step.replica_batch import Nest, is_batch


class LossProxy:
    """Is called in place of a `keras.Loss` while a step is traced, and returns the scaled loss."""

    def __init__(self, loss: keras.Loss, is_compiled: bool) -> None:
        self._loss, self._call, self._is_compiled = loss, loss.__call__, is_compiled
        self._has_own_call = type(loss).__call__ is not keras.Loss.__call__
        self._probe = Probe(lambda tensors: [self._unreduced(tensors)])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loss, name)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        context, arguments = step_context(), (y_true, y_pred, sample_weight)
        if context is None or not any(map(is_batch, tf.nest.flatten((y_true, y_pred)))):
            return self._plain(arguments)
        value = self._scaled(context, arguments)
        return declared_mean(value) if value.shape.rank == 0 else value

    def _scaled(self, context: StepContext, arguments: Nest) -> tf.Tensor:
        y_true, y_pred, sample_weight = arguments
        values, reduction = self._unreduced((y_true, y_pred)), self._loss.reduction
        if reduction in ("none", None) and values.shape.rank != 0 and not self._is_compiled:
            # The custom step reduces these itself.
            return self._plain(arguments)
        if self._couples_examples(arguments, values):
            context.collectives.note_joined(f"loss '{self._loss.name}'")
            # The gradients through the replicas' own rows must add up. But each replica has the
            # whole gradient of a weight that the loss uses itself, such as a temperature.
            return self._plain(joined(context, arguments, _factor_to_sum(context)))
        value = self._plain(arguments)
        if values.shape.rank == 0:
            return value
        if reduction == "sum":
            return _scaled_to_sum(value)
        if reduction in ("none", None):
            # Keras' step takes the gradient of their sum.
            return with_gradient_of(_scaled_to_sum(value), value)
        parts = [mask for mask in map(mask_of, (y_pred, values)) if mask is not None]
        if reduction == "mean_with_sample_weight" and sample_weight is not None:
            parts.append(tf.convert_to_tensor(sample_weight))
        if not parts:
            return value
        own = tf.stack([_divisor(parts), tf.cast(context.examples, tf.float64)])
        part, fraction = tf.unstack(tf.math.divide_no_nan(own, context.total(own)))
        return value * tf.cast(tf.math.divide_no_nan(part, fraction), value.dtype)

    def _couples_examples(self, arguments: Nest, values: tf.Tensor) -> bool:
        """Whether the loss of the whole batch cannot be had from the losses of its parts."""
        y_true, y_pred, sample_weight = arguments
        if not can_probe(arguments):
            return bool(values.shape.rank == 0)
        if values.shape.rank != 0:
            return self._probe((y_true, y_pred)) != [Whole.CONCATENATED]
        # Keras multiplies a single number by the weights and the mask of the whole batch.
        is_weighted = sample_weight is not None or mask_of(y_pred) is not None
        return is_weighted or self._probe((y_true, y_pred)) != [Whole.AVERAGED]

    def _plain(self, arguments: Nest) -> tf.Tensor:
        """The loss as in one process. Without a step's context, no loss inside it is scaled."""
        with NO_STRATEGY:
            return self._call(*arguments)

    def _unreduced(self, tensors: Nest) -> tf.Tensor:
        """The loss before its reduction.

        A step uses only its shape and its mask, so TensorFlow prunes the arithmetic.
        """
        if self._has_own_call:
            return tf.convert_to_tensor(self._plain(tensors))
        convert = functools.partial(keras.ops.convert_to_tensor, dtype=self._loss.dtype)
        with NO_STRATEGY:
            return convert(self._loss.call(*keras.tree.map_structure(convert, tensors)))


def regularizer_proxy(regularizer: keras.Regularizer) -> Callable[[tf.Tensor], tf.Tensor]:
    """An activity regularizer that is scaled like a loss that sums."""
    return lambda x: _scaled_to_sum(regularizer(x))


@functools.cache
def sums_activity() -> bool:
    """Whether Keras sums an activity penalty over the batch. Newer releases average it."""
    with tf.init_scope():
        layer = keras.layers.Identity(activity_regularizer="l1", dtype="float32")
        layer(tf.fill((2, 1), 100.0))
        return round(float(layer.losses[0])) == 2


def _scaled_to_sum(value: tf.Tensor) -> tf.Tensor:
    """Scales `value` so that the replicas' mean by examples is the sum of their values."""
    return value * tf.cast(_factor_to_sum(tf.distribute.get_replica_context()), value.dtype)


def _factor_to_sum(context: StepContext) -> tf.Tensor:
    return tf.math.divide_no_nan(context.total(context.examples), context.examples)


def _divisor(parts: list[tf.Tensor]) -> tf.Tensor:
    """What Keras divides a loss's sum by: the total of the masks times the sample weights."""
    rank, product = max(part.shape.rank for part in parts), 1.0
    for part in parts:
        product *= tf.cast(part, tf.float64)[(..., *[None] * (rank - part.shape.rank))]
    return tf.reduce_sum(product)
