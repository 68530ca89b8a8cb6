"""Keras' NumPy backend, which can load a model but has no gradients to train it with."""

from collections.abc import Callable
from types import ModuleType

import numpy as np

from tf_generic_adam._backend.arrays import Arrays
from tf_generic_adam._backend.runtime import Runtime
from tf_generic_adam._types import Tensor


def arrays_like_numpy(
    module: ModuleType,
    precise_dtype: Callable[[], str],
    segment_sum: Callable[[Tensor, Tensor, int], Tensor],
) -> Arrays:
    return Arrays(
        precise_dtype=precise_dtype,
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
        cast=module.asarray,
        bitcast=lambda x, dtype: x.view(dtype),
        reshape=module.reshape,
        take=lambda x, indices: x[indices],
        concat=module.concatenate,
        split=lambda x, lengths: module.split(x, np.cumsum(lengths[:-1], dtype=int)),
        stack=module.stack,
        unstack=list,
    )


ARRAYS = arrays_like_numpy(np, lambda: "float64", lambda x, i, length: np.bincount(i, x, length))
BackendRuntime = Runtime
