"""Whole steps of `model.fit`, on the backend that `KERAS_BACKEND` names."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import keras
import numpy as np
from keras import layers

from benchmarks.timing import Row, row
from examples.common import models
from tf_generic_adam import GenericAdam

BATCH, TABLE_ROWS, IDS = 32, 300_000, 20
# Draws an array of inputs of a shape.
Draw = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


def _dense(widths: list[int], inputs: int = 784) -> keras.Model:
    hidden = [layers.Dense(width, "relu") for width in widths]
    return keras.Sequential([keras.Input((inputs,)), *hidden, layers.Dense(10)])


def embedding(tables: int = 1, width: int = 64) -> keras.Model:
    ids = keras.Input((IDS,), dtype="int32")
    looked_up = [layers.Embedding(TABLE_ROWS, width)(ids) for _ in range(tables)]
    means = [layers.GlobalAveragePooling1D()(each) for each in looked_up]
    return keras.Model(ids, layers.Dense(10)(layers.concatenate(means)))


MODELS = {
    "Tiny MLP (4 variables)": lambda: _dense([16], 8),
    "LeNet": lambda: models.lenet((28, 28, 1), 10),
    "Deep MLP (100 variables)": lambda: _dense([32] * 49),
    "Wide MLP (10M weights)": lambda: _dense([2048] * 3),
}


def _pixels(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return random.random(shape, "float32")


def _uniform_ids(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return random.integers(TABLE_ROWS, size=shape, dtype="int32")


def _zipf_ids(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return (random.zipf(1.1, shape) % TABLE_ROWS).astype("int32")


class Job(NamedTuple):
    model: Callable[[], keras.Model]
    draw: Draw
    # Steps in one turn.
    steps: int
    batch: int = BATCH
    jit_compile: bool | str = "auto"


class _Clock(keras.callbacks.Callback):
    """Times from batch to batch, which leaves out how `fit` starts and ends."""

    def on_train_begin(self, logs: object = None) -> None:
        self.times = [time.perf_counter()]

    def on_train_batch_end(self, batch: int, logs: dict[str, float] | None = None) -> None:
        float((logs or {})["loss"])  # Waits for the device.
        self.times.append(time.perf_counter())


def _fitter(job: Job, optimizer: keras.Optimizer) -> Callable[[], np.ndarray]:
    """A function that runs `fit` on new batches, and returns the seconds of each step."""
    model, random, clock = job.model(), np.random.default_rng(0), _Clock()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=job.jit_compile)

    def run() -> np.ndarray:
        x = job.draw(random, (job.steps * job.batch, *model.inputs[0].shape[1:]))
        y = random.integers(10, size=len(x))
        model.fit(x, y, job.batch, verbose=0, shuffle=False, callbacks=[clock])
        return np.diff(clock.times)

    return run


def _rows(job: Job, variants: dict[str, keras.Optimizer]) -> Iterator[Row]:
    # Ours come last, so that no other profits from what they have warmed up.
    optimizers = {"SGD": keras.optimizers.SGD(), "Stock": keras.optimizers.Adam()} | variants
    runs = {who: _fitter(job, optimizer) for who, optimizer in optimizers.items()}
    first = {who: run()[0] for who, run in runs.items()}
    later: dict[str, list[float]] = {who: [] for who in runs}
    for _ in range(6):
        for who, run in runs.items():
            later[who] += list(run()[2:])
    seconds = {who: statistics.median(times) for who, times in later.items()}
    for work in variants:
        compared = {"ours": seconds[work], "Stock": seconds["Stock"], "SGD": seconds["SGD"]}
        yield row(work, compared) | {"Stock, first step": f"{first['Stock'] / first[work]:.2f}×"}


def steps() -> Iterator[Row]:
    for name, make in MODELS.items():
        is_wide = name.startswith("Wide")
        variants = {name: GenericAdam()}
        if is_wide and keras.backend.backend() != "jax":
            # The other choice than the default on a CPU.
            jit = keras.backend.backend() == "torch"
            variants[f"The same, `jit_compile={jit}`"] = GenericAdam(jit_compile=jit)
        yield from _rows(Job(make, _pixels, 8 if is_wide else 60), variants)


def embeddings() -> Iterator[Row]:
    jobs = {"Uniform ids": Job(embedding, _uniform_ids, 10)}
    is_sparse = keras.backend.backend() == "tensorflow"
    if is_sparse:
        jobs["Zipf ids"] = Job(embedding, _zipf_ids, 10)
        jobs["Zipf ids, batch 1,024"] = Job(embedding, _zipf_ids, 10, batch=1024)
        jobs["Zipf ids, 4 tables of width 16"] = Job(lambda: embedding(4, 16), _zipf_ids, 10)
        jobs["Zipf ids, the model's `jit_compile=True`"] = jobs["Zipf ids"]._replace(
            jit_compile=True
        )
    for name, job in jobs.items():
        variants = {name: GenericAdam()}
        if is_sparse:
            variants["The same, lazy"] = GenericAdam(lazy=True)
        if name == "Zipf ids":
            variants["The same, int8"] = GenericAdam(state_dtype="int8")
            variants["The same, lazy and int8"] = GenericAdam(lazy=True, state_dtype="int8")
        yield from _rows(job, variants)
