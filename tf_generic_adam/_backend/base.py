"""The runtime of a backend with one copy of each variable and no in-place compilation."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import keras

from tf_generic_adam._types import Kernel, Rows, Shape, Tensor, Tensors, Variable
from tf_generic_adam._variables import dtype_of


def as_written(function: Any) -> Any:
    """Keeps the backend from rewriting a function's control flow."""
    return function


class Runtime:
    """Runs the updates of one optimizer."""

    # Whether small variables share their state, which pays where every call has a price.
    packs = False

    def __init__(self) -> None:
        self.compiled: dict[Hashable, Kernel] = {}

    # Building

    def outside_trace(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which variables can be made and tensors have values."""
        return contextlib.nullcontext()

    def beside(self, variable: Variable) -> contextlib.AbstractContextManager[Any]:
        """A context that makes new variables where `variable` lives."""
        return contextlib.nullcontext()

    def device(self, variable: Variable) -> str:
        return ""

    def check_placement(self, variable: Variable) -> None:
        """Refuses a variable that this runtime cannot keep in step with its state."""

    def initialize(self, variable: Variable, value: Tensor) -> None:
        """Sets every copy of a variable."""
        variable.assign(value)

    def checkpoint_entry(self, save: Callable[[], bytes], load: Callable[[bytes], None]) -> Any:
        """An object through which `tf.train.Checkpoint` saves and loads bytes."""

    # Updating

    def is_traced(self, value: Tensor) -> bool:
        """Whether `value` stands for a tensor in a function that is being compiled."""
        return False

    def is_tracing(self, variable: Variable) -> bool:
        """Whether `variable` is being read by a function that is being compiled."""
        return self.is_traced(variable.value)

    def as_gradient(self, gradient: Any, dtype: str) -> Tensor | Rows:
        """A user's gradient as a tensor or as rows. Python numbers are read as `dtype`."""
        if isinstance(gradient, keras.Variable):
            return gradient.value
        dtype = dtype_of(gradient) if hasattr(gradient, "dtype") else dtype
        return keras.ops.convert_to_tensor(gradient, dtype, sparse=False)

    def with_shape(self, gradient: Any, shape: Shape) -> Any:
        """Fills in what the gradient's shape leaves open, and checks it when it is known."""
        return gradient

    def on_each_copy(
        self, update: Callable[..., None], gradients: Sequence[Any], variables: Sequence[Variable]
    ) -> None:
        """Calls `update(runtime, gradients summed over replicas)` for each copy of the state."""
        update(self, gradients)

    def on_device_of(self, variable: Variable) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def constant(self, array: Any) -> Tensor:
        return keras.ops.convert_to_tensor(array, array.dtype.name)

    def read(self, variable: Variable) -> Tensor:
        return variable.value

    def write(self, variable: Variable, value: Tensor) -> Any:
        variable.assign(value)

    def add(self, variable: Variable, value: Tensor) -> Any:
        variable.assign(variable.value + value)

    def in_turn(self, action: Callable[..., Any], *columns: Iterable[Any]) -> list[Any]:
        """Maps an action that is too small to be worth a thread."""
        return list(map(action, *columns))

    def run(self, kernel: Kernel, variables: dict[str, Variable], *args: Any, jit: bool) -> Tensors:
        """Calls `kernel(values of variables, *args)` and writes back the entries it returns.

        Returns the entries that name no variable.
        """
        key = (kernel, jit, *(tuple(variable.shape) for variable in variables.values()))
        if key not in self.compiled:
            self.compiled[key] = self.compile(kernel, jit)
        return self.call(self.compiled[key], variables, args)

    def compile(self, kernel: Kernel, jit: bool) -> Kernel:
        return kernel

    def call(self, kernel: Kernel, variables: dict[str, Variable], args: Sequence[Any]) -> Tensors:
        results = kernel({name: self.read(v) for name, v in variables.items()}, *args)
        for name in variables:
            if name in results:
                self.write(variables[name], results.pop(name))
        return results

    def when(
        self, condition: Tensor, action: Callable[[], None], variables: list[Variable]
    ) -> None:
        """Runs `action`, which may write to `variables`, if `condition` holds."""
        if condition:
            action()

    def checked(self, value: Tensor, condition: Tensor, message: str) -> Tensor:
        """Returns `value`, after an error unless `condition` holds. XLA drops the check."""
        if not self.is_traced(condition) and not condition:
            raise ValueError(f"{message} {value}")
        return value

    def in_chunks(self, rows: Rows, action: Callable[[Rows], None]) -> None:
        """Calls `action` on parts of `merged` rows, so that each row is in one part."""
        action(rows)

    def merged(self, rows: Rows) -> Rows:
        """Sums repeated rows. Rows of zeros may follow, with the index -1."""
        return rows
