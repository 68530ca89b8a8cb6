"""Keeps a second run out of a checkpoint folder. A run that was killed leaves it free."""

import contextlib
import sqlite3
from collections.abc import Callable, Iterator
from typing import NoReturn

from tf_generic_adam._saving.lease import Lease, clear_abandoned
from tf_generic_adam._saving.paths import is_url


def locked(folder: str) -> contextlib.AbstractContextManager[Callable[[], None]]:
    """Holds the folder, and gives a function that raises unless it is still this run's."""
    return _leased(folder) if is_url(folder) else _locked_by_the_system(folder)


@contextlib.contextmanager
def _locked_by_the_system(folder: str) -> Iterator[Callable[[], None]]:
    # SQLite is the standard library's one file lock that works on every system.
    with contextlib.closing(sqlite3.connect(f"{folder}/lock", timeout=0)) as lock:
        try:
            lock.executescript("PRAGMA journal_mode=OFF; BEGIN EXCLUSIVE")
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                _refuse(folder)
            raise OSError(f"Cannot lock {folder}/lock: {error}. Delete that file.") from error
        yield lambda: None


@contextlib.contextmanager
def _leased(folder: str) -> Iterator[Callable[[], None]]:
    clear_abandoned(folder)
    lease = Lease(folder)
    if not lease.acquire():
        _refuse(folder)
    try:
        yield lambda: None if lease.is_held() else _refuse(folder)
    finally:
        lease.release()


def _refuse(folder: str) -> NoReturn:
    raise ValueError(
        "Another run is using this `checkpoint_dir`. Stop it, or give each run its own folder. "
        f"Received: checkpoint_dir={folder!r}"
    )
