"""Reads the entries of a file, of any format version, as a saved state."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from tf_generic_adam._serialization import version_1, version_2
from tf_generic_adam._serialization.saved import Header, SavedState, read_header


def read(store: Mapping[str, Any]) -> SavedState | None:
    """Reads the header now, and each array when it is asked for. Raises `Unreadable`.

    None if the file has no optimizer, or only the step 0 and the rate of an unbuilt stock one.
    """
    keys = set(store.keys())
    if not keys or (keys in ({"0"}, {"0", "1"}) and not np.any(store["0"])):
        return None
    header = read_header(store)
    if header["version"] == 1:
        return version_1.migrate(header, store)
    if header["version"] == 2:
        return version_2.migrate(header, store)
    return SavedState.of_store(Header.from_json(header), store)


def open_archive(data: bytes) -> Mapping[str, Any]:
    """The entries of an `.npz` archive, which is what a pickle holds."""
    archive: Mapping[str, Any] = np.load(io.BytesIO(data), allow_pickle=False)
    return archive
