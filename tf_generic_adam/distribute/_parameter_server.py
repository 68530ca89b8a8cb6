"""Rounds under `ParameterServerStrategy`.

One function has the workers compute their shares and the ps tasks sum them. It changes no
variable, so it can be repeated when a worker fails. A second function, in which no worker takes
part, then commits the sums where they lie. So no update is lost or applied twice.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_generic_adam._compat import distribute as _private
from tf_generic_adam.distribute._cluster import Cluster
from tf_generic_adam.distribute._feeds import Feed, Pipeline
from tf_generic_adam.distribute._rounds import Logs, Result, Round, Rounds
from tf_generic_adam.distribute._share import Results, Share

# How often one round is tried again although every task answers.
_RETRIES = 4


class ParameterServer(Rounds):
    cluster: Cluster

    def __init__(self, model: keras.Model, cluster: Cluster) -> None:
        super().__init__(model, cluster)
        _private.keep_remote_functions()

    def pipelines(self) -> list[Pipeline]:
        count = len(self.cluster.jobs["worker"])
        return [
            Pipeline(tf.distribute.InputContext(count, i, count), f"{_worker(i)}/device:CPU:0", [i])
            for i in range(count)
        ]

    def compile(self, share: Share, feed: Feed) -> Round:
        homes = [variable.value.device for variable in share.variables]

        def gather(arguments: Any) -> tuple[tf.Tensor, Results]:
            values = [tf.convert_to_tensor(variable.value) for variable in share.variables]
            batches, counts, shares = feed.deal(arguments), [], []
            for i, batch in enumerate(batches):
                with _on_worker(i, values, homes):
                    counts.append(share.counts(values, batch))
            totals, scale = tf.add_n(counts), self.loss_scale()
            for i, batch in enumerate(batches):
                with _on_worker(i, values, homes):
                    shares.append(share.compute(values, batch, totals, tf.constant(i), scale))
            gradients, states, metrics = zip(*shares, strict=True)
            here = ["/job:chief/replica:0/task:0/device:CPU:0"] * len(metrics[0])
            results = Results(_sum(gradients, homes), _sum(states, homes), _sum(metrics, here))
            with tf.device(here[0]):
                goes_on = totals[0] > 0
            _private.leave_results_in_place()
            return goes_on, results

        gathered = tf.function(gather, autograph=False).get_concrete_function(feed.signature())
        commit = tf.function(lambda results: self.commit(share, results), autograph=False)
        specs = tf.nest.map_structure(tf.type_spec_from_value, gathered.structured_outputs[1])
        committed = commit.get_concrete_function(specs)

        def next_round() -> Logs | None:
            if share.training and self.model.stop_training:
                return None
            if not feed.advance():
                return None
            goes_on, results = self.with_workers(lambda: gathered(feed.arguments))
            return self.guarded(lambda: committed(results)) if goes_on else None

        return next_round

    def with_workers(self, call: Callable[[], Result]) -> Result:
        """Runs `call`, again after each time that a worker has failed and come back."""
        try:
            return self.guarded(call)
        except tf.errors.OpError as error:
            last = error
        for _ in range(_RETRIES):
            self.cluster.wait_for("worker")
            try:
                self.guarded(_private.reconnect)
                for feed in self.feeds:
                    self.guarded(feed.reopen)
                return self.guarded(call)
            except tf.errors.OpError as error:
                last = error
        raise last


def _worker(index: int) -> str:
    return f"/job:worker/replica:0/task:{index}"


@contextlib.contextmanager
def _on_worker(index: int, values: list[tf.Tensor], homes: list[str]) -> Iterator[None]:
    """Places operations on a worker, but looks rows up where their table lies."""
    tables = {value.ref(): home for value, home in zip(values, homes, strict=True)}

    def place(op: tf.Operation) -> str:
        if op.type in ("GatherV2", "Shape") and op.inputs[0].ref() in tables:
            return tables[op.inputs[0].ref()]
        return op.device or _worker(index)

    with tf.compat.v1.get_default_graph().device(place):
        yield


def _sum(shares: tuple[dict[int, Any], ...], homes: list[str]) -> dict[int, Any]:
    """Sums the workers' results, each where it will be used. Rows stay rows."""
    sums = {}
    for i in shares[0]:
        parts = [share[i] for share in shares]
        with tf.device(homes[i]):
            if isinstance(parts[0], tf.IndexedSlices):
                values = tf.concat([part.values for part in parts], 0)
                indices = tf.concat([part.indices for part in parts], 0)
                sums[i] = tf.IndexedSlices(values, indices, tf.identity(parts[0].dense_shape))
            else:
                sums[i] = tf.identity(tf.add_n(parts))  # Of one part, `add_n` makes no operation.
    return sums
