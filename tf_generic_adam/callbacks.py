"""Keras callbacks."""

import math
from typing import Any

import keras
import numpy as np

from tf_generic_adam import _checks
from tf_generic_adam._state.optimizer_state import OptimizerState
from tf_generic_adam._variables import to_array
from tf_generic_adam.convergence._sequences import sequences_of, unwrap
from tf_generic_adam.optimizer import GenericAdam

__all__ = ["AdamMonitor"]


class AdamMonitor(keras.callbacks.Callback):
    """Adds the optimizer's figures at the end of each epoch to the logs.

    `alpha`, `beta`, `theta` and `chi` = α/√(1 − θ) are those of the latest update.
    `step_size_min`, `step_size_mean` and `step_size_max` are of α/√v over all weights with
    v > 0. `skipped_updates` counts from the start. List it before `CSVLogger` or `TensorBoard`.

    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> model.compile(optimizer=GenericAdam(0.5, beta_2=0.75), loss="mse")
    >>> history = model.fit(np.ones((4, 1)), np.ones(4), callbacks=[AdamMonitor()], verbose=0)
    >>> history.history["chi"]
    [1.0]
    """

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        if not isinstance(unwrap(self.model.optimizer), GenericAdam):
            _checks.refuse("optimizer", self.model.optimizer, "a GenericAdam for `AdamMonitor`")

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if logs is None:
            return
        optimizer = unwrap(self.model.optimizer)
        t = np.array([max(1, int(to_array(optimizer.iterations)))])
        alpha, beta, theta = sequences_of(optimizer)
        rate, one_minus_theta = float(alpha.values(t)[0]), float(theta.complements(t)[0])
        logs.update(alpha=rate, beta=float(beta.values(t)[0]), theta=1 - one_minus_theta)
        logs["chi"] = rate / one_minus_theta**0.5
        logs.update(_step_sizes(optimizer._state, rate))
        logs["skipped_updates"] = int(to_array(optimizer.skipped_updates))


def _step_sizes(state: OptimizerState, rate: float) -> dict[str, float]:
    least, greatest, total, count = math.inf, -math.inf, 0.0, 0
    for position, factor in enumerate(state.options.selection.rate_factors):
        assert state.slot_variables is not None
        if state.slot_variables.layout.weights[position].is_overwritten:
            continue
        _, root, max_root = state.slot_variables.moments(position)
        values = to_array(root if max_root is None else max_root)
        sizes = rate * factor / values[values > 0].astype("float64")
        least, greatest = sizes.min(initial=least), sizes.max(initial=greatest)
        total, count = total + sizes.sum(), count + sizes.size
    figures = (least, total / count, greatest) if count else (math.nan,) * 3
    return {
        f"step_size_{n}": float(x) for n, x in zip(("min", "mean", "max"), figures, strict=True)
    }
