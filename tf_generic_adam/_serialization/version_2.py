"""Reads format version 2, in which 16-bit weights had float32 copies in place of remainders."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tf_generic_adam._serialization.saved import Header, SavedState


def migrate(header: Mapping[str, Any], store: Mapping[str, Any]) -> SavedState:
    """A state of version 2 under today's keys. `conversion` makes remainders of the copies."""
    storage = header["storage"] | {"remainder_dtype": "float32"}
    old = Header.from_json({**header, "storage": storage, "subclass_variables": []})
    old_keys = {
        key.replace("master_weights", "weights_remainder").replace(
            "master_average", "average_remainder"
        ): key
        for key in old.keys
    }
    read = SavedState.of_store(old, store).read
    return SavedState(
        dataclasses.replace(old, keys=list(old_keys)), lambda key: read(old_keys.get(key, key))
    )
