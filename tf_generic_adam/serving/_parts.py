"""The layers and lookup tables that a model is made of."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TypeVar

import keras
import tensorflow as tf

Part = TypeVar("Part")


def parts_of(model: keras.Model, *kinds: type[Part]) -> list[Part]:
    """All that the model holds of these kinds, even what Keras does not track."""
    found: dict[int, object] = {}
    pending: list[object] = [model]
    while pending:
        item = pending.pop()
        if id(item) in found:
            continue
        found[id(item)] = item
        if isinstance(item, keras.Layer | tf.Module):
            pending += vars(item).values()
        elif isinstance(item, Mapping):
            pending += item.values()
        elif isinstance(item, list | tuple | set):
            pending += item
        elif hasattr(item, "signatures"):  # A loaded SavedModel, as in a `TFSMLayer`.
            pending += tf.train.TrackableView(item).descendants()
    return [item for item in found.values() if isinstance(item, kinds)]


@contextlib.contextmanager
def without_cudnn(model: keras.Model) -> Iterator[None]:
    """On a machine with a GPU, recurrent layers would pick operations that no CPU has."""
    with contextlib.ExitStack() as stack:
        for layer in parts_of(model, keras.layers.LSTM, keras.layers.GRU):
            stack.callback(setattr, layer, "use_cudnn", layer.use_cudnn)
            layer.use_cudnn = False
        yield
