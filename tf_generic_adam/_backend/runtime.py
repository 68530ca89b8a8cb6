"""What the optimizer asks of a backend, with the answers for plain arrays on one device."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

import keras
import numpy as np

from tf_generic_adam._backend.tiling import Record, Tiling, Workload, at_once, map_record
from tf_generic_adam._compat.optimizer import layout_arguments
from tf_generic_adam._types import Gradient, Rows, Shape, Tensor, TensorLike, Variable
from tf_generic_adam._variables import dtype_of, to_array

Context: TypeAlias = contextlib.AbstractContextManager[object]
Function = TypeVar("Function", bound=Callable[..., object])


class Runtime:
    """How one optimizer reads and writes variables, and runs kernels, on a backend."""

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

    def slot_layout(
        self, weight: Variable, pack: Shape | None, shard_state: bool
    ) -> dict[str, Any]:
        """The arguments that spread a new slot of `weight`, or of its `pack`, over devices."""
        return {} if pack else layout_arguments(weight)

    def check_can_shard_state(self) -> None:
        """Refuses `shard_state` if there are several devices, and it would do nothing."""

    def placed_for_branching(self) -> Context:
        """A context that makes new variables where Python can branch on them without a wait."""
        return contextlib.nullcontext()

    def check_placement(self, variable: Variable) -> None:
        """Refuses a variable that this runtime cannot keep in step with its state."""

    def initialize(self, variable: Variable, value: TensorLike) -> None:
        """Sets every copy of a variable."""
        variable.assign(value)

    def peek(self, variable: Variable) -> np.ndarray | None:
        """The variable's value, unless a compiled function holds it at the moment."""
        return to_array(variable)

    def has_value(self, variable: Variable) -> bool:
        """False while `fit` has taken the values out of the variables, as it does on JAX."""
        return True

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

    def laid_out_like(self, gradient: Tensor | Rows, variable: Variable) -> Tensor | Rows:
        """Gives a gradient the variable's shape where its own is open, and its sharding."""
        return gradient

    def unsharded(self, tensor: Tensor) -> Tensor:
        """The whole of a tensor that may be spread over devices."""
        return tensor

    def can_scatter(self, variable: Variable) -> bool:
        """Whether single rows of the variable can be written quickly."""
        return True

    def merged(self, rows: Rows, variable: Variable) -> Rows:
        """Sums repeated rows. Rows of zeros may follow, with a negative index."""
        return rows

    # Devices

    def is_on_cpu(self, variable: Variable) -> bool:
        return True

    def compiles_by_default(self, variable: Variable) -> bool:
        """What `jit_compile="auto"` means on the variable's device."""
        return False

    def on_device_of(self, variable: Variable) -> Context:
        return contextlib.nullcontext()

    def on_each_copy(
        self,
        update: Callable[["Runtime", Sequence[Gradient]], None],
        gradients: Sequence[Gradient],
        variables: Sequence[Variable],
    ) -> None:
        """Calls `update(runtime, gradients summed over replicas)` for each copy of the state."""
        update(self, gradients)

    # Reading and writing

    def read(self, variable: Variable) -> Tensor:
        return variable.value

    def write(self, variable: Variable, value: Tensor) -> Any:
        variable.assign(value)

    def add(self, variable: Variable, value: Tensor | int) -> Any:
        self.write(variable, self.read(variable) + value)

    def read_all(self, variables: Sequence[Variable]) -> list[Tensor]:
        """`read` for many small variables. `write_all` and `add_all` go with it."""
        return [self.read(variable) for variable in variables]

    def write_all(self, variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
        for variable, value in zip(variables, values, strict=True):
            self.write(variable, value)

    def add_all(self, variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
        for variable, value in zip(variables, values, strict=True):
            self.add(variable, value)

    def keep_layouts(self, variables: Sequence[Variable]) -> None:
        """Keeps the compiler from leaving new values sharded as their operands were."""

    # Kernels

    def tiling(self, variable: Variable, workload: Workload, jit: bool) -> Tiling:
        """The quickest way to apply a kernel with several results to a large variable."""
        return at_once

    def row_tiling(self, variable: Variable, jit: bool) -> Tiling:
        """The way to apply a kernel to the rows that a sparse gradient names."""
        raise NotImplementedError("This backend has no sparse gradients.")

    def run(
        self, kernel: Callable[..., Record], record: Record, *args: Any, jit: bool, flat: bool
    ) -> Record:
        """Calls `kernel(record, *args)`, where `record` may hold variables as well as tensors.

        The variables take their new values, and the kernel's other results are returned. With
        `flat`, the kernel does not mind if the arrays of the record's shape are flattened.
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

    # Control flow

    def is_traced(self, value: object) -> bool:
        """Whether `value` stands for a tensor in a function that is being compiled."""
        return False

    def is_tracing(self, variable: Variable) -> bool:
        """Whether `variable` is being read by a function that is being compiled."""
        return self.is_traced(variable.value)

    def when(
        self,
        condition: Tensor,
        action: Callable[[], None],
        variables: Sequence[Variable],
        is_nested: bool,
    ) -> None:
        """Runs `action`, which may write to `variables`, if `condition` holds.

        `is_nested` says that the update is itself in a branch of a conditional.
        """
        if condition:
            action()

    def require(self, condition: Tensor, message: str, value: Tensor) -> Tensor | None:
        """Raises unless `condition` holds, and shows `value` after the message.

        Where that cannot be known yet, it returns the condition for the caller to mask with.
        """
        if self.is_traced(condition):
            return condition
        if not condition:
            raise ValueError(f"{message} {float(value)}")
        return None
