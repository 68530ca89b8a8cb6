"""The sources of each round's batches, and the one that slices the batches of Keras' loop."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import tensorflow as tf

from tf_generic_adam.distribute._step.replica_batch import (
    Nest,
    ReplicaBatch,
    any_batch_size,
    batch_or_dummy,
    batch_size_of,
)


class InputPipeline(NamedTuple):
    """One reader of the data, in the sense of `tf.distribute.InputContext`."""

    context: tf.distribute.InputContext
    # The task that reads it, if that is not this one.
    device: str | None
    # The numbers of the replicas that it reads for.
    replicas: range


class BatchSource:
    """Where the batches of each round come from.

    A round gets them in two steps: `fetch` runs in Python, and its result is the argument of the
    round's `tf.function`, which calls `replica_batches` on it.
    """

    # The specs of a batch, and of what `fetch` returns.
    spec: Nest
    signature: Nest

    def begin(self) -> None:
        """Called before each epoch, and before each evaluation."""

    def fetch(self, iterator: Iterator[Nest]) -> Nest:
        """The next round's argument, or None if the data is known to have ended."""
        raise NotImplementedError

    def replica_batches(self, fetched: Nest) -> list[ReplicaBatch]:
        """Makes one batch for each replica that this process drives, inside the round's graph."""
        raise NotImplementedError

    def skip(self, iterator: Iterator[Nest]) -> bool:
        """Passes over one round that an earlier run has trained. False at the data's end."""
        return True

    def start_next_pass(self) -> bool:
        """Called when no replica had a batch. Starts the data anew if the epoch is to go on."""
        return False


class GlobalBatches(BatchSource):
    """The batches that Keras' loop reads, of which each replica takes a slice.

    A resumed run reads the first finished epoch, and so learns its length. If `can_skip_unread()`,
    it reads only one batch of each further one, which is enough to move a shuffle on.
    """

    def __init__(self, spec: Nest, replicas: int, can_skip_unread: Callable[[], bool]) -> None:
        self.spec = self.signature = any_batch_size(spec)
        self._replicas, self._can_skip_unread = replicas, can_skip_unread
        self._skipped = self._length = 0

    def begin(self) -> None:
        if self._skipped and not self._length and self._can_skip_unread():
            self._length = self._skipped
        self._skipped = 0

    def fetch(self, iterator: Iterator[Nest]) -> Nest:
        return next(iterator, None)

    def replica_batches(self, fetched: Nest) -> list[ReplicaBatch]:
        size, replica_batches = batch_size_of(fetched), []
        batch = batch_or_dummy(size > 0, lambda: fetched, self.spec)
        for replica in range(self._replicas):
            start, stop = (-(-size * i // self._replicas) for i in (replica, replica + 1))
            # A replica without examples gets one row all the same.
            last = tf.maximum(stop, 1)
            rows = slice(tf.minimum(start, last - 1), last)
            own = tf.nest.map_structure(lambda x, rows=rows: x[rows], batch)
            replica_batches.append(ReplicaBatch(own, stop - start, tf.constant(True)))
        return replica_batches

    def skip(self, iterator: Iterator[Nest]) -> bool:
        if self._length and self._skipped:
            found = self._skipped < self._length
        else:
            found = next(iterator, None) is not None
        self._skipped += found
        return found
