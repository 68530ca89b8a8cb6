"""The one callback that Keras' `fit` is given."""

from typing import Any

import keras
from keras.callbacks import Callback

from tf_generic_adam.distribute._loop.callbacks import DistributedCallbacks, Logs
from tf_generic_adam.distribute._loop.control import END_OF_DATA
from tf_generic_adam.distribute._loop.function import TrainFunction
from tf_generic_adam.distribute._refusals import refuse
from tf_generic_adam.distribute._runners.runner import Runner


class FitCallbacks(DistributedCallbacks):
    """Extends `DistributedCallbacks` for `fit`: keeps the history, and stops all workers together.

    With a `checkpoint_dir`, `ResumingCallbacks` and `SavingCallbacks` extend it in turn.
    """

    def __init__(
        self,
        runner: Runner,
        train: TrainFunction,
        test: TrainFunction,
        callbacks: list[Callback],
        verbose: int | str,
    ) -> None:
        """`test` is the function for validation."""
        histories = [c for c in callbacks if isinstance(c, keras.callbacks.History)]
        self.history = histories[-1] if histories else keras.callbacks.History()
        super().__init__(
            runner, test, callbacks if histories else [*callbacks, self.history], verbose
        )
        self._train = train

    def on_train_begin(self, logs: Logs = None) -> None:
        self.model.history, self.model.train_function = self.history, self._train
        super().on_train_begin(logs)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        # Keras has added a `History` of its own, which knows of no earlier run.
        self.model.history = self.history
        super().on_epoch_begin(epoch, logs)
        self._train.begin()

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if not self._train.skipping:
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
        elif not train.skipping:
            super().on_train_batch_end(batch, logs)
            if model.stop_training and self._runner.is_multi_client:
                # The other workers would wait for this one in the next round. So it takes part,
                # and tells them there. That round is not committed, and all stop after it.
                train.wants_stop, model.stop_training = True, False
            self._after_batch()

    def _after_batch(self) -> None:
        """Called on all workers after each batch that was trained."""

    def _undo_end_of_data(self) -> None:
        """Takes back the `stop_training` that only served to end the loop over the batches."""
        if self.model.stop_training is END_OF_DATA:
            self.model.stop_training = False

    def on_test_begin(self, logs: Logs = None) -> None:
        self._undo_end_of_data()
        super().on_test_begin(logs)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        """Has the workers agree whether to stop, before the user's callbacks and after them."""
        self._undo_end_of_data()
        self._train.end()
        self._agree_on_stop(self._train.wants_stop)
        self._tell_of_epoch_end(epoch, logs)
        self._agree_on_stop(False)

    def _agree_on_stop(self, wants_stop: bool) -> None:
        own = wants_stop or bool(self.model.stop_training)
        self.model.stop_training = any(self._runner.all_gather(own))

    def _tell_of_epoch_end(self, epoch: int, logs: Logs) -> None:
        """Calls the user's callbacks. `stop_training` is set if the epoch was cut short."""
        super().on_epoch_end(epoch, logs)

    def on_train_end(self, logs: Logs = None) -> None:
        self.model.history = self.history
        super().on_train_end(logs or self._latest_logs())

    def _latest_logs(self) -> dict[str, Any]:
        return {name: values[-1] for name, values in self.history.history.items()}
