"""Finds out whether a loss or a metric couples examples, by trying it on a batch whole and split.

The batch is made up, so that all workers come to the same answer and no data is used up. It may
lack the one value that matters, such as the label of padding. So the graph must bear the answer
out too. All this happens while a step is traced, and adds nothing to a round.
"""

import concurrent.futures
import contextlib
import enum
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tf_generic_adam.distribute._step.graphs import SELECTING, BatchGraph, inner_poolings
from tf_generic_adam.distribute._step.masks import mask_of, with_mask
from tf_generic_adam.distribute._step.replica_batch import Nest, is_batch

Function: TypeAlias = Callable[[Nest], list[tf.Tensor]]
Traced: TypeAlias = tf.types.experimental.ConcreteFunction

_PARTS = (slice(0, 1), slice(1, 3), slice(3, 6))
_EXAMPLES = _PARTS[-1].stop
# The length of a made-up axis.
_LENGTH = 3
# A made-up batch must not reach the user's Python code or variables.
_SIDE_EFFECTS = ("PyFunc", "Assign")


class Whole(enum.Enum):
    """How a result for the whole batch follows from the results for its parts."""

    CONCATENATED = enum.auto()
    SUMMED = enum.auto()
    # Weighted by the parts' numbers of examples.
    AVERAGED = enum.auto()
    # It does not follow from them.
    COUPLED = enum.auto()


class _Leaf(NamedTuple):
    """The specs of a tensor among the arguments, and of its Keras mask."""

    value: tf.TensorSpec
    mask: tf.TensorSpec | None


class Probe:
    """Tries a function of one nest of arguments, whose first tensor is taken for the labels."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._known: dict[tuple[_Leaf, ...], list[Whole] | None] = {}

    def __call__(self, arguments: Nest) -> list[Whole] | None:
        """A `Whole` for each result, on arguments like these. None if no trial succeeds."""
        leaves = tuple(_leaf(x) for x in tf.nest.flatten(arguments) if isinstance(x, tf.Tensor))
        if leaves not in self._known:
            # A new thread is outside the step's graph, tape, strategy and scopes.
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                self._known[leaves] = pool.submit(self._first_success, arguments, leaves).result()
        return self._known[leaves]

    def _first_success(self, arguments: Nest, leaves: tuple[_Leaf, ...]) -> list[Whole] | None:
        """Tries short sequences and small images first, since real logits may fill gigabytes."""
        shapes = [leaf.value.shape for leaf in leaves if is_batch(leaf.value)]
        for shortened in ({size for shape in shapes for size in shape[1:-1]}, set()):
            resize = functools.partial(_resized, shapes=shapes, shortened=shortened)
            # The user's code may raise anything at a made-up batch.
            with contextlib.suppress(Exception), tf.device("CPU:0"):
                specs = tf.nest.map_structure(resize, leaves)
                if found := _try(self._traced(arguments, specs), specs):
                    return found
        return None

    def _traced(self, arguments: Nest, specs: tuple[_Leaf, ...]) -> Traced:
        def call(leaves: tuple[_Leaf, ...]) -> list[tf.Tensor]:
            tensors = itertools.starmap(with_mask, leaves)
            with keras.StatelessScope(initialize_variables=False):
                return self._function(
                    tf.nest.map_structure(
                        lambda x: next(tensors) if isinstance(x, tf.Tensor) else x, arguments
                    )
                )

        return tf.function(call, autograph=False).get_concrete_function(specs)


def can_probe(arguments: Nest) -> bool:
    """Whether all tensors among `arguments` are dense numbers, which can be made up and joined."""
    return all(
        isinstance(x, tf.Tensor) and x.dtype != tf.string and x.shape.rank is not None
        for x in tf.nest.flatten(arguments)
        if tf.is_tensor(x)
    )


def _leaf(tensor: tf.Tensor) -> _Leaf:
    specs = (x if x is None else tf.TensorSpec(x.shape, x.dtype) for x in (tensor, mask_of(tensor)))
    return _Leaf(*specs)


def _resized(
    spec: tf.TensorSpec | None, shapes: list[tf.TensorShape], shortened: set[int | None]
) -> tf.TensorSpec | None:
    """A batch's `spec` with every size known but the first, and those in `shortened` short."""
    if spec is None or not is_batch(spec):
        return spec
    sizes = []
    for axis in range(1, spec.shape.rank):
        # A free size is likely that of the other arguments, as the labels' is the outputs'.
        known = [shape[axis] for shape in (spec.shape, *shapes) if axis < shape.rank]
        size = next(filter(None, known), _LENGTH)
        sizes.append(min(size, _LENGTH) if size in shortened else size)
    return tf.TensorSpec([None, *sizes], spec.dtype)


def _try(function: Traced, specs: tuple[_Leaf, ...]) -> list[Whole] | None:
    """Runs the traced `function` on a batch whole and split. None unless its results are finite."""
    graph = function.graph
    if any(name in op.type for op in graph.get_operations() for name in _SIDE_EFFECTS):
        return None
    flat = [spec for spec in tf.nest.flatten(specs) if spec is not None]
    pairs = zip(graph.inputs, flat, strict=False)
    batch_graph = BatchGraph([tensor for tensor, spec in pairs if is_batch(spec)])
    for has_classes in (True, False):
        random = np.random.RandomState(0)
        batch = [_made_up(spec, has_classes and not i, random) for i, spec in enumerate(flat)]
        whole, *parts = (
            function(*(x[rows] if is_batch(s) else x for x, s in zip(batch, flat, strict=True)))
            for rows in (slice(None), *_PARTS)
        )
        if all(np.isfinite(_array(result)).all() for result in whole):
            return [
                _judge(batch_graph, output, _array(whole[i]), [_array(part[i]) for part in parts])
                for i, output in enumerate(graph.outputs)
            ]
    return None


def _made_up(spec: tf.TensorSpec, is_class: bool, random: np.random.RandomState) -> tf.Tensor:
    """Zeros and ones for classes, integers and flags, and otherwise probabilities."""
    shape = [_EXAMPLES if size is None else size for size in spec.shape]
    if is_class or not spec.dtype.is_floating:
        return tf.cast(random.randint(2, size=shape) if shape else 1, spec.dtype)
    return tf.cast(random.uniform(0.05, 0.95, shape), spec.dtype)


def _array(result: tf.Tensor) -> np.ndarray:
    return np.asarray(result).astype("float64")


def _judge(
    graph: BatchGraph, output: tf.Tensor, whole: np.ndarray, parts: list[np.ndarray]
) -> Whole:
    """How `whole` follows from `parts`, where the graph of `output` agrees with the numbers."""
    tolerance = 2e-2 if output.dtype in (tf.float16, tf.bfloat16) else 1e-5

    def gives_whole(combined: np.ndarray) -> bool:
        margin = tolerance * np.abs(whole).max(initial=0)
        return whole.shape == combined.shape and np.allclose(whole, combined, 0, margin)

    poolings = graph.poolings(output) + inner_poolings(output.graph)
    if not output.shape.is_fully_defined() and whole.ndim:
        fits = all(part.shape[1:] == whole.shape[1:] for part in parts)
        if fits and not poolings and gives_whole(np.concatenate(parts)):
            return Whole.CONCATENATED
        return Whole.COUPLED
    if set(poolings) <= {"Sum", *SELECTING} and gives_whole(np.sum(parts, 0)):
        return Whole.SUMMED
    mean = np.average(parts, 0, [part.stop - part.start for part in _PARTS])
    if graph.terms(output) == ["Mean"] * len(poolings) and gives_whole(mean):
        return Whole.AVERAGED
    return Whole.COUPLED
