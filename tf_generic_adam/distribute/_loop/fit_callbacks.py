"""The one callback that Keras' `fit` is given."""

from typing import Any

import keras
from keras.callbacks import Callback, CSVLogger

from tf_generic_adam.distribute._checkpoint import callback_state
from tf_generic_adam.distribute._checkpoint.checkpoints import Checkpoints
from tf_generic_adam.distribute._checkpoint.progress import Progress
from tf_generic_adam.distribute._loop.callbacks import CHIEF_ONLY, DistributedCallbacks, Logs
from tf_generic_adam.distribute._loop.control import END_OF_DATA
from tf_generic_adam.distribute._loop.function import TrainFunction
from tf_generic_adam.distribute._loop.per_worker_batches import Position
from tf_generic_adam.distribute._refusals import refuse
from tf_generic_adam.distribute._runners.runner import Runner


class FitCallbacks(DistributedCallbacks):
    """Extends `DistributedCallbacks` for `fit`: saves, resumes, and stops all workers together.

    A resumed `fit` goes through its finished epochs again, without training and without the user's
    callbacks, and only reads their data. Nothing else leaves every shuffle, cache and `PyDataset`
    as the unbroken run had it.
    """

    def __init__(
        self,
        runner: Runner,
        train: TrainFunction,
        test: TrainFunction,
        callbacks: list[Callback],
        verbose: int | str,
        checkpoints: Checkpoints | None,
        start: int,
    ) -> None:
        """`start` is the first epoch to train, and `test` the function for validation."""
        histories = [c for c in callbacks if isinstance(c, keras.callbacks.History)]
        self.history = histories[-1] if histories else keras.callbacks.History()
        super().__init__(
            runner, test, callbacks if histories else [*callbacks, self.history], verbose
        )
        self._train, self._checkpoints, self._start = train, checkpoints, start
        self._named = callback_state.by_name(self.callbacks)
        self._resumed = checkpoints.progress if checkpoints else None
        # Epochs before this one are only read.
        self._first_epoch: float = self._resumed.epochs if self._resumed else 0

    def on_train_begin(self, logs: Logs = None) -> None:
        if self._checkpoints:
            self._checkpoints.restore()
        self.model.history, self.model.train_function = self.history, self._train
        if self._resumed:
            self._resume(self._resumed)
        else:
            super().on_train_begin(logs)

    def _resume(self, progress: Progress) -> None:
        """Begins training with the history, the callbacks and the data as in `progress`."""
        loggers = [c for c in self.callbacks if isinstance(c, CSVLogger)]
        appends = [logger.append for logger in loggers]
        for logger in loggers:
            callback_state.drop_later_rows(logger, progress.epochs)
            logger.append = True
        super().on_train_begin()
        for logger, append in zip(loggers, appends, strict=True):
            logger.append = append
        self.history.history, self.history.epoch = progress.history, progress.history_epochs

        assert self._checkpoints
        where = f"the checkpoint of epoch {progress.epochs} in {self._checkpoints.folder}"
        if any(self._runner.all_gather(self._stops_again(progress))):
            message = f"Nothing is left to train: a callback stopped the run at {where}."
            self._first_epoch, self.model.stop_training = float("inf"), True
        elif progress.epochs >= self.params["epochs"]:
            message = f"Nothing is left to train after {where}. Raise `epochs` to go on."
        else:
            message = f"Resuming at epoch {self._start + 1}, from {where}."
            if per_worker := self._train.per_worker:
                self._runner.with_retries(lambda: per_worker.seek(Position(*progress.position)))
        if self._runner.is_chief:
            print(message, flush=True)

    def _stops_again(self, progress: Progress) -> bool:
        """Restores the callbacks, and returns whether the one that stopped the run still does.

        `EarlyStopping` will. One that stopped it for a signal or a time limit will not.
        """
        stops = progress.stopped_by == ""
        for name, callback in self._named.items():
            is_asked = name == progress.stopped_by and not isinstance(callback, CHIEF_ONLY)
            # Some releases' `EarlyStopping` resets its best value on its first call. So that call
            # is made before the value is restored.
            if isinstance(callback, keras.callbacks.EarlyStopping):
                callback.on_epoch_end(0, self._latest_logs())
            callback_state.restore({name: callback}, progress)
            if is_asked:
                callback.on_epoch_end(progress.epochs - 1, self._latest_logs())
                stops, self.model.stop_training = bool(self.model.stop_training), False
                callback_state.restore({name: callback}, progress)
        return stops

    def _latest_logs(self) -> dict[str, Any]:
        return {name: values[-1] for name, values in self.history.history.items()}

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        skipping = epoch < self._first_epoch
        for function in (self._train, self._function):
            function.skipping = skipping
        self.callbacks = [] if skipping else list(self._named.values())
        # Keras has added a `History` of its own, which knows of no earlier run.
        self.model.history = self.history
        super().on_epoch_begin(epoch, logs)
        self._train.begin()

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        super().on_train_batch_begin(batch, logs)
        if self.model.train_function is not self._train:
            refuse(
                "a callback that compiles the model again, or replaces its `train_function`",
                "End the run, change the model, and go on with `initial_epoch`.",
            )

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        train, model = self._train, self.model
        if train.stopped or train.at_end:
            # This call trained nothing, so the user's callbacks do not hear of it.
            model.stop_training = train.stopped or model.stop_training or END_OF_DATA
            return
        super().on_train_batch_end(batch, logs)
        if model.stop_training and self._runner.is_multi_client and not train.skipping:
            # The other workers would wait for this one in the next round. So it takes part, and
            # tells them there. That round is not committed, and all stop after it.
            train.wants_stop, model.stop_training = True, False

    def _undo_end_of_data(self) -> None:
        """Takes back the `stop_training` that only served to end the loop over the batches."""
        if self.model.stop_training is END_OF_DATA:
            self.model.stop_training = False

    def on_test_begin(self, logs: Logs = None) -> None:
        self._undo_end_of_data()
        super().on_test_begin(logs)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        """Calls the user's callbacks, saves, and has the workers agree whether to stop."""
        train, model = self._train, self.model
        self._undo_end_of_data()
        train.end()
        is_cut_short = any(self._runner.all_gather(train.wants_stop or bool(model.stop_training)))
        model.stop_training, stopped_by = is_cut_short, None
        for name, callback in self._named.items() if not train.skipping else ():
            # The run that resumes trains this epoch again, and logs it then.
            if not (is_cut_short and self._checkpoints and isinstance(callback, CSVLogger)):
                callback.on_epoch_end(epoch, logs)
            stopped_by = stopped_by or (name if model.stop_training else None)
        if self._checkpoints and self._runner.is_chief and not (is_cut_short or train.skipping):
            self._save(self._checkpoints, epoch + 1, stopped_by)
        model.stop_training = any(self._runner.all_gather(bool(model.stop_training)))

    def _save(self, checkpoints: Checkpoints, epochs: int, stopped_by: str | None) -> None:
        progress = Progress(
            epochs,
            self.history.history,
            self.history.epoch,
            list(self._train.per_worker.position) if self._train.per_worker else [],
            callback_state.numbers_of(self._named),
            stopped_by,
            callback_state.best_weights_of(self._named),
        )
        checkpoints.save(progress)

    def on_train_end(self, logs: Logs = None) -> None:
        self.callbacks, self.model.history = list(self._named.values()), self.history
        super().on_train_end(logs or self._latest_logs())
