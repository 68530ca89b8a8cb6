"""What differs between Keras' backends. Only the backend in use is imported.

Each module offers array functions (`keras.ops` narrows float64 on JAX and PyTorch)
and a `Runtime`, which reads, writes and compiles.
"""

import importlib
from typing import Any

import keras

backend: Any = importlib.import_module(f"{__name__}.{keras.backend.backend()}")


def wide(value: Any) -> Any:
    """`value` as a tensor of the widest float that the backend has."""
    return keras.ops.convert_to_tensor(value, backend.widest_float())
