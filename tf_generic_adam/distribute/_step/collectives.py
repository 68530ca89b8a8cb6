"""The operations by which one replica exchanges tensors with the others during a step."""

import tensorflow as tf

from tf_generic_adam.distribute._step.changes import Changes, Destinations


class Collectives:
    """One replica's collective operations. This base class is for a replica that is alone."""

    # This replica's number among all, its number within this process, and how many there are.
    index, local_index, count = 0, 0, 1
    # Whether a change can be made before the step ends.
    can_commit_mid_step = False

    def all_gather(self, value: tf.Tensor) -> list[tf.Tensor]:
        """Every replica's `value`, in the replicas' order. Their shapes may differ."""
        return [value]

    def all_reduce_sum(self, value: tf.Tensor) -> tf.Tensor:
        """The sum of every replica's `value`."""
        return tf.add_n(self.all_gather(value))

    def commit(self, destinations: Destinations, changes: Changes) -> None:
        """Sums `changes` over the replicas and makes them at once. Needs `can_commit_mid_step`."""
        raise NotImplementedError

    def note_all_reduce(self) -> None:
        """Told that a layer uses other replicas, so that a runner can refuse it."""

    def note_joined(self, what: str) -> None:
        """Told that a loss or metric needs all replicas' outputs, so that a runner can warn."""
