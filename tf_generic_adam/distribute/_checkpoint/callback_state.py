"""Saves and restores what callbacks remember between epochs, and `CSVLogger`'s rows."""

import keras
import numpy as np
import tensorflow as tf

from tf_generic_adam.distribute._checkpoint.progress import Progress

NamedCallbacks = dict[str, keras.callbacks.Callback]

_REMEMBERED = ("wait", "best", "best_epoch", "stopped_epoch", "cooldown_counter")


def by_name(callbacks: list[keras.callbacks.Callback]) -> NamedCallbacks:
    """Names each callback by its class and a count, so that workers with fewer kinds agree."""
    kinds = [type(callback).__name__ for callback in callbacks]
    return {f"{kind}.{kinds[:i].count(kind)}": callbacks[i] for i, kind in enumerate(kinds)}


def numbers_of(callbacks: NamedCallbacks) -> dict[str, dict[str, float]]:
    """The numbers that each callback needs again when the run resumes."""

    def is_kept(callback: keras.callbacks.Callback, key: str, value: object) -> bool:
        # The flags of `SwapEMAWeights` tell whether the weights are now the averages.
        is_known = key in _REMEMBERED or type(callback) is keras.callbacks.SwapEMAWeights
        return is_known and isinstance(value, int | float | np.number)

    return {
        name: {key: value for key, value in vars(callback).items() if is_kept(callback, key, value)}
        for name, callback in callbacks.items()
    }


def best_weights_of(callbacks: NamedCallbacks) -> dict[str, list[np.ndarray]]:
    """The weights that each `EarlyStopping` keeps."""
    return {
        name: callback.best_weights
        for name, callback in callbacks.items()
        if isinstance(callback, keras.callbacks.EarlyStopping) and callback.best_weights
    }


def restore(callbacks: NamedCallbacks, progress: Progress) -> None:
    """Gives the callbacks their saved numbers and best weights."""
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
