"""TensorFlow's multi-worker strategy, for variables of any numeric dtype and with NCCL."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from tf_generic_adam._backend.tensorflow_dtypes import any_dtype


class MultiWorkerMirroredStrategy(tf.distribute.MultiWorkerMirroredStrategy):
    """TensorFlow's strategy, which can also make variables of the dtypes that it cannot send."""

    @contextlib.contextmanager
    def scope(self) -> Iterator[tf.distribute.Strategy]:
        with super().scope(), any_dtype():
            yield self


def communication(gpus: int) -> tf.distribute.experimental.CommunicationOptions:
    """NCCL if there are GPUs. Left to choose, TensorFlow would use a slower ring over gRPC."""
    kinds = tf.distribute.experimental.CommunicationImplementation
    return tf.distribute.experimental.CommunicationOptions(
        implementation=kinds.NCCL if gpus else kinds.AUTO
    )
