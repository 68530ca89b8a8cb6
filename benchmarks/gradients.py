"""Gradients that never repeat."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.workloads import Shapes


class Gradients(NamedTuple):
    """The gradients of one update. With `rows`, there is one, and it is sparse."""

    values: list[np.ndarray]
    rows: np.ndarray | None = None


def stream(shapes: Shapes, updates: int, rows: int | None = None) -> Callable[[], list[Gradients]]:
    """A function that draws the gradients of so many updates."""
    random = np.random.default_rng(0)
    drawn = shapes if rows is None else [(rows, *shapes[0][1:])]
    # A new factor for each is far quicker than new random numbers.
    base = [random.standard_normal(shape, "float32") for shape in drawn]

    def one() -> Gradients:
        values = [x * np.float32(random.normal()) for x in base]
        return Gradients(values, None if rows is None else random.integers(shapes[0][0], size=rows))

    return lambda: [one() for _ in range(updates)]
