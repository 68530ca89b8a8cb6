"""The runner for `ParameterServerStrategy`, whose rounds have two phases.

In the first function, the workers run their steps and the ps tasks sum the results. It changes no
variable, so it can be repeated when a worker fails. A second function, in which no worker takes
part, then commits the sums where they lie. So no update is lost or applied twice.
"""

import atexit
import contextlib
import functools
import gc
import itertools
import os
import sys
import warnings
from collections.abc import Callable

import tensorflow as tf

from tf_generic_adam.distribute._cluster.cluster import Cluster
from tf_generic_adam.distribute._cluster.threads import Result
from tf_generic_adam.distribute._loop.batches import BatchSource, InputPipeline
from tf_generic_adam.distribute._loop.rereading import Rereading
from tf_generic_adam.distribute._refusals import refuse
from tf_generic_adam.distribute._runners.runner import RoundFunction, RoundResult, Runner
from tf_generic_adam.distribute._step.changes import (
    Changes,
    Counts,
    Destinations,
    TfGradient,
    commit,
    copy_of,
)
from tf_generic_adam.distribute._step.collectives import Collectives
from tf_generic_adam.distribute._step.recorder import RecordedStep
from tf_generic_adam.distribute._step.replica_batch import Nest, ReplicaBatch
from tf_generic_adam.distribute._step.step import Step

# How often one round is tried again although every task answers.
_RETRIES = 4
_CHIEF = "/job:chief/replica:0/task:0/device:CPU:0"


class ParameterServerRunner(Runner):
    """Drives all workers from the chief, which alone runs the user's script."""

    cluster: Cluster

    @functools.cached_property
    def _devices(self) -> list[list[str]]:
        """For each worker, the devices that run a replica."""
        return [_replica_devices(i) for i in range(len(self.cluster.jobs["worker"]))]

    def pipelines(self) -> list[InputPipeline]:
        starts = [0, *itertools.accumulate(map(len, self._devices))]
        return [
            InputPipeline(
                tf.distribute.InputContext(len(self._devices), i, starts[-1]),
                f"{_worker(i)}/device:CPU:0",
                range(*bounds),
            )
            for i, bounds in enumerate(itertools.pairwise(starts))
        ]

    def compile(self, step: Step, source: BatchSource) -> RoundFunction:
        traces: list[RecordedStep] = []
        scopes, predicts = contextlib.ExitStack(), step.name == "predict_step"

        def compute(fetched: Nest) -> tuple[Changes, Nest]:
            devices = [*itertools.chain(*self._devices)]
            traces[:] = _trace_replicas(step, source.replica_batches(fetched), devices)
            by_worker = [
                _sum_on_worker([traces[i].changes for i in each.replicas], own[0])
                for each, own in zip(self.pipelines(), self._devices, strict=True)
            ]
            sums = _sum(by_worker, traces[0].destinations)
            with tf.device(_CHIEF):
                outputs = tf.nest.map_structure(tf.identity, traces[0].outputs if predicts else ())
            # As this returns, TensorFlow adds an `Identity` for each result. Without a device, that
            # would copy the result to the chief. So this device scope is left open.
            scopes.enter_context(tf.compat.v1.get_default_graph().device(_beside_input))
            return sums, outputs

        def finish(sums: Changes) -> dict[str, tf.Tensor]:
            commit(traces[0].destinations, sums)
            return step.logs(traces[0], sums)

        first_phase = tf.function(compute, autograph=False).get_concrete_function(source.signature)
        specs = tf.nest.map_structure(_spec_of, first_phase.structured_outputs[0])
        second_phase = tf.function(finish, autograph=False).get_concrete_function(specs)

        # Freeing a traced function waits for every task. So the garbage of tracing goes now, and
        # not later, when a task may have frozen.
        gc.collect()

        def next_round(fetched: Nest, stop: bool) -> RoundResult:
            def attempt() -> tuple[Changes, Nest]:
                # A worker that has come back has new iterators, so those are fetched again.
                is_per_worker = source in self.per_worker_sources
                return first_phase(source.fetch(iter(())) if is_per_worker else fetched)

            sums, outputs = self.with_retries(attempt)
            counts = Counts(*sums.counts.numpy())
            logs = self.with_timeout(lambda: second_phase(sums)) if counts.should_commit() else None
            return RoundResult(counts, outputs if predicts else logs)

        return next_round

    def with_timeout(self, call: Callable[[], Result], is_timed: bool = True) -> Result:
        try:
            return super().with_timeout(call, is_timed)
        except TimeoutError:
            atexit.register(_exit_at_once)
            raise

    def with_variables(self, call: Callable[[], Result]) -> Result:
        return self.with_timeout(call, is_timed=False)

    def with_retries(self, call: Callable[[], Result], is_timed: bool = True) -> Result:
        """Runs `call`, again after each time that a worker has failed and come back."""
        try:
            return self.with_timeout(call, is_timed)
        except tf.errors.OpError as error:
            last = error
        for _ in range(_RETRIES):
            self.cluster.wait_for("worker")
            try:
                self.with_timeout(self._reconnect)
                for source in self.per_worker_sources:
                    seek = functools.partial(source.seek, source.position, Rereading())
                    self.with_timeout(seek, is_timed=False)
                return self.with_timeout(call, is_timed)
            except tf.errors.OpError as error:
                last = error
        raise last

    def _reconnect(self) -> None:
        """Connects the chief to tasks that were restarted."""
        tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(self.cluster.jobs), "chief")


class _WorkerCollectives(Collectives):
    """A replica's collectives, as plain edges in the one graph that holds all replicas' steps.

    The replicas are traced one after another, so the first cannot see a tensor of the second. If
    the step exchanges any, all are traced twice: the first time records what each one sends, and
    the second time is given that as `sent_by_all`.
    """

    def __init__(self, index: int, count: int, sent_by_all: list[list[tf.Tensor]] | None) -> None:
        self.index, self.count, self._sent_by_all = index, count, sent_by_all
        self.sent: list[tf.Tensor] = []

    def all_gather(self, value: tf.Tensor) -> list[tf.Tensor]:
        self.sent.append(value)
        if self._sent_by_all is None:
            return [value] * self.count
        return [each[len(self.sent) - 1] for each in self._sent_by_all]

    def note_all_reduce(self) -> None:
        refuse(
            "`synchronized=True`, or any layer that calls on other replicas, on a parameter server",
            "Use plain batch normalization, or run on workers alone.",
        )

    def note_joined(self, what: str) -> None:
        if self._sent_by_all is not None and self.index == 0:
            warnings.warn(
                f"The {what} needs the whole batch. So on a parameter server each replica runs "
                "the model twice a round, and gets the outputs of all others. One that treats "
                "each example on its own is faster.",
                stacklevel=2,
            )


def _trace_replicas(
    step: Step, replica_batches: list[ReplicaBatch], devices: list[str]
) -> list[RecordedStep]:
    """Traces the step for each replica, with its operations placed on that replica's device."""

    def trace(
        sent: list[list[tf.Tensor]] | None,
    ) -> tuple[list[RecordedStep], list[list[tf.Tensor]]]:
        count = len(replica_batches)
        traces, collectives = [], [_WorkerCollectives(i, count, sent) for i in range(count)]
        for replica_batch, own, device in zip(replica_batches, collectives, devices, strict=True):
            with tf.compat.v1.get_default_graph().device(functools.partial(_place, device)):
                traces.append(step.trace(replica_batch, own, tf.constant(False)))
        return traces, [own.sent for own in collectives]

    with step.tracing():
        traces, sent = trace(None)
        return trace(sent)[0] if sent[0] else traces


def _exit_at_once() -> None:
    """Ends the process without Python's clearing up, which would hang after a timeout.

    The chief tells every task of each function that it frees, and would wait for the frozen one.
    """
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)


def _worker(index: int) -> str:
    return f"/job:worker/replica:0/task:{index}"


def _replica_devices(worker: int) -> list[str]:
    """A worker's GPUs, or if it has none its logical CPUs."""
    names = [device.name for device in tf.config.list_logical_devices()]
    gpus, cpus = (
        [name for name in names if name.startswith(f"{_worker(worker)}/device:{kind}:")]
        for kind in ("GPU", "CPU")
    )
    return gpus or cpus


def _place(device: str, op: tf.Operation) -> str:
    """Puts operations on `device`, but an embedding's lookup on the ps that has its table."""
    if op.type in ("GatherV2", "Shape") and op.inputs[0].op.type == "ReadVariableOp":
        handle = op.inputs[0].op.inputs[0]
        return next((outer for outer, inner in op.graph.captures if inner is handle), handle).device
    return op.device or device


def _beside_input(op: tf.Operation) -> str:
    return op.inputs[0].device if op.inputs else op.device


def _spec_of(value: TfGradient) -> tf.TypeSpec | None:
    return None if value is None else tf.type_spec_from_value(value)


def _sum_on_worker(changes: list[Changes], device: str) -> Changes:
    """Sums the changes of one worker's replicas, so that it sends each gradient only once."""
    if len(changes) == 1:
        return changes[0]
    return tf.nest.map_structure(functools.partial(_add, device), *changes)


def _sum(changes: list[Changes], destinations: Destinations) -> Changes:
    """Sums the workers' changes, each where it is used."""
    devices = tf.nest.map_structure(lambda _: _CHIEF, changes[0])._replace(
        gradients=[[copy_of(v).device for v in call.variables] for call in destinations.calls],
        states=[copy_of(variable).device for variable in destinations.states],
    )
    return tf.nest.map_structure(_add, devices, *changes)


def _add(device: str, *parts: tf.Tensor | tf.IndexedSlices) -> TfGradient:
    """The sum of `parts`, on `device`. Sparse gradients stay sparse."""
    with tf.device(device):
        if isinstance(parts[0], tf.IndexedSlices):
            values = tf.concat([part.values for part in parts], 0)
            indices = tf.concat([part.indices for part in parts], 0)
            return tf.IndexedSlices(values, indices, tf.identity(parts[0].dense_shape))
        # Of one part, `add_n` makes no operation, and so would not move it to the device.
        return None if parts[0] is None else tf.identity(tf.add_n(parts))
