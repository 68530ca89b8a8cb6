"""Keras' PyTorch backend, which has no XLA: the kernels run eagerly."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch

from tf_generic_adam._backend import base
from tf_generic_adam._types import Rows, Tensor, Variable

abs, sqrt, log1p, expm1, isfinite = torch.abs, torch.sqrt, torch.log1p, torch.expm1, torch.isfinite
clip, maximum, where = torch.clip, torch.maximum, torch.where
all, max, sum, right_shift = torch.all, torch.max, torch.sum, torch.bitwise_right_shift
concat, reshape, stack, unstack = torch.cat, torch.reshape, torch.stack, torch.unbind
ones_like, zeros_like, as_written = torch.ones_like, torch.zeros_like, base.as_written


def widest_float() -> str:
    return "float32" if keras.ops.zeros(()).is_mps else "float64"


def bitcast(x: Tensor, dtype: str) -> Tensor:
    return x.view(getattr(torch, dtype))


def take(x: Tensor, indices: Tensor) -> Tensor:
    return x[indices.long()]


def segment_sum(x: Tensor, indices: Tensor, length: int) -> Tensor:
    return x.new_zeros((length, *x.shape[1:])).index_add_(0, indices.long(), x)


def put(x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    return x.index_copy(0, indices.long(), rows)


class Runtime(base.Runtime):
    def as_gradient(self, gradient: Any, dtype: str) -> Tensor | Rows:
        if not (torch.is_tensor(gradient) and gradient.is_sparse):
            return super().as_gradient(gradient, dtype)
        if gradient.sparse_dim() > 1:
            return gradient.to_dense()
        gradient = gradient.to(getattr(torch, dtype)).coalesce()
        return Rows(gradient.indices()[0], gradient.values())

    def read(self, variable: Variable) -> Tensor:
        return variable.value.detach()

    def on_each_copy(
        self, update: Callable[..., None], gradients: Sequence[Any], variables: Sequence[Variable]
    ) -> None:
        with torch.no_grad():
            update(self, gradients)
