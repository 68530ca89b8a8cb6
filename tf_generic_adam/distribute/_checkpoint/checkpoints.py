"""The checkpoints of `fit`: TensorFlow's own, with a record of how far the run has come."""

import contextlib
import itertools
import json
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator

import h5py
import keras
import numpy as np
import tensorflow as tf

from tf_generic_adam._compat.distribute import is_seed, state_of, tensors_of
from tf_generic_adam._objects import inner_optimizers, optimizers_of
from tf_generic_adam._saving.finite import first_nonfinite
from tf_generic_adam._saving.paths import checked_folder, is_url, names_in
from tf_generic_adam._saving.slices import sent
from tf_generic_adam.distribute._checkpoint import files, pieces
from tf_generic_adam.distribute._checkpoint.files import Name
from tf_generic_adam.distribute._checkpoint.lock import locked
from tf_generic_adam.distribute._checkpoint.progress import Progress
from tf_generic_adam.distribute._checkpoint.record import (
    Record,
    check_version,
    entries_of,
    key_of,
    read_record,
)
from tf_generic_adam.distribute._checkpoint.run_config import check_same, config_of
from tf_generic_adam.distribute._cluster.sigterm import Sigterm
from tf_generic_adam.distribute._runners.runner import Requests, Runner

# Where the weights file held the record in version 1.
_VERSION_1_KEY = "distribute_fit"


class Checkpoints:
    """The checkpoints of one run, in its `checkpoint_dir`. The latest two are kept.

    `opened` finds the latest before Keras' loop starts, and sets `progress`. Once the model is
    built, every run calls `check_config` and `restore`, even a new one, and then `save`.
    """

    def __init__(
        self, folder: str | os.PathLike[str], runner: Runner, interval: float | None
    ) -> None:
        self.folder = checked_folder("checkpoint_dir", folder, writes=runner.is_chief).rstrip("/")
        self._runner, self._model, self._interval = runner, runner.model, interval
        self.sigterm = Sigterm()
        # Where the run that is resumed stood, and how to put the model there.
        self.progress: Progress | None = None
        self._record: Record | None = None
        self._restore: Callable[[], None] = lambda: None
        # The latest sound checkpoint.
        self._latest: Name | None = None
        # Holds the local copy of a remote checkpoint, until that is restored.
        self._downloads = contextlib.ExitStack()
        self.restart_clock()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Locks the folder, finds the latest undamaged checkpoint in it, and puts off SIGTERM."""
        with self.sigterm.deferred(), self._downloads, contextlib.ExitStack() as stack:
            if self._runner.is_chief:
                tf.io.gfile.makedirs(self.folder)
                self._check_lock = stack.enter_context(locked(self.folder))
            self._find()
            self._runner.own_requests = self._requests
            yield

    def _requests(self) -> Requests:
        is_due = self._interval is not None and time.monotonic() - self._saved_at >= self._interval
        return Requests(save=is_due, exit=self.sigterm.received)

    def restart_clock(self) -> None:
        """Counts `checkpoint_interval` from now."""
        self._saved_at = time.monotonic()

    def check_config(self) -> None:
        """Raises if the folder holds another run. Call it before any callback changes a setting."""
        self._first_config = given = config_of(self._model)
        if record := self._record:
            check_same(given, record.first_config, record.latest_config, self.folder)
            self._first_config = record.first_config

    def restore(self) -> None:
        """Restores any checkpoint that was found, and clears up after a save that was killed."""
        # Listed here, since Keras has another global seed on the thread that a ps run uses.
        self._state = state_of(self._model)
        self._runner.with_variables(self._restore)
        self._downloads.close()
        if self._runner.is_chief:
            self._runner.with_variables(self._clear_up)
        # The workers wait for each other here, however long the chief takes.
        self._runner.all_gather(0, is_timed=False)
        self.restart_clock()

    def _clear_up(self) -> None:
        if self._latest and not files.is_finished(self.folder, self._latest):
            self._finish(self._latest)
        # Damaged later ones stay until the next save, in case the fault was a passing one. So
        # does the one before the latest. The list begins with the newest.
        whole = files.checkpoints_among(names_in(self.folder))
        count = whole.index(self._latest) + 2 if self._latest else 0
        files.remove_all_but(self.folder, whole[:count])

    def save(self, progress: Progress) -> None:
        """The chief writes a checkpoint and the weights, or warns if the model has diverged."""
        if self._runner.is_chief:
            self._runner.with_variables(lambda: self._save(progress))

    def _save(self, progress: Progress) -> None:
        moments = [v for optimizer in optimizers_of(self._model) for v in optimizer.variables]
        if broken := first_nonfinite([*self._model.weights, *moments]):
            warnings.warn(
                f"'{broken}' is not finite after {progress}, which gets no checkpoint. Earlier "
                f"ones stay in {self.folder}.",
                stacklevel=2,
            )
            return
        self._check_lock()
        name = Name(progress.epochs)
        if progress.open_epoch:
            name = Name(progress.epochs, max(self._latest or name, name).serial + 1)
        whole = files.checkpoints_among(names_in(self.folder))
        files.remove_all_but(self.folder, [each for each in whole if each < name])
        record = Record(progress, self._first_config, config_of(self._model))
        entries = itertools.chain(entries_of(record), tensors_of(self._checkpoint()))
        pieces.write_checkpoint(f"{self.folder}/{name}", entries)
        files.remove_all_but(self.folder, [self._latest, name])
        self._latest = name
        self._finish(name)

    def _checkpoint(self) -> tf.train.Checkpoint:
        # By position: Keras numbers names afresh, and its weights file merges LoRA's factors.
        variables = [variable.value for variable in self._state]
        return tf.train.Checkpoint(variables=variables, **self._optimizers())

    def _optimizers(self) -> dict[str, list[keras.Optimizer]]:
        # By itself, a `tf.train.Checkpoint` would not look inside a `MultiOptimizer`.
        outer = optimizers_of(self._model)
        return {"optimizers": outer, "inner": inner_optimizers(outer)}

    def _finish(self, name: Name) -> None:
        """Writes the files that follow the latest checkpoint, whose state the model has."""
        if self._model.built:
            self._save_weights()
        files.mark_finished(self.folder, name)

    def _save_weights(self) -> None:
        partial = f"{self.folder}/{files.PARTIAL_WEIGHTS}"
        if is_url(self.folder):
            with tempfile.TemporaryDirectory() as here:
                pieces.write_weights(local := f"{here}/{files.WEIGHTS}", self._model)
                tf.io.gfile.copy(local, partial, overwrite=True)
        else:
            pieces.write_weights(partial, self._model)
        tf.io.gfile.rename(partial, f"{self.folder}/{files.WEIGHTS}", overwrite=True)

    def _find(self) -> None:
        """Reads the latest checkpoint that is not damaged. Raises if all of them are."""
        listed = names_in(self.folder) if tf.io.gfile.isdir(self.folder) else []
        names, damaged = files.checkpoints_among(listed), []
        for name in names:
            path = self._local(name)
            try:
                self._read(name, path)
                break
            except (tf.errors.OpError, RuntimeError, IndexError, UnicodeError) as error:
                damaged.append(f"{self.folder}/{name} is damaged ({str(error).strip()[:200]}).")
                self._downloads.close()
        if not names and files.POINTER in listed:
            damaged.append(f"{self.folder} has lost its checkpoints, or holds another program's.")
        if damaged and self.progress is None:
            raise ValueError(f"{' '.join(damaged)} Restore it, or choose another `checkpoint_dir`.")
        if damaged:
            warnings.warn(f"{' '.join(damaged)} Using the checkpoint before.", stacklevel=2)
        if not names and files.WEIGHTS in listed:
            self._read_version_1(f"{self.folder}/{files.WEIGHTS}")

    def _local(self, name: Name) -> str:
        """The path at which to read a checkpoint.

        A remote one is copied first: TensorFlow would fetch 64 MB at each jump within a file.
        """
        if not is_url(self.folder):
            return f"{self.folder}/{name}"
        here = self._downloads.enter_context(tempfile.TemporaryDirectory())
        files.copy(self.folder, name, here)
        return f"{here}/{name}"

    def _read(self, name: Name, path: str) -> None:
        """Verifies a checkpoint, reads its record, and prepares `restore`."""
        reader, shown = tf.compat.v1.train.NewCheckpointReader(path), f"{self.folder}/{name}"
        # Reading a tensor verifies its checksum. They were written in about this order.
        for key in sorted(reader.get_variable_to_shape_map()):
            reader.get_tensor(key)
        record = read_record(shown, reader.get_tensor)

        def restore() -> None:
            # This task does the reading, so that a ps needs no access to the folder.
            options = tf.train.CheckpointOptions(experimental_io_device=tf.constant("").device)
            with _errors_naming(shown):
                # One at a time, where TensorFlow would hold them all.
                for i, variable in enumerate(self._state):
                    array = np.asarray(reader.get_tensor(key_of(f"variables/{i}")))
                    variable.assign(sent(array, variable.value.device))
                    del array
                parts = self._optimizers()
                # Version 2 has no such part.
                if not any(key.startswith("inner/") for key in reader.get_variable_to_shape_map()):
                    del parts["inner"]
                optimizers = tf.train.Checkpoint(**parts)
                optimizers.read(path, options).expect_partial().assert_existing_objects_matched()

        self._latest, self._record = name, record
        self.progress, self._restore = record.progress, restore

    def _read_version_1(self, path: str) -> None:
        """Like `_read`, for a weights file that version 1 wrote."""
        with _errors_naming(path), h5py.File(path) as file:
            record = json.loads(file[_VERSION_1_KEY][()]) if _VERSION_1_KEY in file else {}
        check_version(path, record.get("version"), 1)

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
