"""Finds each variable's part of a saved state, or says why the state is for other variables."""

import enum
import warnings
from collections.abc import Sequence

from tf_generic_adam._serialization.saved import Header, checksum
from tf_generic_adam._state.slots import Storage, WeightSpec
from tf_generic_adam._state.transfer import OldPositions
from tf_generic_adam._types import Variable

# Keras saves a kernel with these merged into it, and sets them to zero when it loads.
_LORA_ADAPTERS = ("lora_kernel_a", "lora_kernel_b", "lora_embeddings_a", "lora_embeddings_b")


class LoadKind(enum.Enum):
    """What a state is loaded from."""

    # From another optimizer in memory. If it does not fit, that is an error.
    COPY = enum.auto()
    # The others are files, whose weights must load even if their state does not fit.
    CHECKPOINT = enum.auto()
    WEIGHTS_FILE = enum.auto()
    # The model's weights are loaded already, so their values show whose state it is.
    WEIGHTS_FILE_AFTER_LAYERS = enum.auto()


class Mismatch(Exception):
    """A saved state does not fit the variables. The message says why."""


def match(
    header: Header, variables: Sequence[Variable], storage: Storage, kind: LoadKind
) -> OldPositions:
    """For each variable, its position in the saved state. Raises `Mismatch`."""
    saved, ours = header.weights or [], [WeightSpec.of(variable) for variable in variables]
    positions: list[int | None] = list(range(len(ours)))
    if len(saved) != len(ours):
        count = f"it is for {len(saved)} trainable variables, not {len(ours)}"
        found = kind is not LoadKind.COPY and _find_by_values(saved, variables)
        if not found:
            raise Mismatch(count)
        positions = found
    pairs = [(i, saved[position]) for i, position in enumerate(positions) if position is not None]
    for i, theirs in pairs:
        _check_fits(theirs, ours[i], header.storage, storage)

    reset = [
        i
        for i, theirs in pairs
        if kind in (LoadKind.WEIGHTS_FILE, LoadKind.WEIGHTS_FILE_AFTER_LAYERS)
        and variables[i].name in _LORA_ADAPTERS
        and theirs.checksum != checksum(variables[i])
    ]
    for i, theirs in pairs if kind is LoadKind.WEIGHTS_FILE_AFTER_LAYERS else ():
        is_renamed = theirs.path != ours[i].path and i not in reset
        if is_renamed and theirs.checksum != checksum(variables[i]):
            raise Mismatch(f"it is for the variable '{theirs.path}', not '{ours[i].path}'")
    if reset:
        _warn(
            f"Keras has merged {len(reset)} LoRA adapters into their layers and set them to zero, "
            "so their moments start afresh. With both factors at zero, an adapter cannot learn. To "
            "resume exactly, keep `model.get_weights()` and `optimizer.get_weights()`, or use "
            "`tf.train.Checkpoint`."
        )
    elif len(saved) != len(ours):
        _warn(
            f"The saved optimizer state is for {len(saved)} trainable variables, not {len(ours)}. "
            "Those keep their state, and the others start afresh."
        )
    return [None if i in reset else position for i, position in enumerate(positions)]


def _find_by_values(
    saved: list[WeightSpec], variables: Sequence[Variable]
) -> list[int | None] | None:
    """Finds every saved variable by its values, as after unfreezing more layers."""
    if len(saved) > len(variables):
        return None
    ours = [(WeightSpec.of(variable), checksum(variable)) for variable in variables]
    positions: list[int | None] = [None] * len(variables)
    for position, theirs in enumerate(saved):
        same = [
            i
            for i, (spec, values) in enumerate(ours)
            if (spec.shape, values) == (theirs.shape, theirs.checksum) and positions[i] is None
        ]
        same = [i for i in same if ours[i][0].path == theirs.path] or same
        if len(same) != 1:
            return None
        positions[same[0]] = position
    return positions


def _check_fits(theirs: WeightSpec, ours: WeightSpec, saved: Storage, now: Storage) -> None:
    facts: list[tuple[str, object, object]] = [
        ("the shape ", theirs.shape, ours.shape),
        ("the dtype ", theirs.dtype, ours.dtype),
        ("overwrite_with_gradient=", theirs.is_overwritten, ours.is_overwritten),
    ]
    if calls := saved.gradient_accumulation_steps:
        what = "an open window of gradient_accumulation_steps="
        facts += [(what, calls, now.gradient_accumulation_steps), ("lazy=", saved.lazy, now.lazy)]
    for what, then, here in facts:
        if then != here:
            raise Mismatch(f"for '{ours.path}' it has {what}{then}, not {here}")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=6)
