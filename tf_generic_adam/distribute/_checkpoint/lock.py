"""Keeps a second run out of a checkpoint folder. A run that was killed leaves it free."""

import contextlib
import sqlite3
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import NoReturn

import tensorflow as tf

# A remote lease is renewed this often, and is void after five missed renewals.
RENEWAL_SECONDS = 2.0


def locked(folder: str) -> contextlib.AbstractContextManager[Callable[[], None]]:
    """Gives a function that raises unless the folder is still this run's."""
    return _leased(folder) if "://" in folder else _locked_by_the_system(folder)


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
    """Object stores have no locks. A file that keeps changing shows that its writer lives."""
    path, owner, done = f"{folder}/lease", uuid.uuid4().hex, threading.Event()
    renewing = threading.Lock()

    def read() -> str:
        with contextlib.suppress(tf.errors.NotFoundError), tf.io.gfile.GFile(path) as file:
            return str(file.read())
        return ""

    def write() -> None:
        with tf.io.gfile.GFile(partial := f"{path}.{owner}", "w") as file:
            file.write(f"{owner} {time.time()}")
        tf.io.gfile.rename(partial, path, overwrite=True)

    def is_ours() -> bool:
        with renewing:
            return read().startswith(owner)

    def renew() -> None:
        while not done.wait(RENEWAL_SECONDS):
            with renewing, contextlib.suppress(tf.errors.OpError):
                if read().startswith(owner):
                    write()

    for _ in range(5 if (found := read()) else 0):
        time.sleep(RENEWAL_SECONDS)
        if read() not in (found, ""):
            _refuse(folder)
    write()
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield lambda: None if is_ours() else _refuse(folder)
    finally:
        done.set()
        renewer.join()
        if is_ours():
            tf.io.gfile.remove(path)


def _refuse(folder: str) -> NoReturn:
    raise ValueError(
        "Another run is using this `checkpoint_dir`. Stop it, or give each run its own folder. "
        f"Received: checkpoint_dir={folder!r}"
    )
