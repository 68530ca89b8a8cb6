"""What the update compiles to for an H100 stays within its budget, in bytes for each weight."""

import math

import jax
import keras
import numpy as np
import pytest
from helpers import BACKEND
from keras import distribution, layers
from keras.optimizers import Adam, LossScaleOptimizer

from benchmarks import gpu_bytes
from benchmarks.gpu_bytes import Cost, cost
from tf_generic_adam import GenericAdam
from tf_generic_adam._state.layout import SMALL

jax.config.update("jax_num_cpu_devices", 8)
jax_only = pytest.mark.skipif(BACKEND != "jax", reason="only JAX compiles for several GPUs")
ACCUMULATE, CLIP = {"gradient_accumulation_steps": 4}, {"global_clipnorm": 1.0}
AVERAGE = {"use_ema": True, "ema_overwrite_frequency": 5}
SCHEDULE = {"learning_rate": keras.optimizers.schedules.CosineDecay(0.1, 99), "weight_decay": 0.1}


@pytest.mark.parametrize(
    "dtype, state_dtype, moved",
    [("float32", None, 28), ("float32", "bfloat16", 20), ("float32", "int8", 16)]
    + [("bfloat16", None, 26), ("bfloat16", "int8", 12)],
)
def test_plain_and_with_loss_scaling(dtype, state_dtype, moved):
    assert cost(GenericAdam(state_dtype=state_dtype), dtype) == Cost(moved, moved, 0, 0)
    # The wrapper reads each gradient once more.
    moved += jax.numpy.dtype(dtype).itemsize
    wrapped = LossScaleOptimizer(GenericAdam(state_dtype=state_dtype))
    assert cost(wrapped, dtype) == Cost(moved, moved, 0, 0)


@pytest.mark.parametrize("options, moved", [(CLIP, 32), ({"use_ema": True}, 36)], ids=str)
def test_clipping_and_averages(options, moved):
    assert cost(GenericAdam(**options)) == Cost(moved, moved, 0, 0)


@pytest.mark.parametrize(
    "options, last", [({}, 44), (CLIP, 48), ({"state_dtype": "int8"}, 32)], ids=str
)
def test_accumulation(options, last):
    assert cost(GenericAdam(**ACCUMULATE, **options)) == Cost(12, last, 0, 1)


@pytest.mark.parametrize(
    "options", [CLIP | AVERAGE | SCHEDULE, ACCUMULATE, ACCUMULATE | CLIP | AVERAGE], ids=",".join
)
def test_options_together_never_cost_more_than_stock(options):
    ours, stock = (cost(LossScaleOptimizer(kind(**options))) for kind in (GenericAdam, Adam))
    calls = options.get("gradient_accumulation_steps", 1)
    in_a_window = [(calls - 1) * each.least + each.most for each in (ours, stock)]
    assert in_a_window[0] <= in_a_window[1] and ours.scratch <= stock.scratch


def transformer(optimizer, dtype="float32"):
    ids = keras.Input((64,), dtype="int32")
    x = layers.Embedding(4096, 256, dtype=dtype)(ids)
    normal = layers.LayerNormalization(dtype=dtype)(x)
    x += layers.MultiHeadAttention(4, 64, dtype=dtype, flash_attention=False)(normal, normal)
    wide = layers.Dense(1024, "relu", dtype=dtype, name="wide")(x)
    model = keras.Model(ids, x + layers.Dense(256, dtype=dtype)(wide))
    model.compile(optimizer, "mse", auto_scale_loss=False)
    model.optimizer.build(model.trainable_variables)
    return model


def whole_step(model):
    """The model's gradients and update, without Keras' metrics."""
    ids, optimizer = np.zeros((8, 64), "int32"), model.optimizer
    if BACKEND == "tensorflow":
        import tensorflow as tf

        def train(ids):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.cast(model(ids), "float32") ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

        return gpu_bytes.compile_tensorflow(train, tf.constant(ids))

    def loss(weights, ids):
        return (model.stateless_call(weights, others, ids)[0].astype("float32") ** 2).mean()

    def step(state, weights, ids):
        return optimizer.stateless_apply(state, jax.grad(loss)(weights, ids), weights)[::-1]

    state, weights, others = (
        [variable.value for variable in each]
        for each in (optimizer.variables, model.trainable_variables, model.non_trainable_variables)
    )
    return gpu_bytes.compile_jax(step, (state, weights, jax.numpy.asarray(ids)), 2)


@pytest.mark.parametrize(
    "dtype, options", [("float32", {}), ("mixed_float16", CLIP), ("float32", ACCUMULATE)], ids=str
)
def test_a_transformers_step_peaks_no_higher_than_with_stock(dtype, options):
    wrap = LossScaleOptimizer if dtype == "mixed_float16" else lambda optimizer: optimizer
    models = [transformer(wrap(kind(**options)), dtype) for kind in (GenericAdam, Adam)]
    ours, stock = (whole_step(model).peak for model in models)
    # The gradients of a pack wait for each other: here 11 kB of 36 MB.
    sizes = [math.prod(weight.shape) for weight in models[0].weights]
    assert ours <= stock + 4 * sum(size for size in sizes if size < SMALL)


def update_on_8_gpus(strategy, make_optimizer):
    with strategy.scope():
        model = transformer(make_optimizer())
        optimizer = model.optimizer
        state, weights = ([v.value for v in x] for x in (optimizer.variables, model.weights))
    return gpu_bytes.compile_jax(
        lambda state, weights, g: optimizer.stateless_apply(state, g, weights)[::-1],
        (state, weights, weights),
        2,
        strategy.device_mesh.backend_mesh,
    )


@jax_only
@pytest.mark.parametrize("options", [{}, CLIP | {"state_dtype": "int8"}], ids=str)
def test_8_gpus_get_no_collective_that_is_not_needed(options):
    def collectives(strategy):
        return update_on_8_gpus(strategy, lambda: GenericAdam(**options)).collectives()

    assert not collectives(distribution.DataParallel())
    layouts = distribution.LayoutMap(
        distribution.DeviceMesh((2, 4), ["batch", "model"], distribution.list_devices())
    )
    layouts["wide/kernel"], layouts["embedding.*/embeddings"] = (None, "model"), ("model", None)
    # A norm is a sum over the shards.
    needed = {"all-reduce": 1} if options else {}
    assert collectives(distribution.ModelParallel(layout_map=layouts)) == needed
