"""What differs between Keras' backends. Only the backend in use is imported.

Each backend offers `Arrays`, here called `xp`, and a `Runtime`, which reads, writes and compiles.
"""

import importlib

import keras

from tf_generic_adam._backend.arrays import Arrays
from tf_generic_adam._backend.runtime import Runtime
from tf_generic_adam._types import Tensor

_module = importlib.import_module(f"{__name__}.{keras.backend.backend()}")
xp: Arrays = _module.ARRAYS
BackendRuntime: type[Runtime] = _module.BackendRuntime


def precise(value: Tensor) -> Tensor:
    """`value` as a tensor of the most precise float that the device has."""
    return xp.cast(value, xp.precise_dtype())
