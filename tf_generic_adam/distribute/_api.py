"""Keras' own `fit`, `evaluate` and `predict`, with each batch's step shared among the replicas."""

import contextlib
import os
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tf_generic_adam import _checks
from tf_generic_adam._compat.distribute import without_strategy
from tf_generic_adam.distribute import _refusals
from tf_generic_adam.distribute._checkpoint.checkpoints import Checkpoints
from tf_generic_adam.distribute._cluster.strategy import cluster_of, is_evaluator
from tf_generic_adam.distribute._loop.callbacks import FitSupervisor, Supervisor
from tf_generic_adam.distribute._loop.function import LOOPS, Rounds
from tf_generic_adam.distribute._runners.all_reduce import Mirrored, MultiWorker
from tf_generic_adam.distribute._runners.parameter_server import ParameterServer
from tf_generic_adam.distribute._runners.runner import Team
from tf_generic_adam.distribute._step.proxies import optimizers_of
from tf_generic_adam.distribute._step.step import StepName

OwnData: TypeAlias = Callable[[tf.distribute.InputContext], tf.data.Dataset]
# `Any` stands for arrays, in any nest that `model.fit` takes.
Data: TypeAlias = tf.data.Dataset | keras.utils.PyDataset | OwnData | Any
Callbacks: TypeAlias = Sequence[keras.callbacks.Callback] | None


def fit(
    model: keras.Model,
    data: Data,
    epochs: int = 1,
    steps_per_epoch: int | None = None,
    validation_data: Data | None = None,
    callbacks: Callbacks = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    verbose: int | str = "auto",
    **arguments: Any,
) -> keras.callbacks.History:
    """Runs `model.fit` so that s workers equal one process on the joined batch.

    >>> from tf_generic_adam import GenericAdam, distribute
    >>> with distribute.get_strategy(cpu_replicas=2).scope():
    ...     model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    ...     model.compile(optimizer=GenericAdam(), loss="mse")
    >>> x, y = tf.ones((9, 1)), tf.zeros((9, 1))
    >>> distribute.fit(model, (x, y), epochs=2, batch_size=4, verbose=0).epoch
    [0, 1]

    Args:
        model: Created and compiled in a strategy's scope, with any Keras optimizer.
        data: Global batches, which the chief reads: a `tf.data.Dataset`, a `PyDataset`, or
            arrays as `(x, y)` or `(x, y, sample_weight)`. Or a function of
            `tf.distribute.InputContext` that returns one worker's own dataset.
        epochs: The epoch to stop before. A resumed run counts the earlier ones.
        steps_per_epoch: Rounds in an epoch. The default is one pass over the data.
        validation_data: Like `data`.
        callbacks: Keras callbacks. Those of Keras that write files run on the chief alone.
        checkpoint_dir: Gets a checkpoint after each epoch. A run resumes from the one there.
        verbose: As for `model.fit`.
        **arguments: The other arguments of `model.fit`.
    """
    if getattr(epochs, "ndim", 0):
        _checks.refuse("epochs", type(epochs), "an integer. Targets go in `data`, as `(x, y)`")
    epochs = _checks.integer("epochs", epochs, 0)
    _check_loop("steps_per_epoch", steps_per_epoch, verbose)
    if is_evaluator():
        _refusals.refuse("training on an evaluator", "Call `distribute.evaluate` on that task.")
    given, team = _listed(callbacks), _team_of(model)
    _refusals.check_training(model, optimizers_of(model), given)
    x = _unpack(data, arguments)
    if callable(x) or isinstance(x, tf.data.Dataset | types.GeneratorType):
        arguments.setdefault("shuffle", False)
    checkpoints = None
    if checkpoint_dir is not None:
        checkpoints = Checkpoints(checkpoint_dir, team)

    with checkpoints.opened() if checkpoints else contextlib.nullcontext():
        class_weight = arguments.get("class_weight")
        train = Rounds(
            team, "train_step", x, steps_per_epoch, shuffle=False, class_weight=class_weight
        )
        test = Rounds(team, "test_step", validation_data, arguments.get("validation_steps"))
        done = _epochs_done(team, checkpoints) if checkpoints else 0
        start = max(done, arguments.get("initial_epoch", 0))
        if train.own or done >= epochs:
            arguments["initial_epoch"] = start
        supervisor = FitSupervisor(team, train, test, given, verbose, checkpoints, start)
        with _shared_out(model, train):
            model.fit(
                train.data,
                epochs=epochs,
                steps_per_epoch=steps_per_epoch,
                validation_data=test.data,
                callbacks=[supervisor],
                verbose=0,
                **arguments,
            )
    return supervisor.history


def evaluate(
    model: keras.Model,
    data: Data,
    *,
    steps: int | None = None,
    callbacks: Callbacks = None,
    verbose: int | str = "auto",
    **arguments: Any,
) -> Any:
    """Runs `model.evaluate` on all replicas. Every worker calls it, and gets the same result.

    `data` is as for `fit`, and the other arguments are those of `model.evaluate`.
    """
    x = _unpack(data, arguments)
    return _run(model, "test_step", x, steps, callbacks, verbose, arguments)


def predict(
    model: keras.Model,
    data: Data,
    *,
    steps: int | None = None,
    callbacks: Callbacks = None,
    verbose: int | str = "auto",
    **arguments: Any,
) -> Any:
    """Runs `model.predict` on all replicas. Every worker calls it, and gets all the outputs.

    `data` is what `model.predict` or `fit` takes. From a function, the outputs come round by
    round, and within a round in the order of the replicas.
    """
    return _run(model, "predict_step", _inputs(model, data), steps, callbacks, verbose, arguments)


def _run(
    model: keras.Model,
    name: StepName,
    x: Any,
    steps: int | None,
    callbacks: Callbacks,
    verbose: int | str,
    arguments: dict[str, Any],
) -> Any:
    _check_loop("steps", steps, verbose)
    team = _team_of(model)
    rounds = Rounds(team, name, x, steps)
    supervisor = Supervisor(team, rounds, _listed(callbacks), verbose)
    with _shared_out(model, rounds):
        loop = getattr(model, LOOPS[name])
        return loop(rounds.data, steps=steps, callbacks=[supervisor], verbose=0, **arguments)


def _check_loop(steps_name: str, steps: int | None, verbose: int | str) -> None:
    if steps is not None:
        _checks.integer(steps_name, steps, 1, ", or None")
    if verbose not in ("auto", 0, 1, 2):
        _checks.refuse("verbose", verbose, "'auto', 0, 1 or 2")


def _listed(callbacks: Callbacks) -> list[keras.callbacks.Callback]:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return list(callbacks.callbacks)
    return list(keras.tree.flatten(callbacks or []))


def _unpack(data: Data, arguments: dict[str, Any]) -> Any:
    """Returns the inputs. A tuple's targets and weights go into `arguments`."""
    if not isinstance(data, tuple) or "y" in arguments:
        return data
    if not 1 <= len(data) <= 3:
        _checks.refuse("data", f"a tuple of {len(data)}", "`(x, y)` or `(x, y, sample_weight)`")
    if len(data) == 3 and arguments.get("sample_weight") is not None:
        _checks.refuse("sample_weight", "given twice", "in `data` or an argument, but not both")
    arguments.update(zip(("y", "sample_weight"), data[1:], strict=False))
    return data[0]


def _inputs(model: keras.Model, data: Data) -> Any:
    """A tuple is `(x, y)` only if the model is known not to take all of it."""
    if not isinstance(data, tuple) or not data:
        return data
    inputs = getattr(model, "inputs", None)
    takes_all = inputs is None or len(inputs) == len(keras.tree.flatten(data))
    return data if takes_all and len(data) > 1 else data[0]


def _team_of(model: keras.Model) -> Team:
    _refusals.check_model(model)
    strategy = model.distribute_strategy
    cluster = cluster_of(strategy)
    if cluster and "ps" in cluster.jobs:
        return ParameterServer(model, cluster)
    if strategy.num_replicas_in_sync == 1:
        return Team(model, cluster)
    return MultiWorker(model, cluster) if cluster else Mirrored(model, None)


def _epochs_done(team: Team, checkpoints: Checkpoints) -> int:
    done = checkpoints.progress.epochs if checkpoints.progress else 0
    if len(set(team.everyones(done))) > 1:
        raise ValueError(
            f"The workers see different checkpoints in {checkpoints.folder}. `checkpoint_dir` "
            "must be one folder that all of them share."
        )
    return done


@contextlib.contextmanager
def _shared_out(model: keras.Model, rounds: Rounds) -> Iterator[None]:
    """The model has functions of its own only before and after."""
    functions = model.train_function, model.test_function, model.predict_function
    model.train_function = model.test_function = model.predict_function = None
    try:
        with without_strategy(model, rounds.on_dataset):
            yield
    finally:
        model.train_function, model.test_function, model.predict_function = functions
