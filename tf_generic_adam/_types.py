"""Types shared by the backends and the code above them."""

from typing import Any, NamedTuple, TypeAlias

# Which classes these are depends on the Keras backend.
Tensor: TypeAlias = Any
Variable: TypeAlias = Any

Shape: TypeAlias = tuple[int, ...]


class Rows(NamedTuple):
    """A sparse gradient: `values[i]` is added to row `indices[i]`."""

    indices: Tensor
    values: Tensor


# What `apply` has for one variable.
Gradient: TypeAlias = Tensor | Rows | None
