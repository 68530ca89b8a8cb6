"""Runs a kernel on PyTorch tensors in place, compiled or not."""

import contextvars
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import keras
import torch

from tf_generic_adam._backend.tiling import Record, map_record
from tf_generic_adam._compat.torch import compile_for_any_size

# Whether a kernel is being traced for `torch.compile`.
is_tracing = contextvars.ContextVar("is_tracing", default=False)


class _Compiled(NamedTuple):
    function: Callable[..., list[torch.Tensor]]
    # The kernel's record, with True for each result that the function returns.
    returned: Any


# Shared by all optimizers. There is one for each kind of block, whatever its size.
_compiled: dict[Hashable, _Compiled] = {}


def in_place(kernel: Callable[..., Record], targets: Record, record: Record, *args: Any) -> Record:
    """Copies the kernel's results to the entries that `targets` marks, and returns the others."""

    def store(new: torch.Tensor, old: torch.Tensor, is_target: bool) -> torch.Tensor | None:
        # A tiling may have written there already.
        if is_target and new is not old:
            old.copy_(new)
        return None if is_target else new

    return map_record(store, kernel(record, *args), record, targets)


def compiled_in_place(
    kernel: Callable[..., Record], targets: Record, record: Record, *args: Any
) -> Record:
    """`in_place`, as one compiled function."""
    leaves = _leaves((record, args))
    # Detached, a view no longer depends on the shape of what it was taken from.
    tensors = [x.detach() for x in leaves if x is not None]
    key = (kernel, targets, *map(_kind, leaves))
    if key not in _compiled:
        _compiled[key] = _compile(kernel, targets, (record, args), tensors)
    function, returned = _compiled[key]
    results = iter(function(*tensors))
    return map_record(lambda _: next(results), returned)


def _leaves(value: Any) -> list[torch.Tensor | None]:
    """`keras.tree.flatten` for tuples alone, in a tenth of its time."""
    return [x for part in value for x in _leaves(part)] if isinstance(value, tuple) else [value]


def _kind(x: torch.Tensor | None) -> Hashable:
    """All that a compiled function takes for granted about an argument."""
    return None if x is None else (x.dtype, x.device, *(min(n, 2) for n in x.shape))


def _compile(
    kernel: Callable[..., Record], targets: Record, structure: Any, example: list[torch.Tensor]
) -> _Compiled:
    returned = []

    def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
        remaining = iter(tensors)
        record, args = keras.tree.map_structure(
            lambda x: None if x is None else next(remaining), structure
        )
        results = in_place(kernel, targets, record, *args)
        returned.append(map_record(lambda _: True, results))
        return [x for x in results if x is not None]

    token = is_tracing.set(True)
    try:
        return _Compiled(compile_for_any_size(function, example), returned[0])
    finally:
        is_tracing.reset(token)
