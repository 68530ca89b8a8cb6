"""What the optimizer asks of a backend, with the answers for plain arrays on one device."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import keras
import numpy as np

from tf_generic_adam._types import Gradient, Rows, Shape, Tensor, Variable
from tf_generic_adam._variables import dtype_of, to_array

Context: TypeAlias = contextlib.AbstractContextManager[object]
Function = TypeVar("Function", bound=Callable[..., object])
# A named tuple of arrays of one shape, or None.
Record = TypeVar("Record", bound=tuple[Any, ...])


class Operands(NamedTuple):
    """What goes with a record of arrays, value by value. Each may be broadcast, or None."""

    gradient: Tensor | None = None
    # Where the arrays may change, if not everywhere.
    mask: Tensor | None = None
    # Which rows of the whole arrays these are: those listed, or those from the first one on.
    rows: Tensor | None = None
    first_row: Tensor | None = None
    # From a walk that gains by it: a record of functions, which store an array's new values and
    # return them. Nothing that is computed afterwards may use that array's old values.
    write: Any = None


# Gives new values for some entries of a record, and None for the others.
Elementwise: TypeAlias = Callable[[Record, Operands], Record]
# Applies such a function to whole arrays: all at once, tile by tile, or to `operands.rows`.
Tiling: TypeAlias = Callable[[Elementwise[Any], Any, Operands], Any]


def at_once(function: Elementwise[Record], arrays: Record, operands: Operands) -> Record:
    return function(arrays, operands)


def map_record(function: Callable[..., Any], record: Record, *others: Record) -> Record:
    """Maps the entries that `record` has, together with those of `others`."""
    entries = zip(record, *others, strict=True)
    make: Callable[..., Record] = type(record)
    return make(*[None if row[0] is None else function(*row) for row in entries])


class Runtime:
    """Runs the updates of one optimizer."""

    @staticmethod
    def as_written(function: Function) -> Function:
        """Keeps the backend from rewriting a function's control flow."""
        return function

    # Building

    def outside_trace(self) -> Context:
        """A context in which variables can be made and tensors have values."""
        return contextlib.nullcontext()

    def placed_with(self, variable: Variable) -> Context:
        """A context that makes new variables where `variable` lives."""
        return contextlib.nullcontext()

    def check_placement(self, variable: Variable) -> None:
        """Refuses a variable that this runtime cannot keep in step with its state."""

    def initialize(self, variable: Variable, value: Tensor) -> None:
        """Sets every copy of a variable."""
        variable.assign(value)

    def peek(self, variable: Variable) -> np.ndarray | None:
        """The variable's value, unless a compiled function holds it at the moment."""
        return to_array(variable)

    def key(self, variable: Variable) -> Hashable:
        """What identifies a variable for as long as it lives."""
        return id(variable)

    def is_variable(self, value: object) -> bool:
        return isinstance(value, keras.Variable)

    def replicas(self) -> int:
        return 1

    # Gradients

    def as_gradient(self, gradient: Any, dtype: str) -> Tensor | Rows:
        """A user's gradient as a tensor or as rows. Python numbers are read as `dtype`."""
        if isinstance(gradient, keras.Variable):
            return gradient.value
        dtype = dtype_of(gradient) if hasattr(gradient, "dtype") else dtype
        return keras.ops.convert_to_tensor(gradient, dtype, sparse=False)

    def with_shape(self, gradient: Tensor | Rows, shape: Shape) -> Tensor | Rows:
        """Fills in what the gradient's shape leaves open, and checks it when it is known."""
        return gradient

    def merged(self, rows: Rows) -> Rows:
        """Sums repeated rows. Rows of zeros may follow, with the index -1."""
        return rows

    # Updating

    def is_traced(self, value: Tensor) -> bool:
        """Whether `value` stands for a tensor in a function that is being compiled."""
        return False

    def is_tracing(self, variable: Variable) -> bool:
        """Whether `variable` is being read by a function that is being compiled."""
        return self.is_traced(variable.value)

    def on_each_copy(
        self,
        update: Callable[["Runtime", Sequence[Gradient]], None],
        gradients: Sequence[Gradient],
        variables: Sequence[Variable],
    ) -> None:
        """Calls `update(runtime, gradients summed over replicas)` for each copy of the state."""
        update(self, gradients)

    def on_device_of(self, variable: Variable) -> Context:
        return contextlib.nullcontext()

    def read(self, variable: Variable) -> Tensor:
        return variable.value

    def write(self, variable: Variable, value: Tensor) -> Any:
        variable.assign(value)

    def add(self, variable: Variable, value: Tensor) -> Any:
        variable.assign(variable.value + value)

    def in_turn(self, action: Callable[..., Any], *columns: Iterable[Any]) -> list[Any]:
        """Maps an action that is too small to be worth a thread."""
        return list(map(action, *columns))

    def is_on_cpu(self, variable: Variable) -> bool:
        return True

    def has_xla(self, variable: Variable) -> bool:
        """Whether XLA can compile for the variable's device."""
        return False

    def tiling(self, variable: Variable, share: float, jit: bool) -> Tiling:
        """The quickest way over a large variable, which holds `share` of all values."""
        return at_once

    def row_tiling(self, variable: Variable, jit: bool) -> Tiling:
        raise NotImplementedError("This backend has no sparse gradients.")

    def run(self, kernel: Callable[..., Record], record: Record, *args: Any, jit: bool) -> Record:
        """Calls `kernel(record, *args)`, where `record` may hold variables as well as tensors.

        The variables take their new values. The kernel's other results are returned.
        """
        variables = map_record(lambda x: x if self.is_variable(x) else None, record)
        values = map_record(lambda x: self.read(x) if self.is_variable(x) else x, record)
        results = self.compiled(kernel, jit)(values, *args)
        return map_record(self._write_or_return, results, variables)

    def compiled(self, kernel: Function, jit: bool) -> Function:
        return kernel

    def _write_or_return(self, value: Tensor, variable: Variable | None) -> Tensor | None:
        if variable is None:
            return value
        self.write(variable, value)
        return None

    def when(
        self, condition: Tensor, action: Callable[[], None], variables: Sequence[Variable]
    ) -> None:
        """Runs `action`, which may write to `variables`, if `condition` holds."""
        if condition:
            action()

    def checked(self, value: Tensor, condition: Tensor, message: str) -> Tensor:
        """Returns `value`, after an error unless `condition` holds. XLA drops the check."""
        if not self.is_traced(condition) and not condition:
            raise ValueError(f"{message} {value}")
        return value
