"""Whole steps of `model.fit`, on the backend that `KERAS_BACKEND` names."""

import statistics
import time
from collections.abc import Callable, Iterator

import keras
import numpy as np
from keras import layers

from benchmarks.timing import Row, row
from examples.common import models
from tf_generic_adam import GenericAdam

BATCH, TABLE_ROWS = 32, 300_000


def _dense(widths: list[int], inputs: int = 784) -> keras.Model:
    hidden = [layers.Dense(width, "relu") for width in widths]
    return keras.Sequential([keras.Input((inputs,)), *hidden, layers.Dense(10)])


def _embedding() -> keras.Model:
    table = [keras.Input((20,), dtype="int32"), layers.Embedding(TABLE_ROWS, 64)]
    return keras.Sequential([*table, layers.GlobalAveragePooling1D(), layers.Dense(10)])


MODELS = {
    "Tiny MLP (4 variables)": lambda: _dense([16], 8),
    "LeNet": lambda: models.lenet((28, 28, 1), 10),
    "Deep MLP (100 variables)": lambda: _dense([32] * 49),
    "Wide MLP (10M weights)": lambda: _dense([2048] * 3),
    "300,000 × 64 embedding": _embedding,
}


class _Clock(keras.callbacks.Callback):
    """Times from batch to batch, which leaves out how `fit` starts and ends."""

    def on_train_begin(self, logs: object = None) -> None:
        self.times = [time.perf_counter()]

    def on_train_batch_end(self, batch: int, logs: dict[str, float] | None = None) -> None:
        float((logs or {})["loss"])  # Waits for JAX.
        self.times.append(time.perf_counter())


def _fitter(
    make: Callable[[], keras.Model], optimizer: keras.Optimizer, steps: int
) -> Callable[[], np.ndarray]:
    """A function that runs `fit`, and returns the seconds of each step."""
    model, random, clock = make(), np.random.RandomState(0), _Clock()
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    shape, dtype = (steps * BATCH, *model.inputs[0].shape[1:]), model.inputs[0].dtype
    x = (random.rand(*shape) * (TABLE_ROWS if dtype == "int32" else 1)).astype(dtype)
    y = random.randint(10, size=len(x))

    def run() -> np.ndarray:
        model.fit(x, y, BATCH, verbose=0, shuffle=False, callbacks=[clock])
        return np.diff(clock.times)

    return run


def steps() -> Iterator[Row]:
    has_sparse = keras.backend.backend() == "tensorflow"
    for name, make in MODELS.items():
        count = 8 if name.startswith(("Wide", "300")) else 60
        for lazy in (False, True) if "embedding" in name and has_sparse else (False,):
            optimizers = {
                "ours": GenericAdam(lazy=lazy),
                "Stock": keras.optimizers.Adam(),
                "SGD": keras.optimizers.SGD(),
            }
            runs = {who: _fitter(make, optimizer, count) for who, optimizer in optimizers.items()}
            # Ours comes last, so that no other profits from what it has warmed up.
            first = {who: runs[who]()[0] for who in reversed(runs)}
            later: dict[str, list[float]] = {who: [] for who in runs}
            for _ in range(4):
                for who, run in runs.items():
                    later[who] += list(run()[2:])
            seconds = {who: statistics.median(times) for who, times in later.items()}
            start = f"{first['Stock'] / first['ours']:.2f}×"
            yield row(name + ", lazy" * lazy, seconds) | {"Stock, first step": start}
