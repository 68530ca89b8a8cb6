"""16-bit weights under TensorFlow's own multi-worker strategy. The workers run this script."""

import numpy as np
import pytest
import tensorflow as tf
from scripts import Launch

from tf_generic_adam import GenericAdam


@pytest.mark.slow
def test_remainders_are_made_on_every_worker():
    assert Launch("--workers=2", "--", __file__).finish().count("moved 0.002") == 2


if __name__ == "__main__":
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        x, optimizer = tf.Variable(np.ones(3, "float16")), GenericAdam(1e-4, state_dtype="int8")
    step = tf.function(lambda: strategy.run(lambda: optimizer.apply([tf.ones_like(x)], [x])))
    for _ in range(20):
        step()
    print(f"moved {1 - float(x[0]):.3f}")
