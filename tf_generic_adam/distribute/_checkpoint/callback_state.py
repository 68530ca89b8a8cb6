"""Saves and restores what callbacks remember, and `CSVLogger`'s rows."""

import contextlib
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from tf_generic_adam.distribute._checkpoint.progress import Numbers, Progress

NamedCallbacks = dict[str, keras.callbacks.Callback]

# These are saved even if unchanged: the callback may have had them from an earlier `fit`.
_REMEMBERED = ("wait", "best", "best_epoch", "stopped_epoch", "cooldown_counter")


def by_name(callbacks: list[keras.callbacks.Callback]) -> NamedCallbacks:
    """Names each callback by its class and a count, so that workers with fewer kinds agree."""
    kinds = [type(callback).__name__ for callback in callbacks]
    return {f"{kind}.{kinds[:i].count(kind)}": callbacks[i] for i, kind in enumerate(kinds)}


def numbers_of(callbacks: NamedCallbacks) -> Numbers:
    """Each callback's attributes that hold a number, a flag or None."""
    return {name: dict(_numbers_in(callback)) for name, callback in callbacks.items()}


def _numbers_in(callback: keras.callbacks.Callback) -> Iterator[tuple[str, float | None]]:
    # A bar's numbers, and TensorBoard's about its profiler, belong to one process.
    if type(callback) is keras.callbacks.ProgbarLogger:
        return
    for key, value in vars(callback).items():
        if isinstance(callback, keras.callbacks.TensorBoard) and key.startswith("_"):
            continue
        # Keras' callbacks give this a sign on their first call, and would turn it round again.
        if key == "min_delta":
            continue
        if isinstance(value, keras.Variable | tf.Variable | tf.Tensor) and value.shape == ():
            value = value.numpy()
        if isinstance(value, np.generic | np.ndarray) and value.shape == ():
            value = value.item()
        if isinstance(value, int | float | None):
            yield key, value


def changed_numbers(callbacks: NamedCallbacks, initial: Numbers) -> Numbers:
    """The numbers that differ from the `initial` ones, with which training began."""

    def is_kept(name: str, key: str, value: float | None) -> bool:
        return value != initial[name].get(key) or (key in _REMEMBERED and value is not None)

    return {
        name: {key: value for key, value in numbers.items() if is_kept(name, key, value)}
        for name, numbers in numbers_of(callbacks).items()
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
        for key, value in progress.callbacks.get(name, {}).items():
            # A flag such as "a signal has come" would stop every later run too.
            if not (name == progress.stopped_by and isinstance(value, bool)):
                _assign(callback, key, value)
        if isinstance(callback, keras.callbacks.EarlyStopping):
            callback.best_weights = progress.best_weights.get(name)


def _assign(callback: keras.callbacks.Callback, key: str, value: float | None) -> None:
    """Sets an attribute, in the type that it has."""
    present = vars(callback).get(key)
    if value is not None and isinstance(present, keras.Variable | tf.Variable):
        present.assign(value)
    elif isinstance(value, float) and isinstance(present, np.floating):
        vars(callback)[key] = type(present)(value)
    else:
        vars(callback)[key] = value


@contextlib.contextmanager
def appending(loggers: list[keras.callbacks.CSVLogger], epochs: int) -> Iterator[None]:
    """Has loggers that open their files in this block go on after so many epochs."""
    appends = [logger.append for logger in loggers]
    for logger in loggers:
        _drop_later_rows(logger, epochs)
        logger.append = True
    try:
        yield
    finally:
        for logger, append in zip(loggers, appends, strict=True):
            logger.append = append


def _drop_later_rows(logger: keras.callbacks.CSVLogger, epochs: int) -> None:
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
