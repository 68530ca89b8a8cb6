"""Rounds under `MirroredStrategy` and `MultiWorkerMirroredStrategy`: sums by all-reduce."""

import collections
import io
import itertools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_generic_adam.distribute._cluster import Cluster
from tf_generic_adam.distribute._feeds import Dealt, Feed, Pipeline
from tf_generic_adam.distribute._rounds import Logs, Round, Rounds
from tf_generic_adam.distribute._share import Results, Share


class Mirrored(Rounds):
    def pipelines(self) -> list[Pipeline]:
        # The strategy tells which pipeline is ours only to a function that makes a dataset.
        contexts = []

        def note(context: tf.distribute.InputContext) -> tf.data.Dataset:
            contexts.append(context)
            return tf.data.Dataset.from_tensors([0])

        self.strategy.distribute_datasets_from_function(note)
        (context,) = contexts
        local = context.num_replicas_in_sync // context.num_input_pipelines
        first = context.input_pipeline_id * local
        return [Pipeline(context, "/cpu:0", list(range(first, first + local)))]

    def compile(self, share: Share, feed: Feed) -> Round:
        strategy, workers = self.strategy, self.pipelines()[0].workers

        def replica(batch: Dealt, worker: tf.Tensor, stop: tf.Tensor) -> tuple[tf.Tensor, Results]:
            values = [tf.convert_to_tensor(variable.value) for variable in share.variables]
            counts = _all_reduce(tf.concat([share.counts(values, batch), stop], 0))
            results = share.compute(values, batch, counts[:-1], worker, self.loss_scale())
            return (counts[0] > 0) & (counts[-1] == 0), _all_reduce(results)

        def one_round(arguments: Any, stop: tf.Tensor) -> tuple[tf.Tensor, Logs]:
            shares = iter(zip(feed.deal(arguments), map(tf.constant, workers), strict=True))
            dealt = strategy.experimental_distribute_values_from_function(lambda _: next(shares))
            goes_on, results = strategy.experimental_local_results(
                strategy.run(replica, (*dealt, stop))
            )[0]
            logs: Logs = {}

            def commit() -> Logs:
                logs.update(self.commit(share, results))
                return logs

            # The false branch is traced second, when the logs' shapes are known.
            return goes_on, tf.cond(
                goes_on, commit, lambda: {n: tf.zeros(x.shape, x.dtype) for n, x in logs.items()}
            )

        function = tf.function(one_round, autograph=False).get_concrete_function(
            feed.signature(), tf.TensorSpec([1], tf.float64)
        )
        flags = [tf.constant([flag], tf.float64) for flag in (0, 1)]

        def next_round() -> Logs | None:
            # Workers wait for each other, so one that wants to stop comes to say so.
            stop = bool(share.training and self.model.stop_training)
            if (stop and not self.cluster) or not feed.advance():
                return None
            goes_on, logs = self.guarded(lambda: function(feed.arguments, flags[stop]))
            return logs if goes_on else None

        return next_round


class MultiWorker(Mirrored):
    def __init__(self, model: keras.Model, cluster: Cluster) -> None:
        super().__init__(model, cluster)
        words = tf.TensorSpec([None], tf.int64)
        self._gather = tf.function(self._join, autograph=False).get_concrete_function(words)

    def _join(self, words: tf.Tensor) -> tf.Tensor:
        """The words of all processes, end to end."""
        parts = itertools.chain([words], itertools.repeat(words[:0]))
        dealt = self.strategy.experimental_distribute_values_from_function(lambda _: next(parts))
        return self.strategy.gather(dealt, axis=0)

    def any(self, flag: bool) -> bool:
        return bool(self.guarded(lambda: self._gather(tf.constant([flag], tf.int64))).numpy().any())

    def broadcast(self, value: Any, spec: Any) -> Any:
        # Collectives carry neither strings nor shapes, so the tensors travel as bytes.
        parts = [] if value is None or not self.is_chief else _components(value)
        blobs = [tf.io.serialize_tensor(part).numpy() for part in parts]
        data = np.array([len(blob) for blob in blobs], "int64").tobytes() + b"".join(blobs)
        words = tf.constant(np.frombuffer(data + bytes(-len(data) % 8), "int64"))
        words = self.guarded(lambda: self._gather(words)).numpy()
        if self.is_chief or not words.size:
            return value if words.size else None
        specs = _components(spec)
        stream = io.BytesIO(words[len(specs) :].tobytes())
        parts = [
            tf.io.parse_tensor(stream.read(n), s.dtype) for s, n in zip(specs, words, strict=False)
        ]
        return tf.nest.pack_sequence_as(spec, parts, expand_composites=True)


def _components(structure: Any) -> list[Any]:
    return list(tf.nest.flatten(structure, expand_composites=True))


def _all_reduce(values: Any) -> Any:
    """Sums over all replicas. One collective takes one dtype."""
    context, flat = tf.distribute.get_replica_context(), tf.nest.flatten(values)
    groups: dict[str, dict[int, Any]] = collections.defaultdict(dict)
    for i, value in enumerate(flat):
        if isinstance(value, tf.IndexedSlices):
            flat[i] = _gather_rows(value, context)
        else:
            groups[value.dtype.name][i] = value
    for group in groups.values():
        for i, total in context.all_reduce("SUM", group).items():
            flat[i] = total
    return tf.nest.pack_sequence_as(values, flat)


def _gather_rows(rows: tf.IndexedSlices, context: tf.distribute.ReplicaContext) -> tf.IndexedSlices:
    # Each replica adds a row that is dropped again: a collective can crash on empty tensors.
    spare = tf.zeros([1, *rows.values.shape[1:]], rows.values.dtype)
    indices = context.all_gather(tf.pad(rows.indices, [[0, 1]], constant_values=-1), axis=0)
    values = context.all_gather(tf.concat([rows.values, spare], 0), axis=0)
    real = tf.where(tf.reshape(indices, [-1]) >= 0)[:, 0]
    values = tf.ensure_shape(tf.gather(values, real), [None, *spare.shape[1:]])
    return tf.IndexedSlices(values, tf.gather(indices, real), rows.dense_shape)
