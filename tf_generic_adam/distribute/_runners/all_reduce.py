"""The runners for `MirroredStrategy` and `MultiWorkerMirroredStrategy`, which all-reduce."""

import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from tf_generic_adam._backend.replicas import (
    join_over_replicas,
    stack_over_replicas,
    sum_over_replicas,
)
from tf_generic_adam._compat.distribute import own_losses_kept
from tf_generic_adam.distribute._cluster.cluster import Cluster
from tf_generic_adam.distribute._loop.batches import BatchSource, InputPipeline
from tf_generic_adam.distribute._loop.scattered_batches import ScatteredBatches
from tf_generic_adam.distribute._runners.mirrored_commit import commit_mirrored, on_each_replica
from tf_generic_adam.distribute._runners.runner import Requests, RoundFunction, RoundResult, Runner
from tf_generic_adam.distribute._step.changes import Changes, Counts, Destinations
from tf_generic_adam.distribute._step.collectives import Collectives
from tf_generic_adam.distribute._step.recorder import RecordedStep
from tf_generic_adam.distribute._step.replica_batch import Nest
from tf_generic_adam.distribute._step.step import Step


class MirroredRunner(Runner):
    """Runs each round as one `tf.function`: the replicas' steps, an all-reduce, and the commit."""

    # The processes' requests ride on the all-reduce. These came with the latest round.
    _heard = Requests()

    def pipelines(self) -> list[InputPipeline]:
        count, local = self.strategy.num_replicas_in_sync, _local_replicas(self.strategy)
        process = self.cluster.rank if self.cluster else 0
        context = tf.distribute.InputContext(count // local, process, count)
        return [InputPipeline(context, None, range(process * local, (process + 1) * local))]

    def compile(self, step: Step, source: BatchSource) -> RoundFunction:
        first = self.pipelines()[0].replicas.start

        def one_round(fetched: Nest, flags: tf.Tensor) -> tuple[tf.Tensor, Nest]:
            """`flags` holds whether this process wants to stop, and then its `Requests`."""
            replica_batches = source.replica_batches(fetched)
            traces: dict[int, RecordedStep] = {}
            requests: dict[int, tf.Tensor] = {}

            def replica(local_index: int) -> None:
                collectives = _MirroredCollectives(self.model, first + local_index, local_index)
                recorded = step.trace(replica_batches[local_index], collectives, flags[0] > 0)
                sums, requests[local_index] = sum_over_replicas((recorded.changes, flags[1:]))
                traces[local_index] = recorded._replace(changes=sums)

            with step.tracing():
                on_each_replica(self.strategy, replica)
            recorded, sums = traces[0], [traces[i].changes for i in range(len(traces))]
            commit_mirrored(self.strategy, recorded.destinations, sums)
            result = step.logs(recorded, sums[0]) if recorded.outputs is None else recorded.outputs
            return tf.concat([sums[0].counts, requests[0]], 0), result

        function = tf.function(one_round, autograph=False).get_concrete_function(
            source.signature, tf.TensorSpec([1 + len(Requests._fields)])
        )
        as_tensor = functools.cache(lambda *flags: tf.constant([*map(float, flags)]))

        def next_round(fetched: Nest, stop: bool) -> RoundResult:
            flags = as_tensor(stop, *self.own_requests())
            totals, result = self.with_timeout(lambda: function(fetched, flags))
            *counts, saves, exits = totals.numpy().tolist()
            self._heard = Requests(saves > 0, exits > 0)
            return RoundResult(Counts(*counts), result)

        return next_round


class MultiWorkerRunner(MirroredRunner):
    """Runs mirrored rounds in several processes, each of which runs the user's script."""

    cluster: Cluster
    is_multi_client = True

    def global_source(self, spec: Nest, can_skip_unread: Callable[[], bool]) -> BatchSource:
        return ScatteredBatches(spec, self.pipelines()[0], self.cluster, can_skip_unread)

    def requests(self) -> Requests:
        return self._heard

    def all_gather(self, number: int, is_timed: bool = True) -> list[int]:
        gather = functools.partial(self._gather_function, tf.constant(number, tf.int64))
        return [int(n) for n in self.with_timeout(gather, is_timed)]

    @functools.cached_property
    def _gather_function(self) -> Callable[[tf.Tensor], tf.Tensor]:
        def gather(number: tf.Tensor) -> tf.Tensor:
            numbers = self.strategy.run(lambda: stack_over_replicas(number))
            return self.strategy.experimental_local_results(numbers)[0]

        spec = tf.TensorSpec((), tf.int64)
        return tf.function(gather, autograph=False).get_concrete_function(spec)


class _MirroredCollectives(Collectives):
    """A mirrored replica's collectives, which run in the strategy's own replica context."""

    can_commit_mid_step = True

    def __init__(self, model: keras.Model, index: int, local_index: int) -> None:
        self._model, self._context = model, tf.distribute.get_replica_context()
        self.index, self.local_index = index, local_index
        self.count = self._context.num_replicas_in_sync

    def all_gather(self, value: tf.Tensor) -> list[tf.Tensor]:
        with self._context, own_losses_kept(self._model):
            shapes = stack_over_replicas(tf.shape(value))
            flat = join_over_replicas(tf.reshape(value, [-1]))
        parts = tf.split(flat, tf.reduce_prod(shapes, 1), num=self.count)
        return [tf.reshape(part, shapes[i]) for i, part in enumerate(parts)]

    def all_reduce_sum(self, value: tf.Tensor) -> tf.Tensor:
        with self._context, own_losses_kept(self._model):
            return sum_over_replicas(value)

    def commit(self, destinations: Destinations, changes: Changes) -> None:
        def merge(strategy: tf.distribute.Strategy, sums: Changes) -> None:
            commit_mirrored(strategy, destinations, list(strategy.experimental_local_results(sums)))

        with self._context, own_losses_kept(self._model):
            self._context.merge_call(merge, args=(sum_over_replicas(changes),))


def _local_replicas(strategy: tf.distribute.Strategy) -> int:
    return len(strategy.extended.worker_devices)
