"""Rounds under `ParameterServerStrategy`.

One function has the workers compute their shares and the ps tasks sum them. It changes no
variable, so it can be repeated when a worker fails. A second function, in which no worker takes
part, then commits the sums where they lie. So no update is lost or applied twice.
"""

import atexit
import contextlib
import functools
import gc
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_generic_adam.distribute._cluster.cluster import Cluster
from tf_generic_adam.distribute._cluster.threads import Result
from tf_generic_adam.distribute._loop.batches import Feed, Pipeline, Share
from tf_generic_adam.distribute._refusals import refuse
from tf_generic_adam.distribute._runners.runner import Outcome, Round, Team
from tf_generic_adam.distribute._step.changes import Changes, Counts, Targets, commit, copy_of
from tf_generic_adam.distribute._step.collectives import Peers
from tf_generic_adam.distribute._step.step import Step, Traced

# How often one round is tried again although every task answers.
_RETRIES = 4
_CHIEF = "/job:chief/replica:0/task:0/device:CPU:0"


class ParameterServer(Team):
    cluster: Cluster

    def pipelines(self) -> list[Pipeline]:
        count = len(self.cluster.jobs["worker"])
        contexts = [tf.distribute.InputContext(count, i, count) for i in range(count)]
        return [
            Pipeline(context, f"{_worker(i)}/device:CPU:0", range(i, i + 1))
            for i, context in enumerate(contexts)
        ]

    def compile(self, step: Step, feed: Feed) -> Round:
        traces: list[Traced] = []
        scopes, predicts = contextlib.ExitStack(), step.name == "predict_step"

        def gather(fetched: Any) -> tuple[Changes, Any]:
            traces[:] = _trace_workers(step, feed.shares(fetched))
            sums = _sum([traced.changes for traced in traces], traces[0].targets)
            with tf.device(_CHIEF):
                outputs = tf.nest.map_structure(tf.identity, traces[0].outputs if predicts else ())
            # TensorFlow now adds an `Identity` for each result. Unplaced, that would fetch it.
            scopes.enter_context(tf.compat.v1.get_default_graph().device(_beside_input))
            return sums, outputs

        def finish(sums: Changes) -> dict[str, tf.Tensor]:
            commit(traces[0].targets, sums)
            return step.logs(traces[0], sums)

        gathered = tf.function(gather, autograph=False).get_concrete_function(feed.signature)
        specs = tf.nest.map_structure(_spec_of, gathered.structured_outputs[0])
        finished = tf.function(finish, autograph=False).get_concrete_function(specs)

        # Freeing a function waits for every task, so it must not happen after one has frozen.
        gc.collect()

        def next_round(fetched: Any, stop: bool) -> Outcome:
            # A worker that has come back has new iterators.
            latest = (lambda: feed.fetch(iter(()))) if feed in self.own_feeds else lambda: fetched
            sums, outputs = self.repeatable(lambda: gathered(latest()))
            counts = Counts(*sums.counts.numpy())
            logs = self.guarded(lambda: finished(sums)) if counts.take_effect() else None
            return Outcome(counts, outputs if predicts else logs)

        return next_round

    def guarded(self, call: Callable[[], Result]) -> Result:
        try:
            return super().guarded(call)
        except TimeoutError:
            atexit.register(_exit_at_once)
            raise

    def repeatable(self, call: Callable[[], Result]) -> Result:
        """Runs `call`, again after each time that a worker has failed and come back."""
        try:
            return self.guarded(call)
        except tf.errors.OpError as error:
            last = error
        for _ in range(_RETRIES):
            self.cluster.wait_for("worker")
            try:
                self.guarded(self._reconnect)
                for feed in self.own_feeds:
                    self.guarded(functools.partial(feed.seek, feed.position))
                return self.guarded(call)
            except tf.errors.OpError as error:
                last = error
        raise last

    def _reconnect(self) -> None:
        """Introduces the coordinator to tasks that were restarted."""
        tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(self.cluster.jobs), "chief")


class _Workers(Peers):
    """Workers are traced one after another. A first trace of each records what the others need."""

    def __init__(self, index: int, count: int, recorded: list[list[tf.Tensor]] | None) -> None:
        self.index, self.count, self._recorded = index, count, recorded
        self.sent: list[tf.Tensor] = []

    def gather(self, value: tf.Tensor) -> list[tf.Tensor]:
        self.sent.append(value)
        if self._recorded is None:
            return [value] * self.count
        return [each[len(self.sent) - 1] for each in self._recorded]

    def note_all_reduce(self) -> None:
        refuse(
            "`synchronized=True`, or any layer that calls on other replicas, on a parameter server",
            "Use plain batch normalization, or run on workers alone.",
        )

    def note_joined_loss(self, name: str) -> None:
        if self._recorded is not None and self.index == 0:
            warnings.warn(
                f"The loss '{name}' gives one number for a whole batch. So on a parameter server "
                "each worker runs the model twice a round, and gets the outputs of all others. "
                "A loss that gives a number for each example is faster.",
                stacklevel=2,
            )


def _trace_workers(step: Step, shares: list[Share]) -> list[Traced]:
    def trace(recorded: list[list[tf.Tensor]] | None) -> tuple[list[Traced], list[list[tf.Tensor]]]:
        traces, peers = [], [_Workers(i, len(shares), recorded) for i in range(len(shares))]
        for share, worker in zip(shares, peers, strict=True):
            with tf.compat.v1.get_default_graph().device(functools.partial(_place, worker.index)):
                traces.append(step.trace(share, worker, tf.constant(False)))
        return traces, [worker.sent for worker in peers]

    with step.tracing():
        traces, sent = trace(None)
        return trace(sent)[0] if sent[0] else traces


def _exit_at_once() -> None:
    """The coordinator would tell every task of each function that it frees, and wait for ever."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)


def _worker(index: int) -> str:
    return f"/job:worker/replica:0/task:{index}"


def _place(worker: int, op: tf.Operation) -> str:
    """Puts operations on a worker, but looks rows up where their table lies."""
    if op.type in ("GatherV2", "Shape") and op.inputs[0].op.type == "ReadVariableOp":
        handle = op.inputs[0].op.inputs[0]
        return next((outer for outer, inner in op.graph.captures if inner is handle), handle).device
    return op.device or _worker(worker)


def _beside_input(op: tf.Operation) -> str:
    return op.inputs[0].device if op.inputs else op.device


def _spec_of(value: Any) -> Any:
    return None if value is None else tf.type_spec_from_value(value)


def _sum(shares: list[Changes], targets: Targets) -> Changes:
    """Sums the workers' changes, each where it will be used. Rows stay rows."""

    def add(home: str, *parts: Any) -> Any:
        with tf.device(home):
            if isinstance(parts[0], tf.IndexedSlices):
                values = tf.concat([part.values for part in parts], 0)
                indices = tf.concat([part.indices for part in parts], 0)
                return tf.IndexedSlices(values, indices, tf.identity(parts[0].dense_shape))
            # Of one part, `add_n` makes no operation.
            return None if parts[0] is None else tf.identity(tf.add_n(parts))

    homes = tf.nest.map_structure(lambda _: _CHIEF, shares[0])._replace(
        gradients=[[copy_of(v).device for v in update.variables] for update in targets.updates],
        states=[copy_of(variable).device for variable in targets.states],
    )
    return tf.nest.map_structure(add, homes, *shares)
