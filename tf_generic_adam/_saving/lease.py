"""Gives one process the sole use of a folder on a bucket, which has no locks.

A process writes a lease file with a name of its own, and then lists the folder. It has the lease
if that file is the only one. When two try at once, the one that lists later sees both files, so
they never both win. One that sees another's file removes its own, and waits a random time.

The holder keeps rewriting its file. So a file that stays the same was left by a killed process.
"""

import contextlib
import random
import re
import threading
import time
import uuid
from collections.abc import Callable

import tensorflow as tf

from tf_generic_adam._saving.paths import names_in

gfile = tf.io.gfile

RENEWAL_SECONDS = 2.0
# A lease is abandoned once it has missed so many renewals.
_MISSED_RENEWALS = 5
# A run of a released version may have left a plain `lease`. Abandoned files that match are removed.
_NAME = re.compile("lease(-[0-9a-f]{32})?")


class Lease:
    """One process's claim to a folder that exists. Call `release` after `acquire` succeeds."""

    def __init__(self, folder: str) -> None:
        self._name = f"lease-{uuid.uuid4().hex}"
        self._folder, self._path = folder, gfile.join(folder, self._name)
        self._released, self._renewing = threading.Event(), threading.Lock()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def acquire(self) -> bool:
        """Takes the lease, unless the folder has another's lease file, even an abandoned one."""
        while not _leases_in(self._folder):
            _write_time(self._path)
            if self.is_held():
                self._renewer.start()
                return True
            _remove(self._path)
            time.sleep(random.SystemRandom().uniform(0, 0.2))
        return False

    def is_held(self) -> bool:
        """False once another process has taken over, as it may after this one was frozen."""
        with self._renewing:
            return _leases_in(self._folder) == [self._name]

    def was_cleared(self) -> bool:
        """Whether another process has taken this lease for abandoned, and removed it."""
        with self._renewing:
            return not gfile.exists(self._path)

    def folder_is_empty(self) -> bool:
        """Whether the folder has only lease files, be they a loser's or half renewed."""
        return all(_NAME.fullmatch(name.lstrip(".")) for name in names_in(self._folder))

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        _remove(self._path)

    def _renew(self) -> None:
        partial = gfile.join(self._folder, f".{self._name}")
        while not self._released.wait(RENEWAL_SECONDS):
            with self._renewing, contextlib.suppress(tf.errors.OpError):
                if gfile.exists(self._path):
                    _write_time(partial)
                    gfile.rename(partial, self._path, overwrite=True)


def is_leased(folder: str) -> bool:
    """Whether the folder has a lease file, even an abandoned one."""
    return bool(_leases_in(folder))


def clear_abandoned(folder: str, is_needless: Callable[[], bool] = lambda: False) -> None:
    """Watches the folder's lease files for some seconds, and removes them if none is renewed.

    It gives up as soon as `is_needless()`.
    """
    paths = [gfile.join(folder, name) for name in _leases_in(folder)]
    first = [*map(_read, paths)]
    for _ in range(_MISSED_RENEWALS if paths else 0):
        time.sleep(RENEWAL_SECONDS)
        pairs = zip(paths, first, strict=True)
        if is_needless() or any(_read(path) not in (text, "") for path, text in pairs):
            return
    for path in paths:
        _remove(path)


def _leases_in(folder: str) -> list[str]:
    return [name for name in names_in(folder) if _NAME.fullmatch(name)]


def _write_time(path: str) -> None:
    with gfile.GFile(path, "w") as file:
        file.write(f"In use at {time.time()}\n")


def _read(path: str) -> str:
    with contextlib.suppress(tf.errors.NotFoundError), gfile.GFile(path) as file:
        return str(file.read())
    return ""


def _remove(path: str) -> None:
    with contextlib.suppress(tf.errors.NotFoundError):
        gfile.remove(path)
