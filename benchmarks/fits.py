"""Whole steps of `model.fit`."""

import functools
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from benchmarks.timing import Row, Step, race, row
from examples.common import models
from tf_generic_adam import GenericAdam

BATCH = 32


def _dense(widths: list[int]) -> keras.Model:
    hidden = [layers.Dense(width, "relu") for width in widths]
    return keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(10)])


def _embedding() -> keras.Model:
    table = [keras.Input((20,), dtype="int32"), layers.Embedding(500_000, 32)]
    return keras.Sequential([*table, layers.GlobalAveragePooling1D(), layers.Dense(10)])


MODELS = {
    "Wide MLP (10M weights)": lambda: _dense([2048] * 3),
    "Deep MLP (200 variables)": lambda: _dense([32] * 99),
    "LeNet": lambda: models.lenet((28, 28, 1), 10),
    "500,000 × 32 embedding": _embedding,
}


def fit_step(
    make: Callable[[], keras.Model], optimizer: keras.Optimizer, jit: bool, steps: int
) -> Step:
    model, random = make(), np.random.RandomState(0)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=jit)
    shape, dtype = (8 * BATCH, *model.inputs[0].shape[1:]), model.inputs[0].dtype
    x = random.rand(*shape) * (500_000 if dtype == "int32" else 1)
    data = tf.data.Dataset.from_tensor_slices((x.astype(dtype), random.randint(10, size=len(x))))
    data = data.batch(BATCH, drop_remainder=True).cache().repeat().take(steps)
    return functools.partial(model.fit, data, verbose=0, shuffle=False)


def steps() -> Iterator[Row]:
    for jit in (False, True):
        for name, make in MODELS.items():
            count = 200 if name.startswith(("LeNet", "Deep")) else 24
            for lazy in (False, True) if "embedding" in name else (False,):
                optimizers = {
                    "ours": GenericAdam(lazy=lazy),
                    "Stock": keras.optimizers.Adam(),
                    "SGD": keras.optimizers.SGD(),
                }
                # A lazy step is so short that the start of `fit` would count.
                counts = dict.fromkeys(optimizers, count) | ({"ours": 400} if lazy else {})
                seconds = race(
                    {n: fit_step(make, o, jit, counts[n]) for n, o in optimizers.items()}, 3
                )
                work = name + ", lazy" * lazy + ", `jit_compile=True`" * jit
                yield row(work, {n: t / counts[n] for n, t in seconds.items()})
