"""Records what one replica's step would change."""

import collections
from typing import TYPE_CHECKING, Any, NamedTuple

import keras
import tensorflow as tf

from tf_generic_adam._compat import distribute as _private
from tf_generic_adam.distribute._refusals import refuse
from tf_generic_adam.distribute._step import shared_rows
from tf_generic_adam.distribute._step.changes import (
    Changes,
    Destinations,
    OptimizerCall,
    TfGradient,
    copy_of,
    weighted,
)
from tf_generic_adam.distribute._step.collectives import Collectives
from tf_generic_adam.distribute._step.graphs import BatchGraph, computed_from
from tf_generic_adam.distribute._step.metrics import addends, counts_calls, is_mean, metrics_of
from tf_generic_adam.distribute._step.replica_batch import Nest

if TYPE_CHECKING:
    from tf_generic_adam.distribute._step.step import Step

# Added to a seed for each replica, so that their random masks differ.
_SEED_STRIDE = 15_485_863


class RecordedStep(NamedTuple):
    """The result of tracing a step for one replica."""

    destinations: Destinations
    changes: Changes
    # The names of the logs that come from metrics.
    metric_logs: list[str]
    # What `predict_step` gave on all replicas.
    outputs: Nest = None


class Recorder(keras.StatelessScope):
    """Records one replica's assignments and optimizer calls, in place of making them.

    Keras sends each read and each assignment of a variable to the `StatelessScope` that is open.
    Metrics start from 0 here, so that they end at this replica's increase. With `reads_totals` they
    hold their totals instead, and nothing is recorded.
    """

    def __init__(
        self,
        step: "Step",
        collectives: Collectives,
        data: Nest,
        counts: tf.Tensor,
        reads_totals: bool,
    ) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)
        self._step, self._collectives = step, collectives
        self._data = tf.nest.flatten(data, expand_composites=True)
        self._counts, self._reads_totals = counts, reads_totals
        self._examples, self._graph = counts[0], tf.compat.v1.get_default_graph()
        self._metrics = metrics_of(step.model)
        # The first value of each metric's variable. These dicts are keyed by `id(variable)`.
        self._starts = {
            id(v): tf.identity(copy_of(v) if reads_totals else tf.zeros(v.shape, v.dtype))
            for metric in self._metrics
            for v in metric.variables
        }
        self.state_mapping.update(self._starts)
        self._assigned: dict[int, keras.Variable] = {}
        # How often each seed was used.
        self._draws: collections.Counter[int] = collections.Counter()
        self._calls: list[tuple[OptimizerCall, list[TfGradient]]] = []
        # For metrics that were given a batch: whether a variable's increases are averaged.
        self._is_averaged: dict[int, bool] = {}

    def get_current_value(self, variable: keras.Variable) -> tf.Variable | tf.Tensor:
        """Keras' hook for a read. Each replica gets its own copy, and its own random stream."""
        variable = self._on_main_thread(variable)
        if id(variable) in self.state_mapping:
            return self.state_mapping[id(variable)]
        if self._calls and self._step.is_custom and variable.trainable:
            self._refuse_mid_step_change("uses a weight after an update")
        own = copy_of(variable, self._collectives.local_index)
        if _private.is_seed(variable):
            offset = [self._collectives.index * _SEED_STRIDE % 2**31, self._draws[id(variable)]]
            return own + tf.constant(offset, own.dtype)
        return own

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        """Keras' hook for an assignment."""
        variable, value = self._on_main_thread(update[0]), update[1]
        self._check_graph(f"assigns to '{variable.path}'")
        if self._reads_totals:
            return
        if id(variable) in self._starts:
            self.state_mapping[id(variable)] = value
        elif _private.is_seed(variable):
            self._assigned[id(variable)] = variable
            self._draws[id(variable)] += 1
        elif not variable.trainable:
            self._assigned[id(variable)], self.state_mapping[id(variable)] = variable, value
        elif self._collectives.can_commit_mid_step:
            # A later gradient needs the variable itself, not a tensor in its place.
            changes = Changes(self._counts, [], [weighted(value, self._examples)], [], {})
            self._collectives.commit(Destinations(states=[variable]), changes)
        else:
            self._refuse_mid_step_change(f"assigns to the weight '{variable.path}'")

    def record_call(self, call: OptimizerCall, gradients: list[TfGradient]) -> None:
        """Records a call of an optimizer. A custom step's is made at once, where that can be."""
        self._check_graph("calls an optimizer")
        if self._reads_totals:
            return
        graph = BatchGraph(self._data)
        for i, (gradient, variable) in enumerate(zip(gradients, call.variables, strict=True)):
            if (rows := shared_rows.marked(gradient, variable, graph)) is not None:
                gradients[i], call = rows, call._replace(marked=(*call.marked, i))
        gradients = [weighted(gradient, self._examples) for gradient in gradients]
        if self._step.is_custom and self._collectives.can_commit_mid_step:
            self._collectives.commit(
                Destinations([call]), Changes(self._counts, [gradients], [], [], {})
            )
        else:
            # Keras' own step needs no new weights, so its gradients travel with its metrics.
            self._calls.append((call, gradients))

    def record_metric_update(self, variable: keras.Variable, is_averaged: bool) -> None:
        """Records whether the replicas' increases of a metric's variable are to be averaged."""
        if self._is_averaged.setdefault(id(variable), is_averaged) != is_averaged:
            refuse(
                f"a step that adds both sums and means to the metric variable '{variable.path}'",
                "Keep a metric for each.",
            )

    def finish(self, logs: dict[str, Any]) -> RecordedStep:
        """All that was recorded, once the step has returned `logs`."""
        destinations = Destinations([call for call, _ in self._calls])
        changes = Changes(self._counts, [gradients for _, gradients in self._calls], [], [], {})
        for key, variable in self._assigned.items():
            if key in self._draws:
                destinations.seeds.append((variable, self._draws[key]))
            else:
                destinations.states.append(variable)
                changes.states.append(weighted(self.state_mapping[key], self._examples))
        from_metrics = computed_from(list(self._starts.values()))
        graph = BatchGraph(self._data)
        for metric in self._metrics:
            self._add_metric(metric, graph, from_metrics, destinations, changes)
        for name, value in logs.items():
            if not (tf.is_symbolic_tensor(value) and value.name in from_metrics):
                changes.logs[name] = weighted(value, self._examples)
        metric_logs = [name for name in logs if name not in changes.logs]
        return RecordedStep(destinations, changes, metric_logs)

    def _add_metric(
        self,
        metric: keras.Metric,
        graph: BatchGraph,
        from_metrics: set[str],
        destinations: Destinations,
        changes: Changes,
    ) -> None:
        """Adds the increases of a metric's variables to `destinations` and `changes`."""
        changed, is_per_call = [], False
        for variable in metric.variables:
            new, old = self.state_mapping[id(variable)], self._starts[id(variable)]
            if new is old or any(variable is other for other, _ in destinations.metrics):
                continue
            added = addends(new, old, from_metrics)
            if added is None:
                refuse(
                    f"the metric '{metric.name}', whose variable '{variable.name}' is no sum",
                    "The replicas' metrics are added up. Keep only sums and counts in it, or "
                    "compute it from `distribute.predict`.",
                )
            is_per_call |= counts_calls(added)
            changed.append(
                (variable, new, self._is_averaged.get(id(variable), is_mean(added, graph)))
            )
        # Keras weighs an output's loss by the examples only where their number is static.
        is_output_loss = any(metric is m for m in _private.output_loss_metrics(self._step.model))
        for variable, increase, is_averaged in changed:
            if is_averaged is None:
                # Beside a count of the calls, a number is taken for a mean, as a loss is.
                is_averaged = is_per_call
            destinations.metrics.append((variable, is_averaged and not is_output_loss))
            weight = self._examples if is_averaged else tf.sign(self._examples)
            changes.metrics.append(weighted(increase, weight))

    def _on_main_thread(self, variable: keras.Variable) -> keras.Variable:
        """`variable`, or the main thread's global seed in place of another thread's.

        Keras makes a global seed for each thread, and each replica is traced in a thread.
        """
        is_new_seed = _private.storage_of(variable) is None and _private.is_seed(variable)
        return self._step.global_seed if is_new_seed else variable

    def _check_graph(self, action: str) -> None:
        """Refuses a change in an inner graph, whose tensors cannot be used after the step."""
        if tf.compat.v1.get_default_graph() is not self._graph:
            refuse(
                f"a step that {action} inside a `tf.cond`, `tf.while_loop` or `tf.function`",
                "Do that outside it: choose values with `keras.ops.where`, and loop in Python.",
            )

    def _refuse_mid_step_change(self, action: str) -> None:
        refuse(
            f"a `{self._step.name}` that {action}, on a parameter server",
            "A round there is repeated when a worker fails, so it may change weights only at its "
            "end. Take all gradients first, or run on workers alone.",
        )
