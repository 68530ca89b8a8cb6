"""What a step would change, in a form that needs only summing over the replicas."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import keras
import tensorflow as tf

from tf_generic_adam._compat.distribute import storage_of

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | None


class Update(NamedTuple):
    """One call of an optimizer."""

    optimizer: keras.Optimizer
    variables: list[keras.Variable]


@dataclasses.dataclass
class Targets:
    """Where each of the `Changes` goes."""

    updates: list[Update] = dataclasses.field(default_factory=list)
    states: list[keras.Variable] = dataclasses.field(default_factory=list)
    # Each with whether it counts batches, so that the replicas' increases are averaged.
    metrics: list[tuple[keras.Variable, bool]] = dataclasses.field(default_factory=list)
    # Each with the number of draws, which is the same on all replicas.
    seeds: list[tuple[keras.Variable, int]] = dataclasses.field(default_factory=list)


class Counts(NamedTuple):
    examples: Any
    # Replicas that still had a batch, be it an empty one.
    batches: Any
    # Replicas whose process wants to stop training.
    stops: Any

    def take_effect(self) -> Any:
        return (self.examples > 0) & (self.stops == 0)


class Changes(NamedTuple):
    """Whatever is averaged has been multiplied by the replica's number of examples."""

    # `Counts` in one tensor.
    counts: tf.Tensor
    gradients: list[list[Gradient]]
    # New values of variables that the step assigns, such as batch statistics.
    states: list[tf.Tensor]
    # Increases of the metrics' variables.
    metrics: list[tf.Tensor]
    logs: dict[str, tf.Tensor]


Apply: TypeAlias = Callable[[int, Update], None]


def copy_of(variable: keras.Variable | tf.Variable, number: int = 0) -> tf.Variable:
    """The copy that belongs to one of this process's replicas."""
    storage = storage_of(variable) if isinstance(variable, keras.Variable) else variable
    is_mirrored = isinstance(storage, tf.distribute.DistributedValues)
    return storage.values[number] if is_mirrored else storage


def weighted(value: Any, weight: tf.Tensor) -> Any:
    """`value` times `weight`. With the weight 0, a spare example leaves no NaN and no row."""
    if value is None:
        return None
    if isinstance(value, tf.IndexedSlices):
        kept = tf.where(weight > 0, tf.size(value.indices), 0)
        rows = weighted(value.values[:kept], weight)
        return tf.IndexedSlices(rows, value.indices[:kept], value.dense_shape)
    value = tf.convert_to_tensor(value)
    dtype = tf.float32 if value.dtype in (tf.float16, tf.bfloat16, tf.float32) else tf.float64
    return tf.math.multiply_no_nan(tf.cast(value, dtype), tf.cast(weight, dtype))


def divided(total: Any, examples: tf.Tensor, like: tf.Variable) -> Any:
    """The mean that a sum of `weighted` values stands for, beside `like` and in its dtype."""
    if total is None:
        return None
    if isinstance(total, tf.IndexedSlices):
        rows = divided(total.values, examples, like)
        return tf.IndexedSlices(rows, total.indices, total.dense_shape)
    with tf.device(like.device):
        mean = total / tf.cast(examples, total.dtype)
        return tf.cast(mean if like.dtype.is_floating else tf.round(mean), like.dtype)


def apply(update: Update, gradients: list[Gradient], examples: tf.Tensor, copy: int = 0) -> None:
    pairs = zip(gradients, update.variables, strict=True)
    means = [divided(gradient, examples, copy_of(variable, copy)) for gradient, variable in pairs]
    update.optimizer.apply(means, update.variables)


def commit(targets: Targets, sums: Changes, apply_update: Apply | None = None) -> None:
    """Makes the changes, once they are summed.

    This runs outside the strategy's scope. There, an assignment reaches every copy of a
    variable, and any Keras optimizer takes the gradients as they are.
    """
    examples = sums.counts[0]
    for variable, total in zip(targets.states, sums.states, strict=True):
        variable.assign(divided(total, examples, copy_of(variable)))
    for seed, draws in targets.seeds:
        seed.assign_add(tf.constant([0, draws], seed.dtype))
    for (variable, is_averaged), total in zip(targets.metrics, sums.metrics, strict=True):
        # The first copy keeps the total, and any others stay 0.
        first = copy_of(variable)
        first.assign_add(divided(total, examples if is_averaged else 1, first))
    for i, update in enumerate(targets.updates):
        if apply_update:
            apply_update(i, update)
        else:
            apply(update, sums.gradients[i], examples)
