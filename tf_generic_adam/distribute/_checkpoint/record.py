"""Turns a run's `Progress` and configs into a checkpoint's entries, and back."""

import itertools
import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_generic_adam.distribute._checkpoint.progress import OpenEpoch, Progress
from tf_generic_adam.distribute._checkpoint.run_config import RunConfig

VERSION = 3


class Record(NamedTuple):
    """All that a checkpoint holds besides the model's and the optimizers' variables."""

    progress: Progress
    # The config with which the run began, and the one that it had at this checkpoint.
    first_config: RunConfig
    latest_config: RunConfig


def key_of(name: str) -> str:
    """The key that a variable of this name has in a TensorFlow checkpoint."""
    return f"{name}/.ATTRIBUTES/VARIABLE_VALUE"


def entries_of(record: Record) -> Iterator[tuple[str, tf.Tensor]]:
    progress = record.progress
    fields = vars(progress) | {
        "version": VERSION,
        "open_epoch": progress.open_epoch and vars(progress.open_epoch),
        "best_weights": {name: len(each) for name, each in progress.best_weights.items()},
        "metrics": len(progress.metrics),
        "first_settings": record.first_config,
        "latest_settings": record.latest_config,
    }
    best = itertools.chain(*progress.best_weights.values())
    for name, arrays in (("best", best), ("metrics", progress.metrics)):
        for i, array in enumerate(arrays):
            yield key_of(f"{name}/{i}"), tf.constant(array)
    text = json.dumps(fields, default=lambda value: np.asarray(value).tolist())
    yield key_of("record"), tf.constant(text)


def read_record(path: str, read: Callable[[str], np.ndarray]) -> Record:
    """The record of version 2 or 3 in the checkpoint at `path`, whose entries `read` gives."""

    def arrays(name: str) -> Iterator[np.ndarray]:
        return (read(key_of(f"{name}/{i}")) for i in itertools.count())

    fields = json.loads(bytes(read(key_of("record"))))
    check_version(path, fields.pop("version"), 2, VERSION)
    first, latest = fields.pop("first_settings"), fields.pop("latest_settings")
    best = arrays("best")
    fields["best_weights"] = {
        name: [*itertools.islice(best, count)] for name, count in fields["best_weights"].items()
    }
    fields["metrics"] = [*itertools.islice(arrays("metrics"), fields.get("metrics", 0))]
    fields["open_epoch"] = fields.get("open_epoch") and OpenEpoch(**fields["open_epoch"])
    return Record(Progress(**fields), first, latest)


def check_version(path: str, found: object, *known: int) -> None:
    if found not in known:
        raise ValueError(
            f"{path} was not written by this version of `distribute.fit`. Upgrade "
            "tf-generic-adam, or choose another `checkpoint_dir`."
        )
