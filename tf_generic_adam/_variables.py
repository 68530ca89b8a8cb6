"""Facts about a variable, be it a `keras.Variable` or a plain `tf.Variable`."""

import functools
from collections.abc import Hashable

import keras
import ml_dtypes
import numpy as np

from tf_generic_adam._types import HasDtype, Shape, Tensor, Variable

WEIGHT_DTYPES = ("float16", "bfloat16", "float32", "float64")


def path_of(variable: Variable) -> str:
    return str(getattr(variable, "path", variable.name))


def shape_of(variable: Variable) -> Shape:
    return tuple(variable.shape)


def dtype_of(variable: HasDtype) -> str:
    return _name_of(variable.dtype)


@functools.lru_cache(typed=True)
def _name_of(dtype: Hashable) -> str:
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def to_array(value: Variable | Tensor | np.ndarray) -> np.ndarray:
    """A copy of a variable, a tensor or an array, in its own dtype."""
    if isinstance(value, np.ndarray | np.generic):
        return np.array(value)
    dtype = dtype_of(value)
    tensor = keras.ops.convert_to_tensor(value, dtype)
    if keras.backend.backend() == "tensorflow":
        # It may lie on a parameter server.
        from tf_generic_adam._saving.slices import fetched

        return fetched(tensor)
    if not getattr(tensor, "is_fully_addressable", True) and not tensor.is_fully_replicated:
        # On JAX, other processes hold parts of it. All of them must be making this call.
        from jax.experimental.multihost_utils import process_allgather

        tensor = process_allgather(tensor, tiled=True)
    return np.asarray(keras.ops.convert_to_numpy(tensor), dtype)


def largest(dtype: str) -> float:
    return float(ml_dtypes.finfo(dtype).max)


def working_dtype(*variables: HasDtype) -> str:
    """The dtype in which to compute with them."""
    return "float64" if "float64" in map(dtype_of, variables) else "float32"


def is_overwritten(variable: Variable) -> bool:
    """Whether the "gradient" is the variable's next value, as for Keras' float8 scales."""
    return bool(getattr(variable, "overwrite_with_gradient", False))
