"""A script that trains with `shard_state` on JAX. It takes a function's name and a folder."""

import json
import os
import sys

import jax
import numpy as np

if sys.argv[1] == "two_processes":
    config = json.loads(os.environ["TF_CONFIG"])
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(config["cluster"]["worker"][0], 2, config["task"]["index"])
else:
    jax.config.update("jax_num_cpu_devices", 8)

import keras  # noqa: E402
from keras import distribution  # noqa: E402

from tf_generic_adam import GenericAdam  # noqa: E402

EVERYTHING = dict(use_ema=True, gradient_accumulation_steps=2, global_clipnorm=1.0, amsgrad=True)
X = np.random.RandomState(0).normal(size=(16, 131)).astype("float32")


def new_model(dtype="float32", **options):
    """No number of devices divides the first axis of the large kernel."""
    keras.utils.set_random_seed(0)
    wide, narrow = (keras.layers.Dense(n, dtype=dtype, name=f"to_{n}") for n in (512, 3))
    model = keras.Sequential([keras.Input((131,)), wide, narrow])
    model.compile(GenericAdam(0.01, epsilon=1e-3, **options), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def train(model, steps):
    for step in range(steps):
        # Each process gives its own part of the batch.
        x = np.split(X + step, jax.process_count())[jax.process_index()]
        model.train_on_batch(x, x[:, :3])
    return model


def bytes_on_a_device(model):
    held = sum(v.value.addressable_shards[0].data.nbytes for v in model.optimizer.variables)
    return held / model.count_params()


def assert_alike(model, other, tolerance=1e-6):
    for ours, theirs in zip(model.get_weights(), other.get_weights()):
        np.testing.assert_allclose(np.float32(ours), np.float32(theirs), atol=tolerance)


def one_process(folder):
    mesh = distribution.DeviceMesh((4, 2), ["batch", "model"], distribution.list_devices())
    layouts = distribution.LayoutMap(mesh)
    layouts[".*to_512/kernel"] = (None, "model")
    strategies = distribution.ModelParallel(layout_map=layouts), distribution.DataParallel()
    for strategy, options, whole in zip(strategies, [{}, EVERYTHING], [8, 20]):
        distribution.set_distribution(strategy)
        plain, sharded = (train(new_model(shard_state=x, **options), 5) for x in (False, True))
        assert_alike(sharded, plain)
        assert bytes_on_a_device(sharded) < 1.1 * whole / 8, bytes_on_a_device(sharded)
        for ours, theirs in zip(sharded.weights, plain.weights):
            assert ours.value.sharding.is_equivalent_to(theirs.value.sharding, ours.ndim)

    # A step of the user's own leaves the layouts as they were, too.
    state, weights = ([v.value for v in x] for x in (sharded.optimizer.variables, sharded.weights))
    results = jax.jit(sharded.optimizer.stateless_apply)(state, weights, weights)
    for old, new in zip(weights + state, results[0] + results[1]):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim), (new.sharding, old.sharding)

    small = train(new_model("bfloat16", state_dtype="int8", shard_state=True), 2)
    assert bytes_on_a_device(small) < 1.1 * 3 / 8

    sharded.save(path := f"{folder}/model.keras")
    train(sharded, 3)
    distribution.set_distribution(
        distribution.DataParallel(devices=distribution.list_devices()[:2])
    )
    on_two = keras.models.load_model(path)
    assert 10 < bytes_on_a_device(on_two) < 11
    assert_alike(train(on_two, 3), sharded)
    distribution.set_distribution(None)
    alone = new_model(**EVERYTHING)
    alone.load_weights(path)
    assert_alike(train(alone, 3), sharded)


def two_processes(folder):
    distribution.set_distribution(distribution.DataParallel())
    unbroken, resumed = (new_model(shard_state=True, **EVERYTHING) for _ in range(2))
    assert bytes_on_a_device(train(unbroken, 3)) < 1.1 * 20 / 4
    # Every process saves, since each has a part that the others need.
    unbroken.save_weights(path := f"{folder}/{jax.process_index()}.weights.h5")
    resumed.load_weights(path)
    assert_alike(train(resumed, 3), train(unbroken, 3), tolerance=0)
    resumed.optimizer.finalize_variable_values(resumed.weights)


globals()[sys.argv[1]](sys.argv[2])
