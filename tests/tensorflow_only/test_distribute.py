"""`distribute.fit` in one process, and what it refuses."""

import json
import shutil

import distributed_cases as cases
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, assert_same, batches, small_model
from scripts import ROOT

from tf_generic_adam import GenericAdam, distribute


@pytest.fixture
def mirrored():
    return distribute.get_strategy(cpu_replicas=2)


def dataset(count=4):
    return tf.data.Dataset.from_tensor_slices(batches(count)).batch(8)


@pytest.mark.parametrize("name", cases.CASES)
def test_two_replicas_equal_one_process(mirrored, name):
    case = cases.CASES[name]
    cases.assert_equal(cases.distributed(mirrored, **case), cases.one_process(**case))


def test_model_compiled_with_xla():
    # Keras allows XLA for the model only with one replica.
    single = distribute.get_strategy(cpu_replicas=1)
    case = cases.CASES["own_data"] | {"jit": True}
    cases.assert_equal(cases.distributed(single, **case), cases.one_process(**case))


def test_dropout_and_batch_statistics(mirrored):
    cases.assert_random_layers(cases.random_layers(mirrored))


def test_synchronized_batch_normalization_equals_one_process(mirrored):
    def build():
        model = small_model()
        model.add(keras.layers.BatchNormalization(synchronized=True, momentum=0.5))
        model.compile(GenericAdam(0.01, epsilon=0.1), "mse")
        return model

    with mirrored.scope():
        model = build()
    single, data = build(), dataset().unbatch().batch(15)
    distribute.fit(model, data, verbose=0)
    single.fit(data, verbose=0, shuffle=False)
    assert_close(model.weights, single.get_weights())


@pytest.mark.filterwarnings("ignore:.*ran out")
@pytest.mark.parametrize("steps, endless", [(2, False), (3, False), (3, True)])
def test_steps_per_epoch_walks_the_data_as_keras_does(mirrored, steps, endless):
    with mirrored.scope():
        model = small_model(GenericAdam(0.01))
    single, data = small_model(GenericAdam(0.01)), dataset().repeat(None if endless else 1)
    distribute.fit(model, data, epochs=4, steps_per_epoch=steps, verbose=0)
    single.fit(data, epochs=4, steps_per_epoch=steps, verbose=0, shuffle=False)
    assert_close(model.weights, single.get_weights())


def test_callbacks_and_progress(mirrored, tmp_path, capsys):
    with mirrored.scope():
        model = small_model(GenericAdam(), steps_per_execution=3)
    seen = []
    callbacks = [
        keras.callbacks.EarlyStopping("val_loss", min_delta=9),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: seen.append(step)),
    ]
    history = distribute.fit(model, dataset(), 9, validation_data=batches(2), callbacks=callbacks)
    assert history.epoch == [0, 1] and seen == [2, 3, 2, 3]
    assert "4/4" in capsys.readouterr().out
    assert (tmp_path / "log.csv").read_text().startswith("epoch,loss,val_loss")
    assert history.history["val_loss"][1] == pytest.approx(model.evaluate(*batches(2), verbose=0))


@pytest.mark.parametrize("steps", [None, 3])
def test_resuming_ends_where_the_unbroken_run_does(mirrored, steps, tmp_path, monkeypatch):
    def run(folder, seed=0):
        keras.utils.set_random_seed(0)
        with mirrored.scope():
            model = small_model(seed=seed)
            model.add(keras.layers.Dropout(0.2))
            model.compile(GenericAdam(0.01, gradient_accumulation_steps=5, use_ema=True), "mse")
        data = dataset(6).unbatch().shuffle(48, seed=1).batch(8)
        plateau = keras.callbacks.ReduceLROnPlateau("loss", patience=3, min_delta=9)
        options = dict(steps_per_epoch=steps, callbacks=[plateau], checkpoint_dir=folder)
        return model, distribute.fit(model, data, 6, verbose=0, **options).history

    unbroken, history = run(tmp_path / "unbroken")
    saves = iter(range(3))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr("os.fsync", lambda file: next(saves))  # Dies in the fourth checkpoint.
        run(tmp_path / "broken")
    for _ in range(2):
        resumed, resumed_history = run(tmp_path / "broken", seed=7)
        assert_same(resumed.weights, unbroken.weights)
        assert resumed_history == history


def run_to(epochs, folder):
    """`tests/data/distribute_1` is what `run_to(2, folder)` wrote at checkpoint version 1."""
    model = small_model(GenericAdam(0.01, gradient_accumulation_steps=4))
    return model, distribute.fit(
        model, dataset(5).repeat(), epochs, 3, checkpoint_dir=folder, verbose=0
    )


def test_a_released_checkpoint_resumes(tmp_path):
    shutil.copytree(ROOT / "tests/data/distribute_1", tmp_path / "released")
    (resumed, history), (unbroken, _) = run_to(4, tmp_path / "released"), run_to(4, None)
    assert history.epoch == [0, 1, 2, 3]
    assert_close(resumed.weights, unbroken.get_weights())


def test_strings(mirrored):
    def build():
        keras.utils.set_random_seed(0)
        text = keras.Input((), dtype="string")
        words = keras.layers.TextVectorization(vocabulary=["a", "b"], output_mode="count")(text)
        model = keras.Model(text, keras.layers.Dense(1)(words))
        model.compile(GenericAdam(0.1, epsilon=0.1), "mse")
        return model

    with mirrored.scope():
        model = build()
    single = build()
    data = tf.data.Dataset.from_tensor_slices((["a b", "b b", "a", "c"], np.arange(4.0))).batch(3)
    distribute.fit(model, data, verbose=0)
    single.fit(data, verbose=0, shuffle=False)
    assert_close(model.weights, single.get_weights())


class Noisy(keras.Model):
    """Fails on an empty batch, uses Keras' global seed, and has a loss of its own."""

    def __init__(self):
        super().__init__()
        self.convolve = keras.layers.Conv1D(2, 1)

    def call(self, x):
        y = self.convolve(x[..., None] + keras.random.normal((1,)))
        self.add_loss(keras.ops.mean(y**2))
        return y


def test_subclassed_model_with_fewer_examples_than_replicas(mirrored):
    with mirrored.scope():
        model = Noisy()
        model.compile(GenericAdam(0.0))
    data = tf.data.Dataset.from_tensors(tf.zeros((1, 4)))
    for feed in (data, lambda context: data):
        first, second = distribute.fit(model, feed, 2, verbose=0).history["loss"]
        assert 0 < first != second > 0


class CustomStep(keras.Sequential):
    def train_step(self, data):
        return {}


@pytest.mark.parametrize(
    "arguments, message",
    [
        (lambda: dict(data=batches(1)), "`data` must be a batched tf.data.Dataset"),
        (lambda: dict(data=lambda context: [1]), "returns a tf.data.Dataset"),
        (lambda: dict(data=tf.data.Dataset.range(3)), r"\.batch\("),
        (lambda: dict(data=dataset().repeat()), "steps_per_epoch"),
        (lambda: dict(data=dataset().take(0)), "no batch"),
        (lambda: dict(validation_data=dataset().repeat()), "validation data never ends"),
        (lambda: dict(epochs=-1), "epochs=-1"),
        (lambda: dict(checkpoint_dir="gs://bucket"), "checkpoint_dir="),
        (lambda: dict(callbacks=[keras.callbacks.BackupAndRestore("x")]), "BackupAndRestore"),
        (lambda: dict(model=small_model()), "compile"),
        (lambda: dict(model=small_model("sgd", run_eagerly=True)), "run_eagerly"),
        (lambda: dict(model=(m := CustomStep(), m.compile("sgd", "mse"))[0]), "train_step"),
    ],
)
def test_refusals(mirrored, arguments, message):
    with mirrored.scope():
        model = small_model(GenericAdam())
    with pytest.raises(ValueError, match=message):
        distribute.fit(**(dict(model=model, data=dataset(), verbose=0) | arguments()))
    assert model.optimizer.iterations.numpy() == 0


def config(task=None, **jobs):
    return json.dumps({"cluster": jobs, "task": task or {"type": "worker", "index": 0}})


ONE = ["127.0.0.1:1"]


@pytest.mark.parametrize(
    "text, field",
    [
        ("{'cluster': 1}", "must be JSON"),
        ("[]", "`cluster` and `task`"),
        ('{"task": {}}', "`cluster`"),
        (json.dumps({"cluster": {"worker": ONE}}), "`task`"),
        (config(workers=ONE), "`cluster`.*'workers'"),
        (config(worker=ONE[0]), "`cluster.worker`"),
        (config(worker=["127.0.0.1"]), r"`cluster.worker\[0\]`"),
        (config(worker=ONE * 2), r"`cluster.worker\[1\]`"),
        (config(worker=ONE, ps=["127.0.0.1:2"]), "`cluster.chief`"),
        (config(chief=ONE, ps=["127.0.0.1:2"]), "`cluster.worker`"),
        (config({"type": "ps", "index": 0}, worker=ONE), "`task.type`"),
        (config({"type": "worker", "index": 1}, worker=ONE), "`task.index`"),
        (config({"type": "worker", "index": "0"}, worker=ONE), "`task.index`"),
    ],
)
def test_malformed_tf_config(text, field, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(ValueError, match=field):
        distribute.get_strategy()
