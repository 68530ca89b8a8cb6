"""A run that announces each round, for tests that kill its tasks: `long_run.py FOLDER`."""

import functools
import pathlib
import sys
import time

import keras
import numpy as np
import tensorflow as tf

from tf_generic_adam import GenericAdam, distribute

WORKERS, EPOCHS, STEPS = 2, 4, 10
X, Y = np.random.RandomState(0).normal(size=(2, 120, 4)).astype("float32")


def build():
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(4)]
    )
    model.compile(GenericAdam(0.01, epsilon=0.01), "mse")
    return model


def own_batches(context):
    shard = tf.data.Dataset.from_tensor_slices((X, Y)).shard(WORKERS, context.input_pipeline_id)
    return shard.shuffle(60, seed=1).batch(3)


def joined(shares):
    return tuple(tf.concat(parts, 0) for parts in zip(*shares))


@functools.cache
def unbroken():
    """The model of one process that is given the joined batches, and each epoch's loss."""
    model, losses = build(), []
    shards = [own_batches(tf.distribute.InputContext(WORKERS, i)) for i in range(WORKERS)]
    for _ in range(2):
        for shares in zip(*shards):
            losses.append(model.train_on_batch(*joined(shares)))
    return model, [*np.reshape(losses, (EPOCHS, STEPS)).mean(1)]


class Announce(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        print(f"round {self.epoch * STEPS + batch + 1}.")
        time.sleep(0.02)


if __name__ == "__main__":
    folder = pathlib.Path(sys.argv[1])
    with distribute.get_strategy().scope():
        model = build()
    callbacks = [Announce(), keras.callbacks.CSVLogger(folder / "log.csv", append=True)]
    distribute.fit(model, own_batches, EPOCHS, STEPS, None, callbacks, folder, verbose=0)
    if distribute.is_chief():
        model.save(folder / "model.keras")
