"""PyTorch's tilings: the ways to take a kernel over a variable, other than all at once."""

import math
from typing import Any

import torch

from tf_generic_adam._backend.tiling import Elementwise, Operands, Record, entries_of, map_record
from tf_generic_adam._compat.optimizer import in_stateless_scope

# PyTorch gives a thread at least half as many values.
TILE_VALUES_PER_THREAD = 2**17


def in_tiles(function: Elementwise[Record], arrays: Record, operands: Operands) -> Record:
    """Keeps an uncompiled kernel's temporaries in a CPU's cache. It overwrites `arrays`."""
    first = entries_of(arrays)[0]
    # A mask is for whole rows.
    shape = (-1,) if operands.mask is None else (-1, *first.shape[1:])
    views = map_record(lambda x: x.view(shape), arrays)
    operands = map_record(lambda x: x.reshape(shape) if x.shape == first.shape else x, operands)
    width = math.prod(shape[1:])
    height = -(-TILE_VALUES_PER_THREAD * torch.get_num_threads() // width)

    def cut(record: Any, start: int) -> Any:
        return map_record(lambda x: x[start : start + height] if x.ndim else x, record)

    for start in range(0, first.numel() // width, height):
        tile = cut(views, start)
        results = function(tile, cut(operands, start)._replace(first_row=start))
        map_record(lambda new, old: old.copy_(new), results, tile)
    return arrays


def gathered_rows(function: Elementwise[Record], arrays: Record, operands: Operands) -> Record:
    """Gathers `operands.rows`, applies `function` to them, and scatters them back."""
    rows = operands.rows
    results = function(map_record(lambda x: x.index_select(0, rows), arrays), operands)
    put = torch.index_copy if in_stateless_scope() else torch.Tensor.index_copy_
    return map_record(lambda new, old: put(old, 0, rows, new), results, arrays)
