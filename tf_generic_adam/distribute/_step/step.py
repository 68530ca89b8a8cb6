"""Traces the model's own step on one replica's share, and collects what it would change."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import keras
import tensorflow as tf

from tf_generic_adam._compat import distribute as _private
from tf_generic_adam.distribute._loop.batches import Share, spare_example
from tf_generic_adam.distribute._refusals import refuse
from tf_generic_adam.distribute._step import metrics as _metrics
from tf_generic_adam.distribute._step import proxies as _stand_ins
from tf_generic_adam.distribute._step.changes import (
    Changes,
    Gradient,
    Targets,
    Update,
    copy_of,
    weighted,
)
from tf_generic_adam.distribute._step.collectives import OwnShare, Peers

StepName: TypeAlias = Literal["train_step", "test_step", "predict_step"]

# Added to a seed for each replica, so that their random masks differ.
_SEED_STRIDE = 15_485_863
_WRITING = ("Assign", "ResourceScatter", "ResourceApply", "ResourceStridedSliceAssign")


class Traced(NamedTuple):
    targets: Targets
    changes: Changes
    # The names of the logs that come from metrics.
    metric_logs: list[str]
    # What `predict_step` gave on all replicas.
    outputs: Any = None


class Step:
    """A step of a model. Making one builds the model, its metrics and its optimizers."""

    def __init__(self, model: keras.Model, name: StepName, spec: Any) -> None:
        self.model, self.name, self._spec = model, name, spec
        call = getattr(model, name)
        self.is_custom = getattr(call, "__func__", None) is not getattr(keras.Model, name)
        # A `tf.function` of the user's would be traced for the first replica alone.
        self._call: Callable[[Any], Any] = getattr(call, "python_function", call)
        self.global_seed = _private.global_seed()

    def build(self, strategy: tf.distribute.Strategy) -> None:
        updates: list[Update] = []
        with _stand_ins.optimizers_replaced(self.model, lambda u, _: updates.append(u)), _Trial():
            tf.function(self._call, autograph=False).get_concrete_function(self._spec)
        with strategy.scope():
            with keras.StatelessScope():
                pass  # As it ends, Keras makes the variables that the trial has asked for.
            for optimizer, variables in updates:
                if not optimizer.built:
                    optimizer.build(variables)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Around the calls of `trace` for all replicas."""

        def on_update(update: Update, gradients: list[Gradient]) -> None:
            tf.distribute.get_replica_context().recorder.update(update, gradients)

        graph = tf.compat.v1.get_default_graph()
        start = len(graph.get_operations())
        with (
            _stand_ins.optimizers_replaced(self.model, on_update),
            _stand_ins.losses_replaced(self.model),
        ):
            yield
        if any(op.type.startswith(_WRITING) for op in graph.get_operations()[start:]):
            refuse(
                f"a `{self.name}` that writes to a plain `tf.Variable`, or whose optimizer is no "
                "attribute of the model",
                "Use `add_weight`, and keep each optimizer in an attribute.",
            )

    def trace(self, share: Share, peers: Peers, stop: tf.Tensor) -> Traced:
        context = _Context(self, share, peers, stop)
        with context, context.recorder:
            result = self._call(share.batch)
        if self.name != "predict_step":
            return context.recorder.finish(_flat(result))
        outputs = tf.nest.map_structure(lambda x: context.joined(_rows(x)), result)
        return context.recorder.finish({})._replace(outputs=outputs)

    def logs(self, traced: Traced, sums: Changes) -> dict[str, tf.Tensor]:
        """The logs of the joined batch, once `sums` are committed."""
        logs = {
            name: tf.math.divide_no_nan(total, tf.cast(sums.counts[0], total.dtype))
            for name, total in sums.logs.items()
        }
        if not traced.metric_logs:
            return logs
        share = Share(spare_example(self._spec), tf.constant(1), tf.constant(True))
        context = _Context(self, share, Peers(), tf.constant(False), reports=True)
        with context, context.recorder:
            results = self.model.get_metrics_result()
            if not results.keys() >= set(traced.metric_logs):
                # The step names them otherwise. All of it but their formulas is pruned.
                with self.tracing():
                    results = _flat(self._call(share.batch))
        return logs | {name: results[name] for name in traced.metric_logs}


def _flat(logs: dict[str, Any]) -> dict[str, Any]:
    """The compiled metrics' `result()` is a dict of its own, which Keras merges into the logs."""
    parts = [_flat(v) if isinstance(v, dict) else {name: v} for name, v in logs.items()]
    return {name: value for part in parts for name, value in part.items()}


def _rows(output: Any) -> tf.Tensor:
    if not isinstance(output, tf.Tensor) or output.dtype == tf.string or not output.shape.rank:
        refuse(
            f"the output {output}, which is no dense batch of numbers",
            "Load the weights in one process, and use `model.predict`.",
        )
    return output


class _Trial(keras.StatelessScope):
    """Changes no variable, and lends one for each that is yet to be made."""

    def __init__(self) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)

    def get_current_value(self, variable: keras.Variable) -> tf.Variable:
        if _private.storage_of(variable) is not None:
            return copy_of(variable)
        if id(variable) not in self.state_mapping:
            with tf.init_scope():
                lent = tf.Variable(tf.zeros(variable.shape, variable.dtype))
            self.state_mapping[id(variable)] = lent
        return self.state_mapping[id(variable)]

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        pass


class _Context(OwnShare):
    def __init__(
        self, step: Step, share: Share, peers: Peers, stop: tf.Tensor, reports: bool = False
    ) -> None:
        super().__init__(peers, share.examples)
        counts = tf.stack([tf.cast(x, tf.float32) for x in (share.examples, share.found, stop)])
        self.recorder = _Recorder(step, peers, counts, reports)


class _Recorder(keras.StatelessScope):
    """Keras sends it each read and each assignment of a variable.

    Metrics start from 0, so that they end at this share's increase. With `reports` they hold
    their totals instead, and nothing changes them.
    """

    def __init__(self, step: Step, peers: Peers, counts: tf.Tensor, reports: bool) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)
        self._step, self._peers, self._counts, self._reports = step, peers, counts, reports
        self._examples, self._graph = counts[0], tf.compat.v1.get_default_graph()
        self._metrics = _metrics.metrics_of(step.model)
        self._starts = {
            id(v): tf.identity(copy_of(v) if reports else tf.zeros(v.shape, v.dtype))
            for metric in self._metrics
            for v in metric.variables
        }
        self.state_mapping.update(self._starts)
        self._assigned: dict[int, keras.Variable] = {}
        self._draws: collections.Counter[int] = collections.Counter()
        self._updates: list[tuple[Update, list[Gradient]]] = []

    def get_current_value(self, variable: keras.Variable) -> Any:
        variable = self._known(variable)
        if id(variable) in self.state_mapping:
            return self.state_mapping[id(variable)]
        if self._updates and self._step.is_custom and variable.trainable:
            self._refuse_stages("uses a weight after an update")
        own = copy_of(variable, self._peers.copy)
        if _private.is_seed(variable):
            offset = [self._peers.index * _SEED_STRIDE % 2**31, self._draws[id(variable)]]
            return own + tf.constant(offset, own.dtype)
        return own

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = self._known(update[0]), update[1]
        self._check_graph(f"assigns to '{variable.path}'")
        if self._reports:
            return
        if id(variable) in self._starts:
            self.state_mapping[id(variable)] = value
        elif _private.is_seed(variable):
            self._assigned[id(variable)] = variable
            self._draws[id(variable)] += 1
        elif not variable.trainable:
            self._assigned[id(variable)], self.state_mapping[id(variable)] = variable, value
        elif self._peers.commits_early:
            # A later gradient needs the variable itself, not a tensor in its place.
            changes = Changes(self._counts, [], [weighted(value, self._examples)], [], {})
            self._peers.commit(Targets(states=[variable]), changes)
        else:
            self._refuse_stages(f"assigns to the weight '{variable.path}'")

    def update(self, update: Update, gradients: list[Gradient]) -> None:
        self._check_graph("calls an optimizer")
        if self._reports:
            return
        gradients = [weighted(gradient, self._examples) for gradient in gradients]
        if self._step.is_custom and self._peers.commits_early:
            self._peers.commit(Targets([update]), Changes(self._counts, [gradients], [], [], {}))
        else:
            # Keras' own step needs no new weights, so its gradients travel with its metrics.
            self._updates.append((update, gradients))

    def finish(self, logs: dict[str, Any]) -> Traced:
        targets = Targets([update for update, _ in self._updates])
        changes = Changes(self._counts, [gradients for _, gradients in self._updates], [], [], {})
        for key, variable in self._assigned.items():
            if key in self._draws:
                targets.seeds.append((variable, self._draws[key]))
            else:
                targets.states.append(variable)
                changes.states.append(weighted(self.state_mapping[key], self._examples))
        from_metrics = _metrics.computed_from(list(self._starts.values()))
        for metric in self._metrics:
            self._add_metric(metric, from_metrics, targets, changes)
        for name, value in logs.items():
            if not (tf.is_symbolic_tensor(value) and value.name in from_metrics):
                changes.logs[name] = weighted(value, self._examples)
        return Traced(targets, changes, [name for name in logs if name not in changes.logs])

    def _add_metric(
        self, metric: keras.Metric, from_metrics: set[str], targets: Targets, changes: Changes
    ) -> None:
        changed, counts_calls = [], False
        for variable in metric.variables:
            new, old = self.state_mapping[id(variable)], self._starts[id(variable)]
            if new is old or any(variable is other for other, _ in targets.metrics):
                continue
            added = _metrics.addends(new, old, from_metrics)
            if added is None:
                refuse(
                    f"the metric '{metric.name}', whose variable '{variable.name}' is no sum",
                    "The replicas' metrics are added up. Keep only sums and counts in it, or "
                    "compute it from `distribute.predict`.",
                )
            counts_calls |= _metrics.counts_calls(added)
            changed.append((variable, new))
        # Keras weighs an output's loss by the examples only where their number is static.
        is_output_loss = any(metric is m for m in _private.output_loss_metrics(self._step.model))
        for variable, increase in changed:
            targets.metrics.append((variable, counts_calls and not is_output_loss))
            weight = self._examples if counts_calls else tf.sign(self._examples)
            changes.metrics.append(weighted(increase, weight))

    def _known(self, variable: keras.Variable) -> keras.Variable:
        """Keras makes a global seed for each thread, and each replica is traced in a thread."""
        is_new_seed = _private.storage_of(variable) is None and _private.is_seed(variable)
        return self._step.global_seed if is_new_seed else variable

    def _check_graph(self, action: str) -> None:
        if tf.compat.v1.get_default_graph() is not self._graph:
            refuse(
                f"a step that {action} inside a `tf.cond`, `tf.while_loop` or `tf.function`",
                "Do that outside it: choose values with `keras.ops.where`, and loop in Python.",
            )

    def _refuse_stages(self, action: str) -> None:
        refuse(
            f"a `{self._step.name}` that {action}, on a parameter server",
            "A round there is repeated when a worker fails, so it may change weights only at its "
            "end. Take all gradients first, or run on workers alone.",
        )
