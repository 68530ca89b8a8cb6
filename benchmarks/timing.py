"""Interleaved timing, and its rows in a table."""

import statistics
import time
from collections.abc import Callable

Step = Callable[[], object]
Row = dict[str, str]


def race(steps: dict[str, Step], rounds: int = 15) -> dict[str, float]:
    """Median seconds for each step. All take turns, so that noise reaches them alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for step in steps.values():
        step(), step()
    for _ in range(rounds):
        for name, step in steps.items():
            # The first call lets the previous library's threads fall asleep.
            first = _seconds(step, 1)
            times[name].append(_seconds(step, max(1, min(50, int(0.03 / first)))))
    return {name: statistics.median(each) for name, each in times.items()}


def _seconds(step: Step, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        step()
    return (time.perf_counter() - start) / calls


def row(work: str, seconds: dict[str, float], updates: int = 1) -> Row:
    """Our milliseconds for each update, and each other's time as a multiple of ours."""
    ours = seconds["ours"]
    others = {name: f"{t / ours:.2f}×" for name, t in seconds.items() if name != "ours"}
    return {"Work": work, "Ours, ms": f"{1e3 * ours / updates:.3g}"} | others
