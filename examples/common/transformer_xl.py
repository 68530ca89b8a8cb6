"""Transformer-XL (Dai et al., 2019): segment memory, relative positions, adaptive softmax."""

import dataclasses
import itertools

import keras
import tensorflow as tf
from keras import layers


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    head_width: int
    inner_width: int
    # Of a segment, and of the memory.
    length: int
    dropout: float
    vocabulary: int
    # Where the clusters of ever rarer words begin.
    cutoffs: tuple[int, ...]

    @property
    def width(self) -> int:
        return self.heads * self.head_width


CONFIGS = {
    "base": Config(16, 10, 41, 2100, 150, 0.1, 267_735, (20_000, 40_000, 200_000)),
    "small": Config(2, 2, 32, 128, 16, 0.0, 8000, (400, 2000)),
}


def _normal() -> keras.Initializer:
    return keras.initializers.RandomNormal(stddev=0.02)


def _linear(width: int, **options: object) -> layers.Dense:
    return layers.Dense(width, kernel_initializer=_normal(), **options)


class Block(keras.Layer):
    """Attention over the memory and the segment, then a feed-forward network."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = (config.heads, config.head_width)
        self.query, self.key, self.value, self.position, self.mix = (
            _linear(config.width, use_bias=False) for _ in range(5)
        )
        self.widen, self.narrow = (
            _linear(config.inner_width, activation="relu"),
            _linear(config.width),
        )
        self.norms = [layers.LayerNormalization(epsilon=1e-5) for _ in range(2)]
        self.dropout = layers.Dropout(config.dropout)

    def call(
        self, x: tf.Tensor, memory: tf.Tensor, sinusoids: tf.Tensor, biases: tf.Tensor
    ) -> tf.Tensor:
        def split(t: tf.Tensor) -> tf.Tensor:
            return tf.reshape(t, [-1, t.shape[1], *self.heads])

        context = tf.concat([memory, x], 1)
        query, length, span = split(self.query(x)), x.shape[1], context.shape[1]
        by_content = tf.einsum("bihd,bjhd->bhij", query + biases[0], split(self.key(context)))
        by_distance = tf.einsum(
            "bihd,jhd->bhij", query + biases[1], split(self.position(sinusoids))[0]
        )
        # Column j holds distance span − 1 − j. Shifting each row turns that into key j's distance.
        padded = tf.pad(by_distance, [[0, 0], [0, 0], [0, 0], [1, 0]])
        shifted = tf.reshape(padded, [-1, self.heads[0], span + 1, length])[:, :, 1:]
        scores = (by_content + tf.reshape(shifted, tf.shape(by_content))) / self.heads[1] ** 0.5
        visible = tf.range(span) <= tf.range(span - length, span)[:, None]
        attention = tf.nn.softmax(tf.where(visible, scores, scores.dtype.min))
        mixed = tf.einsum("bhij,bjhd->bihd", attention, split(self.value(context)))
        x = self.norms[0](x + self.dropout(self.mix(tf.reshape(mixed, [-1, *x.shape[1:]]))))
        return self.norms[1](x + self.dropout(self.narrow(self.dropout(self.widen(x)))))


class Scorer(keras.Layer):
    """From `length + 1` tokens and a memory to each next token's surprise, and the new memory."""

    def __init__(self, config: Config, vocabulary: int) -> None:
        super().__init__()
        self.settings = config
        self.edges = [*(cutoff for cutoff in config.cutoffs if cutoff < vocabulary), vocabulary]
        self.table = self.add_weight((vocabulary, config.width), _normal(), name="embeddings")
        self.word_bias = self.add_weight((vocabulary,), "zeros", name="word_bias")
        self.biases = self.add_weight(
            (2, config.heads, config.head_width), _normal(), name="biases"
        )
        self.clusters = _linear(len(self.edges) - 1) if len(self.edges) > 1 else None
        self.blocks = [Block(config) for _ in range(config.layers)]
        self.dropout = layers.Dropout(config.dropout)

    def call(self, tokens: tf.Tensor, memory: tf.Tensor) -> dict[str, tf.Tensor]:
        width, length = self.settings.width, self.settings.length
        distances = tf.range(2.0 * length - 1, -1, -1)[None, :, None]
        angles = distances / 10_000 ** (tf.range(0.0, width, 2) / width)
        waves = tf.concat([tf.sin(angles), tf.cos(angles)], -1)
        sinusoids = self.dropout(tf.cast(waves, self.compute_dtype))
        x, inputs = self.dropout(tf.gather(self.table, tokens[:, :-1]) * width**0.5), []
        for i, block in enumerate(self.blocks):
            inputs.append(x)
            x = block(x, memory[:, i], sinusoids, tf.convert_to_tensor(self.biases))
        surprise = self._surprise(
            tf.reshape(self.dropout(x), [-1, width]), tf.reshape(tokens[:, 1:], [-1])
        )
        return {
            "surprise": tf.reshape(surprise, [-1, length]),
            "next_memory": tf.stop_gradient(tf.cast(tf.stack(inputs, 1), "float32")),
        }

    def _surprise(self, x: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """−log p(target). A rare word costs its cluster's surprise plus its own within it."""

        def logits(x: tf.Tensor, start: int, stop: int) -> tf.Tensor:
            products = tf.matmul(x, self.table[start:stop], transpose_b=True)
            return tf.cast(products + self.word_bias[start:stop], "float32")

        cross_entropy = tf.nn.sparse_softmax_cross_entropy_with_logits
        head, labels, tails = logits(x, 0, self.edges[0]), targets, 0.0
        for cluster, (start, stop) in enumerate(itertools.pairwise(self.edges)):
            inside = (targets >= start) & (targets < stop)
            labels, rows = tf.where(inside, self.edges[0] + cluster, labels), tf.where(inside)
            within = cross_entropy(
                tf.gather_nd(targets, rows) - start, logits(tf.gather_nd(x, rows), start, stop)
            )
            tails += tf.scatter_nd(rows, within, tf.shape(targets, tf.int64))
        if self.clusters:
            head = tf.concat([head, tf.cast(self.clusters(x), "float32")], 1)
        return cross_entropy(labels, head) + tails


def transformer_xl(config: Config, vocabulary: int) -> keras.Model:
    """A text starts with a memory of zeros."""
    inputs = {
        "tokens": keras.Input((config.length + 1,), dtype="int32", name="tokens"),
        "memory": keras.Input((config.layers, config.length, config.width), name="memory"),
    }
    return keras.Model(inputs, Scorer(config, vocabulary)(inputs["tokens"], inputs["memory"]))
