"""The classes of the variables that hold slots. Keras reads and assigns those without asking us."""

from typing import Any

import keras
import numpy as np

from tf_generic_adam._state import remainder
from tf_generic_adam._variables import dtype_of, to_array


class SlotVariable(keras.Variable):
    """A variable that can be saved even if other processes hold parts of it."""

    def numpy(self) -> np.ndarray:
        return to_array(self.value)


class RemainderVariable(SlotVariable):
    """The remainder of 16-bit weights. It also takes their float32 copy, as format 2 saved it."""

    def __init__(self, *args: Any, weight_dtype: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._weight_dtype = weight_dtype

    def converted(self, value: Any) -> Any:
        """`value`, or the remainder for it if it is a copy."""
        if not hasattr(value, "dtype") or dtype_of(value) != "float32":
            return value
        copy = to_array(value) if keras.ops.is_tensor(value) else np.asarray(value)
        return remainder.of_copy(copy, self._weight_dtype, self.dtype)

    def assign(self, value: Any) -> Any:
        return super().assign(self.converted(value))
