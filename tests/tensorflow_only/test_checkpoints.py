"""`checkpoint_dir`: a resumed run ends as the unbroken one, and nothing unsound is loaded."""

import os
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, assert_same, batches, small_model
from keras.callbacks import CSVLogger, EarlyStopping, LambdaCallback
from scripts import ROOT

from tf_generic_adam import GenericAdam, distribute
from tf_generic_adam._saving import lease
from tf_generic_adam.distribute._loop.batches import GlobalBatches
from tf_generic_adam.distribute._loop.datasets import passes_are_independent
from tf_generic_adam.distribute._loop.rereading import Rereading

X, Y = batches(4)


def examples():
    return tf.data.Dataset.from_tensor_slices((X, Y))


def sgd_model(rate=0.1, seed=0):
    return small_model(keras.optimizers.SGD(rate, 0.9), seed=seed)


def run(folder, epochs=4, make=sgd_model, data=lambda: examples().batch(8), **options):
    keras.utils.set_random_seed(0)
    model = make()
    history = distribute.fit(model, data(), epochs, checkpoint_dir=folder, verbose=0, **options)
    return model, history


def assert_same_run(actual, expected):
    assert_same(actual[0].weights, expected[0].weights)
    assert (actual[1].history, actual[1].epoch) == (expected[1].history, expected[1].epoch)


class Killed(Exception):
    pass


class Kill(keras.callbacks.Callback):
    """After the other callbacks have heard of the epoch, and before its checkpoint."""

    def __init__(self, epoch):
        self.epoch = epoch

    def on_epoch_end(self, epoch, logs):
        if epoch == self.epoch:
            raise Killed


def kill(folder, epoch, callbacks=(), **options):
    with pytest.raises(Killed):
        run(folder, callbacks=[*callbacks, Kill(epoch)], **options)


def test_every_kind_of_state_on_two_replicas(tmp_path, capsys):
    def make():
        with distribute.get_strategy(cpu_replicas=2).scope():
            model = small_model()
            model.add(keras.layers.Dropout(0.2))
            model.compile(GenericAdam(0.01, gradient_accumulation_steps=5, use_ema=True), "mse")
        return model

    def options():
        plateau = keras.callbacks.ReduceLROnPlateau("loss", patience=2, min_delta=9)
        swap = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
        data = lambda: examples().shuffle(32, seed=1).batch(8).repeat()  # noqa: E731
        return dict(make=make, data=data, epochs=6, steps_per_epoch=3, callbacks=[plateau, swap])

    unbroken = run(None, **options())
    kill(tmp_path, 4, **options())
    for message in ("Resuming at epoch 5", "Nothing is left"):
        assert_same_run(run(tmp_path, **options()), unbroken)
        assert message in capsys.readouterr().out


class Drifting(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.order = np.arange(32)
        self.random = np.random.RandomState(0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        chosen = self.order[8 * index : 8 * index + 8]
        return X[chosen], Y[chosen]

    def on_epoch_end(self):
        self.random.shuffle(self.order)


def shuffled(seed=1):
    return examples().shuffle(32, seed=seed)


def concatenated():
    return shuffled().concatenate(shuffled(2)).batch(8)


DATA = {
    "shuffle": lambda: shuffled().batch(8),
    "cache": lambda: shuffled().cache().shuffle(8, seed=2).batch(8),
    "concatenate": concatenated,
    "unknown length": lambda: shuffled().filter(lambda x, y: x[0] > -1).batch(8),
    "arrays": lambda: (X, Y),
    "PyDataset": Drifting,
    "own": lambda: lambda context: shuffled().batch(8),
    "own concatenate": lambda: lambda context: concatenated(),
}


@pytest.mark.filterwarnings("ignore:.*ran out")
@pytest.mark.parametrize("name", DATA)
def test_seeded_data_goes_on_where_it_was(name, tmp_path):
    options = dict(data=DATA[name], epochs=5) | ({"batch_size": 8} if name == "arrays" else {})
    run(tmp_path, **options | {"epochs": 4})
    assert_same_run(run(tmp_path, **options), run(None, **options))


def test_finished_epochs_of_a_plain_pipeline_are_not_read_again():
    assert passes_are_independent(DATA["cache"]()) and not passes_are_independent(concatenated())
    assert not passes_are_independent(examples().flat_map(lambda x, y: shuffled()))
    source, read = GlobalBatches(examples().batch(8).element_spec, 1, lambda: True), []
    for _ in range(3):
        source.begin()
        batches = iter(range(1, 5))
        assert [source.skip(batches, Rereading()) for _ in range(5)] == [True] * 4 + [False]
        read.append(4 - len(list(batches)))
    assert read == [4, 1, 1]


class Interrupt(keras.callbacks.Callback):
    """Does what a handler of SIGTERM would, at one call of one hook."""

    def __init__(self, hook=None, call=0):
        self.hook, self.left = hook, call

    def reach(self, hook):
        self.left -= hook == self.hook
        if hook == self.hook and self.left == 0:
            self.model.stop_training = True

    def on_train_batch_end(self, batch, logs):
        self.reach("batch")

    def on_epoch_end(self, epoch, logs):
        self.reach("epoch")


@pytest.mark.parametrize("when", [("batch", 2), ("batch", 6), ("epoch", 2)], ids=str)
def test_an_interrupted_run_goes_on_and_logs_each_epoch_once(when, tmp_path):
    log = tmp_path / "log.csv"
    run(tmp_path, callbacks=[Interrupt(*when), CSVLogger(log, append=when == ("batch", 2))])
    kill(tmp_path, 3, [Interrupt(), CSVLogger(log)])
    unbroken = run(None, callbacks=[CSVLogger(tmp_path / "unbroken.csv")])
    for _ in range(2):
        assert_same_run(run(tmp_path, callbacks=[Interrupt(), CSVLogger(log)]), unbroken)
        assert log.read_text() == (tmp_path / "unbroken.csv").read_text()


def test_early_stopping_restores_the_best_weights(tmp_path, capsys):
    def options():
        # Training moves away from these targets, so the first epoch is the best.
        stopping = EarlyStopping(patience=3, restore_best_weights=True)
        return dict(epochs=9, validation_data=(X, -Y), callbacks=[stopping])

    unbroken = run(None, **options())
    assert np.argmin(unbroken[1].history["val_loss"]) == len(unbroken[1].epoch) - 4
    kill(tmp_path, len(unbroken[1].epoch) - 1, **options())
    for message in ("Resuming", "a callback stopped the run"):
        assert_same_run(run(tmp_path, **options()), unbroken)
        assert message in capsys.readouterr().out


def test_lora(tmp_path):
    def make():
        model = small_model()
        model.layers[0].enable_lora(2)
        model.compile(GenericAdam(0.1), "mse")
        return model

    run(tmp_path, 2, make)
    assert_same_run(run(tmp_path, 4, make), run(None, 4, make))


def test_nan_leaves_the_good_checkpoint(tmp_path):
    def poison(epoch, logs):
        if epoch == 1:
            callback.model.weights[0].assign(np.full((4, 4), np.nan))

    callback = LambdaCallback(on_epoch_begin=poison)
    with pytest.warns(UserWarning, match="kernel' is not finite"):
        run(tmp_path, callbacks=[callback])
    opened = small_model(seed=3)
    opened.load_weights(tmp_path / "latest.weights.h5")
    assert_same(opened.weights, run(None, 1)[0].weights)
    assert_same_run(run(tmp_path), run(None))


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[:100])


@pytest.mark.parametrize("damage, part", [(flip, "data*"), (truncate, "data*"), (flip, "index")])
def test_damage_gives_the_checkpoint_before_or_an_error(damage, part, tmp_path):
    run(tmp_path, 3)
    assert sorted(path.stem for path in tmp_path.glob("*.index")) == ["ckpt-2", "ckpt-3"]
    damage(*tmp_path.glob(f"ckpt-3.{part}"))
    with pytest.warns(UserWarning, match="ckpt-3 is damaged"):
        assert_same_run(run(tmp_path), run(None))
    for path in tmp_path.glob(f"ckpt-*.{part}"):
        damage(path)
    with pytest.raises(ValueError, match=f"{tmp_path}/ckpt-4 is damaged"):
        run(tmp_path)


def test_a_damaged_list_of_checkpoints_does_no_harm(tmp_path):
    run(tmp_path, 2)
    (tmp_path / "checkpoint").write_bytes(b"model_checkpoint_pa\xff\x00")
    assert_same_run(run(tmp_path), run(None))


def other_activation():
    model = sgd_model()
    model.layers[1].activation = keras.activations.relu
    return model


def other_loss():
    model = sgd_model()
    model.compile(model.optimizer, "mae")
    return model


def test_a_schedule_without_a_config(tmp_path):
    class Halves(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1 * 0.5 ** keras.ops.cast(step, "float32")

    def make():
        return small_model(GenericAdam(Halves()))

    run(tmp_path, 1, make)
    assert_same_run(run(tmp_path, 2, make), run(None, 2, make))


def test_another_runs_folder_is_refused(tmp_path):
    run(tmp_path, 1)
    wider = keras.Sequential([keras.Input((4,)), keras.layers.Dense(5), keras.layers.Dense(4)])
    wider.compile(keras.optimizers.SGD(0.1, 0.9), "mse")
    for model, difference in [
        (sgd_model(0.5), r"`learning_rate` of the optimizer is 0.5, not 0.1"),
        (small_model(keras.optimizers.SGD(0.1)), "`momentum` of the optimizer is 0.0, not 0.9"),
        (small_model("adam"), "the optimizer is 'Adam', not 'SGD'"),
        (other_loss(), "the loss is 'mae', not 'mse'"),
        (other_activation(), "`activation` of layer . is 'relu', not 'tanh'"),
        (wider, r"weight 0 is .*\(4, 5\)', not .*\(4, 4\)"),
    ]:
        before = model.get_weights()
        with pytest.raises(ValueError, match=difference):
            run(tmp_path, make=lambda model=model: model)
        assert_same(model.weights, before)


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_second_run_is_refused(is_remote, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.3)
    folder = f"ram://{tmp_path.name}/run" if is_remote else tmp_path

    def second(epoch, logs):
        with pytest.raises(ValueError, match="Another run is using"):
            run(folder)

    run(folder, 2, callbacks=[LambdaCallback(on_epoch_end=second)])
    tf.io.write_file(f"{folder}/lease", "of a run that was killed")
    resumed = run(folder, make=lambda: sgd_model(seed=7))
    assert_same_run(resumed, run(None))


def test_a_run_that_lost_its_lease_saves_nothing(tmp_path):
    folder, theirs = f"ram://{tmp_path.name}/run", f"lease-{'0' * 32}"

    def take_over(epoch, logs):
        (ours,) = tf.io.gfile.listdir(folder)
        tf.io.gfile.rename(f"{folder}/{ours}", f"{folder}/{theirs}")

    with pytest.raises(ValueError, match="Another run is using"):
        run(folder, callbacks=[LambdaCallback(on_epoch_end=take_over)])
    assert tf.io.gfile.listdir(folder) == [theirs]


@pytest.mark.parametrize(
    "name, message", [("run[lr=0.1]", r"free of `\[`"), ("read-only/run", "may write to")]
)
def test_an_unusable_folder_is_refused_before_training(name, message, tmp_path, monkeypatch):
    (tmp_path / "read-only").mkdir(0o555)
    if os.geteuid() == 0:  # Root may write anywhere.
        monkeypatch.setattr(os, "access", lambda path, mode: bool(os.stat(path).st_mode & 0o200))
    model = sgd_model()
    with pytest.raises(ValueError, match=f"`checkpoint_dir` must be .*{message}"):
        run(tmp_path / name, make=lambda: model)
    assert int(model.optimizer.iterations) == 0 and not (tmp_path / name).exists()


def run_to(epochs, folder, **options):
    """The run of each `tests/data/distribute_N`, after two epochs or, from version 3, 7 batches."""
    model = small_model(GenericAdam(0.01, gradient_accumulation_steps=4))
    data = tf.data.Dataset.from_tensor_slices(batches(5)).batch(8).repeat()
    return model, distribute.fit(
        model, data, epochs, 3, checkpoint_dir=folder, verbose=0, **options
    )


@pytest.mark.parametrize("version, place", [(1, "epoch 2"), (2, "epoch 2"), (3, "batch 1 of")])
def test_a_released_checkpoint_resumes(version, place, tmp_path, capsys):
    shutil.copytree(ROOT / f"tests/data/distribute_{version}", tmp_path / "released")
    (resumed, history), (unbroken, whole) = run_to(4, tmp_path / "released"), run_to(4, None)
    (said,) = [line for line in capsys.readouterr().out.splitlines() if "batches read" not in line]
    assert said.startswith(f"Resuming at epoch 3, from the checkpoint of {place}")
    assert history.epoch == [0, 1, 2, 3]
    assert history.history["loss"] == pytest.approx(whole.history["loss"], rel=1e-5)
    assert_close(resumed.weights, unbroken.get_weights())


def test_a_truncated_version_1_file_is_named(tmp_path):
    truncate(shutil.copy(ROOT / "tests/data/distribute_1/latest.weights.h5", tmp_path / "x"))
    (tmp_path / "x").rename(tmp_path / "latest.weights.h5")
    with pytest.raises(ValueError, match="latest.weights.h5 is damaged"):
        run_to(4, tmp_path)


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="not in this Keras")
@pytest.mark.parametrize("wrap", [lambda inner: inner, keras.optimizers.LossScaleOptimizer])
def test_the_optimizers_inside_a_multi_optimizer_resume(wrap, tmp_path):
    def make():
        routes = keras.optimizers.OptimizerMap(GenericAdam(), {".*bias": keras.optimizers.Adam()})
        return small_model(wrap(keras.optimizers.MultiOptimizer(routes)))

    run(tmp_path, 1, make)
    assert_same_run(run(tmp_path, 2, make), run(None, 2, make))
