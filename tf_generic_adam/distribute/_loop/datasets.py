"""Reads a dataset's graph: to learn how it repeats, to recognise it, or to move it to a task."""

import re
import zlib

import tensorflow as tf

# After one full pass, these stages start each pass alike, however far the last one was read.
_RESTARTING = re.compile(
    "(Tensor|TensorSlice|Range|TFRecord|TextLine|Options|Prefetch|Zip|Shard|Take|Skip|Filter|Cache"
    "|Shuffle|Unbatch|AssertCardinality|FlatMap|(Parallel|Padded)?(Map|Batch|Interleave))Dataset"
)
# Operations that carry state from one pass to the next, inside a function such as `map`'s.
_STATEFUL = re.compile("Random|Shuffle|Rng|PyFunc|Assign")


def passes_are_independent(dataset: tf.data.Dataset) -> bool:
    """Whether a pass over `dataset` is the same however far the earlier passes were read.

    It may still depend on how many there were, as a seeded shuffle does.
    """
    try:
        graph = tf.compat.v1.GraphDef.FromString(_graph_of(dataset).numpy())
    except tf.errors.OpError:
        return False
    inner = [node.op for function in graph.library.function for node in function.node_def]
    stages = [op for op in (*(node.op for node in graph.node), *inner) if "Dataset" in op]
    is_known = bool(stages) and all(map(_RESTARTING.match, stages))
    return is_known and not any(map(_STATEFUL.search, inner))


def fingerprint_of(dataset: tf.data.Dataset) -> int:
    """A checksum of a dataset's constants: its arrays, files, seeds and batch size.

    `Dataset.fingerprint` would leave out the seeds. One that has no graph gets 0.
    """
    try:
        graph = tf.compat.v1.GraphDef.FromString(_graph_of(dataset).numpy())
    except tf.errors.OpError:
        return 0
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    constants = [node.attr["value"].tensor for node in nodes if node.op == "Const"]
    # Handles and the order of the functions differ from run to run.
    kept = [tensor for tensor in constants if tf.as_dtype(tensor.dtype) != tf.resource]
    return zlib.crc32(str(sorted(zlib.crc32(each.SerializeToString()) for each in kept)).encode())


def _graph_of(dataset: tf.data.Dataset) -> tf.Tensor:
    return tf.raw_ops.DatasetToGraphV2(
        input_dataset=tf.data.experimental.to_variant(dataset),
        external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE.value,
        strip_device_assignment=True,
    )


def on_task(dataset: tf.data.Dataset, device: str | None) -> tf.data.Dataset:
    """The dataset, rebuilt from its graph on another task, which then does the reading."""
    if device is None:
        return dataset
    graph = _graph_of(dataset)
    with tf.device(device):
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph)
        return tf.data.experimental.from_variant(variant, dataset.element_spec)
