"""The names of the files in a checkpoint folder, and their removal."""

import contextlib
import re
from collections.abc import Collection
from typing import NamedTuple

import tensorflow as tf

from tf_generic_adam._saving.paths import names_in

gfile = tf.io.gfile

# A copy of the weights for `model.load_weights`. In version 1 it was the checkpoint itself.
WEIGHTS, PARTIAL_WEIGHTS = "latest.weights.h5", "partial.weights.h5"
# Names the latest checkpoint, for `tf.train.latest_checkpoint`. A save writes it last.
POINTER = "checkpoint"
_PART = re.compile(r"ckpt-(\d+)(?:-(\d+))?(\.index|\.data-\d+-of-\d+|_temp)(\.tempstate\d+)?")
# What a killed run can leave besides checkpoints' parts, and version 2's lock.
_LEFT_OVER = re.compile(r"partial\.weights\.h5|(checkpoint\.tmp|\.lease-)[0-9a-f]{32}|lock")


class Name(NamedTuple):
    """The name of a checkpoint. A later one is greater."""

    # The finished epochs, and the checkpoints since the last of them.
    epochs: int
    serial: int = 0

    def __str__(self) -> str:
        return f"ckpt-{self.epochs}" + (f"-{self.serial}" if self.serial else "")


def _name_of(file: str) -> Name | None:
    match = _PART.fullmatch(file)
    return Name(int(match[1]), int(match[2] or 0)) if match else None


def checkpoints_among(files: list[str]) -> list[Name]:
    """The whole checkpoints, the latest first. TensorFlow writes the index last."""
    indexes = [_name_of(file) for file in files if file.endswith(".index")]
    return sorted(filter(None, indexes), reverse=True)


def copy(folder: str, name: Name, target: str) -> None:
    """Copies a checkpoint's files into another folder."""
    for file in names_in(folder):
        if file.startswith(f"{name}."):
            gfile.copy(f"{folder}/{file}", f"{target}/{file}")


def remove_all_but(folder: str, kept: Collection[Name | None]) -> None:
    """Removes the other checkpoints, and whatever a save that was killed has left."""
    # Without its index, a checkpoint that is half removed does not count as damaged.
    for file in sorted(names_in(folder), key=lambda file: not file.endswith(".index")):
        name, path = _name_of(file), f"{folder}/{file}"
        is_temporary = "_temp" in file or ".tempstate" in file
        if (is_temporary or name not in kept) if name else _LEFT_OVER.fullmatch(file):
            with contextlib.suppress(tf.errors.NotFoundError):
                (gfile.rmtree if gfile.isdir(path) else gfile.remove)(path)


def mark_finished(folder: str, name: Name) -> None:
    with gfile.GFile(f"{folder}/{POINTER}", "wb") as file:
        file.write(_pointer_to(name))


def is_finished(folder: str, name: Name) -> bool:
    """Whether the save of this checkpoint was the latest, and came to its end."""
    files = names_in(folder)
    if not {POINTER, WEIGHTS} <= set(files) or PARTIAL_WEIGHTS in files:
        return False
    with gfile.GFile(f"{folder}/{POINTER}", "rb") as file:
        return bool(file.read().startswith(_pointer_to(name)))


def _pointer_to(name: Name) -> bytes:
    return f'model_checkpoint_path: "{name}"\n'.encode()
