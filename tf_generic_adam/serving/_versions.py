"""Publishes a SavedModel as the next version in a folder that a server may be watching.

It is first copied to a hidden folder there, the staged copy. A disk then renames that folder in one
step. A bucket cannot, so there the files move one by one, and last the graph, without which nothing
loads. Exports that run at once get different numbers. Each then removes what killed ones have left.
"""

import contextlib
import os
import pathlib
import time
import uuid
from collections.abc import Iterator

import tensorflow as tf

from tf_generic_adam._saving import lease as leases
from tf_generic_adam._saving.lease import Lease
from tf_generic_adam._saving.paths import is_url, names_in

gfile = tf.io.gfile

# The prefix of a staged copy. TF Serving passes over any name that is not a number.
_UNFINISHED = ".unfinished-export-"
_GRAPH = tf.saved_model.SAVED_MODEL_FILENAME_PB
_ATTEMPTS = 100


def publish(source: pathlib.Path, base: str) -> str:
    """Copies the SavedModel in `source` to the next version under `base`, and returns that."""
    gfile.makedirs(base)
    for attempt in range(1, _ATTEMPTS + 1):
        staged = _hidden_path(base)
        try:
            _copy(source, staged)
            is_disk = _is_disk(staged)
            version = _rename(staged, base) if is_disk else _move_files(source, staged, base)
            break
        except (FileNotFoundError, tf.errors.NotFoundError):
            # An export that finished meanwhile took our files for a killed one's.
            if attempt == _ATTEMPTS:
                raise
        finally:
            _remove(staged)
    _clear_unfinished(base, is_disk)
    # Only now, so that the number is not used again: a server may have given up on it.
    for name in () if is_disk else _version_names(base):
        with contextlib.suppress(tf.errors.OpError):
            _clear_half_moved(gfile.join(base, name))
    return version


def _hidden_path(base: str) -> str:
    return gfile.join(base, f"{_UNFINISHED}{uuid.uuid4().hex}")


def _version_names(base: str) -> list[str]:
    return [name for name in names_in(base) if name.isascii() and name.isdecimal()]


def _next_version(base: str) -> str:
    return gfile.join(base, str(max(map(int, _version_names(base)), default=0) + 1))


def _remove(folder: str) -> None:
    with contextlib.suppress(tf.errors.OpError):
        gfile.rmtree(folder)


def _copy(source: pathlib.Path, staged: str) -> None:
    # Not `makedirs`: if another export removes `staged` meanwhile, this must fail, and not go on
    # to make a copy that lacks the first files.
    gfile.mkdir(staged)
    for path in sorted(source.rglob("*")):
        target = gfile.join(staged, *path.relative_to(source).parts)
        if path.is_dir():
            gfile.mkdir(target)
        else:
            _copy_file(path, target)


def _copy_file(path: pathlib.Path, target: str) -> None:
    gfile.copy(str(path), target)
    if not is_url(target):
        with open(target, "r+b") as file:
            os.fsync(file.fileno())


def _is_disk(staged: str) -> bool:
    """Whether the staged copy is on a file system that renames a folder in one step.

    A mounted bucket only seems to, and moves each file. It is told apart by having no hard links.
    """
    if is_url(staged):
        return False
    link = os.path.join(staged, "link")
    try:
        os.link(os.path.join(staged, _GRAPH), link)
    except FileNotFoundError:
        raise
    except OSError:
        return False
    os.remove(link)
    return True


def _rename(staged: str, base: str) -> str:
    """Publishes on a disk: renames the staged copy to the first version that is free."""
    while True:
        version = _next_version(base)
        try:
            # Renaming fails rather than replace a folder that holds anything.
            os.rename(staged, version)
            return version
        except OSError:
            if not os.path.exists(version):
                raise


def _move_files(source: pathlib.Path, staged: str, base: str) -> str:
    """Publishes on a bucket: moves the staged files into a leased version, the graph last."""
    files = [path for path in source.rglob("*") if path.is_file()]
    with _leased_version(base) as (version, lease):
        for path in sorted(files, key=lambda path: path == source / _GRAPH):
            if lease.was_cleared():
                raise FileNotFoundError(f"{version} was removed while this export stood still.")
            parts = path.relative_to(source).parts
            target = gfile.join(version, *parts)
            gfile.makedirs(gfile.join(version, *parts[:-1]))
            try:
                gfile.rename(gfile.join(staged, *parts), target)
            except tf.errors.NotFoundError:
                # Another export has removed our staged copy, but the version stays ours.
                _copy_file(path, copy := _hidden_path(version))
                gfile.rename(copy, target, overwrite=True)
    return version


@contextlib.contextmanager
def _leased_version(base: str) -> Iterator[tuple[str, Lease]]:
    """An empty version folder that no other export will use. An error removes it again."""
    while True:
        gfile.makedirs(version := _next_version(base))
        lease = Lease(version)
        if lease.acquire():
            # Another export may have filled the folder and released it since we chose the number.
            if lease.folder_is_empty():
                break
            lease.release()
    try:
        yield version, lease
    except BaseException:
        if not lease.was_cleared():
            _remove(version)
        raise
    finally:
        lease.release()


def _clear_unfinished(base: str, is_disk: bool) -> None:
    """Removes all staged copies, for killed exports. A running one notices, and copies again."""
    for name in names_in(base):
        if not name.startswith(_UNFINISHED):
            continue
        folder = gfile.join(base, name)
        if is_disk:
            # It is renamed first, so that a running export cannot publish it half removed.
            taken_away = _hidden_path(base)
            with contextlib.suppress(OSError):
                os.rename(folder, taken_away)
            folder = taken_away
        _remove(folder)


def _clear_half_moved(version: str) -> None:
    """Removes a version on a bucket if its export was killed before the graph was moved.

    Such a folder has that export's lease, or is empty. Any other is somebody else's, and stays.
    """

    def has_graph() -> bool:
        return bool(gfile.exists(gfile.join(version, _GRAPH)))

    if has_graph():
        return
    if not names_in(version):
        time.sleep(leases.RENEWAL_SECONDS)  # A running export may be about to lease it.
    if names_in(version) and not leases.is_leased(version):
        return
    leases.clear_abandoned(version, is_needless=has_graph)
    if not has_graph() and (lease := Lease(version)).acquire():
        try:
            if not has_graph():
                _remove(version)
        finally:
            lease.release()
