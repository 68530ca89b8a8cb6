"""What callbacks carry from one epoch to the next, and the rows that `CSVLogger` has written."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_generic_adam.distribute._checkpoint.checkpoints import Progress

Callbacks = dict[str, keras.callbacks.Callback]

_REMEMBERED = ("wait", "best", "best_epoch", "stopped_epoch", "cooldown_counter")


def by_name(callbacks: list[keras.callbacks.Callback]) -> Callbacks:
    """Names that stay the same on workers that leave some kinds of callback out."""
    kinds = [type(callback).__name__ for callback in callbacks]
    return {f"{kind}.{kinds[:i].count(kind)}": callbacks[i] for i, kind in enumerate(kinds)}


def numbers_of(callbacks: Callbacks) -> dict[str, dict[str, Any]]:
    def is_kept(callback: keras.callbacks.Callback, key: str, value: Any) -> bool:
        # That one's flags tell whether the weights are the averages.
        is_known = key in _REMEMBERED or type(callback) is keras.callbacks.SwapEMAWeights
        return is_known and isinstance(value, int | float | np.number)

    return {
        name: {key: value for key, value in vars(callback).items() if is_kept(callback, key, value)}
        for name, callback in callbacks.items()
    }


def best_weights_of(callbacks: Callbacks) -> dict[str, list[np.ndarray]]:
    return {
        name: callback.best_weights
        for name, callback in callbacks.items()
        if isinstance(callback, keras.callbacks.EarlyStopping) and callback.best_weights
    }


def restore(callbacks: Callbacks, progress: Progress) -> None:
    for name, callback in callbacks.items():
        vars(callback).update(progress.callbacks.get(name, {}))
        if isinstance(callback, keras.callbacks.EarlyStopping):
            callback.best_weights = progress.best_weights.get(name)


def drop_later_rows(logger: keras.callbacks.CSVLogger, epochs: int) -> None:
    """Drops the rows of epochs that will be trained again, and one that was cut short."""
    if not tf.io.gfile.exists(logger.filename):
        return
    with tf.io.gfile.GFile(logger.filename, "rb") as file:
        rows = file.read().splitlines(keepends=True)

    def is_later(row: bytes) -> bool:
        epoch = row.partition(logger.sep.encode())[0].strip()
        return not row.endswith(b"\n") or (epoch.isdigit() and int(epoch) >= epochs)

    count = len(rows)
    while rows and is_later(rows[-1]):
        rows.pop()
    if len(rows) < count:
        with tf.io.gfile.GFile(partial := f"{logger.filename}.partial", "wb") as file:
            file.write(b"".join(rows))
        tf.io.gfile.rename(partial, logger.filename, overwrite=True)
