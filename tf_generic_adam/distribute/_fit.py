"""The epochs of distributed training, with Keras' callbacks."""

import functools
import itertools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tf_generic_adam import _checks
from tf_generic_adam.distribute import _refusals
from tf_generic_adam.distribute._checkpoint import Checkpoint, restore_callbacks
from tf_generic_adam.distribute._feeds import Feed
from tf_generic_adam.distribute._parameter_server import ParameterServer
from tf_generic_adam.distribute._replicas import Mirrored, MultiWorker
from tf_generic_adam.distribute._rounds import Logs, Rounds
from tf_generic_adam.distribute._share import Share
from tf_generic_adam.distribute._strategy import cluster_of

Data: TypeAlias = tf.data.Dataset | Callable[[tf.distribute.InputContext], tf.data.Dataset]

_CHIEF_ONLY = (
    keras.callbacks.CSVLogger,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.RemoteMonitor,
    keras.callbacks.TensorBoard,
)


def fit(
    model: keras.Model,
    data: Data,
    epochs: int = 1,
    steps_per_epoch: int | None = None,
    validation_data: Data | tuple[Any, ...] | None = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    verbose: int | str = "auto",
) -> keras.callbacks.History:
    """Trains like `model.fit`, so that s workers equal one process on the joined batch.

    >>> from tf_generic_adam import GenericAdam, distribute
    >>> with distribute.get_strategy(cpu_replicas=2).scope():
    ...     model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    ...     model.compile(optimizer=GenericAdam(), loss="mse")
    >>> data = tf.data.Dataset.from_tensor_slices(([[1.0]] * 9, [[2.0]] * 9)).batch(4)
    >>> distribute.fit(model, data, epochs=2, verbose=0).epoch
    [0, 1]

    Args:
        model: Created and compiled in a strategy's scope, with any Keras optimizer.
        data: A dataset of global batches, which the chief reads and deals out. Or a function
            of `tf.distribute.InputContext` that returns one worker's own batches.
        epochs: The epoch to stop before. A resumed run counts the earlier ones.
        steps_per_epoch: Rounds in an epoch. The default is one pass over the data.
        validation_data: Like `data` and finite, or a tuple of arrays.
        callbacks: Keras callbacks. Those of Keras that write files run on the chief alone.
        checkpoint_dir: Gets a checkpoint after each epoch. A run resumes from the one there.
        verbose: As for `model.fit`.
    """
    epochs = _checks.integer("epochs", epochs, 0)
    if steps_per_epoch is not None:
        _checks.integer("steps_per_epoch", steps_per_epoch, 1, ", or None")
    if verbose not in ("auto", 0, 1, 2):
        _checks.refuse("verbose", verbose, "'auto', 0, 1 or 2")
    given = list(keras.tree.flatten(callbacks or []))
    _refusals.check(model, given, validation_data is not None)
    if isinstance(validation_data, tuple | list):
        validation_data = tf.data.Dataset.from_tensor_slices(tuple(validation_data)).batch(32)

    rounds = _rounds_for(model)
    train = _Phase(rounds, rounds.feed("data", data), steps_per_epoch, training=True)
    test = None
    if validation_data is not None:
        test = _Phase(rounds, rounds.feed("validation_data", validation_data), None, training=False)
    checkpoint = None if checkpoint_dir is None else Checkpoint(checkpoint_dir, model)
    hooks = keras.callbacks.CallbackList(
        [c for c in given if rounds.is_chief or not isinstance(c, _CHIEF_ONLY)],
        add_history=True,
        add_progbar=verbose != 0 and rounds.is_chief,
        model=model,
        verbose=verbose,
        epochs=epochs,
        steps=steps_per_epoch or (train.feed.length if train.feed.length > 0 else None),
    )

    record = _resume(checkpoint, rounds, train.feed) if checkpoint else None
    model.stop_training = False
    hooks.on_train_begin()
    first, logs = 0, Logs()
    if record:
        restore_callbacks(record, hooks.callbacks)
        model.history.history, model.history.epoch = record["history"], [*range(record["epochs"])]
        first = epochs if record["stopped"] else record["epochs"]
    for epoch in range(first, epochs):
        model.reset_metrics()
        hooks.on_epoch_begin(epoch)
        logs = train.run(hooks.on_train_batch_begin, hooks.on_train_batch_end)
        if test:
            logs |= _validate(model, test, hooks)
        hooks.on_epoch_end(epoch, logs)
        model.stop_training = rounds.any(bool(model.stop_training))
        if checkpoint and rounds.is_chief:
            progress = {"epochs": epoch + 1, "stopped": model.stop_training}
            progress |= {"history": model.history.history}
            progress |= {"position": [train.feed.passes, train.feed.rounds]}
            rounds.guarded(functools.partial(checkpoint.save, progress, hooks.callbacks))
        if model.stop_training:
            break
    if epochs:
        model.optimizer.finalize_variable_values(model.trainable_weights)
    hooks.on_train_end(logs)
    return model.history


class _Phase:
    """The rounds of training, or of validation, an epoch at a time."""

    def __init__(self, rounds: Rounds, feed: Feed, steps: int | None, training: bool) -> None:
        if steps is None and feed.length == tf.data.INFINITE_CARDINALITY:
            remedy = "Pass `steps_per_epoch`" if training else "Use `.take(...)`"
            raise ValueError(f"The {'' if training else 'validation '}data never ends. {remedy}.")
        if training:
            rounds.build(feed)
        self._rounds, self.feed, self._steps = rounds, feed, steps
        self._next = rounds.compile(Share(rounds.model, training, feed.element_spec), feed)

    def run(self, begin: Callable[[int], None], end: Callable[[int, Logs], None]) -> Logs:
        model, feed, latest = self._rounds.model, self.feed, None
        goes_on = self._steps is not None and feed.passes > 0
        if not goes_on:
            self._rounds.with_workers(feed.start_pass)
        group, limit = model.steps_per_execution, self._steps or feed.length
        for step in range(limit) if limit > 0 else itertools.count():
            if step % group == 0:
                begin(step)
            logs = self._next()
            if logs is None and step == 0 and goes_on:
                # The last epoch ended where the data did.
                self._rounds.with_workers(feed.start_pass)
                logs = self._next()
            if logs is None:
                if self._steps and not self._rounds.any(bool(model.stop_training)):
                    warnings.warn("The data ran out before `steps_per_epoch`.", stacklevel=3)
                break
            feed.rounds, latest = feed.rounds + 1, logs
            if (step + 1) % group == 0 or step + 1 == limit:
                end(step, logs)
        if latest is None and not model.stop_training:
            raise ValueError("The data holds no batch. Is the batch larger than the data?")
        return {name: _plain(value) for name, value in (latest or {}).items()}


def _plain(value: tf.Tensor) -> Any:
    return float(value) if value.shape.rank == 0 else value.numpy()


def _rounds_for(model: keras.Model) -> Rounds:
    strategy = model.distribute_strategy
    cluster = cluster_of(strategy)
    if cluster is None:
        return Mirrored(model, None)
    return (ParameterServer if "ps" in cluster.jobs else MultiWorker)(model, cluster)


def _resume(checkpoint: Checkpoint, rounds: Rounds, feed: Feed) -> dict[str, Any] | None:
    record = checkpoint.load()
    epochs = record["epochs"] if record else 0
    if rounds.any(epochs != int(rounds.broadcast(tf.constant(epochs), tf.TensorSpec((), "int32")))):
        raise ValueError(
            f"The workers see different checkpoints at {checkpoint.path}. `checkpoint_dir` must "
            "be one folder that all of them share."
        )
    if record:
        rounds.with_workers(lambda: feed.seek(*record["position"]))
    return record


def _validate(model: keras.Model, test: _Phase, hooks: keras.callbacks.CallbackList) -> Logs:
    hooks.on_test_begin()
    model.reset_metrics()
    logs = test.run(hooks.on_test_batch_begin, hooks.on_test_batch_end)
    hooks.on_test_end(logs)
    return {f"val_{name}": value for name, value in logs.items()}
