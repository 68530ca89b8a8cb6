"""What only a new process shows: the time to the first update, and peak memory."""

import functools
import json
import pathlib
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import keras
import tensorflow as tf

from benchmarks.contenders import keras_step
from benchmarks.timing import Row, row
from benchmarks.workloads import WORKLOADS
from tf_generic_adam import GenericAdam

OPTIMIZERS = {"ours": GenericAdam, "Stock": keras.optimizers.Adam}
NAMES = ("LeNet", "ResNet-18", "ResNet-50", "Transformer-XL", "500 small")


@functools.cache
def _measure(workload: str, rounds: int = 3) -> dict[str, dict[str, float]]:
    shapes, runs = json.dumps(WORKLOADS[workload]()), {name: [] for name in OPTIMIZERS}
    for _ in range(rounds):
        for name in OPTIMIZERS:
            command = [sys.executable, "-m", "benchmarks.startup", name]
            result = subprocess.run(
                command, input=shapes, capture_output=True, text=True, check=True
            )
            runs[name].append(json.loads(result.stdout))
    return {
        figure: {name: statistics.median(run[figure] for run in runs[name]) for name in runs}
        for figure in ("seconds", "kilobytes")
    }


def first_step() -> Iterator[Row]:
    for name in NAMES:
        yield row(name, _measure(name)["seconds"])


def peak_memory() -> Iterator[Row]:
    for name in NAMES:
        peak = _measure(name)["kilobytes"]
        ratio = f"{peak['ours'] / peak['Stock']:.2f}×"
        yield {"Work": name, "Ours, MB": f"{peak['ours'] / 1e3:.0f}", "Ours / stock": ratio}


def _run(name: str, shapes: list[tuple[int, ...]]) -> dict[str, float]:
    tf.function(lambda: tf.ones(2) + 1)()
    start = time.perf_counter()
    step = keras_step(OPTIMIZERS[name](), shapes)
    step()
    seconds = time.perf_counter() - start
    for _ in range(5):
        step()
    # `getrusage` would report the parent's peak.
    peak = pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return {"seconds": seconds, "kilobytes": int(peak)}


if __name__ == "__main__":
    print(json.dumps(_run(sys.argv[1], [tuple(shape) for shape in json.load(sys.stdin)])))
