"""What differs between Keras' backends. Only the backend in use is imported.

Each backend offers `Arrays`, here called `xp`, and a `Runtime`, which reads, writes and compiles.
"""

import importlib

import keras

from tf_generic_adam._backend.arrays import Arrays
from tf_generic_adam._backend.runtime import Runtime
from tf_generic_adam._types import Tensor, TensorLike

if keras.backend.backend() not in ("tensorflow", "jax", "torch", "numpy"):
    raise ImportError(
        "tf_generic_adam trains on Keras' backends 'tensorflow', 'jax' and 'torch', and loads "
        "models on 'numpy'. Set the environment variable KERAS_BACKEND to one of these. "
        f"Received: backend={keras.backend.backend()!r}"
    )
_module = importlib.import_module(f"{__name__}.{keras.backend.backend()}")
xp: Arrays = _module.ARRAYS
BackendRuntime: type[Runtime] = _module.BackendRuntime


def precise(value: TensorLike) -> Tensor:
    """`value` as a tensor of the most precise float that the device has."""
    return xp.cast(value, xp.precise_dtype())
