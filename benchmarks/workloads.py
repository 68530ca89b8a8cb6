"""The shapes of the variables that are updated."""

import keras
import numpy as np

from examples.common import models

Shapes = list[tuple[int, ...]]


def _of(model: keras.Model) -> Shapes:
    return [tuple(variable.shape) for variable in model.trainable_variables]


def _transformer_xl() -> Shapes:
    """The 16 layers of the base model, without its embeddings."""
    attention = [(410, 1230), (410, 410), (410, 410), (410,), (410,)]
    return 16 * (attention + [(410, 2100), (2100,), (2100, 410), (410,), (410,), (410,)])


def small(count: int) -> Shapes:
    """Vectors and matrices of up to 1,600 values, nearly all of different shapes."""
    sizes = np.random.RandomState(0).randint(8, 41, size=(count, 2)).tolist()
    return [(a, b) if i % 2 else (a * b,) for i, (a, b) in enumerate(sizes)]


WORKLOADS = {
    "LeNet": lambda: _of(models.lenet((28, 28, 1), 10)),
    "ResNet-18": lambda: _of(models.resnet18((32, 32, 3), 100)),
    "Transformer-XL": _transformer_xl,
    # No tile divides these.
    "Odd sizes": lambda: [(1501, 1537), (997, 2003), (3, 3, 401, 509), (50_257, 61)],
    "One huge": lambda: [(4099, 8191)],
    "300 small": lambda: small(300),
}
