"""Adds a version to a folder that a server may be watching, without any lock.

A version is first copied to a hidden folder. A disk then renames that folder in one step. A bucket
cannot, so there the files move one by one, and last the graph, without which nothing loads.
"""

import contextlib
import os
import pathlib
import random
import re
import time
import uuid

import tensorflow as tf

from tf_generic_adam import _checks

gfile = tf.io.gfile

# TF Serving passes over any name that is not a number.
_UNFINISHED = ".unfinished-export-"
_GRAPH = tf.saved_model.SAVED_MODEL_FILENAME_PB
_ATTEMPTS = 100


def checked_base(base_dir: str | os.PathLike[str]) -> str:
    """A local folder or a URL, which need not exist yet, from which a server can load."""
    base = os.fspath(base_dir) if isinstance(base_dir, str | os.PathLike) else ""
    if not base or re.match(r"\w\w+:[/\\](?![/\\])", base):
        expected = "a folder, or a URL as a string: `pathlib` drops a slash of `://`"
        _checks.refuse("base_dir", base_dir, expected)
    if is_url(base):
        schemes = sorted(filter(None, gfile.get_registered_schemes()))
        if base.partition("://")[0] not in schemes:
            expected = f"a folder, or a URL of a file system that TensorFlow has: {schemes}"
            _checks.refuse("base_dir", base_dir, expected)
        base = whole = base.rstrip("/")
    else:
        base = os.path.expanduser(base)
        path = pathlib.Path(os.path.abspath(base))
        existing = next(filter(os.path.exists, (path, *path.parents)), path)
        if not os.path.isdir(existing) or not os.access(existing, os.W_OK):
            expected = f"in a folder that you may write to, which '{existing}' is not"
            _checks.refuse("base_dir", base_dir, expected)
        whole = path.as_posix()
    if "[" in whole or "\\" in whole:
        expected = "free of `[` and `\\`: TensorFlow reads those as a pattern, and finds no weights"
        _checks.refuse("base_dir", whole, expected)
    return base


def is_url(path: str) -> bool:
    return "://" in path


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
            # An export that finished meanwhile has cleared our copy away.
            if attempt == _ATTEMPTS:
                raise
        finally:
            _remove(staged)
    _clear_unfinished(base, is_disk)
    return version


def _hidden_path(base: str) -> str:
    return gfile.join(base, f"{_UNFINISHED}{uuid.uuid4().hex}")


def _names_in(folder: str) -> list[str]:
    return [name.rstrip("/") for name in gfile.listdir(folder)]


def _next_version(base: str) -> str:
    taken = [int(name) for name in _names_in(base) if name.isascii() and name.isdecimal()]
    return gfile.join(base, str(max(taken, default=0) + 1))


def _remove(folder: str) -> None:
    with contextlib.suppress(tf.errors.OpError):
        gfile.rmtree(folder)


def _copy(source: pathlib.Path, staged: str) -> None:
    # Never `makedirs`: a copy that has been cleared away must fail, not go on with a part.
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
    """A mounted bucket may seem to rename a folder, file by file. It has no hard links, though."""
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
    files = [path for path in source.rglob("*") if path.is_file()]
    while not (claim := _claim(version := _next_version(base))):
        pass
    try:
        for path in sorted(files, key=lambda path: path == source / _GRAPH):
            parts = path.relative_to(source).parts
            target = gfile.join(version, *parts)
            gfile.makedirs(gfile.join(version, *parts[:-1]))
            try:
                gfile.rename(gfile.join(staged, *parts), target)
            except tf.errors.NotFoundError:
                # Our copy has been cleared away, but the number stays ours.
                _copy_file(path, spare := _hidden_path(version))
                gfile.rename(spare, target, overwrite=True)
    except BaseException:
        _remove(version)
        raise
    gfile.remove(claim)
    return version


def _claim(version: str) -> str | None:
    """Puts a file into `version`, and keeps it if it is alone there. Of two, one sees the other."""
    gfile.makedirs(version)
    while not _names_in(version):
        claim = _hidden_path(version)
        with gfile.GFile(claim, "w") as file:
            file.write("An export is moving its files here.\n")
        if len(_names_in(version)) == 1:
            return claim
        gfile.remove(claim)
        time.sleep(random.SystemRandom().uniform(0, 0.2))
    return None


def _clear_unfinished(base: str, is_disk: bool) -> None:
    """Removes what killed exports left. One that is still running notices, and copies again."""
    for name in _names_in(base):
        if not name.startswith(_UNFINISHED):
            continue
        folder = gfile.join(base, name)
        if is_disk:
            # Its owner must not be able to publish it half removed.
            taken_away = _hidden_path(base)
            with contextlib.suppress(OSError):
                os.rename(folder, taken_away)
            folder = taken_away
        _remove(folder)
