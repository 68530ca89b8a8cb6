"""Adds a version folder, whole or not at all."""

import contextlib
import fcntl
import os
import pathlib
import shutil
import uuid
from collections.abc import Callable

# TF Serving passes over any name that is not a number.
_UNFINISHED = ".unfinished-export-"


def publish(base: pathlib.Path, write: Callable[[pathlib.Path], None]) -> pathlib.Path:
    """Has `write` fill a new folder, which then becomes the next version under `base`."""
    base.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        # The folder itself is the lock, and the system releases it if we are killed.
        lock = os.open(base, os.O_RDONLY)
        stack.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX)
        for abandoned in base.glob(f"{_UNFINISHED}*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        staged = base / f"{_UNFINISHED}{uuid.uuid4().hex}"
        stack.callback(shutil.rmtree, staged, ignore_errors=True)
        write(staged)
        for path in staged.rglob("*"):
            _flush(path)
        taken = [int(path.name) for path in base.iterdir() if path.name.isdecimal()]
        # Renaming fails rather than replace a folder that holds anything.
        return staged.rename(base / str(max(taken, default=0) + 1))


def _flush(path: pathlib.Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
