"""The one callback that Keras' loop is given, for `evaluate` and `predict`."""

from typing import Any, TypeAlias

import keras
from keras.callbacks import Callback, CSVLogger

from tf_generic_adam.distribute._loop.control import UNKNOWN_LENGTH
from tf_generic_adam.distribute._loop.function import TrainFunction
from tf_generic_adam.distribute._runners.runner import Runner

Logs: TypeAlias = dict[str, Any] | None

CHIEF_ONLY = (
    CSVLogger,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.RemoteMonitor,
    keras.callbacks.TensorBoard,
)


class DistributedCallbacks(keras.callbacks.CallbackList):
    """Holds the user's callbacks, and makes `function` the model's while a loop runs.

    Keras' callbacks that write files or print are left out on every worker but the chief.
    """

    callbacks: list[Callback]

    def __init__(
        self, runner: Runner, function: TrainFunction, callbacks: list[Callback], verbose: int | str
    ) -> None:
        if verbose != 0 and not any(
            isinstance(c, keras.callbacks.ProgbarLogger) for c in callbacks
        ):
            callbacks = [*callbacks, keras.callbacks.ProgbarLogger()]
        super().__init__([c for c in callbacks if runner.is_chief or not isinstance(c, CHIEF_ONLY)])
        self._runner, self._function, self._verbose = runner, function, verbose

    def set_params(self, params: dict[str, Any]) -> None:
        """Passes on the user's `verbose`, and hides the made-up length of per-worker data."""
        if params:
            # A model's own `fit` may have changed the length somewhat.
            is_unknown = (params["steps"] or 0) > UNKNOWN_LENGTH // 4
            params = params | {"verbose": self._verbose} | ({"steps": None} if is_unknown else {})
        super().set_params(params)

    def on_test_begin(self, logs: Logs = None) -> None:
        super().on_test_begin(logs)
        self._test_function, self.model.test_function = self.model.test_function, self._function
        self._function.begin()

    def on_test_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._function.at_end:
            self.model.stop_evaluating = True
        else:
            super().on_test_batch_end(batch, logs)

    def on_test_end(self, logs: Logs = None) -> None:
        # Keras' function is put back, for any callback that calls `model.evaluate` itself.
        self.model.test_function = self._test_function
        self._function.end()
        super().on_test_end(logs)

    def on_predict_begin(self, logs: Logs = None) -> None:
        super().on_predict_begin(logs)
        self.model.predict_function = self._function.predict
        self._function.begin()
