"""A round of `distribute.fit`, beside its two parts and beside PyTorch's DDP.

As a script, it is one task of a cluster. The launcher confines PyTorch's workers too.
"""

import importlib.util
import json
import os
import pathlib
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from benchmarks.fits import BATCH, MODELS, TABLE_ROWS, embedding
from benchmarks.timing import Row, Step, row
from examples.common.models import compile_classifier
from tf_generic_adam import GenericAdam, distribute

WORKERS, TURNS = 2, 7
# The rounds in one turn.
STEPS = {"LeNet": 20, "Wide MLP (10M weights)": 3}
# Only on a parameter server, with whether it is lazy.
TABLES = {"300,000 × 64 embedding": False, "The same, lazy": True}
LAUNCH = ["-m", "tf_generic_adam.launch", f"--workers={WORKERS}"]
STRATEGIES = {"Multi-worker": LAUNCH, "Mirrored": [], "Parameter server": [*LAUNCH, "--ps=1"]}
COLUMNS = ["Step + all-reduce", "Both in turn", "One step", "All-reduce"]
COLUMNS += ["PyTorch DDP", "PyTorch all-reduce"]


class Figures(NamedTuple):
    work: str
    seconds: dict[str, float]
    bytes_sent: float


def table() -> Iterator[Row]:
    environment = os.environ | {"PYTHONPATH": str(pathlib.Path(__file__).parents[1])}
    for strategy, launch in STRATEGIES.items():
        command = [sys.executable, *launch, __file__]
        run = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        for line in run.stdout.splitlines():
            work, seconds, sent = json.loads(line[line.index('["') :])
            found = row(f"{strategy}: {work}", seconds)
            others = {name: found.pop(name, "") for name in COLUMNS}
            yield found | others | {"MB a round": f"{sent / 1e6:.2f}" if launch else ""}


def _batches(model: keras.Model, size: int) -> tf.data.Dataset:
    """No two are the same, and making one costs next to nothing."""
    shape, dtype = (size, *model.inputs[0].shape[1:]), model.inputs[0].dtype
    x, y = np.random.RandomState(0).rand(*shape).astype("float32"), np.arange(size) % 10

    def batch(i: tf.Tensor) -> tuple[tf.Tensor, np.ndarray]:
        if dtype == "int32":
            return tf.random.stateless_uniform(shape, [i, 0], 0, TABLE_ROWS, dtype), y
        return x + tf.cast(i, dtype) * 1e-4, y

    return tf.data.Dataset.range(10**9).map(batch)


def _model(strategy: tf.distribute.Strategy, name: str) -> keras.Model:
    with strategy.scope():
        model = MODELS.get(name, embedding)()
        return compile_classifier(model, GenericAdam(lazy=TABLES.get(name, False)))


def _one_step(name: str) -> Step:
    """Keras' own step on one worker's batch, without a strategy."""
    model = _model(tf.distribute.get_strategy(), name)
    model.make_train_function()
    batches = iter(_batches(model, BATCH))
    # Reading the loss waits for a GPU.
    return lambda: float(model.train_function(batches)["loss"])


def _all_reduce(strategy: tf.distribute.Strategy, model: keras.Model) -> Step:
    gradients = [tf.random.normal(weight.shape) for weight in model.trainable_weights]

    def replica() -> Any:
        return tf.distribute.get_replica_context().all_reduce("SUM", gradients)

    return tf.function(lambda: strategy.run(replica))


def _torch_steps(model: keras.Model) -> dict[str, Step]:
    """DDP on gloo with fused Adam, for a model of the same layers."""
    import torch
    from torch import nn

    if not torch.distributed.is_initialized():
        rank = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        address = "tcp://127.0.0.1:2222"
        torch.distributed.init_process_group("gloo", address, rank=rank, world_size=WORKERS)
        torch.set_num_threads(max(1, (os.cpu_count() or 1) // WORKERS))
    layers: list[nn.Module] = []
    for layer in model.layers:
        if isinstance(layer, keras.layers.Conv2D):
            size, _, inputs, outputs = layer.kernel.shape
            layers += [nn.Conv2d(inputs, outputs, size, padding=layer.padding), nn.ReLU()]
        elif isinstance(layer, keras.layers.Dense):
            layers += [nn.Flatten(), nn.Linear(*layer.kernel.shape), nn.ReLU()]
        elif "Pooling" in type(layer).__name__:
            layers.append(nn.MaxPool2d(2))
    network = nn.parallel.DistributedDataParallel(nn.Sequential(*layers[:-1]))
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    x = torch.rand(BATCH, *np.roll(model.inputs[0].shape[1:], 1).tolist())
    y, flat = torch.arange(BATCH) % 10, torch.zeros(model.count_params())

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x.add_(1e-4)), y).backward()
        optimizer.step()

    return {"PyTorch DDP": step, "PyTorch all-reduce": lambda: torch.distributed.all_reduce(flat)}


def _loopback_bytes() -> int:
    lines = pathlib.Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if "lo:" in line)


def _measure(strategy: tf.distribute.Strategy, name: str, chief_reads: bool) -> Figures:
    """The others take their turn between two epochs, equally often on every worker."""
    model, steps = _model(strategy, name), STEPS.get(name, 5)
    others = {"One step": _one_step(name)}
    if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        others["All-reduce"] = _all_reduce(strategy, model)
        # Unlike the sum of the two times, this includes waiting for the slower worker.
        others["Both in turn"] = lambda: (others["One step"](), others["All-reduce"]())
        if importlib.util.find_spec("torch") and not chief_reads:
            others |= _torch_steps(model)
    times: dict[str, list[float]] = {label: [] for label in ("ours", *others)}
    marks: list[tuple[float, int]] = []
    sent = []

    def mark(batch: int, logs: Any) -> None:
        # The first round waits for the slowest worker to end the turn before.
        if batch in (0, steps):
            marks.append((time.perf_counter(), _loopback_bytes()))

    def take_turns(epoch: int, logs: Any) -> None:
        seconds, count = np.subtract(marks[-1], marks[-2]) / steps
        times["ours"].append(seconds)
        sent.append(count)
        for label, step in others.items():
            step()
            start = time.perf_counter()
            for _ in range(steps):
                step()
            times[label].append((time.perf_counter() - start) / steps)

    turns = keras.callbacks.LambdaCallback(on_train_batch_end=mark, on_epoch_end=take_turns)
    data = _batches(model, WORKERS * BATCH) if chief_reads else lambda _: _batches(model, BATCH)
    distribute.fit(model, data, 1 + TURNS, 1 + steps, callbacks=[turns], verbose=0)
    seconds = {label: statistics.median(each[1:]) for label, each in times.items()}
    if "All-reduce" in seconds:
        seconds["Step + all-reduce"] = seconds["One step"] + seconds["All-reduce"]
    return Figures(name + ", read by the chief" * chief_reads, seconds, statistics.median(sent))


def main() -> None:
    strategy = distribute.get_strategy(cpu_replicas=WORKERS)
    works = [(name, False) for name in STEPS]
    if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        works.append(("LeNet", True))
    if isinstance(strategy, tf.distribute.ParameterServerStrategy):
        works += [(name, False) for name in TABLES]
    for name, chief_reads in works:
        figures = _measure(strategy, name, chief_reads)
        if distribute.is_chief():
            print(json.dumps(figures))


if __name__ == "__main__":
    main()
