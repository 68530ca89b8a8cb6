"""Checks the arguments of `apply`, before anything changes."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tf_generic_adam._backend.base import Runtime
from tf_generic_adam._types import Rows, Variable
from tf_generic_adam._variables import WEIGHT_DTYPES, dtype_of, path_of, working_dtype


def check_variables(variables: Sequence[Variable], key: Callable[[Variable], Hashable]) -> None:
    seen = set()
    for variable in variables:
        if dtype_of(variable) not in WEIGHT_DTYPES:
            raise ValueError(
                f"Variable '{path_of(variable)}' has the dtype {dtype_of(variable)}, which Adam "
                f"cannot train. Use one of {WEIGHT_DTYPES}, or make the variable non-trainable."
            )
        if key(variable) in seen:
            raise ValueError(
                f"Variable '{path_of(variable)}' is listed twice. List it once, with the sum of "
                "its gradients."
            )
        seen.add(key(variable))


def convert(gradients: Sequence[Any], variables: Sequence[Variable], runtime: Runtime) -> list[Any]:
    """Each gradient as a tensor, as `Rows` or as None."""
    if len(gradients) != len(variables):
        raise ValueError(
            "`grads` must have one entry, possibly None, for each variable. "
            f"Received {len(gradients)} gradients for {len(variables)} variables."
        )
    pairs = list(zip(gradients, variables, strict=True))
    missing = [path_of(variable) for gradient, variable in pairs if gradient is None]
    if len(missing) == len(pairs):
        raise ValueError(f"No gradients provided for any variable. Does the loss use {missing}?")
    converted = [None if g is None else _convert(g, variable, runtime) for g, variable in pairs]
    if missing:
        warnings.warn(
            f"Gradients do not exist for variables {missing} when minimizing the loss. "
            "If using `model.compile()`, did you forget to provide a `loss` argument?",
            stacklevel=3,
        )
    return converted


def _convert(original: Any, variable: Variable, runtime: Runtime) -> Any:
    gradient: Any = runtime.as_gradient(original, working_dtype(variable))
    values, expected = gradient, tuple(variable.shape)
    if isinstance(gradient, Rows):
        values = gradient.values
        fits = _fits(gradient.indices.shape, (None,)) and bool(expected)
        fits = fits and _fits(values.shape, (gradient.indices.shape[0], *expected[1:]))
    else:
        fits = _fits(values.shape, expected)
    if not fits:
        raise ValueError(
            f"The gradient for '{path_of(variable)}' must have its shape, {expected}. Received "
            f"the shape {values.shape}. Are gradients and variables in the same order?"
        )
    if not dtype_of(values).startswith((*WEIGHT_DTYPES, "float8", "int", "uint")):
        raise ValueError(
            f"The gradient for '{path_of(variable)}' has the dtype {dtype_of(values)}. "
            f"Cast it to one of {WEIGHT_DTYPES}."
        )
    return runtime.with_shape(gradient, expected)


def _fits(shape: Any, expected: Sequence[int | None]) -> bool:
    """Whether the shapes agree as far as they are known while tracing."""
    if getattr(shape, "rank", 0) is None:
        return True
    return len(shape) == len(expected) and all(
        a is None or b is None or a == b for a, b in zip(shape, expected, strict=True)
    )
