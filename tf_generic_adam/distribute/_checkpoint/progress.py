"""The record in a checkpoint. Its field names are part of the file format."""

import dataclasses
from typing import Any

import numpy as np


@dataclasses.dataclass
class Progress:
    """How far a run has come: all that a checkpoint holds besides the variables."""

    # The next epoch to train.
    epochs: int
    # The attributes `history` and `epoch` of Keras' `History`.
    history: dict[str, list[Any]]
    history_epochs: list[int]
    # The `Position` of workers that read their own data.
    position: list[int]
    # What each callback remembers, by its name.
    callbacks: dict[str, dict[str, float]]
    # The callback that stopped the training. "" if version 1 did not say which.
    stopped_by: str | None
    # Kept as tensors, beside the record.
    best_weights: dict[str, list[np.ndarray]] = dataclasses.field(default_factory=dict)
