"""Keras' NumPy backend, which can load a model but has no gradients to train it with."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from tf_generic_adam._backend.arrays import Arrays
from tf_generic_adam._backend.runtime import Runtime


def arrays_like_numpy(
    module: ModuleType, precise_dtype: Callable[[], str], segment_sum: Callable[..., Any]
) -> Arrays:
    """The array functions of NumPy, or of a module with its interface."""
    return Arrays(
        precise_dtype=precise_dtype,
        index_dtype="int32",
        abs=module.abs,
        sqrt=module.sqrt,
        log1p=module.log1p,
        expm1=module.expm1,
        isfinite=module.isfinite,
        ones_like=module.ones_like,
        zeros_like=module.zeros_like,
        maximum=module.maximum,
        left_shift=module.left_shift,
        right_shift=module.right_shift,
        clip=module.clip,
        where=module.where,
        all=module.all,
        max=module.max,
        sum=module.sum,
        segment_sum=segment_sum,
        squared_size=lambda x: module.sum(x * x),
        cast=module.asarray,
        bitcast=lambda x, dtype: module.asarray(x).view(dtype),
        float16_bits=lambda x: module.asarray(x).view("int16").astype("int32"),
        float16_of_bits=lambda x: module.asarray(x, "int16").view("float16"),
        reshape=module.reshape,
        count_from=lambda shape, start, _: (
            module.arange(math.prod(shape), dtype="int32").reshape(shape) + start
        ),
        take=lambda x, indices: x[indices],
        concat=module.concatenate,
        split=lambda x, lengths: module.split(x, np.cumsum(lengths[:-1], dtype=int)),
        stack=module.stack,
        unstack=lambda x: [x[i] for i in range(x.shape[0])],
    )


ARRAYS = arrays_like_numpy(np, lambda: "float64", lambda x, i, length: np.bincount(i, x, length))
BackendRuntime = Runtime
