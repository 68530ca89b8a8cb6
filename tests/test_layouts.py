"""`keras.distribution` shards a variable's state as it shards the variable."""

import subprocess
import sys

import pytest
from helpers import BACKEND

PROGRAM = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
import keras, numpy as np
from keras import distribution
from tf_generic_adam import GenericAdam

def trained(state_dtype):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(256, name="wide"), keras.layers.Dense(2, name="narrow")]
    model = keras.Sequential([keras.Input((128,)), *layers])
    optimizer = GenericAdam(0.01, epsilon=1e-3, global_clipnorm=1.0, state_dtype=state_dtype)
    model.compile(optimizer, "mse")
    x = np.random.RandomState(0).normal(size=(16, 128))
    model.fit(x, x[:, :2], batch_size=8, shuffle=False, verbose=0)
    return model

for state_dtype, slots, tolerance in ((None, 2, 1e-6), ("int8", 1, 1e-3)):
    distribution.set_distribution(None)
    alone = trained(state_dtype)
    mesh = distribution.DeviceMesh((1, 2), ["batch", "model"], distribution.list_devices())
    layouts = distribution.LayoutMap(mesh)
    layouts[".*(wide|narrow)/kernel"] = (None, "model")
    distribution.set_distribution(distribution.ModelParallel(layout_map=layouts))
    sharded = trained(state_dtype)
    state = [v.value for v in sharded.optimizer.variables if v.name.count("wide_kernel")]
    assert [x.addressable_shards[0].data.shape for x in state] == [(128, 128)] * slots, state
    for ours, theirs in zip(sharded.get_weights(), alone.get_weights()):
        np.testing.assert_allclose(ours, theirs, atol=tolerance)
"""


@pytest.mark.skipif(BACKEND != "jax", reason="model parallelism in one process needs JAX")
def test_model_parallel_equals_one_device():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)


EXPLICIT_AXES = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
import keras, numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from tf_generic_adam import GenericAdam

mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Explicit,))
specs = [PartitionSpec(None, "model"), PartitionSpec(), PartitionSpec("model")]
shardings = [NamedSharding(mesh, spec) for spec in specs]
shapes, calls = [(8, 8), (8,), (256, 256)], 2
everything = dict(state_dtype="int8", global_clipnorm=1.0, weight_decay=0.1, use_ema=True)
for options in ({}, everything | dict(gradient_accumulation_steps=calls)):
    for wrap in (lambda function: function, jax.jit):
        ones = [jax.device_put(np.ones(n, "f"), s) for n, s in zip(shapes, shardings)]
        weights, optimizer = [keras.Variable(x * 0) for x in ones], GenericAdam(0.1, **options)
        optimizer.build(weights)
        step = wrap(optimizer.stateless_apply)
        values, state = ([v.value for v in each] for each in (weights, optimizer.variables))
        for _ in range(calls if options else 1):
            values, state = step(state, ones, values)
        for value, one in zip(values, ones):
            np.testing.assert_allclose(value, -0.1, rtol=1e-4)
            assert value.sharding.is_equivalent_to(one.sharding, one.ndim), value.sharding
"""


@pytest.mark.skipif(BACKEND != "jax", reason="about JAX's own meshes")
def test_weights_over_explicit_axes_keep_their_sharding():
    subprocess.run([sys.executable, "-c", EXPLICIT_AXES], check=True)
