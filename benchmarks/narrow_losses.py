"""Whether training ends as well with smaller moments. It takes no timings."""

import pathlib
import pydoc_data.topics
import tempfile
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from benchmarks.timing import Row
from examples.common import data, models, text, transformer_xl
from tf_generic_adam import GenericAdam

SEEDS = 3


def _words() -> tuple[np.ndarray, int]:
    """Python's built-in help text, and the size of its vocabulary."""
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "help.txt")
        path.write_text("\n".join(pydoc_data.topics.topics.values()), encoding="utf-8")
        words = text.vocabulary(str(path), 8000)
        return text.tokens(str(path), words), len(words)


def _lenet(optimizer: keras.Optimizer) -> float:
    images = data.load(str(data.SAMPLE))
    model = models.compile_classifier(models.lenet(images.shape, images.classes), optimizer)
    return model.fit(*images.train, 64, epochs=3, verbose=0).history["loss"][-1]


def _embedding(optimizer: keras.Optimizer) -> float:
    """Predicts a word from the four before it. All but the 100 commonest are one class."""
    ids, size = _words()
    windows = np.lib.stride_tricks.sliding_window_view(ids, 5)
    table = [keras.Input((4,), dtype="int32"), layers.Embedding(size, 32), layers.Flatten()]
    model = models.compile_classifier(keras.Sequential([*table, layers.Dense(101)]), optimizer)
    x, y = windows[:, :4], np.minimum(windows[:, 4], 100)
    return model.fit(x, y, 256, epochs=3, verbose=0).history["loss"][-1]


def _transformer(optimizer: keras.Optimizer) -> float:
    (ids, size), config = _words(), transformer_xl.CONFIGS["small"]
    model, losses = transformer_xl.transformer_xl(config, size), []

    @tf.function
    def step(tokens: tf.Tensor, memory: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape() as tape:
            outputs = model({"tokens": tokens, "memory": memory}, training=True)
            loss = tf.reduce_mean(outputs["surprise"])
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss, outputs["next_memory"]

    memory = tf.zeros([16, *model.input["memory"].shape[1:]])
    for tokens in text.segments(ids, 16, config.length):
        loss, memory = step(tf.constant(tokens), memory)
        losses.append(float(loss))
    return float(np.mean(losses[-50:]))


def table() -> Iterator[Row]:
    runs = {"LeNet": _lenet, "Embedding model": _embedding, "Small Transformer-XL": _transformer}
    for name, run in runs.items():
        cells = {"Model": name}
        for dtype in ("float32", "int8"):
            losses = []
            for seed in range(SEEDS):
                keras.utils.set_random_seed(seed)
                losses.append(run(GenericAdam(state_dtype=dtype)))
            cells[dtype] = f"{np.mean(losses):.3f} ({min(losses):.3f}–{max(losses):.3f})"
        yield cells
