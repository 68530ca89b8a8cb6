"""SIGTERM and `checkpoint_interval`: a run goes on with the next batch, and loses nothing."""

import os
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same, small_model
from keras.callbacks import CSVLogger, LambdaCallback
from test_checkpoints import DATA, Killed, X, Y, assert_same_run, examples, run, shuffled

from tf_generic_adam import GenericAdam, distribute
from tf_generic_adam.distribute._cluster.sigterm import Sigterm
from tf_generic_adam.distribute._loop import rereading


class Preempt(keras.callbacks.Callback):
    """Sends SIGTERM after each of the given batches of training, and after one of validation."""

    def __init__(self, *batches, validated=0):
        self.at, self.at_validated = batches, [validated]
        self.trained, self.seen = 0, []

    def on_train_batch_end(self, batch, logs=None):
        self.trained += 1
        self.seen.append(batch)
        if self.trained in self.at:
            signal.raise_signal(signal.SIGTERM)

    def on_test_batch_end(self, batch, logs=None):
        self.at_validated[0] -= 1
        if self.at_validated[0] == 0:
            signal.raise_signal(signal.SIGTERM)


def preempt(folder, *batches, validated=0, callbacks=(), **options):
    callback = Preempt(*batches, validated=validated)
    with pytest.raises(SystemExit) as stopped:
        run(folder, callbacks=[*callbacks, callback], **options)
    assert stopped.value.code == 143
    return callback.seen


class WarmUp(keras.callbacks.Callback):
    """Sets the rate as training begins and over five batches, and then leaves it alone."""

    def on_train_begin(self, logs=None):
        self.peak, self.step = self.model.optimizer.learning_rate.numpy(), np.float32(0)
        self.begun = keras.Variable(0.0)
        self.model.optimizer.learning_rate = 0.0

    def on_train_batch_begin(self, batch, logs=None):
        self.step += 1
        if self.step <= 5:
            self.model.optimizer.learning_rate = self.peak * self.step / 5

    def on_epoch_begin(self, epoch, logs=None):
        self.begun.assign_add(1.0)

    def on_epoch_end(self, epoch, logs=None):
        logs |= {"step": float(self.step), "begun": float(self.begun)}


def test_every_kind_of_state_on_two_replicas(tmp_path):
    def make():
        with distribute.get_strategy(cpu_replicas=2).scope():
            model = small_model()
            model.add(keras.layers.Dropout(0.2))
            optimizer = GenericAdam(0.01, gradient_accumulation_steps=2, use_ema=True)
            model.compile(optimizer, "mse", metrics=["mae"])
        return model

    def options(log="log.csv"):
        callbacks = [
            WarmUp(),
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.9 * rate),
            keras.callbacks.SwapEMAWeights(),
            CSVLogger(tmp_path / log),
        ]
        data = dict(data=DATA["shuffle"], validation_data=examples().batch(8))
        return dict(make=make, epochs=3, callbacks=callbacks, **data)

    assert preempt(tmp_path, 3, **options()) == [0, 1, 2]
    # In the second epoch's validation.
    assert preempt(tmp_path, validated=6, **options()) == [3, 0, 1, 2, 3]
    assert_same_run(run(tmp_path, **options()), run(None, **options("unbroken.csv")))
    assert (tmp_path / "log.csv").read_text() == (tmp_path / "unbroken.csv").read_text()


def several_at_a_time():
    return small_model(keras.optimizers.SGD(0.1, 0.9), steps_per_execution=3)


@pytest.mark.filterwarnings("ignore:.*ran out")
@pytest.mark.parametrize(
    "name, at, options",
    [
        ("arrays", 13, dict(batch_size=4, steps_per_epoch=2, epochs=8)),
        ("unknown length", 8, dict(epochs=3)),
        ("PyDataset", 3, dict(epochs=3, make=several_at_a_time)),
        ("own", 5, dict(epochs=3, steps_per_epoch=2)),
    ],
)
def test_each_kind_of_data_goes_on_with_the_next_batch(name, at, options, tmp_path, capsys):
    preempt(tmp_path, at, data=DATA[name], **options)
    resumed = run(tmp_path, data=DATA[name], **options)
    assert "no longer" not in capsys.readouterr().out
    assert_same_run(resumed, run(None, data=DATA[name], **options))


def test_arrays_in_short_epochs_are_not_all_read_again(tmp_path, capsys, monkeypatch):
    options = dict(data=DATA["arrays"], batch_size=8, steps_per_epoch=2)
    run(tmp_path, 9, **options)
    monkeypatch.setattr(rereading, "_FIRST_REPORT_SECONDS", 0)
    monkeypatch.setattr(rereading, "_REPORT_SECONDS", 0)
    resumed = run(tmp_path, 11, **options)
    # Of 18: the first pass's 4, one of each of the next three, and 2 of the one under way.
    assert capsys.readouterr().out.endswith(": 9 batches read.\n")
    assert_same_run(resumed, run(None, 11, **options))


@pytest.mark.parametrize("is_own", [False, True])
def test_other_batches_start_the_epoch_again_but_only_once(is_own, tmp_path, capsys):
    def data(seed):
        make = lambda *_: shuffled(seed).batch(8)  # noqa: E731
        return (lambda: make) if is_own else make

    assert preempt(tmp_path, 2, data=data(1)) == [0, 1]
    assert preempt(tmp_path, 3, data=data(2)) == [0]
    assert "Epoch 1 no longer has the same batches. Starting it again." in capsys.readouterr().out
    model, _ = run(tmp_path, 1, data=data(3), callbacks=[last := Preempt()])
    assert "Going on after batch 1." in capsys.readouterr().out
    assert last.seen == [1, 2, 3] and int(model.optimizer.iterations) == 6


def test_another_batch_size_starts_the_epoch_and_its_metrics_again(tmp_path, capsys):
    def make():
        return small_model(keras.optimizers.SGD(0.0))

    preempt(tmp_path, 5, make=make)
    begun = []
    begins = LambdaCallback(on_train_batch_begin=lambda batch, logs: begun.append(batch))
    _, history = run(tmp_path, 2, make, lambda: examples().batch(16), callbacks=[begins])
    assert "Epoch 2 no longer has the same batches" in capsys.readouterr().out and begun == [0, 1]
    assert history.history["loss"][1] == pytest.approx(history.history["loss"][0], rel=1e-6)


def test_the_interval_saves_within_an_epoch(tmp_path):
    def kill(batch, logs):
        if batch == 3:
            raise Killed

    for interval, kept in ((None, []), (600, []), (1e-9, ["ckpt-0-2.index", "ckpt-0-3.index"])):
        with pytest.raises(Killed):
            killer = LambdaCallback(on_train_batch_end=kill)
            run(tmp_path, callbacks=[killer], checkpoint_interval=interval)
        assert sorted(path.name for path in tmp_path.glob("*.index")) == kept
    assert tf.train.latest_checkpoint(tmp_path) == f"{tmp_path}/ckpt-0-3"
    assert_same_run(run(tmp_path, 2, callbacks=[last := Preempt()]), run(None, 2))
    assert last.seen[0] == 3
    for bad in (-1, float("nan"), "10"):
        with pytest.raises(ValueError, match="`checkpoint_interval` must be"):
            run(tmp_path, checkpoint_interval=bad)


def test_the_users_handler_runs_once_the_work_is_saved(tmp_path):
    def handler(number, frame):
        saved.extend(path.name for path in tmp_path.glob("*.index"))
        raise Killed

    saved, before = [], signal.getsignal(signal.SIGTERM)
    sets = LambdaCallback(on_train_begin=lambda logs: signal.signal(signal.SIGTERM, handler))
    try:
        with pytest.raises(Killed):
            run(tmp_path, callbacks=[sets, Preempt(2)])
        assert saved == ["ckpt-0-1.index"] and signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, before)


def test_a_forked_child_still_ends_on_sigterm():
    with Sigterm().deferred():
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_flag_that_stopped_one_run_does_not_stop_the_next(tmp_path):
    class StopsOnRequest(keras.callbacks.Callback):
        def __init__(self):
            self.is_requested = False

        def on_epoch_end(self, epoch, logs=None):
            self.model.stop_training = self.is_requested

    stopper = StopsOnRequest()
    request = LambdaCallback(on_epoch_begin=lambda *_: setattr(stopper, "is_requested", True))
    assert run(tmp_path, 2, callbacks=[stopper, request])[1].epoch == [0]
    assert run(tmp_path, 2, callbacks=[StopsOnRequest()])[1].epoch == [0, 1]


def test_evaluate_and_predict_in_a_callback():
    with distribute.get_strategy(cpu_replicas=2).scope():
        model, results = small_model("sgd"), []

    def measure(epoch, logs):
        if epoch == 0:
            outputs = distribute.predict(model, X, verbose=0)
            loss = distribute.evaluate(model, (X, Y), verbose=0)
            results.extend([loss, np.mean((outputs - Y) ** 2)])

    options = dict(validation_data=(X, Y), callbacks=[LambdaCallback(on_epoch_end=measure)])
    history = distribute.fit(model, examples().batch(8), 2, verbose=0, **options)
    assert results == pytest.approx([history.history["val_loss"][0]] * 2, rel=1e-5)
    assert int(model.optimizer.iterations.numpy()) == 8
    assert_same(model.weights[0].value.values[:1], model.weights[0].value.values[1:])
