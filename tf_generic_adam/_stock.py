"""Translates the state of a stock Keras Adam."""

from typing import Any

import numpy as np

from tf_generic_adam import _rule
from tf_generic_adam._saved_state import SavedState, describe
from tf_generic_adam._state import WINDOW, headroom, slots_of
from tf_generic_adam._variables import to_array

# Our slot, and the stock slot that it is made from.
_SOURCES = {
    "momentum": "momentum",
    "root": "velocity",
    "peak": "peak_velocity",
    "accumulator": "gradient_sum",
    "average": "average",
}


def translate(stock: dict[str, Any], options: Any) -> SavedState:
    """The state in `stock` (see `read_stock_adam`) for an optimizer with `options`."""
    variables, length = stock["variables"], options.gradient_accumulation_steps
    updates, window = divmod(stock["calls"], length or 1)
    with np.errstate(divide="ignore"):
        logs = np.maximum(np.log([options.beta_1, options.beta_2]), _rule.LOG_ZERO)
    arrays = {
        "iterations": np.array(updates),
        "log_products": np.tile(updates * logs, (len(variables), 1)),
    }
    if window:
        arrays |= {"window": np.array(window), "seen": np.ones(len(variables), bool)}
    for i, variable in enumerate(variables):
        slots = slots_of(variable, options)
        for name, slot in slots.items():
            if name in WINDOW and not window:
                continue
            # A master copy of zeros yields to the 16-bit value.
            value = np.zeros(variable.shape)
            if name in _SOURCES:
                value = to_array(stock[_SOURCES[name]][i]).astype("float64")
            if name in ("root", "peak"):
                value = np.sqrt(value)
            elif name == "accumulator" and "momentum" in slots:
                value = value / headroom(length)
            arrays[f"{i}.{name}"] = np.asarray(value, slot.dtype)
    return SavedState(arrays, describe(variables), window_length=length if window else None)
