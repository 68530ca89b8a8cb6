"""Sends each worker of a multi-worker run its part of the batches that the chief reads."""

import collections
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from tf_generic_adam.distribute._cluster.cluster import Cluster
from tf_generic_adam.distribute._loop.batches import GlobalBatches, InputPipeline
from tf_generic_adam.distribute._step.replica_batch import Nest, ReplicaBatch

# The collective group of the chief and one worker, far from the keys of any strategy.
_FIRST_GROUP = 2**30


class ScatteredBatches(GlobalBatches):
    """Global batches, which the chief reads, slices and scatters to the other workers.

    Collectives carry neither strings nor shapes, so each worker's part is serialized to a payload
    of bytes. An empty payload means that the data has ended.
    """

    def __init__(
        self,
        spec: Nest,
        pipeline: InputPipeline,
        cluster: Cluster,
        can_skip_unread: Callable[[], bool],
    ) -> None:
        super().__init__(spec, pipeline.context.num_replicas_in_sync, can_skip_unread)
        self.signature = tf.TensorSpec((), tf.string)
        self._pipeline, self._cluster = pipeline, cluster
        self._serialize_function = tf.function(
            self._serialize, autograph=False
        ).get_concrete_function(self.spec)
        # The bytes that each worker's first message holds: the most that it has needed.
        self._capacity: collections.Counter[int] = collections.Counter()

    def _serialize(self, batch: Nest) -> list[tf.Tensor]:
        """Slices a global batch, and makes one payload for each worker."""
        replica_batches, each = super().replica_batches(batch), len(self._pipeline.replicas)
        parts = [
            _components(replica_batches[i : i + each]) for i in range(0, len(replica_batches), each)
        ]
        serialize = tf.io.serialize_tensor
        return [serialize(tf.stack([*map(serialize, part)])) for part in parts]

    def replica_batches(self, fetched: tf.Tensor) -> list[ReplicaBatch]:
        spec = ReplicaBatch(self.spec, tf.TensorSpec((), tf.int32), tf.TensorSpec((), tf.bool))
        specs = [spec] * len(self._pipeline.replicas)
        blobs = tf.io.parse_tensor(fetched, tf.string)
        parts = [
            tf.ensure_shape(tf.io.parse_tensor(blobs[i], each.dtype), each.shape)
            for i, each in enumerate(_components(specs))
        ]
        return tf.nest.pack_sequence_as(specs, parts, expand_composites=True)

    def fetch(self, iterator: Iterator[Nest]) -> tf.Tensor | None:
        context = self._pipeline.context
        if worker := context.input_pipeline_id:
            payload = self._cluster.with_timeout(lambda: self._send(worker, b""))
            return tf.constant(payload) if payload else None
        batch = self._read(iterator)
        payloads = [tf.constant(b"")] * context.num_input_pipelines
        if batch is not None:
            payloads = self._serialize_function(batch)
        self._cluster.with_timeout(
            lambda: [self._send(i, each.numpy()) for i, each in enumerate(payloads) if i]
        )
        return None if batch is None else payloads[0]

    def fingerprint(self) -> int:
        # Only the chief's batches are trained on.
        return 0 if self._pipeline.context.input_pipeline_id else super().fingerprint()

    def _send(self, worker: int, payload: bytes) -> bytes:
        """Sends `payload` from the chief to `worker`. Both call this, and both get the payload.

        The receiver must know a message's size beforehand. So the first message has the payload's
        length and an agreed capacity, and a second follows only for what did not fit.
        """
        capacity = self._capacity[worker]
        first = self._broadcast(worker, len(payload).to_bytes(8) + payload[:capacity], 8 + capacity)
        size = int.from_bytes(first[:8])
        if size <= capacity:
            return first[8 : 8 + size]
        self._capacity[worker] = size
        return first[8:] + self._broadcast(worker, payload[capacity:], size - capacity)

    def _broadcast(self, worker: int, data: bytes, size: int) -> bytes:
        """Broadcasts `size` bytes from the chief to `worker`: the chief's `data`, padded."""
        words = -(-size // 8)
        # A key stands for one shape. TensorFlow negotiates it only the first time.
        keys = {"group_size": 2, "group_key": _FIRST_GROUP + worker, "instance_key": words}
        with tf.device("/cpu:0"):
            if self._pipeline.context.input_pipeline_id:
                received = tf.raw_ops.CollectiveBcastRecvV2(shape=[words], T=tf.int64, **keys)
                return bytes(received.numpy().tobytes()[:size])
            padded = np.frombuffer(data.ljust(8 * words, b"\0"), "int64")
            tf.raw_ops.CollectiveBcastSendV2(input=padded, **keys)
            return data


def _components(structure: Nest) -> list[Nest]:
    return list(tf.nest.flatten(structure, expand_composites=True))
