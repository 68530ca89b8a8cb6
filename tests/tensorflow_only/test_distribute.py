"""`distribute.fit`, `evaluate` and `predict` in one process, and what they refuse."""

import distributed_cases as cases
import keras
import numpy as np
import pytest
import tensorflow as tf
from distributed_cases import NUMBERS, PIXELS, Way
from helpers import assert_close, assert_same, batches, small_model

from tf_generic_adam import GenericAdam, distribute


@pytest.fixture
def mirrored():
    return distribute.get_strategy(cpu_replicas=2)


def dataset(count=4):
    return tf.data.Dataset.from_tensor_slices(batches(count)).batch(8)


@pytest.mark.parametrize(
    "name", ["own_data", "stock", "arrays", "gan", "synchronized", *cases.SUBTLE]
)
def test_two_replicas_equal_one_process(mirrored, name):
    case = (cases.CASES | cases.SUBTLE | cases.AMONG_WORKERS)[name]
    cases.assert_equal(case(Way(mirrored)), cases.expected(name))


def test_collectives_as_between_gpus(strategy):
    cases.assert_bfloat16(cases.bfloat16(Way(strategy)))
    for name in ("whole_batch_losses", "two_optimizers"):
        cases.assert_equal(cases.CASES[name](Way(strategy)), cases.expected(name))


def test_one_replica_runs_keras_own_function():
    way = Way(distribute.get_strategy(cpu_replicas=1))
    cases.assert_equal(cases.py_dataset(way), cases.expected("py_dataset"))
    with way.scope():
        model = cases.dense(3, loss="mse", metrics=[Largest()], jit_compile=True)
    with Way().scope():
        single = cases.dense(3, loss="mse", metrics=[Largest()])
    examples = cases.slices(NUMBERS, PIXELS)
    cases.assert_equal(way.fit(model, way.own(examples)), Way().fit(single, Way().own(examples)))


def test_dropout_and_batch_statistics(mirrored):
    cases.assert_random_layers(cases.random_layers(Way(mirrored)))


def test_no_replica_sees_the_seed_of_the_next_round(mirrored):
    def losses():
        with Way(mirrored).scope():
            model = small_model()
            model.add(keras.layers.Dropout(0.2))
            model.compile(keras.optimizers.SGD(0.0), "mse")
        return distribute.fit(model, dataset(), 100, verbose=0).history

    assert losses() == losses()


@pytest.mark.parametrize(
    "kind, options, scales",
    [
        (keras.optimizers.SGD, {}, False),
        (GenericAdam, {"gradient_accumulation_steps": 2}, False),
        (GenericAdam, {"use_ema": True, "ema_overwrite_frequency": 2}, True),
    ],
)
def test_a_round_has_one_collective_and_each_replica_its_own_gradient(
    strategy, kind, options, scales
):
    graphs, devices = [], []

    class Watched(kind):
        def apply(self, gradients, trainable_variables):
            graphs.append(tf.compat.v1.get_default_graph())
            devices.append(gradients[0].device[-5:])
            super().apply(gradients, trainable_variables)

    with strategy.scope():
        optimizer = Watched(**options)
        model = small_model(
            keras.optimizers.LossScaleOptimizer(optimizer) if scales else optimizer, metrics=["mae"]
        )
    distribute.fit(model, dataset(2), verbose=0)
    graph = graphs[0].outer_graph
    graph = (graph.outer_graph if scales else graph).as_graph_def()
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    assert [node.op for node in nodes if "Collective" in node.op] == ["CollectiveReduceV2"] * 2
    assert devices == ["CPU:0", "CPU:1"]
    for weight in model.weights:
        assert_same(weight.value.values[:1], weight.value.values[1:])


@pytest.mark.filterwarnings("ignore:.*ran out")
@pytest.mark.parametrize("steps, endless", [(3, False), (3, True)])
def test_steps_per_epoch_walks_the_data_as_keras_does(mirrored, steps, endless):
    with mirrored.scope():
        model = small_model("sgd")
    single, data = small_model("sgd"), dataset().repeat(None if endless else 1)
    distribute.fit(model, data, epochs=4, steps_per_epoch=steps, verbose=0)
    single.fit(data, epochs=4, steps_per_epoch=steps, verbose=0, shuffle=False)
    assert_close(model.weights, single.get_weights())


def test_callbacks_and_progress(mirrored, tmp_path, capsys):
    with mirrored.scope():
        model = small_model("sgd", steps_per_execution=3)
    seen, evaluated = [], []
    callbacks = [
        keras.callbacks.EarlyStopping("val_loss", min_delta=9),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: seen.append(model.optimizer.iterations.numpy()),
            on_epoch_end=lambda *_: evaluated.append(model.evaluate(*batches(2), verbose=0)),
        ),
    ]
    history = distribute.fit(model, dataset(), 9, validation_data=batches(2), callbacks=callbacks)
    assert history is model.history and history.epoch == [0, 1] and seen == [3, 4, 7, 8]
    assert "4/4" in capsys.readouterr().out
    assert (tmp_path / "log.csv").read_text().startswith("epoch,loss,val_loss")
    assert history.history["val_loss"] == pytest.approx(evaluated)
    # The model is as Keras left it.
    assert model.distribute_strategy is mirrored and model.train_function is None
    assert model.evaluate(*batches(2), verbose=0) == pytest.approx(evaluated[1])


def test_shuffled_arrays_and_generators(mirrored):
    with mirrored.scope():
        model = small_model("sgd")
    x, y = batches(2)
    distribute.fit(model, (x, y), batch_size=4, verbose=0)
    single = small_model("sgd")
    single.fit(x, y, batch_size=4, verbose=0, shuffle=False)
    assert not np.allclose(model.get_weights()[0], single.get_weights()[0], atol=1e-6)
    single.set_weights(model.get_weights())
    distribute.fit(model, (batch for batch in dataset().as_numpy_iterator()), verbose=0)
    single.fit(dataset(), verbose=0, shuffle=False)
    assert_close(model.weights, single.get_weights())


def test_predictions_from_own_data_come_round_by_round(mirrored):
    with mirrored.scope():
        model = small_model()
    own = distribute.predict(model, lambda _: cases.slices(NUMBERS).batch(5), verbose=0)
    with_targets = distribute.predict(model, (NUMBERS, PIXELS), verbose=0)
    assert_close([own, with_targets], [model(NUMBERS)] * 2)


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
        model.compile(keras.optimizers.SGD(0.0))
    data = tf.data.Dataset.from_tensors(tf.zeros((1, 4)))
    for given in (data, lambda context: data):
        first, second = distribute.fit(model, given, 2, verbose=0).history["loss"]
        assert 0 < first != second > 0


class Largest(keras.Metric):
    def __init__(self):
        super().__init__(name="largest")
        self.value = self.add_variable((), "zeros", name="value")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(keras.ops.maximum(self.value, keras.ops.max(y_pred)))

    def result(self):
        return self.value


def with_step(extra):
    """A model whose step does `extra` after Keras' own."""

    class Custom(keras.Sequential):
        def train_step(self, data):
            logs = super().train_step(data)
            extra(self, data)
            return logs

    model = Custom([keras.Input((4,)), keras.layers.Dense(4)])
    model.compile("sgd", "mse")
    model.plain = tf.Variable(0)
    return model


def stateful():
    return keras.Sequential([keras.Input((4, 1), 2), keras.layers.SimpleRNN(2, stateful=True)])


def in_a_branch(model, data):
    bias = model.layers[0].bias
    tf.cond(data[0][0, 0] > 0, lambda: bias.assign(0 * bias), lambda: 1 * bias)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (lambda: dict(data="a file"), "Unrecognized data type"),
        (lambda: dict(data=batches(1) * 2), r"`data` must be `\(x, y\)`"),
        (lambda: dict(data=lambda context: [1]), "returns a tf.data.Dataset"),
        (lambda: dict(data=tf.data.Dataset.range(3)), r"\.batch\("),
        (lambda: dict(data=dataset().repeat()), "steps_per_epoch"),
        (lambda: dict(data=dataset().take(0)), "no batch"),
        (lambda: dict(validation_data=dataset().repeat()), "validation data never ends"),
        (lambda: dict(epochs=-1), "epochs=-1"),
        (lambda: dict(epochs=np.ones(8)), "Targets go in `data`"),
        (lambda: dict(model=stateful()), "`stateful=True`"),
        (lambda: dict(checkpoint_dir=__file__), "checkpoint_dir="),
        (lambda: dict(callbacks=[keras.callbacks.BackupAndRestore("x")]), "BackupAndRestore"),
        (lambda: dict(model=small_model()), "compile"),
        (lambda: dict(model=small_model("sgd", run_eagerly=True)), "run_eagerly"),
        (lambda: dict(model=small_model("sgd", metrics=[Largest()])), "metric 'largest'"),
        (lambda: dict(model=with_step(lambda m, _: m.plain.assign_add(1))), "plain `tf.Variable`"),
        (lambda: dict(model=with_step(in_a_branch)), "bias' inside a `tf.cond`"),
    ],
)
def test_refusals(mirrored, arguments, message):
    with mirrored.scope():
        given = dict(model=small_model("sgd"), data=dataset(), verbose=0) | arguments()
    before = given["model"].get_weights()
    with pytest.raises(ValueError, match=message):
        distribute.fit(**given)
    assert_same(given["model"].weights, before)
    assert given["model"].distribute_strategy is mirrored


def test_an_optimizer_from_outside_the_scope_is_refused(mirrored):
    optimizer = GenericAdam()
    with mirrored.scope():
        model = small_model(optimizer)
    with pytest.raises(ValueError, match="outside the model's strategy"):
        distribute.fit(model, dataset())
