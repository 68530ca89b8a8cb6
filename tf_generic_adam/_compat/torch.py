"""The private and experimental names of PyTorch that the update relies on."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from keras.src.backend.common.global_state import get_global_attribute
from torch.fx.experimental import _config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._triton import has_triton

__all__ = ["add_each", "compile_for_any_size", "copy_each", "device_scope", "has_triton"]

# One call for a whole list of tensors, as in PyTorch's own optimizers.
add_each, copy_each = torch._foreach_add_, torch._foreach_copy_


def device_scope() -> str | None:
    """The device of the enclosing `keras.device`, if there is one."""
    return get_global_attribute("torch_device")


def compile_for_any_size(
    function: Callable[..., Any], example: Sequence[torch.Tensor]
) -> Callable[..., Any]:
    """`torch.compile` for tensors like `example`, whatever their sizes above 1. Nothing runs.

    The function is first traced into a plain graph. `torch.compile` allows each Python function
    only eight compilations, and would check all of the kernel's Python again in every call.
    """
    # Or sizes that happen to be equal in the example would have to be equal for ever.
    with _config.patch(use_duck_shape=False):
        graph = make_fx(function, tracing_mode="symbolic")(*example)
    return torch.compile(graph, dynamic=True, fullgraph=True)
