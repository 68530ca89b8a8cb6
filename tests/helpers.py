"""What tests on every backend share."""

import contextlib
import re
import warnings

import keras
import numpy as np
import pytest
from reference import Sparse

from tf_generic_adam import presets
from tf_generic_adam.schedules import InversePowerDecay

BACKEND = keras.backend.backend()
tensorflow_only = pytest.mark.skipif(BACKEND != "tensorflow", reason="needs TensorFlow")
KERAS = tuple(map(int, keras.__version__.split(".")[:2]))
ignore_missing_gradients = pytest.mark.filterwarnings("ignore:Gradients do not exist")


def value(variable):
    return np.array(
        variable.numpy()
        if BACKEND == "tensorflow" and hasattr(variable, "numpy")
        else keras.ops.convert_to_numpy(variable)
    ).astype("float64")


def variables(arrays, dtype="float32"):
    return [keras.Variable(np.array(a), dtype=dtype, name=f"w{i}") for i, a in enumerate(arrays)]


def native(gradient, shape, dtype="float32"):
    """A reference gradient as the backend has it. JAX has no sparse gradients."""
    if gradient is None:
        return None
    if not isinstance(gradient, Sparse):
        return keras.ops.convert_to_tensor(np.asarray(gradient), dtype)
    indices, values = gradient.indices, native(gradient.values, None, dtype)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.IndexedSlices(values, tf.constant(indices), tf.constant(shape))
    if BACKEND == "torch":
        import torch

        return torch.sparse_coo_tensor(indices[None], values, shape, check_invariants=True)
    return keras.ops.zeros(shape, dtype).at[indices].add(values)


def apply(optimizer, gradients, weights):
    pairs = zip(gradients, weights, strict=True)
    optimizer.apply([native(g, tuple(w.shape), w.dtype) for g, w in pairs], weights)


def compiled_apply(optimizer, weights):
    """`apply` inside the backend's own compiled function."""
    optimizer.build(weights)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.function(lambda gradients: optimizer.apply(gradients, weights), autograph=False)
    if BACKEND == "torch":
        return optimizer.apply
    import jax

    stateless = jax.jit(optimizer.stateless_apply)

    def step(gradients):
        state = [v.value for v in optimizer.variables]
        new_weights, new_state = stateless(state, gradients, [w.value for w in weights])
        for variable, new in zip(weights + optimizer.variables, new_weights + new_state):
            variable.assign(new)

    return step


def assert_close(actual, expected, tolerance=1e-5):
    for a, e in zip(actual, expected, strict=True):
        np.testing.assert_allclose(value(a), e, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_same(actual, expected):
    for a, e in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(value(a), value(e))


@contextlib.contextmanager
def no_warnings(strict=False):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        if not strict:  # `everything` is lazy on a model without embeddings.
            warnings.filterwarnings("ignore", "`lazy=True` has no effect")
        yield


@contextlib.contextmanager
def one_warning(pattern):
    """Of the warnings that users see, exactly one is given, and it matches."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", UserWarning)
        yield
    texts = [str(warning.message) for warning in caught]
    assert len(texts) == 1 and re.search(pattern, texts[0]), texts


def everything(state_dtype="bfloat16"):
    """An optimizer with every kind of state."""
    optimizer = presets.adamnc(
        0.05,
        amsgrad=True,
        weight_decay=InversePowerDecay(0.5),
        gradient_accumulation_steps=3,
        use_ema=True,
        lazy=True,
        skip_nonfinite=True,
        state_dtype=state_dtype,
        learning_rate_multipliers={"kernel": 0.5},
    )
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


def small_model(optimizer=None, dtype=None, seed=0, **compile_options):
    layers = [keras.Input((4,))] + [
        keras.layers.Dense(
            4, "tanh", dtype=dtype, kernel_initializer=keras.initializers.GlorotUniform(seed + i)
        )
        for i in range(2)
    ]
    model = keras.Sequential(layers)
    if optimizer is not None:
        model.compile(optimizer, "mse", **compile_options)
    return model


def batches(count, start=0):
    """Inputs and targets of the batches `start` to `start + count`, 8 examples each."""
    x, y = np.random.RandomState(0).normal(size=(2, 8 * 40, 4)).astype("float32")
    return x[8 * start : 8 * (start + count)], y[8 * start : 8 * (start + count)]


def train(model, count, start=0, **options):
    return model.fit(*batches(count, start), batch_size=8, shuffle=False, verbose=0, **options)
