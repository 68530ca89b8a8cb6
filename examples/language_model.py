"""Transformer-XL's loss after equally many updates, at several batch sizes."""

from common import export, optimizers, results, text, transformer_xl  # isort: skip

import itertools
import pathlib
import pydoc_data.topics
import tempfile
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

TRAIN_FILE = flags.DEFINE_string(
    "train_file", None, "Such as wiki.train.tokens. The default is Python's built-in help text."
)
VALID_FILE = flags.DEFINE_string("valid_file", None, "The default is the training text's last 5%.")
CONFIG = flags.DEFINE_enum("config", "small", list(transformer_xl.CONFIGS), "base is the paper's.")
OPTIMIZERS = optimizers.define_flag(optimizers.BY_HORIZON)
BATCH_SIZES = optimizers.define_batch_sizes([30, 60, 120])
STEPS = flags.DEFINE_integer("steps", 50, "Updates in each run.", lower_bound=10)
ETA = flags.DEFINE_float("eta", 0.03, "Adam's and AMSGrad's rate is eta/√steps.", lower_bound=0)
SGD_RATE = flags.DEFINE_float("sgd_rate", 0.3, "SGD's learning rate.", lower_bound=0)
VALID_SEGMENTS = flags.DEFINE_integer("valid_segments", 60, "Of 10 rows each.", lower_bound=1)
POINTS = 10


def read(path: str, config: transformer_xl.Config) -> tuple[np.ndarray, np.ndarray, int]:
    words = text.vocabulary(path, config.vocabulary)
    ids = text.tokens(path, words)
    print(f"{len(ids)} words, {len(words)} of them in the vocabulary", flush=True)
    if VALID_FILE.value:
        return ids, text.tokens(VALID_FILE.value, words), len(words)
    return *np.split(ids, [len(ids) * 95 // 100]), len(words)


def first_inputs(model: keras.Model, segments: np.ndarray) -> dict[str, tf.Tensor]:
    memory = tf.zeros([segments.shape[1], *model.input["memory"].shape[1:]])
    return {"tokens": tf.constant(segments[0]), "memory": memory}


def held_out_losses(
    model: keras.Model, optimizer: keras.Optimizer, train: np.ndarray, valid: np.ndarray
) -> Iterator[float]:
    """Trains, and reports `POINTS` times on the way."""

    @tf.function
    def step(inputs: dict[str, tf.Tensor], training: bool) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape() as tape:
            outputs = model(inputs, training=training)
            loss = tf.reduce_mean(outputs["surprise"])
        if training:
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss, outputs["next_memory"]

    def losses(segments: np.ndarray, training: bool) -> Iterator[tf.Tensor]:
        inputs = first_inputs(model, segments)
        for tokens in segments:
            loss, inputs["memory"] = step(inputs | {"tokens": tf.constant(tokens)}, training)
            yield loss

    updates = itertools.chain.from_iterable(losses(train, True) for _ in itertools.count())
    for _ in range(POINTS):
        list(itertools.islice(updates, STEPS.value // POINTS))
        yield float(np.mean(list(losses(valid, False))))


def main(argv: list[str]) -> None:
    config = transformer_xl.CONFIGS[CONFIG.value]
    with tempfile.TemporaryDirectory() as scratch:
        default = pathlib.Path(scratch, "help.txt")
        default.write_text("\n".join(pydoc_data.topics.topics.values()), encoding="utf-8")
        train_ids, valid_ids, vocabulary = read(TRAIN_FILE.value or str(default), config)
    valid = text.segments(valid_ids, 10, config.length)[: VALID_SEGMENTS.value]
    found, stride = results.Results("language_model"), STEPS.value // POINTS
    for name, size, seed in itertools.product(OPTIMIZERS.value, BATCH_SIZES.value, results.seeds()):
        keras.utils.set_random_seed(seed)
        model = transformer_xl.transformer_xl(config, vocabulary)
        optimizer = optimizers.for_horizon(
            name, STEPS.value, ETA.value, SGD_RATE.value, global_clipnorm=0.25
        )
        train = text.segments(train_ids, int(size), config.length)
        losses = list(held_out_losses(model, optimizer, train, valid))
        found.add(name, f"batch {size}", seed, range(stride, stride * POINTS + 1, stride), losses)
    found.write("updates", "held-out loss, nats a word")
    export.if_asked(model, first_inputs(model, valid))


if __name__ == "__main__":
    app.run(main)
