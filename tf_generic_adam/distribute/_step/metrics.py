"""Makes the replicas' increases of a metric add up to the whole batch's.

An increase that is a sum over the examples is summed over the replicas. One that is a mean, or that
counts batches, is averaged. For any other, each replica updates the metric with the whole batch.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tf_generic_adam._objects import find
from tf_generic_adam.distribute._step.context import NO_STRATEGY, step_context
from tf_generic_adam.distribute._step.graphs import ADDING, PASSING, BatchGraph
from tf_generic_adam.distribute._step.masks import joined
from tf_generic_adam.distribute._step.probe import Probe, Whole, can_probe
from tf_generic_adam.distribute._step.replica_batch import Nest, is_batch

# Called with a metric's variable, and whether the replicas' increases of it must be averaged.
OnUpdate: TypeAlias = Callable[[keras.Variable, bool], None]


def metrics_of(model: keras.Model) -> list[keras.Metric]:
    """Every metric that the model holds, with the compiled ones taken out of their container."""
    found = [*model.metrics, *find(model, keras.Metric)]
    single = [each for metric in found for each in getattr(metric, "metrics", [metric])]
    return list({id(metric): metric for metric in single}.values())


class UpdateProxy:
    """Takes the place of a metric's `update_state`, and reports its increases to `on_update`."""

    def __init__(self, metric: keras.Metric, on_update: OnUpdate) -> None:
        self._metric, self._update, self._on_update = metric, metric.update_state, on_update
        self._probe = Probe(self._increases)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        context, arguments = step_context(), (args, kwargs)
        if context and _are_examples(arguments) and can_probe(arguments):
            wholes = self._probe(arguments)
            if wholes is None or Whole.COUPLED in wholes:
                context.collectives.note_joined(f"metric '{self._metric.name}'")
                args, kwargs = joined(context, arguments)
                wholes = [Whole.AVERAGED] * len(self._metric.variables)
            for variable, whole in zip(self._metric.variables, wholes, strict=True):
                self._on_update(variable, whole is Whole.AVERAGED)
        with NO_STRATEGY:
            return self._update(*args, **kwargs)

    def _increases(self, arguments: Nest) -> list[tf.Tensor]:
        (args, kwargs), variables = arguments, self._metric.variables
        zeros = [(variable, tf.zeros(variable.shape, variable.dtype)) for variable in variables]
        with keras.StatelessScope(zeros, initialize_variables=False) as scope:
            self._update(*args, **kwargs)
        return [tf.ensure_shape(scope.get_current_value(v), v.shape) for v in variables]


def _are_examples(arguments: Nest) -> bool:
    """Whether a metric is given batches, and no number of the step's, such as the batch size."""
    tensors = [x for x in tf.nest.flatten(arguments) if tf.is_tensor(x)]
    others = [x for x in tensors if not is_batch(x)]
    return len(others) < len(tensors) and all(tf.get_static_value(x) is not None for x in others)


def addends(new: tf.Tensor, old: tf.Tensor, from_metrics: set[str]) -> list[tf.Tensor] | None:
    """What was added to `old` to give `new`. None if `new` is anything but such a sum."""
    found: list[tf.Tensor] = []
    while new is not old:
        op = new.op
        carried = [tensor for tensor in op.inputs if tensor.name in from_metrics]
        if op.type not in PASSING + ADDING or len(carried) != 1:
            return None
        if op.type == "Sub" and carried[0] is not op.inputs[0]:
            return None
        if op.type in ADDING:
            found += [tensor for tensor in op.inputs if tensor is not carried[0]]
        new = carried[0]
    return found


def counts_calls(added: list[tf.Tensor]) -> bool:
    """Whether the increase is the same for any batch, as in a `Mean` of one loss a step."""
    values = [tf.get_static_value(tensor) for tensor in added]
    return bool(values) and all(value is not None and value.any() for value in values)


def is_mean(added: list[tf.Tensor], graph: BatchGraph) -> bool | None:
    """Whether numbers that the step has reduced itself are means or sums. None if it is unclear."""
    terms = {term for tensor in added for term in graph.terms(tensor) or ["unclear"]}
    return terms == {"Mean"} if terms in ({"Mean"}, {"Sum"}) else None
