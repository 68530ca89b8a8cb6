"""Keeps a second run out of a checkpoint folder.

This takes a lease, even on a local path: that may be gcsfuse, Lustre or NFS, whose locks fail or
hold on one machine only.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NoReturn

from tf_generic_adam._saving.lease import Lease, clear_abandoned


@contextlib.contextmanager
def locked(folder: str) -> Iterator[Callable[[], None]]:
    """Holds the folder, and gives a function that raises unless it is still this run's."""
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
