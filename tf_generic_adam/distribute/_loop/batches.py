"""Where each round's batches come from, and how to find the same place in the data again."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

# Once read through, these start every pass as they would after reading a single batch.
_RESTARTING = re.compile(
    "(Tensor|TensorSlice|Range|TFRecord|TextLine|Options|Prefetch|Zip|Shard|Take|Skip|Filter|Cache"
    "|Shuffle|Unbatch|AssertCardinality|FlatMap|(Parallel|Padded)?(Map|Batch|Interleave))Dataset"
)
_STATEFUL = re.compile("Random|Shuffle|Rng|PyFunc|Assign")


class Pipeline(NamedTuple):
    """An input pipeline that this process drives."""

    context: tf.distribute.InputContext
    # The task that reads it, if that is not this one.
    device: str | None
    # The numbers of the replicas that it feeds.
    replicas: range


class Share(NamedTuple):
    """A replica's part of a round. Many layers fail on no examples, so it then has a spare."""

    batch: Any
    examples: tf.Tensor
    # False once the replica's data has ended.
    found: tf.Tensor


class Position(NamedTuple):
    passes: int = 0
    # Within the latest pass, and in the longest earlier one.
    rounds: int = 0
    longest: int = 0


class Feed:
    # Of a batch, and of what `fetch` returns.
    spec: Any
    signature: Any

    def begin(self) -> None:
        """Called before each epoch, and before each evaluation."""

    def fetch(self, iterator: Iterator[Any]) -> Any:
        """What the next round is called with, or None if the data is known to have ended."""
        raise NotImplementedError

    def shares(self, fetched: Any) -> list[Share]:
        """Inside the round's function: one for each replica that this process drives."""
        raise NotImplementedError

    def skip(self, iterator: Iterator[Any]) -> bool:
        """Passes a round of an epoch that an earlier run has trained. False at the data's end."""
        return True

    def restarts(self) -> bool:
        """Called when no replica had a batch. Whether the epoch goes on with a new pass."""
        return False


class GlobalBatches(Feed):
    """The batches that Keras' loop reads. Each replica takes a slice of each."""

    def __init__(self, spec: Any, replicas: int, skips_quickly: Callable[[], bool]) -> None:
        self.spec = self.signature = any_batch_size(spec)
        self._replicas, self._skips_quickly = replicas, skips_quickly
        self._skipped = self._length = 0

    def begin(self) -> None:
        if self._skipped and not self._length and self._skips_quickly():
            self._length = self._skipped
        self._skipped = 0

    def fetch(self, iterator: Iterator[Any]) -> Any:
        return next(iterator, None)

    def shares(self, fetched: Any) -> list[Share]:
        size, shares = _batch_size(fetched), []
        batch = _or_spare(size > 0, lambda: fetched, self.spec)
        for replica in range(self._replicas):
            start, stop = (-(-size * i // self._replicas) for i in (replica, replica + 1))
            last = tf.maximum(stop, 1)
            rows = slice(tf.minimum(start, last - 1), last)
            own = tf.nest.map_structure(lambda x, rows=rows: x[rows], batch)
            shares.append(Share(own, stop - start, tf.constant(True)))
        return shares

    def skip(self, iterator: Iterator[Any]) -> bool:
        if self._length and self._skipped:
            found = self._skipped < self._length
        else:
            found = next(iterator, None) is not None
        self._skipped += found
        return found


class OwnBatches(Feed):
    """A dataset for each pipeline. One that has run out contributes no examples."""

    def __init__(
        self, datasets: list[tf.data.Dataset], pipelines: list[Pipeline], goes_on: bool
    ) -> None:
        """With `goes_on`, an epoch starts where the one before it ended."""
        self._originals, self._pipelines, self._goes_on = datasets, pipelines, goes_on
        self.spec = any_batch_size(datasets[0].element_spec)
        self.signature = [tf.data.IteratorSpec(dataset.element_spec) for dataset in datasets]
        self.position, self._epoch_start = Position(), Position()
        self._iterators: list[tf.data.Iterator] = []

    def seek(self, position: Position) -> None:
        """Makes the datasets anew, on their tasks, and reads them up to `position`."""
        pairs = zip(self._originals, self._pipelines, strict=True)
        self._datasets = [_on_task(dataset, pipeline.device) for dataset, pipeline in pairs]
        quickly = position.passes > 2 and all(map(restarts_plainly, self._originals))
        for number in range(1, position.passes + 1):
            self._iterators = [*map(iter, self._datasets)]
            earlier = 1 if quickly and number > 1 else position.longest + 1
            rounds = position.rounds if number == position.passes else earlier
            for pipeline, iterator in zip(self._pipelines, self._iterators, strict=True):
                with tf.device(pipeline.device):
                    _advance(iterator, tf.constant(rounds * len(pipeline.replicas), tf.int64))
        self.position = position

    def begin(self) -> None:
        if not (self._goes_on and self.position.passes):
            self._start_pass()
        self._epoch_start = self.position

    def restarts(self) -> bool:
        # The last epoch has ended where the data did.
        if ended_before := self.position == self._epoch_start and self.position.rounds > 0:
            self._start_pass()
        return ended_before

    def _start_pass(self) -> None:
        self._iterators = [*map(iter, self._datasets)]
        passes, rounds, longest = self.position
        self.position = Position(passes + 1, 0, max(rounds, longest))

    def count_round(self) -> None:
        self.position = self.position._replace(rounds=self.position.rounds + 1)

    def fetch(self, iterator: Iterator[Any]) -> Any:
        return self._iterators

    def shares(self, fetched: Any) -> list[Share]:
        shares = []
        for pipeline, iterator in zip(self._pipelines, fetched, strict=True):
            with tf.device(pipeline.device or "/cpu:0"):
                shares += [self._next(iterator) for _ in pipeline.replicas]
        return shares

    def _next(self, iterator: tf.data.Iterator) -> Share:
        optional = iterator.get_next_as_optional()
        found = optional.has_value()
        batch = _or_spare(found, optional.get_value, self.spec)
        size = tf.where(found, _batch_size(batch), 0)
        return Share(_or_spare(size > 0, lambda: batch, self.spec), size, found)


def restarts_plainly(dataset: tf.data.Dataset) -> bool:
    """Whether a pass depends on how many came before it, but not on how far they were read."""
    try:
        graph = tf.compat.v1.GraphDef.FromString(_graph_of(dataset).numpy())
    except tf.errors.OpError:
        return False
    inner = [node.op for function in graph.library.function for node in function.node_def]
    stages = [op for op in (*(node.op for node in graph.node), *inner) if "Dataset" in op]
    is_known = bool(stages) and all(map(_RESTARTING.match, stages))
    return is_known and not any(map(_STATEFUL.search, inner))


def _graph_of(dataset: tf.data.Dataset) -> tf.Tensor:
    return tf.raw_ops.DatasetToGraphV2(
        input_dataset=tf.data.experimental.to_variant(dataset),
        external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE.value,
        strip_device_assignment=True,
    )


def _on_task(dataset: tf.data.Dataset, device: str | None) -> tf.data.Dataset:
    """The dataset, rebuilt from its graph on another task, which then does the reading."""
    if device is None:
        return dataset
    graph = _graph_of(dataset)
    with tf.device(device):
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph)
        return tf.data.experimental.from_variant(variant, dataset.element_spec)


@tf.function(autograph=False, reduce_retracing=True)
def _advance(iterator: tf.data.Iterator, count: tf.Tensor) -> None:
    def skip(left: tf.Tensor) -> list[tf.Tensor]:
        return [tf.where(iterator.get_next_as_optional().has_value(), left - 1, 0)]

    tf.while_loop(lambda left: left > 0, skip, [count], parallel_iterations=1)


def _batch_size(batch: Any) -> tf.Tensor:
    first = tf.nest.flatten(batch)[0]
    return first.nrows(tf.int32) if isinstance(first, tf.RaggedTensor) else tf.shape(first)[0]


def _or_spare(condition: tf.Tensor, batch: Callable[[], Any], spec: Any) -> Any:
    def with_any_size(x: Any, spec: Any) -> Any:
        # With a static batch size, Keras would weigh a replica's metrics differently.
        is_static = tf.is_symbolic_tensor(x) and x.shape[0] is not None
        return tf.compat.v1.placeholder_with_default(x, spec.shape) if is_static else x

    chosen = tf.cond(condition, batch, lambda: spare_example(spec))
    return tf.nest.map_structure(with_any_size, chosen, spec)


def spare_example(spec: Any) -> Any:
    """A batch of one example."""

    def one(spec: Any) -> Any:
        zeros = tf.zeros([1, *(1 if n is None else n for n in spec.shape[1:])], spec.dtype)
        if isinstance(spec, tf.RaggedTensorSpec):
            splits = spec.row_splits_dtype
            return tf.RaggedTensor.from_tensor(
                zeros, ragged_rank=spec.ragged_rank, row_splits_dtype=splits
            )
        return zeros

    return tf.nest.map_structure(one, spec)


def any_batch_size(element_spec: Any) -> Any:
    def one(spec: Any) -> Any:
        if not isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec) or not spec.shape.rank:
            raise ValueError(
                "`distribute` needs batches of dense or ragged tensors of known rank. Did you "
                f"call `.batch(...)`? Received elements of {element_spec}"
            )
        shape = [None, *spec.shape[1:]]
        if isinstance(spec, tf.RaggedTensorSpec):
            return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
        return tf.TensorSpec(shape, spec.dtype)

    return tf.nest.map_structure(one, element_spec)
