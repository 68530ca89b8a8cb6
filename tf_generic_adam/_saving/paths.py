"""Checks the path of a folder that TensorFlow is to write to and later read from."""

import os
import pathlib
import re

import tensorflow as tf

from tf_generic_adam import _checks


def is_url(path: str) -> bool:
    return "://" in path


def names_in(folder: str) -> list[str]:
    """The names in a folder, without the slash that a bucket puts after a subfolder's."""
    return [name.rstrip("/") for name in tf.io.gfile.listdir(folder)]


def checked_folder(name: str, value: str | os.PathLike[str], writes: bool = True) -> str:
    """The argument `name` as a local path or a URL. The folder need not exist yet.

    Without `writes`, this process only reads what another one writes there.
    """
    folder = os.fspath(value) if isinstance(value, str | os.PathLike) else ""
    if not folder or re.match(r"\w\w+:[/\\](?![/\\])", folder):
        expected = "a folder, or a URL as a string: `pathlib` drops a slash of `://`"
        _checks.refuse(name, value, expected)
    if is_url(folder):
        schemes = sorted(filter(None, tf.io.gfile.get_registered_schemes()))
        if folder.partition("://")[0] not in schemes:
            expected = f"a folder, or a URL of a file system that TensorFlow has: {schemes}"
            _checks.refuse(name, value, expected)
        folder = with_slashes = folder.rstrip("/")
    else:
        folder = os.path.expanduser(folder)
        path = pathlib.Path(os.path.abspath(folder))
        existing = next(filter(os.path.exists, (path, *path.parents)), path)
        if not os.path.isdir(existing) or (writes and not os.access(existing, os.W_OK)):
            expected = f"in a folder that you may write to, which '{existing}' is not"
            _checks.refuse(name, value, expected)
        with_slashes = pathlib.Path(folder).as_posix()
    if "[" in with_slashes or "\\" in with_slashes:
        expected = "free of `[` and `\\`: TensorFlow reads those as a pattern, and finds no weights"
        _checks.refuse(name, with_slashes, expected)
    return folder
