"""The base class of the runners, of which there is one for each kind of strategy."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import keras
import tensorflow as tf

from tf_generic_adam._compat import distribute as _private
from tf_generic_adam.distribute._cluster.cluster import Cluster
from tf_generic_adam.distribute._cluster.threads import Result
from tf_generic_adam.distribute._loop.batches import BatchSource, GlobalBatches, InputPipeline
from tf_generic_adam.distribute._loop.per_worker_batches import PerWorkerBatches
from tf_generic_adam.distribute._step.changes import Counts
from tf_generic_adam.distribute._step.metrics import metrics_of
from tf_generic_adam.distribute._step.replica_batch import Nest
from tf_generic_adam.distribute._step.step import Step


class RoundResult(NamedTuple):
    """What a round returns."""

    counts: Counts
    # The logs, or the outputs of `predict_step`.
    result: Nest


class Requests(NamedTuple):
    """What a process asks all to do after a round."""

    save: bool = False
    exit: bool = False


# Called with what the source has fetched, and whether this process wants to stop training.
RoundFunction: TypeAlias = Callable[[Nest, bool], RoundResult]


class Runner:
    """Runs a model's rounds on the replicas of its strategy.

    A subclass must `compile` a round. The other methods are written for a single process.
    """

    # Whether other processes run the user's script as well, and so have callbacks of their own.
    is_multi_client = False

    def __init__(self, model: keras.Model, cluster: Cluster | None) -> None:
        self.model, self.cluster, self.strategy = model, cluster, model.distribute_strategy
        self.is_chief = cluster is None or cluster.is_chief
        # These hold iterators on the workers, which must be made again when one is restarted.
        self.per_worker_sources: list[PerWorkerBatches] = []
        # Gives what this process asks for just now.
        self.own_requests: Callable[[], Requests] = Requests

    def pipelines(self) -> list[InputPipeline]:
        """The input pipelines that this process drives."""
        return [InputPipeline(tf.distribute.InputContext(), None, range(1))]

    def global_source(self, spec: Nest, can_skip_unread: Callable[[], bool]) -> BatchSource:
        """The source that divides the batches of Keras' loop among the replicas."""
        replicas = self.pipelines()[0].context.num_replicas_in_sync
        return GlobalBatches(spec, replicas, can_skip_unread)

    def build(self, step: Step) -> None:
        """Builds the model, and in a cluster moves its metrics' variables to this process."""
        step.build(self.strategy)
        for metric in metrics_of(self.model) if self.cluster else ():
            for variable in metric.variables:
                # Otherwise reading a metric, as saving the model does, would involve other tasks.
                if isinstance(variable.value, tf.distribute.DistributedValues) or (
                    "/job:ps/" in variable.value.device
                ):
                    _private.move(variable, tf.Variable(tf.zeros(variable.shape, variable.dtype)))

    def compile(self, step: Step, source: BatchSource) -> RoundFunction:
        """Traces a round of `step` on batches from `source`, and returns its function."""
        raise NotImplementedError

    def requests(self) -> Requests:
        """What any process asks for after the latest round. All get the same answer."""
        return self.own_requests()

    def all_gather(self, number: int, is_timed: bool = True) -> list[int]:
        """Each process's `number`, of those that run the script. All of them must call this.

        Without `is_timed`, the others may take any time to get here.
        """
        return [number]

    def with_timeout(self, call: Callable[[], Result], is_timed: bool = True) -> Result:
        """Runs a call that may wait for other tasks, and raises if one is lost or too slow.

        Without `is_timed`, it may take any time for as long as all tasks answer.
        """
        if self.cluster is None:
            return call()
        return self.cluster.with_timeout(call) if is_timed else self.cluster.while_alive(call)

    def with_variables(self, call: Callable[[], Result]) -> Result:
        """Runs a call that reads or writes the variables, which involves no other worker."""
        return call()

    def with_retries(self, call: Callable[[], Result], is_timed: bool = True) -> Result:
        """Runs a call that is safe to repeat. Only a parameter server's runner ever repeats it."""
        return call()
