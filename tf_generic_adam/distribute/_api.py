"""`fit`, `evaluate` and `predict`: Keras' own loops, with each batch divided among replicas.

Each chooses a `Runner` for the model's strategy, and calls Keras with a `TrainFunction` and
`DistributedCallbacks`. `_loop/control.py` says how those take control of the loop, and why.
"""

import contextlib
import os
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tf_generic_adam import _checks
from tf_generic_adam._objects import optimizers_of
from tf_generic_adam.distribute import _refusals
from tf_generic_adam.distribute._checkpoint.checkpoints import Checkpoints
from tf_generic_adam.distribute._cluster.strategy import cluster_of, is_evaluator
from tf_generic_adam.distribute._loop.callbacks import DistributedCallbacks
from tf_generic_adam.distribute._loop.control import LOOPS, strategy_shown, taken_over
from tf_generic_adam.distribute._loop.fit_callbacks import FitCallbacks
from tf_generic_adam.distribute._loop.function import TrainFunction
from tf_generic_adam.distribute._loop.saving import SavingCallbacks
from tf_generic_adam.distribute._runners.all_reduce import MirroredRunner, MultiWorkerRunner
from tf_generic_adam.distribute._runners.one_device import OneDeviceRunner
from tf_generic_adam.distribute._runners.parameter_server import ParameterServerRunner
from tf_generic_adam.distribute._runners.runner import Runner
from tf_generic_adam.distribute._step.step import StepName

DatasetFunction: TypeAlias = Callable[[tf.distribute.InputContext], tf.data.Dataset]
# `Any` stands for arrays, in any nest that `model.fit` takes.
Data: TypeAlias = tf.data.Dataset | keras.utils.PyDataset | DatasetFunction | Any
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
    *,
    checkpoint_interval: float | None = 600,
    **arguments: Any,
) -> keras.callbacks.History:
    """Runs `model.fit` so that any number of workers equal one process on the joined batch.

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
        checkpoint_dir: Gets a checkpoint after each epoch, and one on SIGTERM, after which the
            process exits with code 143. A run resumes from the latest one there.
        verbose: As for `model.fit`.
        checkpoint_interval: Seconds since the last checkpoint after which a round gets one too.
            None means never.
        **arguments: The other arguments of `model.fit`.
    """
    if getattr(epochs, "ndim", 0):
        _checks.refuse("epochs", type(epochs), "an integer. Targets go in `data`, as `(x, y)`")
    epochs = _checks.integer("epochs", epochs, 0)
    _check_loop("steps_per_epoch", steps_per_epoch, verbose)
    if checkpoint_interval is not None:
        checkpoint_interval = _checks.number(
            "checkpoint_interval", checkpoint_interval, bounds="[]", alternative=", or None"
        )
    if is_evaluator():
        _refusals.refuse("training on an evaluator", "Call `distribute.evaluate` on that task.")
    given, runner = _listed(callbacks), _runner_for(model)
    _refusals.check_training(model, optimizers_of(model), given)
    x = _unpack(data, arguments)
    if callable(x) or isinstance(x, tf.data.Dataset | types.GeneratorType):
        # Keras cannot shuffle these, and some releases warn of its own default.
        arguments.setdefault("shuffle", False)
    checkpoints = None
    if checkpoint_dir is not None:
        checkpoints = Checkpoints(checkpoint_dir, runner, checkpoint_interval)

    with checkpoints.opened() if checkpoints else contextlib.nullcontext():
        class_weight = arguments.get("class_weight")
        train = TrainFunction(
            runner, "train_step", x, steps_per_epoch, shuffle=False, class_weight=class_weight
        )
        test = TrainFunction(
            runner, "test_step", validation_data, arguments.get("validation_steps")
        )
        done = _epochs_done(runner, checkpoints) if checkpoints else 0
        start = max(done, arguments.get("initial_epoch", 0))
        # Global batches are found again by passing the finished epochs: see `resuming`. Where
        # there is no need for that, Keras starts at the right epoch.
        if train.per_worker or done >= epochs:
            arguments["initial_epoch"] = start
        callback_list = (
            SavingCallbacks(runner, train, test, given, verbose, checkpoints, start)
            if checkpoints
            else FitCallbacks(runner, train, test, given, verbose)
        )
        with taken_over(model, train.on_dataset):
            model.fit(
                train.data,
                epochs=epochs,
                steps_per_epoch=steps_per_epoch,
                validation_data=test.data,
                callbacks=[callback_list],
                verbose=0,
                **arguments,
            )
    return callback_list.history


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
    x: Data,
    steps: int | None,
    callbacks: Callbacks,
    verbose: int | str,
    arguments: dict[str, Any],
) -> Any:
    """Runs Keras' `evaluate` or `predict`, whichever loops over the step `name`."""
    _check_loop("steps", steps, verbose)
    with strategy_shown(model):
        runner = _runner_for(model)
        function = TrainFunction(runner, name, x, steps)
        callback_list = DistributedCallbacks(runner, function, _listed(callbacks), verbose)
        with taken_over(model, function.on_dataset):
            loop = getattr(model, LOOPS[name])
            arguments |= {"steps": steps, "callbacks": [callback_list], "verbose": 0}
            return loop(function.data, **arguments)


def _check_loop(steps_name: str, steps: int | None, verbose: int | str) -> None:
    if steps is not None:
        _checks.integer(steps_name, steps, 1, ", or None")
    if verbose not in ("auto", 0, 1, 2):
        _checks.refuse("verbose", verbose, "'auto', 0, 1 or 2")


def _listed(callbacks: Callbacks) -> list[keras.callbacks.Callback]:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return list(callbacks.callbacks)
    return list(keras.tree.flatten(callbacks or []))


def _unpack(data: Data, arguments: dict[str, Any]) -> Data:
    """Returns the inputs. A tuple's targets and weights go into `arguments`."""
    if not isinstance(data, tuple) or "y" in arguments:
        return data
    if not 1 <= len(data) <= 3:
        _checks.refuse("data", f"a tuple of {len(data)}", "`(x, y)` or `(x, y, sample_weight)`")
    if len(data) == 3 and arguments.get("sample_weight") is not None:
        _checks.refuse("sample_weight", "given twice", "in `data` or an argument, but not both")
    arguments.update(zip(("y", "sample_weight"), data[1:], strict=False))
    return data[0]


def _inputs(model: keras.Model, data: Data) -> Data:
    """The inputs in `data`. A tuple is `(x, y)` only if the model is known not to take it all."""
    if not isinstance(data, tuple) or not data:
        return data
    inputs = getattr(model, "inputs", None)
    takes_all = inputs is None or len(inputs) == len(keras.tree.flatten(data))
    return data if takes_all and len(data) > 1 else data[0]


def _runner_for(model: keras.Model) -> Runner:
    """Checks the model, and makes the runner for its strategy."""
    _refusals.check_model(model)
    strategy = model.distribute_strategy
    cluster = cluster_of(strategy)
    if cluster and "ps" in cluster.jobs:
        return ParameterServerRunner(model, cluster)
    if strategy.num_replicas_in_sync == 1:
        return OneDeviceRunner(model, cluster)
    return MultiWorkerRunner(model, cluster) if cluster else MirroredRunner(model, None)


def _epochs_done(runner: Runner, checkpoints: Checkpoints) -> int:
    """The epochs that the checkpoint has finished. Raises unless all workers see the same."""
    progress = checkpoints.progress
    done, batches = (progress.epochs, progress.batches) if progress else (0, 0)
    # The chief may still be waiting for the folder, or reading from it.
    if any(len(set(runner.all_gather(each, is_timed=False))) > 1 for each in (done, batches)):
        raise ValueError(
            f"The workers see different checkpoints in {checkpoints.folder}. `checkpoint_dir` "
            "must be one folder that all of them share."
        )
    return done
