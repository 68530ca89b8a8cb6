"""The replica context in which a step is traced."""

import concurrent.futures
from typing import Any

import tensorflow as tf

from tf_generic_adam.distribute._step.changes import weighted
from tf_generic_adam.distribute._step.collectives import Collectives

# The default replica context. Entering it hides whichever strategy is in scope. It is fetched on
# a new thread, since this module may be imported inside a scope.
with concurrent.futures.ThreadPoolExecutor(1) as _pool:
    NO_STRATEGY = _pool.submit(tf.distribute.get_replica_context).result()


class StepContext(tf.distribute.ReplicaContext):
    """What `tf.distribute.get_replica_context()` gives inside a step.

    It has no strategy, so Keras computes each loss as a plain mean over this replica's examples,
    and does not divide it by the number of replicas. The results are weighted by `examples`
    afterwards. Layers that ask for other replicas reach them through `collectives`.
    """

    def __init__(self, collectives: Collectives, examples: tf.Tensor) -> None:
        super().__init__(NO_STRATEGY.strategy, collectives.local_index)
        self.collectives, self.examples = collectives, tf.cast(examples, tf.float32)

    @property
    def num_replicas_in_sync(self) -> int:
        return self.collectives.count

    @property
    def replica_id_in_sync_group(self) -> tf.Tensor:
        return tf.constant(self.collectives.index)

    def total(self, value: tf.Tensor) -> tf.Tensor:
        """The sum over the replicas that have examples. No gradient flows through it."""
        own = weighted(tf.stop_gradient(value), tf.sign(self.examples))
        return tf.cast(self.collectives.all_reduce_sum(own), value.dtype)

    def joined(self, rows: tf.Tensor) -> tf.Tensor:
        """All replicas' rows, padded to one shape. A gradient flows to this replica's alone."""
        own = rows[: tf.where(self.examples > 0, tf.shape(rows)[0], 0)]
        parts = list(self.collectives.all_gather(tf.stop_gradient(own)))
        parts[self.collectives.index] = own
        if not rows.shape[1:].is_fully_defined():
            shapes = [tf.shape(part) * ([0] + [1] * (rows.shape.rank - 1)) for part in parts]
            gaps = [tf.reduce_max(shapes, 0) - shape for shape in shapes]
            pairs = zip(parts, gaps, strict=True)
            parts = [tf.pad(part, gap[:, None] * [0, 1]) for part, gap in pairs]
        return tf.ensure_shape(tf.concat(parts, 0), [None, *rows.shape[1:]])

    def all_reduce(
        self, reduce_op: tf.distribute.ReduceOp | str, value: Any, options: Any = None
    ) -> Any:
        """A sum or mean over the replicas, with a gradient, as for synchronized normalization."""

        def one(x: tf.Tensor) -> tf.Tensor:
            total = self._shared(with_gradient_of(x, self.total(x)))
            is_mean = str(reduce_op).upper().endswith("MEAN")
            return total / self.total(tf.ones((), x.dtype)) if is_mean else total

        return tf.nest.map_structure(lambda x: one(tf.convert_to_tensor(x)), value)

    def all_gather(self, value: Any, axis: int, options: Any = None) -> Any:
        """All replicas' values, concatenated along `axis`, with a gradient."""

        def one(x: tf.Tensor) -> tf.Tensor:
            swap = tf.experimental.numpy.swapaxes
            return swap(self._shared(self.joined(swap(x, 0, axis))), 0, axis)

        return tf.nest.map_structure(one, value)

    def _shared(self, value: tf.Tensor) -> tf.Tensor:
        """`value`, which all replicas use, with a gradient that sums all of theirs.

        Each replica's gradient counts by its examples. The sum is divided by this replica's, since
        it is about to be weighted by them again.
        """
        self.collectives.note_all_reduce()

        def backward(gradient: tf.Tensor) -> tf.Tensor:
            total = self.collectives.all_reduce_sum(
                weighted(tf.convert_to_tensor(gradient), self.examples)
            )
            own = tf.math.divide_no_nan(total, tf.cast(self.examples, total.dtype))
            return tf.cast(own, gradient.dtype)

        return tf.custom_gradient(lambda x: (tf.identity(x), backward))(value)


def step_context() -> StepContext | None:
    """The context of the step that this thread is tracing, if any."""
    context = tf.distribute.get_replica_context()
    return context if isinstance(context, StepContext) else None


def with_gradient_of(source: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """`value`, whose gradient goes to `source`."""
    return tf.custom_gradient(lambda x, y: (tf.identity(y), lambda g: (g, None)))(source, value)
