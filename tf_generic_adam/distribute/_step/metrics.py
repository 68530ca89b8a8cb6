"""Reads from a step's graph how it changes each metric.

The replicas' increases of a metric's variable are added up, which is right only if it is a sum.
"""

import keras
import tensorflow as tf

from tf_generic_adam._objects import find

_PASSING = ("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "EnsureShape")
_ADDING = ("Add", "AddV2", "AddN", "BiasAdd", "Sub")


def metrics_of(model: keras.Model) -> list[keras.Metric]:
    """Every metric that the model holds, with the compiled ones taken out of their container."""
    found = [*model.metrics, *find(model, keras.Metric)]
    single = [each for metric in found for each in getattr(metric, "metrics", [metric])]
    return list({id(metric): metric for metric in single}.values())


def computed_from(sources: list[tf.Tensor]) -> set[str]:
    """The names of `sources`, and of every tensor that depends on one."""
    names, pending = set(), list(sources)
    while pending:
        tensor = pending.pop()
        if tensor.name not in names:
            names.add(tensor.name)
            pending += [output for op in tensor.consumers() for output in op.outputs]
    return names


def addends(new: tf.Tensor, old: tf.Tensor, from_metrics: set[str]) -> list[tf.Tensor] | None:
    """What was added to `old` to give `new`. None if `new` is anything but such a sum."""
    found: list[tf.Tensor] = []
    while new is not old:
        op = new.op
        carried = [tensor for tensor in op.inputs if tensor.name in from_metrics]
        if op.type not in _PASSING + _ADDING or len(carried) != 1:
            return None
        if op.type == "Sub" and carried[0] is not op.inputs[0]:
            return None
        if op.type in _ADDING:
            found += [tensor for tensor in op.inputs if tensor is not carried[0]]
        new = carried[0]
    return found


def counts_calls(added: list[tf.Tensor]) -> bool:
    """Whether the increase is the same for any batch, as in a `Mean` of one loss a step."""
    values = [tf.get_static_value(tensor) for tensor in added]
    return bool(values) and all(value is not None and value.any() for value in values)
