"""One of two ranks that share a kernel under `ModelParallel`."""

import os
import sys

import keras
import numpy as np
import torch
from keras import distribution
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from tf_generic_adam import GenericAdam

rank = int(os.environ["RANK"])
torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)


def trained(width, **options):
    """The weights after three updates, and the collectives in the last."""
    layer = keras.layers.Dense(width, kernel_initializer="ones", name="wide")
    layer.build((None, 128))
    optimizer, random = GenericAdam(0.01, epsilon=1e-3, **options), np.random.RandomState(0)
    for _ in range(3):
        gradients = [torch.tensor(random.normal(size=w.shape).astype("f")) for w in layer.weights]
        if hasattr(kernel := layer.kernel.value, "placements"):
            gradients[0] = distribute_tensor(gradients[0], kernel.device_mesh, kernel.placements)
        with CommDebugMode() as collectives:
            optimizer.apply(gradients, layer.weights)
    return layer.get_weights(), collectives.get_total_counts()


# The width, the options, and the collectives that those need.
CASES = [
    (512, dict(weight_decay=0.1, use_ema=True, amsgrad=True), 0),
    (512, dict(global_clipnorm=1.0), 1),
    (512, dict(gradient_accumulation_steps=3), 0),
    # A small kernel shares a pack, which each rank has whole.
    (8, {}, 1),
]
alone = [trained(width, **options)[0] for width, options, _ in CASES]
mesh = distribution.DeviceMesh((1, 2), ["batch", "model"], distribution.list_devices())
layouts = distribution.LayoutMap(mesh)
layouts["wide/kernel"] = (None, "model")
distribution.set_distribution(distribution.ModelParallel(layout_map=layouts))
for (width, options, needed), expected in zip(CASES, alone):
    weights, count = trained(width, **options)
    assert count == needed, (options, count)
    for ours, theirs in zip(weights, expected):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
torch.distributed.destroy_process_group()
