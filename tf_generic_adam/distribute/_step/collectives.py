"""What a step sees of the other replicas."""

import concurrent.futures
from typing import Any

import tensorflow as tf

from tf_generic_adam.distribute._step.changes import Changes, Targets, weighted

# Entering this hides whichever strategy is in scope. A new thread has none, whatever this one has.
with concurrent.futures.ThreadPoolExecutor(1) as _pool:
    NO_STRATEGY = _pool.submit(tf.distribute.get_replica_context).result()


class Peers:
    """One replica's way to the others. This base class has none."""

    # Of all replicas, and of this process's.
    index, copy, count = 0, 0, 1
    # Whether a change can be made before the step ends.
    commits_early = False

    def gather(self, value: tf.Tensor) -> list[tf.Tensor]:
        """Every replica's `value`. Their shapes may differ."""
        return [value]

    def total(self, value: tf.Tensor) -> tf.Tensor:
        return tf.add_n(self.gather(value))

    def commit(self, targets: Targets, changes: Changes) -> None:
        raise NotImplementedError

    def note_all_reduce(self) -> None:
        """Called whenever a layer involves the other replicas, which its gradient does too."""

    def note_joined_loss(self, name: str) -> None:
        """Called for each loss that needs the outputs of all replicas."""


class OwnShare(tf.distribute.ReplicaContext):
    """The context of a step: it has no strategy, so each loss is a plain mean over its share.

    The step's results are weighed by `examples` afterwards.
    """

    def __init__(self, peers: Peers, examples: tf.Tensor) -> None:
        super().__init__(NO_STRATEGY.strategy, peers.copy)
        self.peers, self.examples = peers, tf.cast(examples, tf.float32)

    @property
    def num_replicas_in_sync(self) -> int:
        return self.peers.count

    @property
    def replica_id_in_sync_group(self) -> tf.Tensor:
        return tf.constant(self.peers.index)

    def total(self, value: tf.Tensor) -> tf.Tensor:
        """The sum over the replicas that have examples. No gradient flows through it."""
        own = weighted(tf.stop_gradient(value), tf.sign(self.examples))
        return tf.cast(self.peers.total(own), value.dtype)

    def joined(self, rows: tf.Tensor) -> tf.Tensor:
        """All replicas' rows, padded to one shape. A gradient flows to this replica's alone."""
        own = rows[: tf.where(self.examples > 0, tf.shape(rows)[0], 0)]
        parts = list(self.peers.gather(tf.stop_gradient(own)))
        parts[self.peers.index] = own
        if not rows.shape[1:].is_fully_defined():
            shapes = [tf.shape(part) * ([0] + [1] * (rows.shape.rank - 1)) for part in parts]
            gaps = [tf.reduce_max(shapes, 0) - shape for shape in shapes]
            pairs = zip(parts, gaps, strict=True)
            parts = [tf.pad(part, gap[:, None] * [0, 1]) for part, gap in pairs]
        return tf.ensure_shape(tf.concat(parts, 0), [None, *rows.shape[1:]])

    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        """For synchronized batch normalization, and layers like it."""

        def one(x: tf.Tensor) -> tf.Tensor:
            total = self._shared(with_gradient_of(x, self.total(x)))
            is_mean = str(reduce_op).upper().endswith("MEAN")
            return total / self.total(tf.ones((), x.dtype)) if is_mean else total

        return tf.nest.map_structure(lambda x: one(tf.convert_to_tensor(x)), value)

    def all_gather(self, value: Any, axis: int, options: Any = None) -> Any:
        def one(x: tf.Tensor) -> tf.Tensor:
            swap = tf.experimental.numpy.swapaxes
            return swap(self._shared(self.joined(swap(x, 0, axis))), 0, axis)

        return tf.nest.map_structure(one, value)

    def _shared(self, value: tf.Tensor) -> tf.Tensor:
        """A value that all replicas use gets all their gradients, each by its own weight."""
        self.peers.note_all_reduce()

        def backward(gradient: tf.Tensor) -> tf.Tensor:
            total = self.peers.total(weighted(tf.convert_to_tensor(gradient), self.examples))
            own = tf.math.divide_no_nan(total, tf.cast(self.examples, total.dtype))
            return tf.cast(own, gradient.dtype)

        return tf.custom_gradient(lambda x: (tf.identity(x), backward))(value)


def with_gradient_of(source: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """`value`, whose gradient goes to `source`."""
    return tf.custom_gradient(lambda x, y: (tf.identity(y), lambda g: (g, None)))(source, value)
