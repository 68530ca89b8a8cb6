"""Global batches among workers: the chief reads each one, and sends each worker its part."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_generic_adam.distribute._cluster.cluster import Cluster
from tf_generic_adam.distribute._loop.batches import GlobalBatches, Pipeline, Share

# The collective group of the chief and one worker, far from the keys of any strategy.
_FIRST_GROUP = 2**30


class Parcels(GlobalBatches):
    """Collectives carry neither strings nor shapes, so the shares travel as bytes."""

    def __init__(
        self, spec: Any, pipeline: Pipeline, cluster: Cluster, skips_quickly: Callable[[], bool]
    ) -> None:
        super().__init__(spec, pipeline.context.num_replicas_in_sync, skips_quickly)
        self.signature = tf.TensorSpec((), tf.string)
        self._pipeline, self._cluster = pipeline, cluster
        self._pack = tf.function(self._parcels, autograph=False).get_concrete_function(self.spec)
        # The bytes that each worker's first message holds: the most that it has needed.
        self._room: collections.Counter[int] = collections.Counter()

    def _parcels(self, batch: Any) -> list[tf.Tensor]:
        shares, each = super().shares(batch), len(self._pipeline.replicas)
        parts = [_components(shares[i : i + each]) for i in range(0, len(shares), each)]
        serialize = tf.io.serialize_tensor
        return [serialize(tf.stack([*map(serialize, part)])) for part in parts]

    def shares(self, fetched: tf.Tensor) -> list[Share]:
        spec = Share(self.spec, tf.TensorSpec((), tf.int32), tf.TensorSpec((), tf.bool))
        specs = [spec] * len(self._pipeline.replicas)
        blobs = tf.io.parse_tensor(fetched, tf.string)
        parts = [
            tf.ensure_shape(tf.io.parse_tensor(blobs[i], each.dtype), each.shape)
            for i, each in enumerate(_components(specs))
        ]
        return tf.nest.pack_sequence_as(specs, parts, expand_composites=True)

    def fetch(self, iterator: Iterator[Any]) -> tf.Tensor | None:
        context = self._pipeline.context
        if worker := context.input_pipeline_id:
            parcel = self._cluster.guarded(lambda: self._deliver(worker, b""))
            return tf.constant(parcel) if parcel else None
        batch = next(iterator, None)
        parcels = [tf.constant(b"")] * context.num_input_pipelines
        if batch is not None:
            parcels = self._pack(batch)
        self._cluster.guarded(
            lambda: [self._deliver(i, each.numpy()) for i, each in enumerate(parcels) if i]
        )
        return None if batch is None else parcels[0]

    def _deliver(self, worker: int, parcel: bytes) -> bytes:
        """Called by the chief and by `worker`. It takes one message, unless the parcel grows."""
        room = self._room[worker]
        first = self._message(worker, len(parcel).to_bytes(8) + parcel[:room], 8 + room)
        size = int.from_bytes(first[:8])
        if size <= room:
            return first[8 : 8 + size]
        self._room[worker] = size
        return first[8:] + self._message(worker, parcel[room:], size - room)

    def _message(self, worker: int, data: bytes, size: int) -> bytes:
        """The chief's `data`, which it pads to `size` bytes."""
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


def _components(structure: Any) -> list[Any]:
    return list(tf.nest.flatten(structure, expand_composites=True))
