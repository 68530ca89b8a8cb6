"""What kernels work on, and the ways to take a kernel over it.

A *record* is a named tuple of arrays of one shape, such as a variable's slots. An entry that the
options do not need is None. A *tiling* applies a kernel to a record: at once, or piece by piece.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tf_generic_adam._types import Tensor

Record = TypeVar("Record", bound=tuple[Any, ...])
# Stores an array's new values, and returns them.
Writer: TypeAlias = Callable[[Tensor], Tensor]


class Operands(NamedTuple):
    """What a kernel reads beside the record, value by value. Each may be broadcast, or None."""

    gradient: Tensor | None = None
    # Where the arrays may change, if not everywhere.
    mask: Tensor | None = None
    # Which rows of the whole arrays these are: those listed, or those from the first one on.
    rows: Tensor | None = None
    first_row: Tensor | None = None
    # One for each entry of the record, from a tiling that gains if values are stored at once.
    # Nothing that is computed afterwards may use that array's old values.
    write: Sequence[Writer | None] | None = None


class Workload(NamedTuple):
    """What decides the best tiling of a variable."""

    # Its part of all trained values.
    share: float
    # Whether its state is stored in fewer bits than the kernel computes with.
    is_quantized: bool
    # Whether that is in 8 bits, which take the most arithmetic.
    has_8_bits: bool = False


# Gives new values for some entries of a record, and None for the others.
Elementwise: TypeAlias = Callable[[Record, Operands], Record]
Tiling: TypeAlias = Callable[[Elementwise[Any], Any, Operands], Any]


def at_once(function: Elementwise[Record], arrays: Record, operands: Operands) -> Record:
    """The tiling with one tile."""
    return function(arrays, operands)


def map_record(function: Callable[..., Any], record: Record, *others: tuple[Any, ...]) -> Record:
    """Maps the entries that `record` has, together with those of `others`."""
    entries = zip(record, *others, strict=True)
    make: Callable[..., Record] = type(record)
    return make(*[None if row[0] is None else function(*row) for row in entries])


def entries_of(record: tuple[Any, ...]) -> list[Any]:
    """The entries that are not None."""
    return [x for x in record if x is not None]
