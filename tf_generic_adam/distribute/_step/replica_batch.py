"""The batch that one replica's step is called with."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

# Tensors or their specs, in any nest of tuples, lists and dicts.
Nest: TypeAlias = Any


class ReplicaBatch(NamedTuple):
    """One replica's part of a round's batch.

    Many layers fail on an empty batch. So where `examples` is 0, `data` holds one example all the
    same, whose results get the weight 0.
    """

    data: Nest
    examples: tf.Tensor
    # False once the replica's data has ended.
    has_data: tf.Tensor


def is_batch(value: object) -> bool:
    """Whether `value` is a tensor or a spec with a free first axis, as only a batch has."""
    is_typed = tf.is_tensor(value) or isinstance(value, tf.TensorSpec)
    shape = tf.TensorShape(getattr(value, "shape", None) if is_typed else ())
    return shape.rank != 0 and (shape.rank is None or shape[0] is None)


def batch_size_of(batch: Nest) -> tf.Tensor:
    first = tf.nest.flatten(batch)[0]
    return first.nrows(tf.int32) if isinstance(first, tf.RaggedTensor) else tf.shape(first)[0]


def batch_or_dummy(condition: tf.Tensor, batch: Callable[[], Nest], spec: Nest) -> Nest:
    """`batch()` if `condition` holds, or else a dummy batch, with a free batch size."""

    def with_any_size(x: tf.Tensor, spec: tf.TypeSpec) -> tf.Tensor:
        # With a static batch size, Keras would weigh a replica's metrics differently.
        is_static = tf.is_symbolic_tensor(x) and x.shape[0] is not None
        return tf.compat.v1.placeholder_with_default(x, spec.shape) if is_static else x

    chosen = tf.cond(condition, batch, lambda: dummy_batch(spec))
    return tf.nest.map_structure(with_any_size, chosen, spec)


def dummy_batch(spec: Nest) -> Nest:
    """A batch of one example that is all zeros."""

    def one(spec: tf.TypeSpec) -> tf.Tensor | tf.RaggedTensor:
        zeros = tf.zeros([1, *(1 if n is None else n for n in spec.shape[1:])], spec.dtype)
        if isinstance(spec, tf.RaggedTensorSpec):
            splits = spec.row_splits_dtype
            return tf.RaggedTensor.from_tensor(
                zeros, ragged_rank=spec.ragged_rank, row_splits_dtype=splits
            )
        return zeros

    return tf.nest.map_structure(one, spec)


def any_batch_size(element_spec: Nest) -> Nest:
    """A dataset's `element_spec` with a free batch size. Raises unless it describes batches."""

    def one(spec: tf.TypeSpec) -> tf.TypeSpec:
        if not isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec) or not spec.shape.rank:
            raise ValueError(
                "`distribute` needs batches of dense or ragged tensors of known rank. Did you "
                f"call `.batch(...)`? Received elements of {element_spec}"
            )
        shape = [None, *spec.shape[1:]]
        if isinstance(spec, tf.RaggedTensorSpec):
            return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
        return tf.TensorSpec(shape, spec.dtype)

    return tf.nest.map_structure(one, element_spec)
