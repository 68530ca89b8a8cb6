"""Traces the model's own step on one replica's batch, and collects what it would change."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias

import keras
import tensorflow as tf

from tf_generic_adam._compat import distribute as _private
from tf_generic_adam.distribute._refusals import refuse
from tf_generic_adam.distribute._step.changes import Changes, OptimizerCall, TfGradient, copy_of
from tf_generic_adam.distribute._step.collectives import Collectives
from tf_generic_adam.distribute._step.context import StepContext, step_context
from tf_generic_adam.distribute._step.proxies import (
    dummies_unmasked,
    losses_replaced,
    metrics_replaced,
    optimizers_replaced,
)
from tf_generic_adam.distribute._step.recorder import RecordedStep, Recorder
from tf_generic_adam.distribute._step.replica_batch import Nest, ReplicaBatch, dummy_batch

StepName: TypeAlias = Literal["train_step", "test_step", "predict_step"]

# Operations that write to a variable. The recorder should have left none in a step's graph.
_WRITING = ("Assign", "ResourceScatter", "ResourceApply", "ResourceStridedSliceAssign")


class Step:
    """A model's `train_step`, `test_step` or `predict_step`, for batches of the given spec."""

    def __init__(self, model: keras.Model, name: StepName, spec: Nest) -> None:
        self.model, self.name, self._spec = model, name, spec
        method = getattr(model, name)
        self.is_custom = getattr(method, "__func__", None) is not getattr(keras.Model, name)
        # A `tf.function` of the user's would be traced for the first replica alone.
        self._method: Callable[[Nest], Nest] = getattr(method, "python_function", method)
        self.global_seed = _private.global_seed()

    def build(self, strategy: tf.distribute.Strategy) -> None:
        """Builds the model, its metrics and its optimizers in the strategy's scope.

        Only a trace shows which variables the step makes, and which ones each optimizer gets.
        """
        calls: list[OptimizerCall] = []
        with optimizers_replaced(self.model, lambda call, _: calls.append(call)), _DryRun():
            tf.function(self._method, autograph=False).get_concrete_function(self._spec)
        with strategy.scope():
            with keras.StatelessScope():
                pass  # As it ends, Keras makes the variables that the dry run has asked for.
            for call in calls:
                if not call.optimizer.built:
                    call.optimizer.build(call.variables)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Puts the proxies in place. One such block goes around `trace` for all replicas."""

        def on_call(call: OptimizerCall, gradients: list[TfGradient]) -> None:
            if context := step_context():
                context.recorder.record_call(call, gradients)
            else:
                # The recorder itself is making the call, in the middle of a custom step.
                type(call.optimizer).apply(call.optimizer, gradients, call.variables)

        def on_update(variable: keras.Variable, is_averaged: bool) -> None:
            tf.distribute.get_replica_context().recorder.record_metric_update(variable, is_averaged)

        graph = tf.compat.v1.get_default_graph()
        start = len(graph.get_operations())
        with (
            optimizers_replaced(self.model, on_call),
            losses_replaced(self.model),
            metrics_replaced(self.model, on_update),
            dummies_unmasked(self.model),
        ):
            yield
        if any(op.type.startswith(_WRITING) for op in graph.get_operations()[start:]):
            refuse(
                f"a `{self.name}` that writes to a plain `tf.Variable`, or whose optimizer is no "
                "attribute of the model",
                "Use `add_weight`, and keep each optimizer in an attribute.",
            )

    def trace(self, batch: ReplicaBatch, collectives: Collectives, stop: tf.Tensor) -> RecordedStep:
        """Adds one replica's step to the graph. `stop` is whether its process wants to stop."""
        context = _RecordingContext(self, batch, collectives, stop)
        with context, context.recorder:
            result = self._method(batch.data)
        if self.name != "predict_step":
            return context.recorder.finish(_flat(result))
        outputs = tf.nest.map_structure(lambda x: context.joined(_rows(x)), result)
        return context.recorder.finish({})._replace(outputs=outputs)

    def logs(self, recorded: RecordedStep, sums: Changes) -> dict[str, tf.Tensor]:
        """The logs of the whole batch, once `sums` are committed.

        Logs from metrics are computed from the metrics' totals. Any other is a mean by examples.
        """
        logs = {
            name: tf.math.divide_no_nan(total, tf.cast(sums.counts[0], total.dtype))
            for name, total in sums.logs.items()
        }
        if not recorded.metric_logs:
            return logs
        batch = ReplicaBatch(dummy_batch(self._spec), tf.constant(1), tf.constant(True))
        context = _RecordingContext(
            self, batch, Collectives(), tf.constant(False), reads_totals=True
        )
        with context, context.recorder:
            results = self.model.get_metrics_result()
            if not results.keys() >= set(recorded.metric_logs):
                # The step has its own names for them, so it is traced again. TensorFlow prunes
                # all of it but the metrics' results.
                with self.tracing():
                    results = _flat(self._method(batch.data))
        return logs | {name: results[name] for name in recorded.metric_logs}


def _flat(logs: dict[str, Any]) -> dict[str, Any]:
    """The logs with any inner dict merged in, as Keras does for the compiled metrics' results."""
    parts = [_flat(v) if isinstance(v, dict) else {name: v} for name, v in logs.items()]
    return {name: value for part in parts for name, value in part.items()}


def _rows(output: Any) -> tf.Tensor:
    """An output of `predict_step`, if the replicas' parts of it can be concatenated."""
    if not isinstance(output, tf.Tensor) or output.dtype == tf.string or not output.shape.rank:
        refuse(
            f"the output {output}, which is no dense batch of numbers",
            "Load the weights in one process, and use `model.predict`.",
        )
    return output


class _DryRun(keras.StatelessScope):
    """A scope in which a step changes no variable, and reads zeros for any not yet made."""

    def __init__(self) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)

    def get_current_value(self, variable: keras.Variable) -> tf.Variable:
        if _private.storage_of(variable) is not None:
            return copy_of(variable)
        if id(variable) not in self.state_mapping:
            with tf.init_scope():
                zeros = tf.Variable(tf.zeros(variable.shape, variable.dtype))
            self.state_mapping[id(variable)] = zeros
        return self.state_mapping[id(variable)]

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        pass


class _RecordingContext(StepContext):
    """A step's context, which also lets the optimizers' proxies find this replica's recorder."""

    def __init__(
        self,
        step: Step,
        batch: ReplicaBatch,
        collectives: Collectives,
        stop: tf.Tensor,
        reads_totals: bool = False,
    ) -> None:
        super().__init__(collectives, batch.examples)
        counts = tf.stack([tf.cast(x, tf.float32) for x in (batch.examples, batch.has_data, stop)])
        self.recorder = Recorder(step, collectives, batch.data, counts, reads_totals)
