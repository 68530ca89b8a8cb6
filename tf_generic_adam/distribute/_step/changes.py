"""What a step would change, as tensors that need only be summed over the replicas.

A step changes nothing by itself. Each replica's `Changes` are summed, and `commit` then makes
them once. A custom step on mirrored replicas may need new weights before it ends, so each of its
optimizer calls is summed and committed at once.

To get a mean by examples from a sum, each value is first `weighted` by its replica's
number of examples, and the sum is `divided` by their total.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import keras
import tensorflow as tf

from tf_generic_adam._compat.distribute import storage_of
from tf_generic_adam.distribute._step import shared_rows

TfGradient: TypeAlias = tf.Tensor | tf.IndexedSlices | None
# A tensor inside a round's function, and a number outside it.
Count: TypeAlias = tf.Tensor | float


class OptimizerCall(NamedTuple):
    """A recorded call of `optimizer.apply`, without its gradients."""

    optimizer: keras.Optimizer
    variables: list[keras.Variable]
    # The numbers of the gradients whose rows are marked, as `shared_rows` describes.
    marked: tuple[int, ...] = ()


@dataclasses.dataclass
class Destinations:
    """The optimizers and variables that `Changes` are for, in the same order."""

    calls: list[OptimizerCall] = dataclasses.field(default_factory=list)
    states: list[keras.Variable] = dataclasses.field(default_factory=list)
    # Each with whether the replicas' increases are averaged, as a count of batches is.
    metrics: list[tuple[keras.Variable, bool]] = dataclasses.field(default_factory=list)
    # Each with the number of draws, which is the same on all replicas.
    seeds: list[tuple[keras.Variable, int]] = dataclasses.field(default_factory=list)


class Counts(NamedTuple):
    """The totals over all replicas that decide whether a round is committed."""

    examples: Count
    # Replicas that still had a batch, even an empty one.
    batches: Count
    # Replicas whose process wants to stop training.
    stops: Count

    def should_commit(self) -> tf.Tensor | bool:
        """Whether the round had any example, and no process wants to stop."""
        return (self.examples > 0) & (self.stops == 0)


class Changes(NamedTuple):
    """The tensors that a step contributes to a round, or their sums over the replicas."""

    # `Counts`, as one vector.
    counts: tf.Tensor
    # For each call of an optimizer.
    gradients: list[list[TfGradient]]
    # New values of variables that the step assigns, such as batch statistics.
    states: list[tf.Tensor]
    # Increases of the metrics' variables.
    metrics: list[tf.Tensor]
    # Those logs that do not come from a metric.
    logs: dict[str, tf.Tensor]


ApplyCall: TypeAlias = Callable[[int, OptimizerCall], None]


def copy_of(variable: keras.Variable | tf.Variable, local_index: int = 0) -> tf.Variable:
    """The `tf.Variable` in which one of this process's replicas keeps `variable`."""
    storage = storage_of(variable) if isinstance(variable, keras.Variable) else variable
    if isinstance(storage, tf.distribute.DistributedValues):
        return storage.values[local_index]
    return storage


def weighted(value: TfGradient | float, weight: tf.Tensor) -> TfGradient:
    """`value` times `weight`, in at least float32.

    The weight 0 gives zeros or no rows, even if the dummy batch has made `value` NaN.
    """
    if value is None:
        return None
    if isinstance(value, tf.IndexedSlices):
        kept = tf.where(weight > 0, tf.size(value.indices), 0)
        rows = weighted(value.values[:kept], weight)
        return tf.IndexedSlices(rows, value.indices[:kept], value.dense_shape)
    tensor = tf.convert_to_tensor(value)
    dtype = tf.float32 if tensor.dtype in (tf.float16, tf.bfloat16, tf.float32) else tf.float64
    return tf.math.multiply_no_nan(tf.cast(tensor, dtype), tf.cast(weight, dtype))


def divided(total: TfGradient, examples: Count, like: tf.Variable) -> TfGradient:
    """The mean for a sum of `weighted` values, on the device and in the dtype of `like`."""
    if total is None:
        return None
    if isinstance(total, tf.IndexedSlices):
        rows = divided(total.values, examples, like)
        return tf.IndexedSlices(rows, total.indices, total.dense_shape)
    with tf.device(like.device):
        mean = total / tf.cast(examples, total.dtype)
        return tf.cast(mean if like.dtype.is_floating else tf.round(mean), like.dtype)


def apply_mean(
    call: OptimizerCall, gradients: list[TfGradient], examples: tf.Tensor, local_index: int = 0
) -> None:
    """Calls the optimizer with the means of the summed `gradients`, for one local replica."""
    means = []
    for i, (gradient, variable) in enumerate(zip(gradients, call.variables, strict=True)):
        own = copy_of(variable, local_index)
        if i in call.marked:
            with tf.device(own.device):
                gradient = shared_rows.merged(gradient, own.shape[0])
        means.append(divided(gradient, examples, own))
    call.optimizer.apply(means, call.variables)


def commit(destinations: Destinations, sums: Changes, apply_call: ApplyCall | None = None) -> None:
    """Makes the summed changes: assigns variables, adds to metrics and calls the optimizers.

    This runs outside the strategy's scope. There, an assignment reaches every copy of a variable,
    and any Keras optimizer takes the gradients as they are. `apply_call`, if given, makes each
    optimizer's call in place of `apply_mean`.
    """
    examples = sums.counts[0]
    for variable, total in zip(destinations.states, sums.states, strict=True):
        variable.assign(divided(total, examples, copy_of(variable)))
    for seed, draws in destinations.seeds:
        seed.assign_add(tf.constant([0, draws], seed.dtype))
    for (variable, is_averaged), total in zip(destinations.metrics, sums.metrics, strict=True):
        # The first copy keeps the total, and any others stay 0.
        first = copy_of(variable)
        first.assign_add(divided(total, examples if is_averaged else 1, first))
    for i, call in enumerate(destinations.calls):
        if apply_call:
            apply_call(i, call)
        else:
            apply_mean(call, sums.gradients[i], examples)
