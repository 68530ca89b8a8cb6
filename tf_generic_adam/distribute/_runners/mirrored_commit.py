"""Commits a round's sums to mirrored variables, whichever Keras optimizer the model has."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_generic_adam._objects import inner_optimizers
from tf_generic_adam.distribute._step.changes import (
    Changes,
    Counts,
    Destinations,
    OptimizerCall,
    apply_mean,
    commit,
)
from tf_generic_adam.distribute._step.context import NO_STRATEGY
from tf_generic_adam.optimizer import GenericAdam


def commit_mirrored(
    strategy: tf.distribute.Strategy, destinations: Destinations, sums: list[Changes]
) -> None:
    """Adds the commit to the graph, under the condition that the round should be committed.

    `sums` has the same values once for each local replica, on its device. Where it can, each
    replica's optimizer call uses its own, so that no gradient moves between devices again.
    """

    def apply(i: int, call: OptimizerCall) -> None:
        def replica(local_index: int) -> None:
            own = sums[local_index]
            with _AlreadySummed(local_index):
                apply_mean(call, own.gradients[i], own.counts[0], local_index)

        if len(sums) > 1 and not _updates_in_branch(call.optimizer):
            with _inner_already_summed(call.optimizer, len(sums)):
                on_each_replica(strategy, replica)
        else:
            apply_mean(call, sums[0].gradients[i], sums[0].counts[0])

    with NO_STRATEGY:
        # The step must read the variables before the branch writes them. TensorFlow adds such
        # dependencies itself, but loses them as it optimizes the graph.
        operations = tf.compat.v1.get_default_graph().get_operations()
        readers = [op for op in operations if any(x.dtype == tf.resource for x in op.inputs)]
        with tf.control_dependencies(readers):
            should_commit = Counts(*tf.unstack(sums[0].counts)).should_commit()
        tf.cond(should_commit, lambda: commit(destinations, sums[0], apply), lambda: None)


class _AlreadySummed(tf.distribute.ReplicaContext):
    """A replica context for gradients that are summed already, in which all-reduce does nothing."""

    def __init__(self, local_index: int) -> None:
        self._context = tf.distribute.get_replica_context()
        super().__init__(self._context.strategy, local_index)

    @property
    def num_replicas_in_sync(self) -> int:
        return 1

    def all_reduce(
        self, reduce_op: tf.distribute.ReduceOp | str, value: Any, options: Any = None
    ) -> Any:
        return value

    def merge_call(self, merge_fn: Callable[..., Any], args: Any = (), kwargs: Any = None) -> Any:
        with self._context:
            return self._context.merge_call(merge_fn, args, kwargs)


def _updates_in_branch(optimizer: keras.Optimizer) -> bool:
    """Whether `optimizer` updates inside a `tf.cond`, where Keras' own fail in a replica.

    Such an optimizer is called once, outside the replicas, with the first one's gradients.
    """
    if isinstance(optimizer, GenericAdam):
        return False
    if optimizer.gradient_accumulation_steps or optimizer.ema_overwrite_frequency:
        return True
    inner = inner_optimizers([optimizer])
    return any(
        _updates_in_branch(x) or isinstance(x, keras.optimizers.LossScaleOptimizer) for x in inner
    )


@contextlib.contextmanager
def _inner_already_summed(optimizer: keras.Optimizer, copies: int) -> Iterator[None]:
    """Keeps the inner optimizer of a `LossScaleOptimizer` from summing the gradients again.

    The outer one starts a `strategy.run` of its own, which leaves our replica context behind.
    """
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        yield
        return
    inner = optimizer.inner_optimizer

    def apply(*args: Any, **kwargs: Any) -> None:
        replica = tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group)
        with _AlreadySummed(int(replica) % copies):
            type(inner).apply(inner, *args, **kwargs)

    vars(inner)["apply"] = apply
    try:
        yield
    finally:
        del vars(inner)["apply"]


def on_each_replica(strategy: tf.distribute.Strategy, call: Callable[[int], None]) -> None:
    """Calls `call` in each replica of this process, with that replica's local index."""
    numbers = itertools.count()
    copies = strategy.experimental_distribute_values_from_function(lambda _: next(numbers))
    strategy.run(tf.autograph.experimental.do_not_convert(call), (copies,))
