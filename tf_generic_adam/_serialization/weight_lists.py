"""`set_weights`: a list with a value for each of `optimizer.variables`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tf_generic_adam._serialization import version_1
from tf_generic_adam._serialization.matching import LoadKind
from tf_generic_adam._serialization.restore import Restorer
from tf_generic_adam._state.slot_variables import WINDOW
from tf_generic_adam._state.variable_classes import RemainderVariable
from tf_generic_adam._variables import dtype_of, to_array


def load_list(restorer: Restorer, weights: Sequence[Any]) -> None:
    """Sets the optimizer's variables to `weights`, or raises and changes nothing."""
    state = restorer.state
    if (slot_variables := state.slot_variables) is None:
        raise ValueError(
            "You are calling `set_weights()` on an optimizer that has not yet been built. "
            "Call `optimizer.build(trainable_variables)` first."
        )
    arrays = [w if isinstance(w, np.ndarray) else _as_array(w) for w in weights]
    if old := version_1.migrate_list(arrays, slot_variables.layout, state.options):
        restorer.restore(old, LoadKind.COPY)
        return
    remedy = (
        "Take them from a GenericAdam with the same options and variables, or see "
        "`GenericAdam.from_adam`."
    )
    variables, added = state.variables, state.subclass_variables.variables
    # Lists from earlier releases lack the variables of a subclass.
    if len(arrays) == len(variables) - len(added):
        variables = variables[: len(arrays)]
    if len(arrays) != len(variables):
        raise ValueError(
            f"`weights` must match the {len(variables)} entries of `optimizer.variables`. "
            f"Received {len(arrays)}. {remedy}"
        )
    slots = {id(slot_variables.by_key[key]) for key in slot_variables.layout.entries}
    shape_codes = dict(
        zip(map(id, slot_variables.shape_codes), slot_variables.layout.weights, strict=False)
    )
    arrays = [
        variable.converted(array) if isinstance(variable, RemainderVariable) else array
        for variable, array in zip(variables, arrays, strict=True)
    ]
    calls = slot_variables.layout.storage.gradient_accumulation_steps
    for variable, array in zip(variables, arrays, strict=True):
        shape, dtype = tuple(variable.shape), dtype_of(variable)
        # The widths of the other variables vary with the backend.
        if array.shape != shape or (id(variable) in slots and array.dtype.name != dtype):
            raise ValueError(
                f"`weights` must have the shape {shape} and dtype {dtype} for '{variable.path}'. "
                f"Received the shape {array.shape} and dtype {array.dtype}. {remedy}"
            )
        if id(variable) in shape_codes and array not in (0, shape_codes[id(variable)].shape_code):
            weight = shape_codes[id(variable)]
            raise ValueError(
                f"`weights` must be for the shape {weight.shape} and dtype {weight.dtype} at "
                f"'{weight.path}', but are for another. {remedy}"
            )
        if variable is slot_variables.by_key.get(WINDOW) and array >= calls:
            raise ValueError(
                f"`weights` are {array} calls into an accumulation window, which "
                f"gradient_accumulation_steps={calls} never reaches."
            )
    for variable, array in zip(variables, arrays, strict=True):
        state.runtime.initialize(variable, array)


def _as_array(value: Any) -> np.ndarray:
    return to_array(value) if hasattr(value, "dtype") else np.asarray(value)
