"""Finds the value that a trained variable has in the file that is being loaded.

A new moving average starts at the loaded weights. But a `tf.train.Checkpoint` restores the
optimizer before the model's variables, and so may a weights file with several optimizers.
"""

import functools
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np

from tf_generic_adam._serialization.saved import checksum
from tf_generic_adam._state.slots import WeightSpec
from tf_generic_adam._state.transfer import LazyArray
from tf_generic_adam._types import Shape, Variable
from tf_generic_adam._variables import to_array

# Gives all arrays of one shape in a file, the model's among them.
ArraysOfShape: TypeAlias = Callable[[Shape], Iterable[LazyArray]]


class SavedWeights:
    """Tells a weight among a file's arrays by the checksum in the optimizer's header."""

    def __init__(self, arrays_of_shape: ArraysOfShape = lambda shape: ()) -> None:
        self._by_checksum = functools.cache(
            lambda shape: {checksum(read()): read for read in arrays_of_shape(shape)}
        )

    def value(self, variable: Variable, saved: WeightSpec | None) -> np.ndarray:
        """The variable's value in the file, or its present one if the file lacks it."""
        present = to_array(variable)
        if saved is None or saved.checksum is None or saved.checksum == checksum(present):
            return present
        read = self._by_checksum(saved.shape).get(saved.checksum)
        # HDF5 has bfloat16 as raw bytes.
        return read().view(present.dtype) if read else present
