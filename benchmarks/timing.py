"""Interleaved timing, and its rows in a table."""

import statistics
import time
from collections.abc import Callable
from typing import TypeVar

Data = TypeVar("Data")
# Returns when its device has finished.
Step = Callable[[], object]
Row = dict[str, str]


def race(
    contenders: dict[str, Callable[[Data], Step]], draw: Callable[[], Data], rounds: int
) -> dict[str, float]:
    """Median seconds for each contender's step. All take turns, so that noise reaches them alike.

    Each round draws new data. A contender brings it to its device before the clock starts.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(2 + rounds):
        data = draw()
        for name, prepare in contenders.items():
            step = prepare(data)
            time.sleep(0.02)  # The previous library's threads stop spinning.
            start = time.perf_counter()
            step()
            times[name].append(time.perf_counter() - start)
    # The first two rounds compile.
    return {name: statistics.median(each[2:]) for name, each in times.items()}


def row(work: str, seconds: dict[str, float], updates: int = 1) -> Row:
    """Our milliseconds for each update, and each other's time as a multiple of ours."""
    ours = seconds["ours"]
    others = {name: f"{t / ours:.2f}×" for name, t in seconds.items() if name != "ours"}
    return {"Work": work, "Ours, ms": f"{1e3 * ours / updates:.3g}"} | others
