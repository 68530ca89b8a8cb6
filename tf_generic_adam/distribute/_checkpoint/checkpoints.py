"""The checkpoints of `fit`: TensorFlow's own, with a record of how far the run has come."""

import contextlib
import json
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator

import h5py
import numpy as np
import tensorflow as tf

from tf_generic_adam._compat.distribute import is_seed, state_of
from tf_generic_adam._objects import optimizers_of
from tf_generic_adam._saving.finite import first_nonfinite
from tf_generic_adam._saving.paths import checked_folder, is_url
from tf_generic_adam.distribute._checkpoint.lock import locked
from tf_generic_adam.distribute._checkpoint.progress import Progress
from tf_generic_adam.distribute._checkpoint.run_config import RunConfig, check_same, config_of
from tf_generic_adam.distribute._runners.runner import Runner

VERSION = 2
# The latest checkpoint, and one to fall back on if that is damaged.
_KEPT = 2
# A copy of the weights for `model.load_weights`. In version 1 it was the checkpoint itself.
_WEIGHTS = "latest.weights.h5"
# Where that file held the record in version 1.
_VERSION_1_KEY = "distribute_fit"
# How the key of a variable ends in a TensorFlow checkpoint.
_VALUE = ".ATTRIBUTES/VARIABLE_VALUE"


class Checkpoints:
    """The checkpoints of one run, in its `checkpoint_dir`.

    `opened` finds the latest before Keras' loop starts, and sets `progress`. `restore` assigns its
    variables once the model is built. The chief calls `save` after each epoch.
    """

    def __init__(self, folder: str | os.PathLike[str], runner: Runner) -> None:
        self.folder = checked_folder("checkpoint_dir", folder, writes=runner.is_chief).rstrip("/")
        self._runner, self._model = runner, runner.model
        # The config with which the run began, perhaps in an earlier process.
        self._first_config: RunConfig | None = None
        # Where the run that is resumed stood, and how to put the model there.
        self.progress: Progress | None = None
        self._restore: Callable[[], None] = lambda: None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Locks the folder, and finds the latest undamaged checkpoint in it."""
        with contextlib.ExitStack() as stack:
            if self._runner.is_chief:
                tf.io.gfile.makedirs(self.folder)
                self._check_lock = stack.enter_context(locked(self.folder))
            self._find()
            yield

    def restore(self) -> None:
        """Restores any checkpoint that was found. A new run calls this too, to note its config."""
        self._first_config = self._first_config or config_of(self._model)
        # Listed here, since Keras has another global seed on the thread that `with_timeout` uses.
        self._state = state_of(self._model)
        self._runner.with_timeout(self._restore)

    def save(self, progress: Progress) -> None:
        """Writes a checkpoint and `latest.weights.h5`, or only warns if the model has diverged."""
        self._runner.with_timeout(lambda: self._save(progress))

    def _save(self, progress: Progress) -> None:
        moments = [v for optimizer in optimizers_of(self._model) for v in optimizer.variables]
        if broken := first_nonfinite([*self._model.weights, *moments]):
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
            "first_settings": self._first_config,
            "latest_settings": config_of(self._model),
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

    def _save_weights(self) -> None:
        partial = f"{self.folder}/partial.weights.h5"
        if is_url(self.folder):
            with tempfile.TemporaryDirectory() as here:
                self._model.save_weights(local := f"{here}/{_WEIGHTS}")
                tf.io.gfile.copy(local, partial, overwrite=True)
        else:
            self._model.save_weights(partial)
        tf.io.gfile.rename(partial, f"{self.folder}/{_WEIGHTS}", overwrite=True)

    def _find(self) -> None:
        """Reads the latest checkpoint that is not damaged. Raises if all of them are."""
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
        """Verifies a checkpoint, reads its record, and prepares `restore`."""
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
            check_same(config_of(self._model), first, latest, self.folder)
            with _errors_naming(path):
                status = self._checkpoint().read(path, _options())
                status.expect_partial().assert_existing_objects_matched()

        self.progress, self._first_config, self._restore = Progress(**record), first, restore

    def _read_version_1(self, path: str) -> None:
        """Like `_read`, for a weights file that version 1 wrote."""
        with _errors_naming(path), h5py.File(path) as file:
            record = json.loads(file[_VERSION_1_KEY][()]) if _VERSION_1_KEY in file else {}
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
    """Has this task do the reading and writing, so that a ps needs no access to the folder."""
    return tf.train.CheckpointOptions(experimental_io_device=tf.constant("").device)


def _check_version(path: str, found: object, expected: int) -> None:
    if found != expected:
        raise ValueError(
            f"{path} was not written by this version of `distribute.fit`. Upgrade "
            "tf-generic-adam, or choose another `checkpoint_dir`."
        )


@contextlib.contextmanager
def _errors_naming(path: str) -> Iterator[None]:
    """Turns any error in reading `path` into one that names it, with the remedy."""
    try:
        yield
    except (tf.errors.OpError, AssertionError, OSError, KeyError, RuntimeError, ValueError) as e:
        raise ValueError(
            f"{path} is damaged, or belongs to another model. Restore it, or choose another "
            f"`checkpoint_dir`. The cause: {e}"
        ) from e
