"""Where each round's batches come from, and how to find the same place in the data again."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tf_generic_adam import _checks
from tf_generic_adam._compat.distribute import on_device


class Pipeline(NamedTuple):
    """An input pipeline that this process drives."""

    context: tf.distribute.InputContext
    device: str
    # The numbers of the workers or replicas that read from it.
    workers: list[int]


class Dealt(NamedTuple):
    """A worker's batch. Many layers fail on an empty one, so that is one spare example."""

    batch: Any
    examples: tf.Tensor

    def without_spare(self) -> Any:
        return _slice(self.batch, 0, self.examples)


class Feed:
    """Counts passes over the data, and rounds within a pass."""

    element_spec: Any
    # Rounds in a pass, or a negative `tf.data` cardinality.
    length: int
    # What the round's function is called with, and hands to `deal`.
    arguments: Any

    def __init__(self) -> None:
        self.passes = self.rounds = 0

    def start_pass(self) -> None:
        self._open()
        self.passes, self.rounds = self.passes + 1, 0

    def seek(self, passes: int, rounds: int) -> None:
        """From the start of new data, goes to where `passes` and `rounds` once stood."""
        # A dataset reshuffles for each iterator, so the earlier ones are made as well.
        for earlier in range(passes - 1, -1, -1):
            self._open()
            self._skip(1 if earlier else rounds)
        self.passes, self.rounds = passes, rounds

    def reopen(self) -> None:
        """Recovers from the loss of a worker."""

    def advance(self) -> bool:
        """Sets `arguments` for the next round. False if the pass is known to be over."""
        return True

    def signature(self) -> Any:
        raise NotImplementedError

    def deal(self, arguments: Any) -> list[Dealt]:
        """Inside the round's function: a batch for each worker of this process's pipelines."""
        raise NotImplementedError

    def _open(self) -> None:
        raise NotImplementedError

    def _skip(self, rounds: int) -> None:
        raise NotImplementedError


class GlobalBatches(Feed):
    """One dataset, read by the chief. Each worker takes a slice of each batch."""

    def __init__(
        self,
        dataset: tf.data.Dataset,
        pipelines: list[Pipeline],
        is_chief: bool,
        broadcast: Callable[[Any, Any], Any],
    ) -> None:
        super().__init__()
        self.element_spec, self.length = _any_batch_size(dataset), int(dataset.cardinality())
        self._dataset, self._pipelines = dataset if is_chief else (), pipelines
        self._broadcast = broadcast
        self._iterator: Iterator[Any] = iter(())

    def _open(self) -> None:
        self._iterator = iter(self._dataset)

    def _skip(self, rounds: int) -> None:
        next(itertools.islice(self._iterator, rounds, rounds), None)

    def advance(self) -> bool:
        self.arguments = self._broadcast(next(self._iterator, None), self.element_spec)
        return self.arguments is not None

    def signature(self) -> Any:
        return self.element_spec

    def deal(self, arguments: Any) -> list[Dealt]:
        size, count = _batch_size(arguments), self._pipelines[0].context.num_replicas_in_sync
        dealt = []
        for worker in (worker for pipeline in self._pipelines for worker in pipeline.workers):
            start, stop = (-(-size * i // count) for i in (worker, worker + 1))
            first = tf.minimum(start, stop - 1)
            dealt.append(Dealt(_slice(arguments, first, stop), stop - start))
        return dealt


class OwnBatches(Feed):
    """A dataset on each worker. One that has run out contributes no examples."""

    def __init__(self, make: Callable[..., Any], pipelines: list[Pipeline], name: str) -> None:
        super().__init__()
        self._make, self._pipelines, self._name = make, pipelines, name
        self._make_datasets()
        self.element_spec = _any_batch_size(self._datasets[0])

    def _make_datasets(self) -> None:
        self._datasets = []
        for pipeline in self._pipelines:
            dataset = self._make(pipeline.context)
            if not isinstance(dataset, tf.data.Dataset):
                _checks.refuse(self._name, dataset, "a function that returns a tf.data.Dataset")
            endless = int(dataset.cardinality()) == tf.data.INFINITE_CARDINALITY
            self.length = tf.data.INFINITE_CARDINALITY if endless else tf.data.UNKNOWN_CARDINALITY
            self._datasets.append(on_device(dataset, pipeline.device))

    def reopen(self) -> None:
        self._make_datasets()
        self.seek(self.passes, self.rounds)

    def _open(self) -> None:
        self.arguments = [iter(dataset) for dataset in self._datasets]

    def _skip(self, rounds: int) -> None:
        for pipeline, iterator in zip(self._pipelines, self.arguments, strict=True):
            with tf.device(pipeline.device):
                _advance(iterator, tf.constant(rounds * len(pipeline.workers)))

    def signature(self) -> Any:
        return [tf.data.IteratorSpec(dataset.element_spec) for dataset in self._datasets]

    def deal(self, arguments: Any) -> list[Dealt]:
        batches = []
        for pipeline, iterator in zip(self._pipelines, arguments, strict=True):
            with tf.device(pipeline.device):
                batches += [self._next(iterator) for _ in pipeline.workers]
        return batches

    def _next(self, iterator: tf.data.Iterator) -> Dealt:
        found = iterator.get_next_as_optional()
        batch = tf.cond(found.has_value(), found.get_value, lambda: _zeros(self.element_spec))
        return Dealt(batch, tf.where(found.has_value(), _batch_size(batch), 0))


@tf.function(autograph=False, reduce_retracing=True)
def _advance(iterator: tf.data.Iterator, count: tf.Tensor) -> None:
    def skip(left: tf.Tensor) -> list[tf.Tensor]:
        return [tf.where(iterator.get_next_as_optional().has_value(), left - 1, 0)]

    tf.while_loop(lambda left: left > 0, skip, [count], parallel_iterations=1)


def _batch_size(batch: Any) -> tf.Tensor:
    first = next(x for x in tf.nest.flatten(batch) if x is not None)
    return first.nrows(tf.int32) if isinstance(first, tf.RaggedTensor) else tf.shape(first)[0]


def _zeros(element_spec: Any) -> Any:
    """A batch of one example."""

    def one(spec: Any) -> Any:
        zeros = tf.zeros([1, *(1 if n is None else n for n in spec.shape[1:])], spec.dtype)
        if isinstance(spec, tf.RaggedTensorSpec):
            splits = spec.row_splits_dtype
            return tf.RaggedTensor.from_tensor(
                zeros, ragged_rank=spec.ragged_rank, row_splits_dtype=splits
            )
        return zeros

    return tf.nest.map_structure(one, element_spec)


def _slice(batch: Any, start: tf.Tensor, stop: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda x: x[start:stop], batch)


def _any_batch_size(dataset: tf.data.Dataset) -> Any:
    def one(spec: Any) -> Any:
        if not isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec) or not spec.shape.rank:
            raise ValueError(
                "`distribute.fit` needs batches of dense or ragged tensors of known rank. Did you "
                f"call `.batch(...)`? Received elements of {dataset.element_spec}"
            )
        shape = [None, *spec.shape[1:]]
        if isinstance(spec, tf.RaggedTensorSpec):
            return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
        return tf.TensorSpec(shape, spec.dtype)

    return tf.nest.map_structure(one, dataset.element_spec)
