"""Rounds under `MirroredStrategy` and `MultiWorkerMirroredStrategy`: sums by all-reduce."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_generic_adam._backend.replicas import join_over_replicas, sum_over_replicas
from tf_generic_adam._compat.distribute import held, own_losses_kept
from tf_generic_adam.distribute._cluster.cluster import Cluster
from tf_generic_adam.distribute._loop.batches import Feed, Pipeline
from tf_generic_adam.distribute._loop.scattered_batches import Parcels
from tf_generic_adam.distribute._runners.runner import Outcome, Round, Team
from tf_generic_adam.distribute._step import changes as _changes
from tf_generic_adam.distribute._step.changes import Changes, Counts, Targets, Update
from tf_generic_adam.distribute._step.collectives import NO_STRATEGY, Peers
from tf_generic_adam.distribute._step.step import Step, Traced
from tf_generic_adam.optimizer import GenericAdam


class Mirrored(Team):
    def pipelines(self) -> list[Pipeline]:
        count, local = self.strategy.num_replicas_in_sync, _local_replicas(self.strategy)
        process = self.cluster.rank if self.cluster else 0
        context = tf.distribute.InputContext(count // local, process, count)
        return [Pipeline(context, None, range(process * local, (process + 1) * local))]

    def compile(self, step: Step, feed: Feed) -> Round:
        first = self.pipelines()[0].replicas.start

        def one_round(fetched: Any, stop: tf.Tensor) -> tuple[tf.Tensor, Any]:
            shares = feed.shares(fetched)
            traces: dict[int, Traced] = {}

            def replica(copy: int) -> None:
                traced = step.trace(shares[copy], _Replicas(self.model, first + copy, copy), stop)
                traces[copy] = traced._replace(changes=sum_over_replicas(traced.changes))

            with step.tracing():
                _on_each_copy(self.strategy, replica)
            traced, sums = traces[0], [traces[copy].changes for copy in range(len(shares))]
            _commit(self.strategy, traced.targets, sums)
            result = step.logs(traced, sums[0]) if traced.outputs is None else traced.outputs
            return sums[0].counts, result

        function = tf.function(one_round, autograph=False).get_concrete_function(
            feed.signature, tf.TensorSpec((), tf.bool)
        )
        flags = [tf.constant(False), tf.constant(True)]

        def next_round(fetched: Any, stop: bool) -> Outcome:
            counts, result = self.guarded(lambda: function(fetched, flags[stop]))
            return Outcome(Counts(*counts.numpy()), result)

        return next_round


class MultiWorker(Mirrored):
    cluster: Cluster
    has_other_scripts = True

    def global_feed(self, spec: Any, skips_quickly: Callable[[], bool]) -> Feed:
        return Parcels(spec, self.pipelines()[0], self.cluster, skips_quickly)

    def everyones(self, number: int) -> list[int]:
        function = self._everyones
        return [int(n) for n in self.guarded(lambda: function(tf.constant(number, tf.int64)))]

    @functools.cached_property
    def _everyones(self) -> Callable[[tf.Tensor], tf.Tensor]:
        def gather(number: tf.Tensor) -> tf.Tensor:
            numbers = self.strategy.run(lambda: _stacked(number))
            return self.strategy.experimental_local_results(numbers)[0]

        spec = tf.TensorSpec((), tf.int64)
        return tf.function(gather, autograph=False).get_concrete_function(spec)


class _Replicas(Peers):
    commits_early = True

    def __init__(self, model: keras.Model, index: int, copy: int) -> None:
        self._model, self._context = model, tf.distribute.get_replica_context()
        self.index, self.copy, self.count = index, copy, self._context.num_replicas_in_sync

    def gather(self, value: tf.Tensor) -> list[tf.Tensor]:
        with self._context, own_losses_kept(self._model):
            shapes = _stacked(tf.shape(value))
            flat = join_over_replicas(tf.reshape(value, [-1]))
        parts = tf.split(flat, tf.reduce_prod(shapes, 1), num=self.count)
        return [tf.reshape(part, shapes[i]) for i, part in enumerate(parts)]

    def total(self, value: tf.Tensor) -> tf.Tensor:
        with self._context, own_losses_kept(self._model):
            return sum_over_replicas(value)

    def commit(self, targets: Targets, changes: Changes) -> None:
        def merge(strategy: tf.distribute.Strategy, sums: Any) -> None:
            _commit(strategy, targets, list(strategy.experimental_local_results(sums)))

        with self._context, own_losses_kept(self._model):
            self._context.merge_call(merge, args=(sum_over_replicas(changes),))


class _Summed(tf.distribute.ReplicaContext):
    """A replica's context in which an optimizer finds nothing left to sum."""

    def __init__(self, copy: int) -> None:
        self._context = tf.distribute.get_replica_context()
        super().__init__(self._context.strategy, copy)

    @property
    def num_replicas_in_sync(self) -> int:
        return 1

    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        return value

    def merge_call(self, merge_fn: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._context:
            return self._context.merge_call(merge_fn, args, kwargs)


def _commit(strategy: tf.distribute.Strategy, targets: Targets, sums: list[Changes]) -> None:
    """`sums` has a copy for each local replica. A round that takes no effect changes nothing."""

    def apply(i: int, update: Update) -> None:
        def replica(copy: int) -> None:
            with _Summed(copy):
                _changes.apply(update, sums[copy].gradients[i], sums[copy].counts[0], copy)

        if len(sums) > 1 and not _branches(update.optimizer):
            with _inner_summed(update.optimizer, len(sums)):
                _on_each_copy(strategy, replica)
        else:
            _changes.apply(update, sums[0].gradients[i], sums[0].counts[0])

    with NO_STRATEGY:
        # TensorFlow orders a read before a branch that writes, but loses that as it optimizes.
        operations = tf.compat.v1.get_default_graph().get_operations()
        readers = [op for op in operations if any(x.dtype == tf.resource for x in op.inputs)]
        with tf.control_dependencies(readers):
            takes_effect = Counts(*tf.unstack(sums[0].counts)).take_effect()
        tf.cond(takes_effect, lambda: _changes.commit(targets, sums[0], apply), lambda: None)


def _branches(optimizer: keras.Optimizer) -> bool:
    """Keras' own optimizers then fail in a replica. So for them, one gradient serves all."""
    if isinstance(optimizer, GenericAdam):
        return False
    if optimizer.gradient_accumulation_steps or optimizer.ema_overwrite_frequency:
        return True
    inner = list(held(vars(optimizer), keras.Optimizer))
    return any(_branches(x) or isinstance(x, keras.optimizers.LossScaleOptimizer) for x in inner)


@contextlib.contextmanager
def _inner_summed(optimizer: keras.Optimizer, copies: int) -> Iterator[None]:
    """A `LossScaleOptimizer` enters the replicas anew, where its inner one would sum again."""
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        yield
        return
    inner = optimizer.inner_optimizer

    def apply(*args: Any, **kwargs: Any) -> None:
        replica = tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group)
        with _Summed(int(replica) % copies):
            type(inner).apply(inner, *args, **kwargs)

    vars(inner)["apply"] = apply
    try:
        yield
    finally:
        del vars(inner)["apply"]


def _stacked(value: tf.Tensor) -> tf.Tensor:
    """Every replica's `value`, of one shape, in a single collective."""
    context = tf.distribute.get_replica_context()
    own = tf.one_hot(context.replica_id_in_sync_group, context.num_replicas_in_sync)
    return sum_over_replicas(tf.cast(own, value.dtype)[(..., *[None] * value.shape.rank)] * value)


def _local_replicas(strategy: tf.distribute.Strategy) -> int:
    return len(strategy.extended.worker_devices)


def _on_each_copy(strategy: tf.distribute.Strategy, call: Callable[[int], None]) -> None:
    numbers = itertools.count()
    copies = strategy.experimental_distribute_values_from_function(lambda _: next(numbers))
    strategy.run(tf.autograph.experimental.do_not_convert(call), (copies,))
