"""XLA runs the update, and compiles it once."""

import functools
import gc
import os
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import small_model, train, value, variables
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from tf_generic_adam import GenericAdam
from tf_generic_adam._backend import BackendRuntime, tensorflow_tiling
from tf_generic_adam._backend.tiling import Workload, at_once
from tf_generic_adam._compat.tensorflow import CAN_BE_ONE_KERNEL
from tf_generic_adam._compat.versions import at_least
from tf_generic_adam._update import rule


def kernels_run(action, folder):
    """The profiler's record of what `action` executed."""
    with tf.profiler.experimental.Profile(str(folder)):
        action()
    (trace,) = folder.rglob("*.xplane.pb")
    space = xplane_pb2.XSpace.FromString(trace.read_bytes())
    (host,) = [plane for plane in space.planes if plane.name == "/host:CPU"]
    return {host.event_metadata[e.metadata_id].name for line in host.lines for e in line.events}


@pytest.mark.parametrize("jit_compile", [True, False])
@pytest.mark.parametrize("way", ["fit", "run_eagerly", "mirrored", "update_step"])
def test_xla_runs_the_update(way, jit_compile, strategy, tmp_path):
    with (strategy if way == "mirrored" else tf.distribute.get_strategy()).scope():
        optimizer = GenericAdam(jit_compile=jit_compile)
        model = small_model(optimizer, jit_compile=False, run_eagerly=way == "run_eagerly")
    train(model, 1)

    def action():
        if way == "update_step":
            optimizer.update_step(tf.ones(4), model.weights[1], 0.1)
        else:
            train(model, 1)

    names = kernels_run(action, tmp_path)
    # Only the rule without XLA looks at the size of the gradient.
    assert any(re.search(": ?L2Loss$", name) for name in names) != jit_compile
    if at_least(tf.__version__, 2, 22):  # Whose profiler also records the fusions.
        assert any(name.endswith("_fusion") for name in names) == jit_compile


@pytest.fixture
def traces(monkeypatch):
    """Grows whenever the rule is traced."""
    calls, adam = [], rule.adam
    monkeypatch.setattr(rule, "adam", lambda *args: calls.append(1) or adam(*args))
    return calls


@pytest.mark.parametrize("lazy", [False, True])
def test_new_steps_settings_and_optimizers_need_no_new_trace(lazy, traces):
    counts = []
    for _ in range(2):
        weights = variables([np.zeros((200_001 + lazy, 8)), np.zeros(3)])
        optimizer = GenericAdam(lazy=lazy, weight_decay=0.1)
        for rows in (3, 0, 17, 64):
            optimizer.learning_rate, optimizer.beta_1 = 1 / (rows + 1), 1 / (rows + 2)
            sparse = tf.IndexedSlices(tf.ones((rows, 8)), tf.range(rows))
            optimizer.apply([sparse, tf.ones(3)], weights)
            optimizer.reset()
            counts.append(len(traces))
    assert set(counts) == {counts[0]} and counts[0] > 0


@pytest.mark.parametrize(
    "threads, sizes, tiled",
    [(1, [9], [True]), (64, [9], [False]), (64, [1] * 50, [True] * 50), (8, [1, 1, 9], [1, 1, 0])],
)
def test_tiles_leave_no_cores_idle(threads, sizes, tiled, monkeypatch):
    """Tiles use one core for a variable, so one that is much of the work is left whole."""
    monkeypatch.setattr(tf.config.threading, "get_intra_op_parallelism_threads", lambda: threads)
    runtime, weight = BackendRuntime(), tf.Variable(0.0)
    tilings = [
        runtime.tiling(weight, Workload(size / sum(sizes), False), jit=True) for size in sizes
    ]
    expected = [bool(each) and CAN_BE_ONE_KERNEL for each in tiled]
    assert [each is tensorflow_tiling.in_tiles for each in tilings] == expected


def test_tiles_are_chosen_for_the_cores_that_the_process_may_use(monkeypatch):
    monkeypatch.setattr(tf.config.threading, "get_intra_op_parallelism_threads", lambda: 0)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 4}, raising=False)
    tiling = BackendRuntime().tiling(tf.Variable(0.0), Workload(1.0, False), jit=True)
    assert (tiling is tensorflow_tiling.in_tiles) == CAN_BE_ONE_KERNEL


@pytest.mark.parametrize("jit_compile", [True, False])
def test_check_numerics_finds_bad_gradients_and_nothing_else(jit_compile):
    def new_model():
        model = keras.Sequential([keras.Input((4,)), *map(keras.layers.Dense, (8211, 4))])
        options = dict(beta_1=0.0, epsilon=0.0, state_dtype="int8", jit_compile=jit_compile)
        model.compile(GenericAdam(**options), "mse")
        return model

    checked = new_model()
    tf.debugging.enable_check_numerics()
    try:
        train(checked, 2)
        with pytest.raises(tf.errors.InvalidArgumentError, match="Detected Infinity or NaN"):
            checked.train_on_batch(np.full((8, 4), np.nan), np.ones((8, 4)))
    finally:
        tf.debugging.disable_check_numerics()
    train(later := new_model(), 2)
    assert int(later.optimizer.iterations) == 2


@pytest.mark.parametrize("way", ["whole", "shared tiles", "tiles without the hint"])
@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_every_tiling_gives_the_same(way, state_dtype, monkeypatch):
    def run():
        weights, optimizer = variables([np.ones((181, 191))]), GenericAdam(state_dtype=state_dtype)
        for seed in range(2):
            optimizer.apply([tf.random.stateless_normal((181, 191), [seed, 0])], weights)
        return value(weights[0])

    monkeypatch.setattr(tf.config.threading, "get_intra_op_parallelism_threads", lambda: 1)
    usual = run()
    if way == "whole":
        monkeypatch.setattr(BackendRuntime, "tiling", lambda *_: at_once)
    elif way == "shared tiles":
        monkeypatch.setattr(tensorflow_tiling, "SHARED_TILE_VALUES_PER_THREAD", 1000)
        monkeypatch.setattr(
            BackendRuntime, "tiling", lambda *_: tensorflow_tiling.in_shared_tiles(3)
        )
    else:
        monkeypatch.setattr(tensorflow_tiling, "as_one_kernel", lambda loop, inputs: loop(inputs))
        monkeypatch.setattr(
            tensorflow_tiling, "in_tiles", functools.partial(tensorflow_tiling.in_tiles)
        )
    # In 8 bits, a last digit now and then decides a rounding.
    assert np.mean(np.abs(run() - usual) > 2e-7) <= (1e-3 if state_dtype else 0)


@pytest.mark.skipif(not CAN_BE_ONE_KERNEL, reason="older releases show their program otherwise")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_huge_variable_with_small_state_uses_all_cores_and_no_copy(dtype, monkeypatch):
    monkeypatch.setattr(tf.config.threading, "get_intra_op_parallelism_threads", lambda: 2)
    weight, optimizer = (
        keras.Variable("zeros", (2053, 1024), dtype),
        GenericAdam(state_dtype="int8"),
    )
    optimizer.build([weight])
    step = tf.function(lambda gradient: optimizer.apply([gradient], [weight]), jit_compile=True)
    text = step.experimental_get_compiler_ir(tf.ones(weight.shape, dtype))("optimized_hlo")
    whole = re.findall(r"%(\S+) = \w+\[(?:2053,1024|2102272)\]\S* (?:fusion|copy)\(", text)
    # Only the pasting of tiles, in place, has a result of the variable's size.
    assert whole and all("dynamic-update-slice" in name for name in whole), whole
    assert "xla_cpu_small_call" not in text


def test_optimizers_outlive_each_other():
    for _ in range(2):
        model = small_model(keras.optimizers.LossScaleOptimizer(GenericAdam(skip_nonfinite=True)))
        train(model, 1)
        assert int(model.optimizer.inner_optimizer.iterations) == 1
        del model
        gc.collect()


def test_plain_tf_variables_past_two_to_the_31_steps():
    x = tf.Variable([0.0, 0.0], constraint=lambda x: tf.maximum(x, [-1.0, -0.05]))
    y, optimizer = tf.Variable(0.0), GenericAdam(0.1)
    optimizer.iterations.assign(2**31 - 1)
    step = tf.function(lambda: optimizer.apply_gradients([(tf.ones(2), x), (tf.ones(()), y)]))
    step(), step()
    np.testing.assert_allclose([*value(x), value(y)], [-0.2, -0.05, -0.2], rtol=1e-6)
    assert int(optimizer.iterations) == 2**31 + 1


def test_a_gradient_whose_shape_is_known_late():
    weights, optimizer = variables([np.zeros(3), np.zeros(2**16)]), GenericAdam(0.1)

    @tf.function(input_signature=[tf.TensorSpec(None), tf.TensorSpec([None])])
    def step(*gradients):
        optimizer.apply(gradients, weights)

    with pytest.raises(tf.errors.InvalidArgumentError):
        step(tf.ones(3), tf.ones(1))
    step(tf.ones(3), tf.ones(2**16))
    np.testing.assert_allclose(np.concatenate([*map(value, weights)]), -0.1, rtol=1e-6)
