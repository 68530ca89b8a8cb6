"""A synchronous round: gather every worker's share at the same weights, then commit their sum."""

from collections.abc import Callable
from typing import Any, TypeVar

import keras
import tensorflow as tf

from tf_generic_adam import _checks
from tf_generic_adam._compat import distribute as _private
from tf_generic_adam.distribute._cluster import Cluster
from tf_generic_adam.distribute._feeds import Feed, GlobalBatches, OwnBatches, Pipeline
from tf_generic_adam.distribute._share import Results, Share

Logs = dict[str, Any]
Result = TypeVar("Result")
# Runs the next round and returns its logs, or None when the pass is over.
Round = Callable[[], Logs | None]


class Rounds:
    """What the strategies have in common."""

    def __init__(self, model: keras.Model, cluster: Cluster | None) -> None:
        self.model, self.cluster, self.strategy = model, cluster, model.distribute_strategy
        self.is_chief = cluster is None or cluster.is_chief
        self.feeds: list[Feed] = []

    def pipelines(self) -> list[Pipeline]:
        raise NotImplementedError

    def compile(self, share: Share, feed: Feed) -> Round:
        raise NotImplementedError

    def broadcast(self, value: Any, spec: Any) -> Any:
        """The chief's `value`, which is None or fits `spec`."""
        return value

    def any(self, flag: bool) -> bool:
        """Whether `flag` is set in any process that runs the script."""
        return flag

    def guarded(self, call: Callable[[], Result]) -> Result:
        """Runs a call that involves other tasks."""
        if self.cluster is None:
            return call()
        try:
            return self.cluster.within_timeout(call)
        except tf.errors.OpError as error:
            # A parameter server's worker can come back. Any other task took state with it.
            jobs = ["ps"] if "ps" in self.cluster.jobs else self.cluster.jobs
            if lost := self.cluster.silent(*jobs):
                raise ConnectionError(
                    f"Lost {', '.join(lost)}. Start the whole cluster again: with `checkpoint_dir` "
                    "it goes on from the last finished epoch."
                ) from error
            raise

    def with_workers(self, call: Callable[[], Result]) -> Result:
        """Runs a call that may involve a parameter server's workers, and can be repeated."""
        return call()

    def feed(self, name: str, data: Any) -> Feed:
        if isinstance(data, tf.data.Dataset):
            self.feeds.append(GlobalBatches(data, self.pipelines(), self.is_chief, self.broadcast))
        elif callable(data):
            self.feeds.append(self.with_workers(lambda: OwnBatches(data, self.pipelines(), name)))
        else:
            expected = "a batched tf.data.Dataset, or a function of tf.distribute.InputContext"
            _checks.refuse(name, type(data), expected)
        return self.feeds[-1]

    def build(self, feed: Feed) -> None:
        with self.strategy.scope():
            _private.build(self.model, feed.element_spec)
        for variable in self.model.metrics_variables:
            if variable.aggregation != "sum":
                raise ValueError(
                    f"`distribute.fit` adds up the workers' metrics, so it cannot honour "
                    f"'{variable.path}' with aggregation='{variable.aggregation}'. Use 'sum'."
                )
            if self.cluster:
                # Or to read a metric, even to save the model, would involve other tasks.
                _private.move(variable, tf.Variable(tf.zeros(variable.shape, variable.dtype)))

    def loss_scale(self) -> tf.Tensor:
        return tf.cast(self.model.optimizer.scale_loss(tf.ones(())), tf.float64)

    def commit(self, share: Share, results: Results) -> Logs:
        """Applies summed results.

        This runs outside the strategy's scope. There, any Keras optimizer takes the gradients
        as they are, and updates every copy of the variables.
        """
        for i, value in results.states.items():
            share.variables[i].assign(value)
        if share.training:
            gradients = {id(share.variables[i]): g for i, g in results.gradients.items()}
            weights = self.model.trainable_variables
            self.model.optimizer.apply([gradients.get(id(w)) for w in weights], weights)
        totals = []
        for i, variable in enumerate(self.model.metrics_variables):
            first = self.strategy.experimental_local_results(variable.value)[0]
            totals.append((variable, tf.convert_to_tensor(first.assign_add(results.metrics[i]))))
        with keras.StatelessScope(totals):
            return dict(self.model.get_metrics_result())
