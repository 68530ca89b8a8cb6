"""A round of `distribute.fit`, beside one process and a bare loop on the same strategy."""

import json
import os
import pathlib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.fits import MODELS
from benchmarks.timing import Row, Step, row
from examples.common.models import compile_classifier
from tf_generic_adam import GenericAdam, distribute

WORKERS, BATCH, TURNS = 2, 32, 5
LAUNCH = ["-m", "tf_generic_adam.launch", f"--workers={WORKERS}"]
STRATEGIES = {"Mirrored": [], "Multi-worker": LAUNCH, "Parameter server": [*LAUNCH, "--ps=1"]}
STEPS = {"LeNet": 40, "Wide MLP (10M weights)": 5}
LINK_BYTES = 10e9 / 8


def table() -> Iterator[Row]:
    for strategy, launch in STRATEGIES.items():
        command, root = [sys.executable, *launch, __file__], pathlib.Path(__file__).parents[1]
        environment = os.environ | {"PYTHONPATH": str(root)}
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, check=True
        )
        for line in result.stdout.splitlines():
            name, seconds, sent = json.loads(line[line.index('["') :])
            # Each worker sends its gradient over one direction of the link once for each batch
            # that it computes. The weights use the other.
            limit = LINK_BYTES * seconds.pop("One batch") / (sent / WORKERS / 2 or 1)
            yield row(f"{strategy}: {name}", seconds) | {
                "MB a round": f"{sent / 1e6:.2f}" if launch else "",
                "Workers to fill 10 Gbit/s": f"{limit:.1f}" if "--ps=1" in launch else "",
            }


def _batches(model: keras.Model, size: int) -> tf.data.Dataset:
    x = np.random.RandomState(0).rand(size, *model.inputs[0].shape[1:]).astype("float32")
    return tf.data.Dataset.from_tensors((x, np.arange(size) % 10)).repeat()


def _model(strategy: tf.distribute.Strategy, name: str) -> keras.Model:
    with strategy.scope():
        model = compile_classifier(MODELS[name](), GenericAdam())
        model.optimizer.build(model.trainable_weights)
    return model


def _gradients(model: keras.Model, x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
    with tf.GradientTape() as tape:
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))
        loss = tf.reduce_sum(losses) / (WORKERS * BATCH)
    return tape.gradient(loss, model.trainable_weights)


def _replica_loop(strategy: tf.distribute.Strategy, name: str, size: int = BATCH) -> Step:
    model = _model(strategy, name)
    batches = iter(strategy.distribute_datasets_from_function(lambda _: _batches(model, size)))

    def replica(batch: Any) -> None:
        model.optimizer.apply(_gradients(model, *batch), model.trainable_weights)

    return tf.function(lambda: strategy.run(replica, (next(batches),)))


def _coordinator_loop(strategy: tf.distribute.Strategy, name: str) -> Step:
    model, coordinator = (
        _model(strategy, name),
        tf.distribute.coordinator.ClusterCoordinator(strategy),
    )
    with strategy.scope():
        buffers = [
            [tf.Variable(tf.zeros(w.shape)) for w in model.trainable_weights]
            for _ in range(WORKERS)
        ]
    batches = iter(coordinator.create_per_worker_dataset(lambda: _batches(model, BATCH)))

    @tf.function
    def share(batches: Any, i: int) -> None:
        for buffer, gradient in zip(buffers[i], _gradients(model, *next(batches)), strict=True):
            buffer.assign(gradient)

    @tf.function
    def update() -> None:
        model.optimizer.apply([*map(tf.add_n, zip(*buffers, strict=True))], model.trainable_weights)

    def step() -> None:
        for i in range(WORKERS):
            coordinator.schedule(share, (batches, i))
        coordinator.join()
        update()

    return step


def _loopback_bytes() -> int:
    (line,) = [
        line for line in pathlib.Path("/proc/net/dev").read_text().splitlines() if "lo:" in line
    ]
    return int(line.split()[1])


def _measure(
    strategy: tf.distribute.Strategy, name: str, steps: int
) -> tuple[dict[str, float], float]:
    on_servers = isinstance(strategy, tf.distribute.ParameterServerStrategy)
    others = {"Bare loop": (_coordinator_loop if on_servers else _replica_loop)(strategy, name)}
    if distribute.is_chief():
        for label, size in (("One process", WORKERS * BATCH), ("One batch", BATCH)):
            others[label] = _replica_loop(tf.distribute.get_strategy(), name, size)
    times: dict[str, list[float]] = {label: [] for label in ("ours", *others)}
    sent, started = [], [0.0, 0]

    def begin(*_: Any) -> None:
        started[:] = time.perf_counter(), _loopback_bytes()

    def timed(label: str, step: Callable[[], Any] | None) -> None:
        for _ in range(steps if step else 0):
            step()
        times[label].append((time.perf_counter() - started[0]) / steps)

    def end(*_: Any) -> None:
        timed("ours", None)
        sent.append((_loopback_bytes() - started[1]) / steps)
        for label, step in others.items():
            begin()
            timed(label, step)

    model = _model(strategy, name)
    turns = keras.callbacks.LambdaCallback(on_epoch_begin=begin, on_epoch_end=end)
    distribute.fit(
        model, lambda _: _batches(model, BATCH), 1 + TURNS, steps, callbacks=[turns], verbose=0
    )
    return {label: statistics.median(each[1:]) for label, each in times.items()}, statistics.median(
        sent
    )


if __name__ == "__main__":
    strategy = distribute.get_strategy(cpu_replicas=WORKERS)
    for name, steps in STEPS.items():
        figures = _measure(strategy, name, steps)
        if distribute.is_chief():
            print(json.dumps([name, *figures]))
