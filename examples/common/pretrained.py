"""A pretrained language model from KerasHub, and a text as its training data."""

import pathlib
import sys

import keras
import keras_hub
import numpy as np
import tensorflow as tf

from . import text

DEFAULT = "hf://distilbert/distilgpt2"


def load(preset: str, dtype: str | None = None) -> keras_hub.models.CausalLM:
    folder = pathlib.Path(preset).expanduser()
    try:
        source = str(folder) if folder.is_dir() else preset
        return keras_hub.models.CausalLM.from_preset(source, dtype=dtype)
    except (OSError, ValueError) as error:
        sys.exit(
            f"Cannot load the model {preset}. Name a folder that holds a causal language model, "
            f"or one on the hub as in {DEFAULT}.\n{error}"
        )


def windows(
    model: keras_hub.models.CausalLM, path: str | None, length: int
) -> tuple[tf.data.Dataset, tf.data.Dataset]:
    """Sequences of tokens with the tokens that follow them: 95% of the text, and the rest."""
    if length > (limit := getattr(model.backbone, "max_sequence_length", length)):
        sys.exit(f"--length={length} is more than this model takes. Use at most {limit}.")
    lines = [line for line in text.lines(path) if line.strip()]
    tokenize = model.preprocessor.tokenizer
    # In parts, since the tokenizer needs far more memory than its result.
    parts = (tokenize(lines[start : start + 1000]) for start in range(0, len(lines), 1000))
    ids = np.fromiter((token for part in parts for line in part for token in line), "int32")
    if len(ids) <= 2 * length:
        sys.exit(f"{path} has {len(ids)} tokens, too few for two sequences of {length}.")
    rows = text.segments(ids, 1, length)[:, 0]
    train, held_out = map(_examples, np.split(rows, [len(rows) * 95 // 100]))
    return train, held_out


def _examples(rows: np.ndarray) -> tf.data.Dataset:
    inputs = {"token_ids": rows[:, :-1], "padding_mask": np.ones(rows[:, 1:].shape, bool)}
    return tf.data.Dataset.from_tensor_slices((inputs, rows[:, 1:]))


def compile_for_windows(model: keras_hub.models.CausalLM, optimizer: keras.Optimizer) -> None:
    # The windows are tokens already.
    model.preprocessor = None
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer=optimizer, loss=loss, jit_compile=False)
