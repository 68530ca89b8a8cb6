"""Pickles name `_rebuild` in this module, so neither may move."""

from typing import Any

from tf_generic_adam._serialization import reading
from tf_generic_adam._serialization.matching import LoadKind


def _rebuild(cls: Any, config: dict[str, Any], state: bytes) -> object:
    optimizer = cls.from_config(config)
    optimizer._restorer.load(reading.open_archive(state), LoadKind.COPY)
    return optimizer
