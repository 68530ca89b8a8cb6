"""The checkpoints of `fit`: TensorFlow's own, with a record of how far the run has come."""

import contextlib
import dataclasses
import json
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import numpy as np
import tensorflow as tf

from tf_generic_adam import _checks
from tf_generic_adam._compat.distribute import is_seed, state_of
from tf_generic_adam.distribute._checkpoint.lock import locked
from tf_generic_adam.distribute._checkpoint.run_config import Settings, check_same, settings_of
from tf_generic_adam.distribute._runners.runner import Team
from tf_generic_adam.distribute._step.proxies import optimizers_of

VERSION = 2
_KEPT = 2
# For `model.load_weights`. In version 1 it was the checkpoint, with the record in this entry.
_WEIGHTS, _VERSION_1_ENTRY = "latest.weights.h5", "distribute_fit"
_VALUE = ".ATTRIBUTES/VARIABLE_VALUE"


@dataclasses.dataclass
class Progress:
    # The next epoch to train.
    epochs: int
    history: dict[str, list[Any]]
    history_epochs: list[int]
    # The `Position` of workers that read their own data.
    position: list[int]
    # What each callback remembers, by its name.
    callbacks: dict[str, dict[str, Any]]
    # The callback that stopped the training. "" if version 1 did not say which.
    stopped_by: str | None
    # Kept as tensors, beside the record.
    best_weights: dict[str, list[np.ndarray]] = dataclasses.field(default_factory=dict)


class Checkpoints:
    def __init__(self, folder: str | os.PathLike[str], team: Team) -> None:
        if not isinstance(folder, str | os.PathLike) or not str(folder) or os.path.isfile(folder):
            _checks.refuse("checkpoint_dir", folder, "a folder")
        self.folder = os.path.expanduser(os.fspath(folder)).rstrip("/")
        self._team, self._model = team, team.model
        self._first: Settings | None = None
        # Where the run that is resumed stood, and how to put the model there.
        self.progress: Progress | None = None
        self._restore: Callable[[], None] = lambda: None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Takes the folder, and finds the latest sound checkpoint in it."""
        with contextlib.ExitStack() as stack:
            if self._team.is_chief:
                tf.io.gfile.makedirs(self.folder)
                self._check_lock = stack.enter_context(locked(self.folder))
            self._find()
            yield

    def restore(self) -> None:
        """Called once the model is built, whether or not there is a checkpoint."""
        self._first = self._first or settings_of(self._model)
        # Listed here, since Keras has another global seed in the thread of a guarded call.
        self._state = state_of(self._model)
        self._team.guarded(self._restore)

    def save(self, progress: Progress) -> None:
        self._team.guarded(lambda: self._save(progress))

    def _save(self, progress: Progress) -> None:
        if broken := self._nonfinite():
            warnings.warn(
                f"'{broken}' is not finite after epoch {progress.epochs}, which gets no "
                f"checkpoint. Earlier ones stay in {self.folder}.",
                stacklevel=2,
            )
            return
        self._check_lock()
        record = vars(progress) | {
            "version": VERSION,
            "best_weights": {name: len(each) for name, each in progress.best_weights.items()},
            "first_settings": self._first,
            "latest_settings": settings_of(self._model),
        }
        checkpoint = self._checkpoint()
        with tf.device("/cpu:0"):
            text = json.dumps(record, default=lambda value: np.asarray(value).tolist())
            checkpoint.record = tf.Variable(text)
            checkpoint.best = [
                tf.Variable(w) for each in progress.best_weights.values() for w in each
            ]
        try:
            tf.train.get_checkpoint_state(self.folder)
        except ValueError:
            # A damaged list of the checkpoints would stop the manager. It writes a new one.
            tf.io.gfile.remove(f"{self.folder}/checkpoint")
        manager = tf.train.CheckpointManager(checkpoint, self.folder, _KEPT)
        manager.save(progress.epochs, options=_options())
        if self._model.built:
            self._save_weights()

    def _checkpoint(self) -> tf.train.Checkpoint:
        # By position: Keras numbers names afresh, and its weights file merges LoRA's factors.
        variables = [variable.value for variable in self._state]
        return tf.train.Checkpoint(variables=variables, optimizers=optimizers_of(self._model))

    def _nonfinite(self) -> str | None:
        """A frozen mask or a running maximum may hold infinity, but nothing may hold NaN."""
        moments = [v for optimizer in optimizers_of(self._model) for v in optimizer.variables]
        for variable in (*self._model.weights, *moments):
            value = tf.convert_to_tensor(variable.value)
            if value.dtype.is_floating:
                with tf.device(value.device):
                    bad = ~tf.math.is_finite(value) if variable.trainable else tf.math.is_nan(value)
                    if tf.reduce_any(bad):
                        return str(variable.path)
        return None

    def _save_weights(self) -> None:
        partial = f"{self.folder}/partial.weights.h5"
        if "://" in self.folder:
            with tempfile.TemporaryDirectory() as here:
                self._model.save_weights(local := f"{here}/{_WEIGHTS}")
                tf.io.gfile.copy(local, partial, overwrite=True)
        else:
            self._model.save_weights(partial)
        tf.io.gfile.rename(partial, f"{self.folder}/{_WEIGHTS}", overwrite=True)

    def _find(self) -> None:
        names = tf.io.gfile.listdir(self.folder) if tf.io.gfile.isdir(self.folder) else []
        # TensorFlow writes the index last. Its own list of checkpoints may itself be damaged.
        numbers = [int(m[1]) for name in names if (m := re.fullmatch(r"ckpt-(\d+)\.index", name))]
        damaged = []
        for number in sorted(numbers, reverse=True):
            try:
                self._read(path := f"{self.folder}/ckpt-{number}")
                break
            except (tf.errors.OpError, RuntimeError, IndexError, UnicodeError) as error:
                damaged.append(f"{path} is damaged ({str(error).strip()[:200]}).")
        if not numbers and "checkpoint" in names:
            damaged.append(f"{self.folder} has lost its checkpoints, or holds another program's.")
        if damaged and self.progress is None:
            raise ValueError(f"{' '.join(damaged)} Restore it, or choose another `checkpoint_dir`.")
        if damaged:
            warnings.warn(f"{' '.join(damaged)} Using the checkpoint before.", stacklevel=2)
        if not numbers and _WEIGHTS in names:
            self._read_version_1(f"{self.folder}/{_WEIGHTS}")

    def _read(self, path: str) -> None:
        reader = tf.compat.v1.train.NewCheckpointReader(path)
        # Reading a tensor verifies its checksum.
        for key in reader.get_variable_to_shape_map():
            reader.get_tensor(key)
        record = json.loads(reader.get_tensor(f"record/{_VALUE}"))
        _check_version(path, record.pop("version"), VERSION)
        first, latest = record.pop("first_settings"), record.pop("latest_settings")
        best = (reader.get_tensor(f"best/{i}/{_VALUE}") for i in range(2**62))
        record["best_weights"] = {
            name: [next(best) for _ in range(count)]
            for name, count in record["best_weights"].items()
        }

        def restore() -> None:
            check_same(settings_of(self._model), first, latest, self.folder)
            with _errors_naming(path):
                status = self._checkpoint().read(path, _options())
                status.expect_partial().assert_existing_objects_matched()

        self.progress, self._first, self._restore = Progress(**record), first, restore

    def _read_version_1(self, path: str) -> None:
        with _errors_naming(path), h5py.File(path) as file:
            record = json.loads(file[_VERSION_1_ENTRY][()]) if _VERSION_1_ENTRY in file else {}
        _check_version(path, record.get("version"), 1)

        def restore() -> None:
            with _errors_naming(path):
                self._model.load_weights(path)
                seeds = filter(is_seed, self._state)
                for seed, value in zip(seeds, record["seeds"], strict=True):
                    seed.assign(value)

        self._restore = restore
        self.progress = Progress(
            record["epochs"],
            record["history"],
            list(range(record["epochs"])),
            record["position"],
            record["callbacks"],
            "" if record["stopped"] else None,
        )


def _options() -> tf.train.CheckpointOptions:
    """This task reads and writes, so that a ps needs no access to the folder."""
    return tf.train.CheckpointOptions(experimental_io_device=tf.constant("").device)


def _check_version(path: str, found: Any, expected: int) -> None:
    if found != expected:
        raise ValueError(
            f"{path} was not written by this version of `distribute.fit`. Upgrade "
            "tf-generic-adam, or choose another `checkpoint_dir`."
        )


@contextlib.contextmanager
def _errors_naming(path: str) -> Iterator[None]:
    try:
        yield
    except (tf.errors.OpError, AssertionError, OSError, KeyError, RuntimeError, ValueError) as e:
        raise ValueError(
            f"{path} is damaged, or belongs to another model. Restore it, or choose another "
            f"`checkpoint_dir`. The cause: {e}"
        ) from e
