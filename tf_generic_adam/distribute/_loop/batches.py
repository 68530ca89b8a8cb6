"""The sources of each round's batches, and the one that slices the batches of Keras' loop."""

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import tensorflow as tf

from tf_generic_adam.distribute._loop.rereading import Rereading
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

    def skip(self, iterator: Iterator[Nest], rereading: Rereading) -> bool:
        """Passes over one round that an earlier run has trained. False at the data's end."""
        return True

    def catch_up(self, iterator: Iterator[Nest], rereading: Rereading) -> None:
        """Reads what `skip` has put off. Call it before the next `fetch`."""

    def peek(self, iterator: Iterator[Nest]) -> None:
        """Makes `fingerprint` known before the epoch's first round."""

    def fingerprint(self) -> int:
        """A checksum by which a resumed run tells whether this epoch has the same batches."""
        raise NotImplementedError

    def start_next_pass(self) -> bool:
        """Called when no replica had a batch. Starts the data anew if the epoch is to go on."""
        return False


class GlobalBatches(BatchSource):
    """The batches that Keras' loop reads, of which each replica takes a slice.

    A resumed run reads the first pass over the data, and so learns its length. If
    `can_skip_unread()`, it reads only one batch of each further pass, which is enough to move a
    shuffle on. It makes up for that in the pass in which training goes on.
    """

    def __init__(self, spec: Nest, replicas: int, can_skip_unread: Callable[[], bool]) -> None:
        self.spec = self.signature = any_batch_size(spec)
        self._replicas, self._can_skip_unread = replicas, can_skip_unread
        # The iterator of the pass that is being skipped. Keras makes one for each pass.
        self._pass: Iterator[Nest] | None = None
        # The batches skipped in that pass, those of them that were not read, and a pass's length.
        self._skipped = self._unread = self._length = 0
        self._first: Nest = None
        self._peeked: list[Nest] = []

    def begin(self) -> None:
        self._first, self._peeked = None, []

    def fetch(self, iterator: Iterator[Nest]) -> Nest:
        return self._read(iterator)

    def _read(self, iterator: Iterator[Nest]) -> Nest:
        batch = self._peeked.pop() if self._peeked else next(iterator, None)
        if self._first is None:
            self._first = batch
        return batch

    def peek(self, iterator: Iterator[Nest]) -> None:
        self._peeked = [self._read(iterator)]

    def fingerprint(self) -> int:
        """The checksum of the epoch's first batch."""
        checksum = 0
        for part in tf.nest.flatten(self._first, expand_composites=True):
            if part is not None:
                checksum = zlib.crc32(tf.io.serialize_tensor(part).numpy(), checksum)
        return checksum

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

    def skip(self, iterator: Iterator[Nest], rereading: Rereading) -> bool:
        if iterator is not self._pass:
            if self._skipped and not self._length and self._can_skip_unread():
                self._length = self._skipped
            self._pass, self._skipped, self._unread = iterator, 0, 0
        if self._length and self._skipped:
            found = self._skipped < self._length
            self._unread += found
        else:
            found = self._read(iterator) is not None
            rereading.add(found)
        self._skipped += found
        return found

    def catch_up(self, iterator: Iterator[Nest], rereading: Rereading) -> None:
        for _ in range(self._unread if iterator is self._pass else 0):
            next(iterator, None)
            rereading.add(1)
        self._pass, self._skipped, self._unread = None, 0, 0
