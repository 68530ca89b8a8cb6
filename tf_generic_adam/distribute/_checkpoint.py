"""The checkpoint of `fit`: a `.weights.h5` file that also says how far the run has come."""

import json
import os
from typing import Any

import h5py
import keras
import numpy as np

from tf_generic_adam import _checks
from tf_generic_adam._compat.distribute import is_seed, state_of

VERSION = 1
_ENTRY = "distribute_fit"
# What Keras' callbacks remember from one epoch to the next.
_CALLBACK_STATE = ("wait", "best", "best_epoch", "cooldown_counter", "_ema_weights_in_model")


class Checkpoint:
    def __init__(self, folder: str | os.PathLike[str], model: keras.Model) -> None:
        self.path, self.model = (
            _checks.folder("checkpoint_dir", folder) / "latest.weights.h5",
            model,
        )
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._seeds = [variable for variable in state_of(model) if is_seed(variable)]

    def save(self, progress: dict[str, Any], callbacks: list[keras.callbacks.Callback]) -> None:
        record = progress | {
            "version": VERSION,
            "seeds": [seed.numpy() for seed in self._seeds],
            "callbacks": {
                name: {key: getattr(c, key) for key in _CALLBACK_STATE if hasattr(c, key)}
                for name, c in _by_name(callbacks).items()
                if type(c).__module__.startswith("keras.")
            },
        }
        partial = self.path.with_name("partial.weights.h5")
        self.model.save_weights(partial)
        with h5py.File(partial, "a") as file:
            file[_ENTRY] = json.dumps(record, default=lambda value: np.asarray(value).tolist())
        with partial.open("rb+") as file:
            os.fsync(file)
        # A kill at any moment leaves a whole checkpoint, the old one or the new.
        partial.replace(self.path)

    def load(self) -> dict[str, Any] | None:
        """Restores the model and its optimizer, and returns the progress. None at the start."""
        if not self.path.exists():
            return None
        with h5py.File(self.path) as file:
            record = json.loads(file[_ENTRY][()]) if _ENTRY in file else {}
        if record.get("version") != VERSION:
            raise ValueError(
                f"{self.path} was not written by this version of `distribute.fit`. Upgrade "
                "tf-generic-adam, or choose another `checkpoint_dir`."
            )
        self.model.load_weights(self.path)
        for seed, value in zip(self._seeds, record["seeds"], strict=True):
            seed.assign(value)
        return dict(record)


def restore_callbacks(record: dict[str, Any], callbacks: list[keras.callbacks.Callback]) -> None:
    for name, callback in _by_name(callbacks).items():
        vars(callback).update(record["callbacks"].get(name, {}))


def _by_name(callbacks: list[keras.callbacks.Callback]) -> dict[str, keras.callbacks.Callback]:
    """Names that stay the same on workers that leave some kinds of callback out."""
    kinds = [type(callback).__name__ for callback in callbacks]
    return {f"{kind}.{kinds[:i].count(kind)}": callbacks[i] for i, kind in enumerate(kinds)}
