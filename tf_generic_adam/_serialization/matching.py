"""Whether a saved state belongs to these variables, and which part to which."""

import enum
import warnings
from collections.abc import Sequence

from tf_generic_adam._serialization.saved import Header, checksum
from tf_generic_adam._state.slots import Storage, WeightSpec
from tf_generic_adam._state.transfer import Origins
from tf_generic_adam._types import Variable

# Keras saves a kernel with these merged into it, and sets them to zero when it loads.
_LORA_ADAPTERS = ("lora_kernel_a", "lora_kernel_b", "lora_embeddings_a", "lora_embeddings_b")


class Source(enum.Enum):
    # From another optimizer in memory. If it does not fit, that is an error.
    COPY = enum.auto()
    # The others are files, whose weights must load even if their state does not fit.
    CHECKPOINT = enum.auto()
    WEIGHTS_FILE = enum.auto()
    # A weights file whose weights have been loaded already, so that they show whose state it is.
    MODEL_FILE = enum.auto()


class Mismatch(Exception):
    """Says why a state does not fit."""


def match(
    header: Header, variables: Sequence[Variable], storage: Storage, source: Source
) -> Origins:
    """For each variable, the position of its state in the saved one."""
    saved, ours = header.weights or [], [WeightSpec.of(variable) for variable in variables]
    origins: list[int | None] = list(range(len(ours)))
    if len(saved) != len(ours):
        count = f"it is for {len(saved)} trainable variables, not {len(ours)}"
        found = source is not Source.COPY and _among(saved, variables)
        if not found:
            raise Mismatch(count)
        origins = found
    pairs = [(i, saved[origin]) for i, origin in enumerate(origins) if origin is not None]
    for i, theirs in pairs:
        _check_same_kind(theirs, ours[i], header.storage, storage)

    reset = [
        i
        for i, theirs in pairs
        if source in (Source.WEIGHTS_FILE, Source.MODEL_FILE)
        and variables[i].name in _LORA_ADAPTERS
        and theirs.checksum != checksum(variables[i])
    ]
    for i, theirs in pairs if source is Source.MODEL_FILE else ():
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
    return [None if i in reset else origin for i, origin in enumerate(origins)]


def _among(saved: list[WeightSpec], variables: Sequence[Variable]) -> list[int | None] | None:
    """Finds every saved variable by its values, as after unfreezing more layers."""
    if len(saved) > len(variables):
        return None
    ours = [(WeightSpec.of(variable), checksum(variable)) for variable in variables]
    origins: list[int | None] = [None] * len(variables)
    for origin, theirs in enumerate(saved):
        same = [
            i
            for i, (spec, values) in enumerate(ours)
            if (spec.shape, values) == (theirs.shape, theirs.checksum) and origins[i] is None
        ]
        same = [i for i in same if ours[i][0].path == theirs.path] or same
        if len(same) != 1:
            return None
        origins[same[0]] = origin
    return origins


def _check_same_kind(theirs: WeightSpec, ours: WeightSpec, saved: Storage, now: Storage) -> None:
    facts: list[tuple[str, object, object]] = [
        ("the shape ", theirs.shape, ours.shape),
        ("the dtype ", theirs.dtype, ours.dtype),
        ("overwrite_with_gradient=", theirs.is_overwritten, ours.is_overwritten),
        ("state_dtype=", saved.moments_dtype(theirs), now.moments_dtype(ours)),
        ("amsgrad=", saved.amsgrad, now.amsgrad),
        ("use_ema=", saved.use_ema, now.use_ema),
    ]
    if calls := saved.gradient_accumulation_steps:
        what = "an open window of gradient_accumulation_steps="
        facts += [(what, calls, now.gradient_accumulation_steps), ("lazy=", saved.lazy, now.lazy)]
    for what, then, here in facts:
        if then != here:
            raise Mismatch(f"for '{ours.path}' it has {what}{then}, not {here}")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=6)
