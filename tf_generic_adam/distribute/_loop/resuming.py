"""Takes Keras' `fit` to where a checkpoint was written.

A resumed `fit` goes through its finished epochs and batches again, without training and without
the user's callbacks, and only reads their data. Nothing else leaves every shuffle, cache and
`PyDataset` as the unbroken run had it.

The callbacks hear that training begins, and that an interrupted epoch does, just as in the first
run. Only then is the checkpoint restored, which undoes whatever they have changed a second time.
"""

import functools
from collections.abc import Iterator

import keras
import numpy as np
from keras.callbacks import Callback, CSVLogger

from tf_generic_adam.distribute._checkpoint import callback_state, metric_state
from tf_generic_adam.distribute._checkpoint.checkpoints import Checkpoints
from tf_generic_adam.distribute._checkpoint.progress import OpenEpoch, Progress
from tf_generic_adam.distribute._cluster.sigterm import Preempted
from tf_generic_adam.distribute._loop.callbacks import CHIEF_ONLY, Logs
from tf_generic_adam.distribute._loop.fit_callbacks import FitCallbacks
from tf_generic_adam.distribute._loop.function import TrainFunction
from tf_generic_adam.distribute._loop.per_worker_batches import Position
from tf_generic_adam.distribute._loop.rereading import Rereading
from tf_generic_adam.distribute._runners.runner import Runner
from tf_generic_adam.distribute._step.replica_batch import Nest


class ResumingCallbacks(FitCallbacks):
    """Extends `FitCallbacks` to go on from the latest of `checkpoints`, if there is one."""

    def __init__(
        self,
        runner: Runner,
        train: TrainFunction,
        test: TrainFunction,
        callbacks: list[Callback],
        verbose: int | str,
        checkpoints: Checkpoints,
        start: int,
    ) -> None:
        """`start` is the first epoch to train."""
        super().__init__(runner, train, test, callbacks, verbose)
        self._checkpoints, self._start = checkpoints, start
        self._named = callback_state.by_name(self.callbacks)
        self._rereading = Rereading(runner.is_chief, self._leave_if_preempted)
        # Epochs before this one are only read.
        self._first_epoch: float = checkpoints.progress.epochs if checkpoints.progress else 0
        # The checkpoint, until the epoch in which it was written has begun.
        self._interrupted: Progress | None = None
        # The batches of this epoch that are only read.
        self._first_batch = float("inf")
        # Whether this epoch was started again, since its batches had changed.
        self._restarted = False

    def on_train_begin(self, logs: Logs = None) -> None:
        self._checkpoints.check_config()
        progress = self._checkpoints.progress
        loggers = [c for c in self.callbacks if progress and isinstance(c, CSVLogger)]
        with callback_state.appending(loggers, progress.epochs if progress else 0):
            super().on_train_begin(logs)
        self._initial_numbers = callback_state.numbers_of(self._named)
        # Keras may learn a length later, but a resumed run knows only this one.
        self._steps: int | None = self.params["steps"]
        if progress:
            self._resume(progress)
        else:
            self._checkpoints.restore()

    def _resume(self, progress: Progress) -> None:
        """Begins training with the history, the callbacks and the data as in `progress`."""
        self.history.history, self.history.epoch = progress.history, progress.history_epochs
        if progress.open_epoch and self._start == progress.epochs < self.params["epochs"]:
            self._interrupted = progress
        else:
            self._checkpoints.restore()
        where = f"the checkpoint of {progress} in {self._checkpoints.folder}"
        if any(self._runner.all_gather(self._stops_again(progress))):
            self._say(f"Nothing is left to train: a callback stopped the run at {where}.")
            self._first_epoch, self.model.stop_training = float("inf"), True
        elif progress.epochs >= self.params["epochs"]:
            self._say(f"Nothing is left to train after {where}. Raise `epochs` to go on.")
        else:
            self._say(f"Resuming at epoch {self._start + 1}, from {where}.")
            if not self._interrupted:
                self._seek(progress.position)
                self._wait_for_all()

    def _stops_again(self, progress: Progress) -> bool:
        """Restores the callbacks, and returns whether the one that stopped the run still does.

        `EarlyStopping` will. One that stopped it for a signal or a time limit will not.
        """
        stops = progress.stopped_by == ""
        for name, callback in self._named.items():
            is_asked = name == progress.stopped_by and not isinstance(callback, CHIEF_ONLY)
            # Some releases' `EarlyStopping` resets its best value on its first call. So that call
            # is made before the value is restored.
            if isinstance(callback, keras.callbacks.EarlyStopping) and progress.history:
                callback.on_epoch_end(0, self._latest_logs())
            callback_state.restore({name: callback}, progress)
            if is_asked:
                callback.on_epoch_end(progress.epochs - 1, self._latest_logs())
                stops, self.model.stop_training = bool(self.model.stop_training), False
                callback_state.restore({name: callback}, progress)
        return stops

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        train, test, is_finished = self._train, self._function, epoch < self._first_epoch
        if train.skipping and not is_finished:
            self._stop_skipping()
        train.skipping = self._rereading if is_finished or self._interrupted else None
        test.skipping = self._rereading if is_finished else None
        self.callbacks = [] if is_finished else list(self._named.values())
        self._first_batch, self._restarted = float("inf"), False
        super().on_epoch_begin(epoch, logs)
        if self._interrupted and not is_finished:
            progress, self._interrupted = self._interrupted, None
            self._checkpoints.restore()
            callback_state.restore(self._named, progress)
            train.before_next_call = functools.partial(self._enter_epoch, progress)

    def _enter_epoch(self, progress: Progress, iterator: Iterator[Nest]) -> None:
        """Decides at an interrupted epoch's first batch whether to go on in it or start again."""
        train, saved = self._train, progress.open_epoch
        assert saved and train.source
        train.source.catch_up(iterator, self._rereading)
        train.source.peek(iterator)
        self._wait_for_all()
        is_same, fits = self._fingerprint() == saved.fingerprint, self._fits(saved)
        # Data that differs in every run must not keep a job in one epoch for ever.
        goes_on = fits and (is_same or saved.restarted)
        self._restarted = saved.restarted or not goes_on
        if not (fits and is_same):
            action = f"Going on after batch {saved.batches}" if goes_on else "Starting it again"
            self._say(f"Epoch {progress.epochs + 1} no longer has the same batches. {action}.")
        self._seek(progress.position if goes_on else saved.start_position)
        if train.per_worker:
            train.per_worker.epoch_start = Position(*saved.start_position)
        if goes_on:
            self._first_batch = saved.batches
            metric_state.restore(self.model, progress.metrics)
            train.result = {name: np.asarray(value) for name, value in saved.logs.items()}
        else:
            train.skipping = train.result = None
            self._wait_for_all()
            self.on_train_batch_begin(0, {})

    def _fingerprint(self) -> int:
        assert self._train.source
        # Reading a large dataset's graph can take a while.
        return sum(self._runner.all_gather(self._train.source.fingerprint(), is_timed=False))

    def _fits(self, saved: OpenEpoch) -> bool:
        """Whether the saved count of batches and the saved metrics have their meaning here."""
        ours = self._steps, self.model.steps_per_execution, metric_state.describe(self.model)
        return ours == (saved.steps, saved.steps_per_execution, saved.metric_names)

    def _seek(self, position: list[int]) -> None:
        if source := self._train.per_worker:
            seek = functools.partial(source.seek, Position(*position), self._rereading)
            self._runner.with_retries(seek, is_timed=False)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._train.skipping and batch >= self._first_batch:
            self._stop_skipping()
        super().on_train_batch_begin(batch, logs)

    def on_test_begin(self, logs: Logs = None) -> None:
        self._leave_batches()
        super().on_test_begin(logs)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._leave_batches()
        if self._train.skipping:
            self._wait_for_all()
        super().on_epoch_end(epoch, logs)

    def _leave_batches(self) -> None:
        """Ends the skipping in an interrupted epoch that had no batch left to train."""
        if self._train.skipping and not self._function.skipping:
            self._stop_skipping()

    def _stop_skipping(self) -> None:
        self._wait_for_all()
        self._train.skipping, self._train.before_next_call = None, self._catch_up

    def _catch_up(self, iterator: Iterator[Nest]) -> None:
        for function in (self._train, self._function):
            if function.source:
                function.source.catch_up(iterator, self._rereading)
        self._wait_for_all()

    def _wait_for_all(self) -> None:
        """Waits for the other workers, however long they take, and leaves if one had SIGTERM."""
        if any(self._runner.all_gather(self._checkpoints.sigterm.received, is_timed=False)):
            raise Preempted

    def _leave_if_preempted(self) -> None:
        # Several workers leave together, in `_wait_for_all`.
        if self._checkpoints.sigterm.received and not self._runner.is_multi_client:
            raise Preempted

    def on_train_end(self, logs: Logs = None) -> None:
        self.callbacks = list(self._named.values())
        super().on_train_end(logs)

    def _say(self, message: str) -> None:
        if self._runner.is_chief:
            print(message, flush=True)
