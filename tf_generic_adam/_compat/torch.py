"""The private and experimental names of PyTorch that the update relies on."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from keras.src.backend.common.global_state import get_global_attribute
from torch._inductor.test_operators import realize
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
    if example[0].is_cpu:
        _compute_scalars_first(graph)
    # Inductor's default for a CPU forgoes fused multiply-adds.
    options = {"cpp.enable_floating_point_contract_flag": "fast"}
    return torch.compile(graph, dynamic=True, fullgraph=True, options=options)


def _compute_scalars_first(module: torch.fx.GraphModule) -> None:
    """Inductor's loop for a CPU would compute each scalar again for every few values."""

    def rank(node: torch.fx.Node) -> int | None:
        return getattr(node.meta.get("val"), "ndim", None)

    for node in list(module.graph.nodes):
        if node.op == "call_function" and rank(node) == 0:
            with module.graph.inserting_after(node):
                stored = module.graph.call_function(realize, (node,))
            node.replace_all_uses_with(stored, lambda user: bool(rank(user)))
    module.recompile()
