"""Reddi et al.'s periodic problem, on which Adam with a constant θ walks to the worst point.

x lies in [−1, 1]. The gradient is 1010 when t mod 101 = 1 and −10 otherwise, so the optimum is −1.
"""

from common import results  # isort: skip

import math
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

from tf_generic_adam import GenericAdam
from tf_generic_adam.schedules import InversePowerDecay, PowerBeta

STEPS = flags.DEFINE_integer("steps", 100_000, "Updates in each run.", lower_bound=1)
PERIOD, POINTS = 101, 500
PAPER_FORM = {"epsilon": 0.0, "bias_correction": False}


class WithinOne(keras.constraints.Constraint):
    def __call__(self, value: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(value, -1.0, 1.0)


def generic_adam(r: float, s: float = 0.5, numerator: float | None = None) -> GenericAdam:
    theta = PowerBeta(numerator or 0.01 + 0.99 * r**2, r)
    return GenericAdam(InversePowerDecay(5, s), beta_2=theta, **PAPER_FORM)


def runs() -> Iterator[tuple[str, str, keras.Optimizer]]:
    panel = "θ = 1 − (0.01 + 0.99r²)/t^r"
    for r in (0, 0.25, 0.5, 0.75, 1):
        yield panel, f"r={r}", generic_adam(r)
    yield panel, "stock Adam", keras.optimizers.Adam(InversePowerDecay(5), beta_2=0.99)
    yield (
        panel,
        "AMSGrad",
        GenericAdam(InversePowerDecay(5), beta_2=0.99, amsgrad=True, **PAPER_FORM),
    )
    for r in (0, 0.25):
        yield "θ = 1 − 0.01/t^r", f"r={r}", generic_adam(r, numerator=0.01)
    for s in (0.4, 0.6, 0.8):
        yield "r = 0.8, α = 5/t^s", f"s={s}", generic_adam(0.8, s)


def path(optimizer: keras.Optimizer, stops: np.ndarray) -> np.ndarray:
    """x after each of `stops` updates."""
    x = keras.Variable(0.0, dtype="float64")
    x.constraint = WithinOne()
    optimizer.build([x])

    @tf.function(jit_compile=True)
    def advance(start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
        t = start + 1
        while t <= stop:
            optimizer.apply([tf.cast(tf.where(t % PERIOD == 1, 1010, -10), tf.float64)], [x])
            t += 1
        return tf.identity(x)

    pairs = zip([0, *stops], stops, strict=False)
    return np.array([advance(*tf.unstack(tf.constant(pair, tf.int64))) for pair in pairs])


def main(argv: list[str]) -> None:
    found = results.Results("counterexample")
    # x swings within each period, so it is always read at the same place in one.
    stops = np.arange(STEPS.value, 0, -PERIOD * math.ceil(STEPS.value / POINTS / PERIOD))[::-1]
    for panel, curve, optimizer in runs():
        # The problem is deterministic, so the seed only labels the run.
        found.add(panel, curve, results.SEED.value, stops, path(optimizer, stops))
    found.write("updates", "x (the optimum is −1)", ylim=(-1.05, 1.05))


if __name__ == "__main__":
    app.run(main)
