"""Has Keras' `fit` write checkpoints: after each epoch, by time, and on SIGTERM."""

import dataclasses

from keras.callbacks import CSVLogger

from tf_generic_adam._compat.distribute import finish_async_callbacks
from tf_generic_adam.distribute._checkpoint import callback_state, metric_state
from tf_generic_adam.distribute._checkpoint.progress import OpenEpoch, Progress
from tf_generic_adam.distribute._cluster.sigterm import Preempted
from tf_generic_adam.distribute._loop.callbacks import Logs
from tf_generic_adam.distribute._loop.resuming import ResumingCallbacks


class SavingCallbacks(ResumingCallbacks):
    """Extends `ResumingCallbacks` to save. All workers take part, and the chief writes."""

    # The epoch under way, and the batches of it that have been begun.
    _epoch = _batches = 0
    # Whether `stop_training` was set within the epoch, and which callback set it at its end.
    _is_cut_short = False
    _stopped_by: str | None = None
    # Where the run stood as this epoch's validation began, which resets the metrics.
    _before_validation: Progress | None = None

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch = epoch
        super().on_epoch_begin(epoch, logs)
        self._checkpoints.sigterm.install()

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._batches = batch + self.model.steps_per_execution
        super().on_train_batch_begin(batch, logs)

    def _after_batch(self) -> None:
        if any(self._runner.requests()):
            self._save_open_epoch(self._progress(self._epoch))

    def on_test_begin(self, logs: Logs = None) -> None:
        is_whole = not (self._function.skipping or self._train.stopped)
        self._before_validation = self._progress(self._epoch) if is_whole else None
        super().on_test_begin(logs)

    def on_test_batch_end(self, batch: int, logs: Logs = None) -> None:
        super().on_test_batch_end(batch, logs)
        if self._before_validation and self._runner.requests().exit:
            self.model.stop_evaluating = True

    def on_test_end(self, logs: Logs = None) -> None:
        # Callbacks that have swapped weights in for the validation swap them back here.
        super().on_test_end(logs)
        if self._before_validation and self._runner.requests().exit:
            self._save_open_epoch(self._before_validation)
            raise Preempted

    def _tell_of_epoch_end(self, epoch: int, logs: Logs) -> None:
        finish_async_callbacks(self)
        self._is_cut_short, self._stopped_by = self.model.stop_training, None
        for name, callback in self._named.items() if not self._train.skipping else ():
            # The run that resumes finishes this epoch, and logs it then.
            if not (self._is_cut_short and isinstance(callback, CSVLogger)):
                callback.on_epoch_end(epoch, logs)
            self._stopped_by = self._stopped_by or (name if self.model.stop_training else None)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if not (self._is_cut_short or self._train.skipping):
            progress = self._progress(epoch + 1)
            self._save(dataclasses.replace(progress, stopped_by=self._stopped_by, metrics=[]))

    def _progress(self, epochs: int) -> Progress:
        finish_async_callbacks(self)
        return Progress(
            epochs,
            self.history.history,
            self.history.epoch,
            list(self._train.per_worker.position) if self._train.per_worker else [],
            callback_state.changed_numbers(self._named, self._initial_numbers),
            best_weights=callback_state.best_weights_of(self._named),
            metrics=metric_state.values_of(self.model),
        )

    def _save_open_epoch(self, progress: Progress) -> None:
        train = self._train
        progress.open_epoch = OpenEpoch(
            batches=self._batches,
            steps=self._steps,
            steps_per_execution=self.model.steps_per_execution,
            fingerprint=self._fingerprint(),
            restarted=self._restarted,
            start_position=list(train.per_worker.epoch_start) if train.per_worker else [],
            logs=train.result or {},
            metric_names=metric_state.describe(self.model),
        )
        self._save(progress)

    def _save(self, progress: Progress) -> None:
        self._checkpoints.save(progress)
        self._wait_for_all()
        self._checkpoints.restart_clock()
