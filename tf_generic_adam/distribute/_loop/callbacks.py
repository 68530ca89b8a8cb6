"""The one callback that Keras' loop is given. It holds the user's, and keeps the workers in step.

A resumed `fit` goes through its finished epochs again, but only reads their data. Nothing else
leaves every shuffle, cache and `PyDataset` as the unbroken run had it.
"""

from typing import Any, TypeAlias

import keras
from keras.callbacks import Callback, CSVLogger

from tf_generic_adam.distribute._checkpoint import callback_state as _callback_state
from tf_generic_adam.distribute._checkpoint.checkpoints import Checkpoints, Progress
from tf_generic_adam.distribute._loop.batches import Position
from tf_generic_adam.distribute._loop.function import Rounds
from tf_generic_adam.distribute._refusals import refuse
from tf_generic_adam.distribute._runners.runner import Team

Logs: TypeAlias = dict[str, Any] | None

# As `stop_training`, it ends Keras' loop over the batches, and is then taken back.
_END_OF_DATA = object()
_CHIEF_ONLY = (
    CSVLogger,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.RemoteMonitor,
    keras.callbacks.TensorBoard,
)


class Supervisor(keras.callbacks.CallbackList):
    """For `evaluate` and `predict`. While a loop runs, `rounds` is the model's function."""

    callbacks: list[Callback]

    def __init__(
        self, team: Team, rounds: Rounds | None, callbacks: list[Callback], verbose: int | str
    ) -> None:
        if verbose != 0 and not any(
            isinstance(c, keras.callbacks.ProgbarLogger) for c in callbacks
        ):
            callbacks = [*callbacks, keras.callbacks.ProgbarLogger()]
        super().__init__([c for c in callbacks if team.is_chief or not isinstance(c, _CHIEF_ONLY)])
        self._team, self._rounds, self._verbose = team, rounds, verbose

    def set_params(self, params: dict[str, Any]) -> None:
        if params:
            is_unknown = (params["steps"] or 0) > 2**60
            params = params | {"verbose": self._verbose} | ({"steps": None} if is_unknown else {})
        super().set_params(params)

    def on_test_begin(self, logs: Logs = None) -> None:
        super().on_test_begin(logs)
        assert self._rounds
        self._test_function, self.model.test_function = self.model.test_function, self._rounds
        self._rounds.begin()

    def on_test_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._rounds and self._rounds.ended:
            self.model.stop_evaluating = True
        else:
            super().on_test_batch_end(batch, logs)

    def on_test_end(self, logs: Logs = None) -> None:
        # A callback's own `model.evaluate` involves no other worker.
        assert self._rounds
        self.model.test_function = self._test_function
        self._rounds.end()
        super().on_test_end(logs)

    def on_predict_begin(self, logs: Logs = None) -> None:
        super().on_predict_begin(logs)
        assert self._rounds
        self.model.predict_function = self._rounds.predict
        self._rounds.begin()


class FitSupervisor(Supervisor):
    def __init__(
        self,
        team: Team,
        train: Rounds,
        test: Rounds | None,
        callbacks: list[Callback],
        verbose: int | str,
        checkpoints: Checkpoints | None,
        start: int,
    ) -> None:
        histories = [c for c in callbacks if isinstance(c, keras.callbacks.History)]
        self.history = histories[-1] if histories else keras.callbacks.History()
        super().__init__(
            team, test, callbacks if histories else [*callbacks, self.history], verbose
        )
        self._train, self._checkpoints, self._start = train, checkpoints, start
        self._named = _callback_state.by_name(self.callbacks)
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
        loggers = [c for c in self.callbacks if isinstance(c, CSVLogger)]
        appends = [logger.append for logger in loggers]
        for logger in loggers:
            _callback_state.drop_later_rows(logger, progress.epochs)
            logger.append = True
        super().on_train_begin()
        for logger, append in zip(loggers, appends, strict=True):
            logger.append = append
        self.history.history, self.history.epoch = progress.history, progress.history_epochs

        assert self._checkpoints
        where = f"the checkpoint of epoch {progress.epochs} in {self._checkpoints.folder}"
        if any(self._team.everyones(self._stops_again(progress))):
            message = f"Nothing is left to train: a callback stopped the run at {where}."
            self._first_epoch, self.model.stop_training = float("inf"), True
        elif progress.epochs >= self.params["epochs"]:
            message = f"Nothing is left to train after {where}. Raise `epochs` to go on."
        else:
            message = f"Resuming at epoch {self._start + 1}, from {where}."
            if own := self._train.own:
                self._team.repeatable(lambda: own.seek(Position(*progress.position)))
        if self._team.is_chief:
            print(message, flush=True)

    def _stops_again(self, progress: Progress) -> bool:
        """Restores the callbacks, and asks again the one that stopped the run, if one did.

        That tells a stop for good from one for a signal or a time limit, which is past.
        """
        stops = progress.stopped_by == ""
        for name, callback in self._named.items():
            is_asked = name == progress.stopped_by and not isinstance(callback, _CHIEF_ONLY)
            # Some releases' `EarlyStopping` forgets its best value on its first call.
            if isinstance(callback, keras.callbacks.EarlyStopping):
                callback.on_epoch_end(0, self._latest_logs())
            _callback_state.restore({name: callback}, progress)
            if is_asked:
                callback.on_epoch_end(progress.epochs - 1, self._latest_logs())
                stops, self.model.stop_training = bool(self.model.stop_training), False
                _callback_state.restore({name: callback}, progress)
        return stops

    def _latest_logs(self) -> dict[str, Any]:
        return {name: values[-1] for name, values in self.history.history.items()}

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        skips = epoch < self._first_epoch
        for rounds in filter(None, (self._train, self._rounds)):
            rounds.skips = skips
        self.callbacks = [] if skips else list(self._named.values())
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
        if train.stopped or train.ended:
            model.stop_training = train.stopped or model.stop_training or _END_OF_DATA
            return
        super().on_train_batch_end(batch, logs)
        if model.stop_training and self._team.has_other_scripts and not train.skips:
            # The other workers wait for this one, so it comes to the next round to say so.
            train.wants_stop, model.stop_training = True, False

    def _after_batches(self) -> None:
        if self.model.stop_training is _END_OF_DATA:
            self.model.stop_training = False

    def on_test_begin(self, logs: Logs = None) -> None:
        self._after_batches()
        super().on_test_begin(logs)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        train, model = self._train, self.model
        self._after_batches()
        train.end()
        is_cut_short = any(self._team.everyones(train.wants_stop or bool(model.stop_training)))
        model.stop_training, stopped_by = is_cut_short, None
        for name, callback in self._named.items() if not train.skips else ():
            # The run that resumes trains this epoch again, and logs it then.
            if not (is_cut_short and self._checkpoints and isinstance(callback, CSVLogger)):
                callback.on_epoch_end(epoch, logs)
            stopped_by = stopped_by or (name if model.stop_training else None)
        if self._checkpoints and self._team.is_chief and not (is_cut_short or train.skips):
            self._save(self._checkpoints, epoch + 1, stopped_by)
        model.stop_training = any(self._team.everyones(bool(model.stop_training)))

    def _save(self, checkpoints: Checkpoints, epochs: int, stopped_by: str | None) -> None:
        progress = Progress(
            epochs,
            self.history.history,
            self.history.epoch,
            list(self._train.own.position) if self._train.own else [],
            _callback_state.numbers_of(self._named),
            stopped_by,
            _callback_state.best_weights_of(self._named),
        )
        checkpoints.save(progress)

    def on_train_end(self, logs: Logs = None) -> None:
        self.callbacks, self.model.history = list(self._named.values()), self.history
        super().on_train_end(logs or self._latest_logs())
