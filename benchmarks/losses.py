"""Whether training ends as well with smaller moments, or with lazy rows. It takes no timings."""

from collections.abc import Iterator

import keras
import numpy as np
from keras import layers

from benchmarks.timing import Row
from examples.common import data, language, models, text
from tf_generic_adam import GenericAdam

SEEDS = 3


def _lenet(optimizer: keras.Optimizer, seed: int) -> float:
    images = data.load(str(data.SAMPLE))
    model = models.compile_classifier(models.lenet(images.shape, images.classes), optimizer)
    return model.fit(*images.train, 64, epochs=3, verbose=0).history["loss"][-1]


def _embedding(optimizer: keras.Optimizer, seed: int) -> float:
    """Predicts a word from the four before it. All but the 100 commonest are one class."""
    words = text.vocabulary(None, 8000)
    ids, size = text.tokens(None, words), len(words)
    windows = np.lib.stride_tricks.sliding_window_view(ids, 5)
    table = [keras.Input((4,), dtype="int32"), layers.Embedding(size, 32), layers.Flatten()]
    model = models.compile_classifier(keras.Sequential([*table, layers.Dense(101)]), optimizer)
    x, y = windows[:, :4], np.minimum(windows[:, 4], 100)
    return model.fit(x, y, 256, epochs=3, verbose=0).history["loss"][-1]


def _transformer(optimizer: keras.Optimizer, seed: int) -> float:
    run = language.Language("small", None).run(optimizer, seed, 1, stride=250, batch_size=16)
    return run.quantities["held-out loss"][-1]


def table() -> Iterator[Row]:
    runs = [("LeNet", _lenet, False), ("Small Transformer-XL", _transformer, False)]
    runs += [("Embedding model", _embedding, False), ("The same, lazy", _embedding, True)]
    for name, run, lazy in runs:
        cells = {"Model": name}
        for dtype in ("float32", "int8"):
            losses = []
            for seed in range(SEEDS):
                keras.utils.set_random_seed(seed)
                losses.append(run(GenericAdam(state_dtype=dtype, lazy=lazy), seed))
            cells[dtype] = f"{np.mean(losses):.3f} ({min(losses):.3f}–{max(losses):.3f})"
        yield cells
