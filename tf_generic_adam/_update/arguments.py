"""Checks the arguments of `apply`, before anything changes."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras

from tf_generic_adam._backend.runtime import Runtime
from tf_generic_adam._types import Gradient, Rows, Variable
from tf_generic_adam._variables import WEIGHT_DTYPES, dtype_of, path_of, working_dtype


def check_variables(variables: Sequence[Variable], key: Callable[[Variable], Hashable]) -> None:
    seen = set()
    for variable in variables:
        if dtype_of(variable) not in WEIGHT_DTYPES:
            raise ValueError(
                f"Variable '{path_of(variable)}' has the dtype {dtype_of(variable)}, which Adam "
                f"cannot train. Use one of {WEIGHT_DTYPES}, or make the variable non-trainable."
            )
        if _has_unknown_rank(variable.shape) or None in tuple(variable.shape):
            raise ValueError(
                f"Variable '{path_of(variable)}' has the shape {variable.shape}, but its moments "
                "need a fully known one. Create it without `shape=`."
            )
        if (own_key := key(variable)) in seen:
            raise ValueError(
                f"Variable '{path_of(variable)}' is listed twice. List it once, with the sum of "
                "its gradients."
            )
        seen.add(own_key)


def convert(
    gradients: Sequence[Any], variables: Sequence[Variable], runtime: Runtime
) -> list[Gradient]:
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


def why_not_lazy(gradients: Sequence[Gradient], variables: Sequence[Variable]) -> str | None:
    """A warning if `lazy=True` does nothing for an embedding, or for all variables."""
    given = [(g, v) for g, v in zip(gradients, variables, strict=True) if g is not None]
    tables = [path_of(v) for g, v in given if v.name == "embeddings" and not isinstance(g, Rows)]
    if not tables and any(isinstance(gradient, Rows) for gradient, _ in given):
        return None
    cause = "Only a lookup, such as an `Embedding`, gives a sparse one"
    if (backend := keras.backend.backend()) != "tensorflow":
        cause = f"Keras' layers give no sparse gradients on the {backend} backend"
    elif tables:
        cause = "A regularizer, or a second use of the table as in tied weights, makes it dense"
    which = f"the gradient for {tables} is dense" if tables else "no gradient is sparse"
    return f"`lazy=True` has no effect, and every row is updated, because {which}. {cause}."


def _convert(original: Any, variable: Variable, runtime: Runtime) -> Gradient:
    gradient = runtime.as_gradient(original, working_dtype(variable))
    expected = tuple(variable.shape)
    if isinstance(gradient, Rows):
        values = gradient.values
        fits = _fits(gradient.indices.shape, (None,)) and bool(expected)
        fits = fits and _fits(values.shape, (gradient.indices.shape[0], *expected[1:]))
    else:
        values = gradient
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
    return runtime.laid_out_like(gradient, variable)


def _has_unknown_rank(shape: Any) -> bool:
    return getattr(shape, "rank", 0) is None


def _fits(shape: Any, expected: Sequence[int | None]) -> bool:
    """Whether the shapes agree as far as they are known while tracing."""
    return _has_unknown_rank(shape) or (
        len(shape) == len(expected)
        and all(a is None or b is None or a == b for a, b in zip(shape, expected, strict=True))
    )
