"""The layers and lookup tables that go into an export."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import keras
import tensorflow as tf

from tf_generic_adam._objects import Kind, find


def parts_of(model: keras.Model, *kinds: type[Kind]) -> list[Kind]:
    """The model's objects of these kinds, also those in a `tf.Module` or a loaded SavedModel."""
    return find(model, *kinds, contents=_contents)


def _contents(value: object) -> Iterable[object]:
    if isinstance(value, keras.Layer | tf.Module):
        return vars(value).values()
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, set):
        return value
    if hasattr(value, "signatures"):  # A loaded SavedModel, as in a `TFSMLayer`.
        return tf.train.TrackableView(value).descendants()
    return ()


@contextlib.contextmanager
def without_cudnn(model: keras.Model) -> Iterator[None]:
    """Turns cuDNN off in recurrent layers, which beside a GPU pick operations that no CPU has."""
    with contextlib.ExitStack() as stack:
        for layer in parts_of(model, keras.layers.LSTM, keras.layers.GRU):
            stack.callback(setattr, layer, "use_cudnn", layer.use_cudnn)
            layer.use_cudnn = False
        yield
