"""Pickles name `_rebuild` in this module, so neither may move."""

from typing import Any

from tf_generic_adam._serialization import files
from tf_generic_adam._serialization.matching import Source


def _rebuild(cls: Any, config: dict[str, Any], state: bytes) -> object:
    optimizer = cls.from_config(config)
    files.load_bytes(optimizer._state, state, Source.COPY)
    return optimizer
