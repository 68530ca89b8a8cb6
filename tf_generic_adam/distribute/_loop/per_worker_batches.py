"""Data from a function: each worker reads its own batches, and can find its place again."""

import functools
import time
from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf

from tf_generic_adam.distribute._loop.batches import BatchSource, InputPipeline
from tf_generic_adam.distribute._loop.datasets import (
    fingerprint_of,
    on_task,
    passes_are_independent,
)
from tf_generic_adam.distribute._loop.rereading import Rereading
from tf_generic_adam.distribute._step.replica_batch import (
    Nest,
    ReplicaBatch,
    any_batch_size,
    batch_or_dummy,
    batch_size_of,
)


class Position(NamedTuple):
    """How far the workers have read their own data. Checkpoints hold these numbers."""

    # Passes over the data that were begun.
    passes: int = 0
    # Rounds in the latest pass, and in the longest earlier one.
    rounds: int = 0
    longest: int = 0


class PerWorkerBatches(BatchSource):
    """Batches from one dataset for each worker. One that has run out contributes no examples."""

    def __init__(
        self, datasets: list[tf.data.Dataset], pipelines: list[InputPipeline], spans_epochs: bool
    ) -> None:
        """With `spans_epochs`, an epoch starts where the one before it ended."""
        self._originals, self._pipelines, self._spans_epochs = datasets, pipelines, spans_epochs
        self.spec = any_batch_size(datasets[0].element_spec)
        self.signature = [tf.data.IteratorSpec(dataset.element_spec) for dataset in datasets]
        self.position, self.epoch_start = Position(), Position()
        self._iterators: list[tf.data.Iterator] = []

    def seek(self, position: Position, rereading: Rereading) -> None:
        """Makes the datasets anew, on their tasks, and reads them up to `position`."""
        pairs = zip(self._originals, self._pipelines, strict=True)
        self._datasets = [on_task(dataset, pipeline.device) for dataset, pipeline in pairs]
        quickly = position.passes > 2 and all(map(passes_are_independent, self._originals))
        for number in range(1, position.passes + 1):
            self._iterators = [*map(iter, self._datasets)]
            earlier = 1 if quickly and number > 1 else position.longest + 1
            rounds = position.rounds if number == position.passes else earlier
            self._drop(rounds, rereading)
        self.position = position

    def _drop(self, rounds: int, rereading: Rereading) -> None:
        """Reads and drops the batches of so many rounds, in calls of up to a second or so."""
        at_once = 1
        while rounds:
            count, start = min(at_once, rounds), time.monotonic()
            calls = []
            for pipeline, iterator in zip(self._pipelines, self._iterators, strict=True):
                batches = tf.constant(count * len(pipeline.replicas), tf.int64)
                with tf.device(pipeline.device):
                    calls.append(_advance(iterator, batches))
            # The workers read side by side. This waits for them.
            for call in calls:
                call.numpy()
            rereading.add(count)
            rounds -= count
            at_once *= 2 if time.monotonic() - start < 0.5 else 1

    def fingerprint(self) -> int:
        """The checksum of the datasets' graphs. Their batches are seen only inside a round."""
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> int:
        return sum(map(fingerprint_of, self._originals))

    def begin(self) -> None:
        if not (self._spans_epochs and self.position.passes):
            self._start_pass()
        self.epoch_start = self.position

    def start_next_pass(self) -> bool:
        # If this epoch has had no round yet, the one before it stopped just at the data's end.
        if ended_before := self.position == self.epoch_start and self.position.rounds > 0:
            self._start_pass()
        return ended_before

    def _start_pass(self) -> None:
        self._iterators = [*map(iter, self._datasets)]
        passes, rounds, longest = self.position
        self.position = Position(passes + 1, 0, max(rounds, longest))

    def count_round(self) -> None:
        self.position = self.position._replace(rounds=self.position.rounds + 1)

    def fetch(self, iterator: Iterator[Nest]) -> Nest:
        return self._iterators

    def replica_batches(self, fetched: Nest) -> list[ReplicaBatch]:
        replica_batches = []
        for pipeline, iterator in zip(self._pipelines, fetched, strict=True):
            with tf.device(pipeline.device or "/cpu:0"):
                replica_batches += [self._next(iterator) for _ in pipeline.replicas]
        return replica_batches

    def _next(self, iterator: tf.data.Iterator) -> ReplicaBatch:
        optional = iterator.get_next_as_optional()
        found = optional.has_value()
        batch = batch_or_dummy(found, optional.get_value, self.spec)
        size = tf.where(found, batch_size_of(batch), 0)
        return ReplicaBatch(batch_or_dummy(size > 0, lambda: batch, self.spec), size, found)


@tf.function(autograph=False, reduce_retracing=True)
def _advance(iterator: tf.data.Iterator, count: tf.Tensor) -> tf.Tensor:
    """Reads and drops up to `count` batches."""

    def skip(left: tf.Tensor) -> list[tf.Tensor]:
        return [tf.where(iterator.get_next_as_optional().has_value(), left - 1, 0)]

    return tf.nest.flatten(tf.while_loop(lambda n: n > 0, skip, [count], parallel_iterations=1))[0]
