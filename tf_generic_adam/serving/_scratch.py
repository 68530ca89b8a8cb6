"""The temporary folder in which an export is written, and the removal of those that kills left.

An export holds a lock on a file in its folder, which the system releases when the process ends.
"""

import contextlib
import pathlib
import shutil
import socket
import sqlite3
import tempfile
from collections.abc import Iterator

_PREFIX = "tf-generic-adam-export-"


@contextlib.contextmanager
def scratch_folder() -> Iterator[pathlib.Path]:
    """A new temporary folder. Those of killed exports go first, since they may fill the disk."""
    for other in pathlib.Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        if _is_abandoned(other):
            shutil.rmtree(other, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as name, contextlib.ExitStack() as stack:
        folder = pathlib.Path(name)
        # Without a lock, the folder gets no mark, and no other export removes it.
        with contextlib.suppress(sqlite3.Error):
            stack.enter_context(_locked(folder))
            _mark(folder).touch()
        yield folder


def _mark(folder: pathlib.Path) -> pathlib.Path:
    """The file that says who has locked the folder. Another machine may not see that lock."""
    return folder / f"locked-on-{socket.gethostname()}"


def _is_abandoned(folder: pathlib.Path) -> bool:
    with contextlib.suppress(OSError, sqlite3.Error):
        if _mark(folder).exists():
            with _locked(folder):
                return True
    return False


@contextlib.contextmanager
def _locked(folder: pathlib.Path) -> Iterator[None]:
    # SQLite is the standard library's one file lock that works on every system.
    with contextlib.closing(sqlite3.connect(folder / "lock", timeout=0)) as lock:
        lock.executescript("PRAGMA journal_mode=OFF; BEGIN EXCLUSIVE")
        yield
