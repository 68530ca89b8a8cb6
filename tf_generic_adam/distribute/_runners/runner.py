"""The replicas that share each round. This is the smallest team: one replica."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import keras
import tensorflow as tf

from tf_generic_adam._compat import distribute as _private
from tf_generic_adam.distribute._cluster.cluster import Cluster
from tf_generic_adam.distribute._cluster.threads import Result
from tf_generic_adam.distribute._loop.batches import Feed, GlobalBatches, OwnBatches, Pipeline
from tf_generic_adam.distribute._step.changes import Counts
from tf_generic_adam.distribute._step.metrics import metrics_of
from tf_generic_adam.distribute._step.step import Step


class Outcome(NamedTuple):
    counts: Counts
    # The logs, or the outputs of `predict_step`.
    result: Any


# Called with what the feed has fetched, and whether this process wants to stop training.
Round: TypeAlias = Callable[[Any, bool], Outcome]


class Team:
    # Whether other processes run the script as well.
    has_other_scripts = False

    def __init__(self, model: keras.Model, cluster: Cluster | None) -> None:
        self.model, self.cluster, self.strategy = model, cluster, model.distribute_strategy
        self.is_chief = cluster is None or cluster.is_chief
        self.own_feeds: list[OwnBatches] = []

    def pipelines(self) -> list[Pipeline]:
        return [Pipeline(tf.distribute.InputContext(), None, range(1))]

    def global_feed(self, spec: Any, skips_quickly: Callable[[], bool]) -> Feed:
        replicas = self.pipelines()[0].context.num_replicas_in_sync
        return GlobalBatches(spec, replicas, skips_quickly)

    def build(self, step: Step) -> None:
        step.build(self.strategy)
        for metric in metrics_of(self.model) if self.cluster else ():
            for variable in metric.variables:
                # Or to read a metric, even to save the model, would involve other tasks.
                if isinstance(variable.value, tf.distribute.DistributedValues) or (
                    "/job:ps/" in variable.value.device
                ):
                    _private.move(variable, tf.Variable(tf.zeros(variable.shape, variable.dtype)))

    def compile(self, step: Step, feed: Feed) -> Round:
        """With one replica, Keras' own function does a round, under XLA if the model asks."""
        name = step.name.replace("step", "function")
        installed = getattr(self.model, name)
        getattr(self.model, f"make_{name}")(force=True)
        function = getattr(self.model, name)
        setattr(self.model, name, installed)
        shares = tf.function(feed.shares, autograph=False).get_concrete_function(feed.signature)

        def one_round(fetched: Any, stop: bool) -> Outcome:
            (share,) = shares(fetched)
            counts = Counts(int(share.examples), int(share.found), int(stop))
            if counts.take_effect():
                return Outcome(counts, function([share.batch]))
            if step.name == "predict_step":
                outputs = function([share.batch])
                return Outcome(counts, tf.nest.map_structure(lambda x: x[:0], outputs))
            return Outcome(counts, None)

        return one_round

    def everyones(self, number: int) -> list[int]:
        """`number` as each process that runs the script has it."""
        return [number]

    def guarded(self, call: Callable[[], Result]) -> Result:
        """Runs a call that may wait for other tasks."""
        return self.cluster.guarded(call) if self.cluster else call()

    def repeatable(self, call: Callable[[], Result]) -> Result:
        """Runs a call that may involve a parameter server's workers, which can be restarted."""
        return call()
