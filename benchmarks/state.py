"""What only a new process shows: the memory and the time that the state costs."""

import gc
import json
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from benchmarks.timing import Row
from tf_generic_adam import GenericAdam

OPTIMIZERS: dict[str, Callable[[], keras.Optimizer]] = {
    "Stock": keras.optimizers.Adam,
    "Ours": GenericAdam,
    "Ours, bfloat16": lambda: GenericAdam(state_dtype="bfloat16"),
    "Ours, int8": lambda: GenericAdam(state_dtype="int8"),
}
# 100M weights, in variables of 67 MB.
LAYERS, WIDTH = 6, 4096


def table() -> Iterator[Row]:
    columns = {name: _in_new_process("files", name) for name in OPTIMIZERS}
    for name in ("Stock", "Ours"):
        columns[name] |= _in_new_process("search", name)
    for work in columns["Stock"]:
        yield {"Work": work} | {name: cells.get(work, "") for name, cells in columns.items()}


def _in_new_process(*arguments: str) -> Row:
    command = [sys.executable, "-m", "benchmarks.state", *arguments]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def _megabytes(field: str) -> float:
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1e3


def _cost(action: Callable[[], object]) -> str:
    """The seconds, and how far the resident memory peaks above where it stood."""
    gc.collect()
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = _megabytes("VmRSS"), time.perf_counter()
    action()
    return f"{time.perf_counter() - start:.2f} s, {_megabytes('VmHWM') - before:.0f} MB"


def _files(make: Callable[[], keras.Optimizer]) -> Row:
    layers = [keras.layers.Dense(WIDTH) for _ in range(LAYERS)]
    model = keras.Sequential([keras.Input((WIDTH,)), *layers])
    model.compile(make(), "mse")
    weights, checkpoint = model.trainable_variables, tf.train.Checkpoint(model=model)
    updates = [[tf.random.normal(weight.shape) for weight in weights] for _ in range(3)]
    update = tf.function(lambda gradients: model.optimizer.apply(gradients, weights))
    with tempfile.TemporaryDirectory() as folder:
        actions = {
            "Build and three updates": lambda: [*map(update, updates)],
            "`save_weights`": lambda: model.save_weights(f"{folder}/a.weights.h5"),
            "`load_weights`": lambda: model.load_weights(f"{folder}/a.weights.h5"),
            "Write a `tf.train.Checkpoint`": lambda: checkpoint.write(f"{folder}/a"),
            "Read it": lambda: checkpoint.read(f"{folder}/a").expect_partial(),
        }
        return {name: _cost(action) for name, action in actions.items()}


def _search(make: Callable[[], keras.Optimizer]) -> Row:
    def one_update() -> None:
        shapes = [(256, 256), (256,), (256, 10), (10,)]
        optimizer, weights = make(), [keras.Variable("ones", shape) for shape in shapes]
        optimizer.build(weights)
        tf.function(lambda: optimizer.apply([*map(tf.random.normal, shapes)], weights))()

    def trials() -> None:
        for trial in range(200):
            one_update()
            if trial % 10 == 0:
                gc.collect()

    return {"200 optimizers, one after another": _cost(trials)}


if __name__ == "__main__":
    print(json.dumps({"files": _files, "search": _search}[sys.argv[1]](OPTIMIZERS[sys.argv[2]])))
