"""The record in a checkpoint. Its field names are part of the file format."""

import dataclasses
from typing import Any, TypeAlias

import numpy as np

# The attributes of each callback, by its name.
Numbers: TypeAlias = dict[str, dict[str, float | None]]


@dataclasses.dataclass
class OpenEpoch:
    """How far a run has come within an epoch, and what tells whether it can go on there."""

    # The batches that were trained, as Keras counts them, of how many, and how many at a time.
    batches: int
    steps: int | None
    steps_per_execution: int
    # A checksum of the data, and whether the epoch was already started again for another one.
    fingerprint: int
    restarted: bool
    # The `Position` at which workers that read their own data began the epoch.
    start_position: list[int]
    # The latest batch's logs, and the metrics whose values `Progress` holds.
    logs: dict[str, Any]
    metric_names: list[str]


@dataclasses.dataclass
class Progress:
    """How far a run has come: all that a checkpoint holds besides the variables."""

    # The epochs that are finished.
    epochs: int
    # The attributes `history` and `epoch` of Keras' `History`.
    history: dict[str, list[Any]]
    history_epochs: list[int]
    # The `Position` of workers that read their own data.
    position: list[int]
    callbacks: Numbers
    # The callback that stopped the training. "" if version 1 did not say which.
    stopped_by: str | None = None
    # None at an epoch's end.
    open_epoch: OpenEpoch | None = None
    # These two are kept as tensors, beside the record.
    best_weights: dict[str, list[np.ndarray]] = dataclasses.field(default_factory=dict)
    metrics: list[np.ndarray] = dataclasses.field(default_factory=list)

    @property
    def batches(self) -> int:
        return self.open_epoch.batches if self.open_epoch else 0

    def __str__(self) -> str:
        if self.open_epoch:
            return f"batch {self.batches} of epoch {self.epochs + 1}"
        return f"epoch {self.epochs}"
