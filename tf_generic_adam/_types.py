"""Types shared by the backends and the code above them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

# Which classes these are depends on the Keras backend.
Tensor: TypeAlias = Any
Variable: TypeAlias = Any

Tensors: TypeAlias = dict[str, Tensor]
Shape: TypeAlias = tuple[int, ...]

# A pure function of a state and further tensors, which returns the entries that change.
Kernel: TypeAlias = Callable[..., Tensors]


class Rows(NamedTuple):
    """A sparse gradient: `values[i]` is added to row `indices[i]`."""

    indices: Tensor
    values: Tensor
