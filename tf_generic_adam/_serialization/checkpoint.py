"""The optimizer's state as the entries of a `tf.train.Checkpoint`."""

from collections import ChainMap
from typing import Any

import numpy as np

from tf_generic_adam._compat.checkpoint import CheckpointArrays
from tf_generic_adam._serialization import reading
from tf_generic_adam._serialization.matching import LoadKind
from tf_generic_adam._serialization.restore import Restorer
from tf_generic_adam._serialization.saved import HEADER, OTHER_OPTIMIZER
from tf_generic_adam._serialization.saved_weights import SavedWeights
from tf_generic_adam._serialization.saving import snapshot
from tf_generic_adam._types import Tensor

_ZIP_SIGNATURE = b"PK"


class CheckpointContent:
    """What `_compat.checkpoint` saves and restores: a header, and arrays by their keys."""

    def __init__(self, restorer: Restorer) -> None:
        self._restorer, self._state = restorer, restorer.state

    def array_keys(self) -> list[str]:
        if self._state.runtime.is_tracing(self._state.iterations):
            raise RuntimeError(
                "A `tf.function` would write GenericAdam's state as it was when traced. Save "
                "the `tf.train.Checkpoint` outside the function."
            )
        return snapshot(self._restorer, with_checksums=False).header.all_keys

    def header(self) -> bytes:
        return snapshot(self._restorer).header.to_bytes()

    def array(self, key: str) -> Tensor | np.ndarray:
        if (slots := self._state.slot_variables) and key in slots.by_key:
            return self._state.runtime.read(slots.by_key[key])
        return snapshot(self._restorer, with_checksums=False).array(key)

    def restore(self, header: bytes, arrays: CheckpointArrays) -> bool:
        # In version 1 the header's entry held the whole state.
        if header.startswith(_ZIP_SIGNATURE):
            return self._restorer.load(reading.open_archive(header), LoadKind.CHECKPOINT)
        store = ChainMap[str, Any]({HEADER: np.frombuffer(header, np.uint8)}, arrays)  # type: ignore[arg-type]
        return self._restorer.load(store, LoadKind.CHECKPOINT, SavedWeights(arrays.all_of_shape))

    def found_other_optimizer(self) -> None:
        self._restorer.skip(OTHER_OPTIMIZER)
