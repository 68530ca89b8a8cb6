"""Reads from a graph how a tensor depends on the examples of a batch.

A batch's size is never static here. So a tensor whose shape is wholly known has no batch axis.
"""

import functools
from collections.abc import Callable, Iterable

import tensorflow as tf

# Operations that only hand their input on, and those that add their inputs up.
PASSING = ("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "EnsureShape")
ADDING = ("Add", "AddV2", "AddN", "BiasAdd", "Sub")
_DIVIDING = ("RealDiv", "DivNoNan")
_REDUCING = ("Sum", "Mean", "Max", "Min", "Prod", "Any", "All")
# The size of these operations' results depends on the values.
SELECTING = ("Where", "Unique", "DynamicPartition")
_DECLARED_MEAN = "mean_over_examples"


def computed_from(
    sources: Iterable[tf.Tensor], ignores: Callable[[tf.Tensor], bool] = lambda _: False
) -> set[str]:
    """The names of `sources` and of the tensors that depend on them, up to any it `ignores`."""
    names, pending = set(), list(sources)
    while pending:
        tensor = pending.pop()
        if tensor.name not in names and not ignores(tensor):
            names.add(tensor.name)
            pending += [output for op in tensor.consumers() for output in op.outputs]
    return names


class BatchGraph:
    """The part of a graph that is computed from the tensors of one batch."""

    def __init__(self, batch: list[tf.Tensor]) -> None:
        self._batch = batch

    @functools.cached_property
    def _from_values(self) -> set[str]:
        return computed_from(self._batch, lambda x: x.op.type in ("Shape", "Size", "Rank"))

    @functools.cached_property
    def _from_examples(self) -> set[str]:
        return computed_from(self._batch, _is_size_of_other_axis)

    def depends_on_examples(self, tensor: tf.Tensor) -> bool:
        """Whether `tensor` depends on the examples' values or on their number."""
        return tensor.name in self._from_examples

    def poolings(self, tensor: tf.Tensor) -> list[str]:
        """The operations behind `tensor` that reduce over the examples, or select among them."""
        found, seen, pending = [], set(), [tensor]
        while pending:
            op = pending.pop().op
            if op.name not in seen and (inputs := self._inputs_from_values(op)):
                seen.add(op.name)
                pending += inputs
                found += [op.type] if _reduces_examples(op) or op.type in SELECTING else []
        return found

    def terms(self, tensor: tf.Tensor) -> list[str] | None:
        """If `tensor` is linear in sums and means over the examples, "Sum" or "Mean" for each."""
        op, inputs = tensor.op, self._inputs_from_values(tensor.op)
        if not inputs:
            return None if self.depends_on_examples(tensor) else []
        if op.name.rpartition("/")[2].startswith(_DECLARED_MEAN):
            return ["Mean"]
        if _reduces_examples(op):
            return [op.type] if op.type in ("Sum", "Mean") else None
        if op.type in ("Mul", *_DIVIDING):
            factor = op.inputs[1 if inputs[0] is op.inputs[0] or op.type != "Mul" else 0]
            if factor.name in self._from_values:
                return None
            if op.type in _DIVIDING and self.depends_on_examples(factor):
                return ["Mean"] if self.terms(inputs[0]) == ["Sum"] else None
            return None if tf.get_static_value(factor) is None else self.terms(inputs[0])
        if op.type not in (*PASSING, *ADDING, "Neg", "Sum", "Mean"):
            return None
        each = [self.terms(x) for x in inputs]
        return None if None in each else [term for terms in each for term in terms or ()]

    def _inputs_from_values(self, op: tf.Operation) -> list[tf.Tensor]:
        is_computed = any(output.name in self._from_values for output in op.outputs)
        return [x for x in op.inputs if is_computed and x.name in self._from_values]


def declared_mean(value: tf.Tensor) -> tf.Tensor:
    """`value`, which `BatchGraph.terms` will take for a mean however it was computed."""
    return tf.identity(value, name=_DECLARED_MEAN)


def inner_poolings(graph: tf.Graph) -> list[str]:
    """The reductions that leave no batch axis, in the `tf.function`s and branches of `graph`."""
    functions = graph.as_graph_def(add_shapes=True).library.function
    return [
        node.op
        for function in functions
        for node in function.node_def
        # Arithmetic on shapes is in int32.
        if node.op in _REDUCING and "T" in node.attr and node.attr["T"].type != tf.int32
        if any(tf.TensorShape(x).is_fully_defined() for x in node.attr["_output_shapes"].list.shape)
    ]


def _reduces_examples(op: tf.Operation) -> bool:
    return (
        op.type in _REDUCING
        and op.outputs[0].shape.is_fully_defined()
        and not op.inputs[0].shape.is_fully_defined()
    )


def _is_size_of_other_axis(tensor: tf.Tensor) -> bool:
    """Whether `tensor` is taken from a shape and leaves out its first axis, as `shape[1]` does."""
    op = tensor.op
    if op.type not in ("StridedSlice", "Unpack") or op.inputs[0].op.type != "Shape":
        return False
    if op.type == "Unpack":
        return bool(tensor.value_index)
    start, rank = tf.get_static_value(op.inputs[1]), op.inputs[0].shape[0]
    return start is not None and start[0] not in (0, -(rank or 0))
