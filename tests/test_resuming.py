"""A loaded file resumes its run or starts a new one. `build`, or else the rate, tells which."""

import pickle
import subprocess
import sys

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    apply,
    assert_close,
    assert_same,
    no_warnings,
    one_warning,
    small_model,
    tensorflow_only,
    train,
    value,
)
from keras.optimizers.schedules import (
    CosineDecay,
    CosineDecayRestarts,
    LearningRateSchedule,
    PiecewiseConstantDecay,
    PolynomialDecay,
)
from loading import checkpoint, each_file, weights_file

from tf_generic_adam import GenericAdam


class Unsaveable(LearningRateSchedule):
    def __init__(self, rate):
        self.rate = rate

    def __call__(self, step):
        return self.rate


def assert_go_on_alike(*models):
    for model in models:
        train(model, 2, start=3)
    assert_same(models[0].weights, models[1].weights)


def after_updates(count, optimizer):
    """A model whose optimizer is built and has made updates, more quickly than by `fit`."""
    model = small_model(optimizer)
    model.optimizer.build(model.weights)
    for _ in range(count):
        apply(model.optimizer, [np.ones(w.shape) for w in model.weights], model.weights)
    return model


def assert_same_moments(model, other):
    for ours, theirs in zip(model.weights, other.weights):
        assert_same(model.optimizer.moments(ours), other.optimizer.moments(theirs))


other_rates = pytest.mark.parametrize(
    "old, new, names",
    [
        (1e-2, 1e-5, "0.01 .* 1e-05"),
        (1e-2, CosineDecay(1e-2, 9), "0.01 .* CosineDecay"),
        (CosineDecay(1e-2, 3), CosineDecay(1e-2, 9), "decay_steps=3.*decay_steps=9"),
        (Unsaveable(0.5), Unsaveable(0.25), "rate=0.5.*rate=0.25"),
    ],
)


@each_file
@other_rates
def test_not_built_at_another_rate_is_a_new_run(save, old, new, names, tmp_path):
    model, tuned, control = (small_model(GenericAdam(rate)) for rate in (old, new, new))
    model.optimizer.beta_1 = 0.5
    train(model, 3)
    control.set_weights(model.get_weights())
    with one_warning(f"starts a new run.*{names}.*optimizer.build"):
        save(model, tmp_path)(tuned)
        tuned.optimizer.build(tuned.trainable_variables)
    assert_go_on_alike(tuned, control)


@each_file
@other_rates
def test_built_at_another_rate_resumes_at_that_rate(save, old, new, names, tmp_path):
    model, tuned = after_updates(3, GenericAdam(old)), after_updates(1, GenericAdam(new))
    model.optimizer.beta_1 = 0.5
    with one_warning(f"resumes.*{names}.*optimizer.reset"):
        save(model, tmp_path)(tuned)
    assert_same_moments(tuned, model)
    assert (int(tuned.optimizer.iterations), tuned.optimizer.beta_1) == (3, 0.5)
    expected = float(new(3)) if callable(new) else new
    assert float(tuned.optimizer.learning_rate) == pytest.approx(expected)
    with no_warnings():
        save(tuned, tmp_path)(tuned)


def wrapped(rate):
    model = small_model(keras.optimizers.LossScaleOptimizer(GenericAdam(rate)))
    model.optimizer.build(model.weights)
    return model


def test_another_rate_inside_a_wrapper_that_loads_by_position(tmp_path):
    model, tuned = wrapped(0.5), wrapped(0.25)
    train(model, 3)
    with one_warning("resumes.*0.5 .* 0.25"):
        weights_file(model, tmp_path)(tuned)
    inner = tuned.optimizer.inner_optimizer
    assert (int(inner.iterations), float(inner.learning_rate)) == (3, 0.25)


def test_backup_and_restore_with_a_longer_schedule(tmp_path):
    class Crash(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 5:
                raise KeyboardInterrupt

    crashed, resumed = (small_model(GenericAdam(CosineDecay(0.1, steps))) for steps in (32, 48))
    with pytest.raises(KeyboardInterrupt):
        train(crashed, 4, epochs=8, callbacks=[keras.callbacks.BackupAndRestore(tmp_path), Crash()])
    with one_warning("decay_steps=32.*decay_steps=48"):
        train(resumed, 4, epochs=12, callbacks=[keras.callbacks.BackupAndRestore(tmp_path)])
    assert int(resumed.optimizer.iterations) == 48


@each_file
@pytest.mark.parametrize(
    "schedule, rate",
    [
        (CosineDecay(0.5, 6), "0.25"),
        (CosineDecayRestarts(0.5, 3), "0.5"),
        (PiecewiseConstantDecay([1, 1000, 1001], [0.5, 0.0, 0.5, 0.0]), "0"),
    ],
)
def test_a_resumed_schedule_says_where_it_is(save, schedule, rate, tmp_path):
    model, other = after_updates(3, GenericAdam(schedule)), small_model(GenericAdam(schedule))
    with one_warning(f"after update 3, .* rate {rate}[.0-9]* If.*optimizer.build.*optimizer.reset"):
        save(model, tmp_path)(other)
        other.optimizer.build(other.weights)
    assert_same_moments(other, model)


class Table(LearningRateSchedule):
    """Fails past its end."""

    def __call__(self, step):
        return [0.5, 0.25, 0.125][int(step)]


@each_file
@pytest.mark.parametrize(
    "old, new, built",
    [
        (CosineDecay(0.5, 3), CosineDecay(0.5, 3), False),
        (0.5, PolynomialDecay(0.5, 2, 0.0), True),
        (Table(), Table(), False),
        (0.5, 0.5, False),
    ],
)
def test_no_run_goes_on_at_a_rate_of_zero(save, old, new, built, tmp_path):
    model, tuned = after_updates(3, GenericAdam(old)), small_model(GenericAdam(new))
    if old == new == 0.5:
        model.optimizer.learning_rate = 0.0
    if built:
        tuned.optimizer.build(tuned.weights)
    with one_warning("starts a new run.*3 updates.*stay at 0"):
        save(model, tmp_path)(tuned)
    apply(tuned.optimizer, [-np.ones(w.shape) for w in tuned.weights], tuned.weights)
    np.testing.assert_allclose(value(tuned.weights[0]) - value(model.weights[0]), 0.5, 1e-5)


@each_file
def test_built_at_the_same_rate_resumes_even_a_finished_decay(save, tmp_path):
    model, other = (after_updates(count, GenericAdam(CosineDecay(0.5, 3))) for count in (3, 0))
    model.save(tmp_path / "model.keras")
    with no_warnings():
        save(model, tmp_path)(other)
        loaded = keras.models.load_model(tmp_path / "model.keras")
    for each in (other, loaded):
        assert_same(each.optimizer.variables, model.optimizer.variables)


@tensorflow_only
def test_distribute_fit_resumes_a_finished_decay_in_silence(tmp_path):
    from tf_generic_adam import distribute

    for epochs in (1, 2):
        model = small_model(GenericAdam(CosineDecay(0.5, 1)))
        with no_warnings():
            data = np.ones((2, 4)), np.ones((2, 4))
            distribute.fit(model, data, epochs=epochs, checkpoint_dir=tmp_path, verbose=0)
    assert int(model.optimizer.iterations) == 2


@pytest.mark.parametrize(
    "save, make",
    [
        (weights_file, lambda: GenericAdam(0.5)),
        (weights_file, lambda: GenericAdam(0.125)),
        (weights_file, keras.optimizers.Adam),
        (weights_file, lambda: None),
        pytest.param(checkpoint, lambda: GenericAdam(0.5), marks=tensorflow_only),
    ],
)
def test_a_file_whose_optimizer_was_never_built_leaves_the_state(save, make, tmp_path):
    model, source = after_updates(3, GenericAdam(0.5)), small_model(make(), seed=9)
    model.optimizer.learning_rate = 0.25
    before, load = [value(v) for v in model.optimizer.variables], save(source, tmp_path)
    with one_warning("keeps its step, its moments and its rate"):
        load(model)
    assert_same(model.weights, source.weights)
    assert_same(model.optimizer.variables, before)
    with no_warnings():
        load(after_updates(0, GenericAdam(0.5)))


@tensorflow_only
@pytest.mark.parametrize("options", [{}, dict(gradient_accumulation_steps=2)])
def test_an_asynchronous_checkpoint_holds_one_steps_state(options, tmp_path):
    import threading

    import tensorflow as tf

    training_went_on = threading.Event()

    class Slow(tf.Module):
        """Holds the writer back before it looks at the optimizer."""

        def _trackable_children(self, *args, **kwargs):
            if threading.current_thread() is not threading.main_thread():
                training_went_on.wait(60)
            return {}

    def run(calls):
        # Keras' own variables can be saved asynchronously only once.
        return update(tf.Variable([1.0, 2.0]), GenericAdam(0.5, **options), calls)

    def update(weight, optimizer, calls):
        for _ in range(calls):
            optimizer.apply([tf.ones(2)], [weight])
        return weight, optimizer

    # Saved before `build`, then inside an accumulation window, then at the end of one.
    weight, optimizer = run(0)
    saver = tf.train.Checkpoint(a=Slow(), weight=weight, optimizer=optimizer)
    for calls in (0, 3, 6):
        training_went_on.clear()
        path = saver.save(tmp_path / "run", tf.train.CheckpointOptions(enable_async=True))
        update(weight, optimizer, 3)
        training_went_on.set()
        saver.sync()
        loaded, expected = run(0), run(calls)
        with no_warnings():
            tf.train.Checkpoint(weight=loaded[0], optimizer=loaded[1]).read(path).expect_partial()
        for x, each in (loaded, expected):
            each.build([x])
        assert_same(*([x, *each.variables] for x, each in (loaded, expected)))


@tensorflow_only
@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="not in this Keras")
def test_the_way_to_checkpoint_a_multi_optimizer(tmp_path):
    import tensorflow as tf

    def multi():
        routes = keras.optimizers.OptimizerMap(GenericAdam(0.5), {".*bias": GenericAdam(0.25)})
        return keras.optimizers.MultiOptimizer(routes)

    def whole(model):
        return tf.train.Checkpoint(model=model, optimizers=list(model.optimizer.optimizers))

    model, other = after_updates(3, multi()), after_updates(0, multi())
    whole(other).read(whole(model).write(str(tmp_path / "run"))).expect_partial()
    assert_same(other.optimizer.variables, model.optimizer.variables)


def test_the_way_to_set_a_loss_scale_optimizers_weights():
    model, other = wrapped(0.5), wrapped(0.5)
    train(model, 3)
    other.optimizer.set_weights([v.numpy() for v in model.optimizer.variables])
    other.optimizer.inner_optimizer.set_weights(model.optimizer.inner_optimizer.get_weights())
    assert_same(other.optimizer.variables, model.optimizer.variables)


@each_file
@pytest.mark.parametrize("rate", [0.1, 0.03], ids=["first", "latest"])
def test_the_first_and_the_latest_rate_resume_again_and_again(save, rate, tmp_path):
    model, second, third = (small_model(GenericAdam(each)) for each in (0.1, rate, 0.1))
    train(model, 3)
    model.optimizer.learning_rate = 0.03
    with no_warnings():
        save(model, tmp_path)(second)
        assert_go_on_alike(model, second)
        save(second, tmp_path)(third)
        assert_go_on_alike(model, third)


@pytest.mark.parametrize("old", [0.1, CosineDecay(0.1, 100), Unsaveable(0.1)])
def test_a_number_can_be_assigned_after_loading(old, tmp_path):
    model, tuned = small_model(GenericAdam(old)), small_model(GenericAdam(old))
    train(model, 3)
    with one_warning("after update 3") if callable(old) else no_warnings():
        weights_file(model, tmp_path)(tuned)
    tuned.optimizer.learning_rate = 0.0
    train(tuned, 1)
    assert_same(tuned.weights, model.weights)
    assert int(tuned.optimizer.iterations) == 4


@each_file
def test_numbers_assigned_since_the_save_are_undone(save, tmp_path):
    model, control = (small_model(GenericAdam(0.1, weight_decay=0.1)) for _ in range(2))
    for each in (model, control):
        each.optimizer.epsilon = 0.25
        train(each, 3)
    load, optimizer = save(model, tmp_path), model.optimizer
    optimizer.beta_1, optimizer.epsilon, optimizer.learning_rate = 0.1, 1.0, 0.7
    load(model)
    assert (optimizer.beta_1, optimizer.epsilon) == (0.9, 0.25)
    assert_go_on_alike(model, control)


@each_file
def test_a_weight_decay_that_was_none_is_undone_too(save, tmp_path):
    model, control = (after_updates(3, GenericAdam(0.1)) for _ in range(2))
    load = save(model, tmp_path)
    model.optimizer.weight_decay = 0.5
    train(model, 1)
    load(model)
    assert model.optimizer.weight_decay is None
    for each in (model, control):
        train(each, 2)
    # The compiled step now decays by 0, which may round in another way.
    assert_close(model.weights, map(value, control.weights), 1e-6)


def named_model(optimizer):
    layers = [keras.layers.Dense(4, kernel_initializer="ones", name=name) for name in "ab"]
    model = keras.Sequential([keras.Input((4,)), *layers], name="model")
    model.compile(optimizer, "mse")
    model.optimizer.build(model.trainable_variables)
    return model


@pytest.mark.parametrize("assigned, applied", [(None, 0.5), (0.25, 0.25)])
def test_after_a_state_tree_the_optimizer_applies_what_it_reports(assigned, applied):
    model, other, control = (
        named_model(GenericAdam(weight_decay=w)) for w in (0.001, 0.5, applied)
    )
    if assigned:
        model.optimizer.weight_decay = assigned
    other.set_state_tree(model.get_state_tree("numpy_array"))
    assert other.optimizer.weight_decay == other.optimizer.get_config()["weight_decay"] == applied
    assert_go_on_alike(other, control)


ON_ANOTHER_BACKEND = """
import pickle, sys, keras, tf_generic_adam
model = keras.models.load_model(sys.argv[1] + "/model.keras")
pickle.dump(model.get_state_tree("numpy_array"), open(sys.argv[1] + "/tree", "wb"))
"""


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_the_numpy_backend_loads_a_model_and_has_the_same_state_tree(
    state_dtype, tmp_path, monkeypatch
):
    """A state tree is what `OrbaxCheckpoint` saves."""
    pytest.importorskip("jax", reason="Keras' NumPy backend needs it")
    model = named_model(GenericAdam(0.1, state_dtype=state_dtype))
    train(model, 3)
    model.save(tmp_path / "model.keras")
    monkeypatch.setenv("KERAS_BACKEND", "numpy")
    subprocess.run([sys.executable, "-c", ON_ANOTHER_BACKEND, tmp_path], check=True)
    tree = pickle.loads((tmp_path / "tree").read_bytes())
    other = named_model(GenericAdam(0.1, state_dtype=state_dtype))
    other.set_weights(model.get_weights())
    other.set_state_tree({"optimizer_variables": tree["optimizer_variables"]})
    assert_go_on_alike(model, other)


def lora_model():
    model = small_model()
    model.layers[0].enable_lora(2)
    model.compile(GenericAdam(0.1), "mse")
    return model


@pytest.mark.parametrize("built", [False, True])
def test_lora_adapters_that_keras_has_zeroed_get_no_stale_moments(built, tmp_path):
    model, resumed = lora_model(), lora_model()
    train(model, 3)
    if built:
        train(resumed, 1)
    with one_warning("2 LoRA adapters"):
        weights_file(model, tmp_path)(resumed)
        resumed.optimizer.build(resumed.trainable_variables)
    for ours, theirs in zip(resumed.trainable_variables, model.trainable_variables):
        expected = [value(m) * ("lora" not in ours.name) for m in model.optimizer.moments(theirs)]
        assert_same(resumed.optimizer.moments(ours), map(keras.ops.array, expected))


def lists(model, folder):
    def load(other):
        other.set_weights(model.get_weights())
        other.optimizer.build(other.trainable_variables)
        other.optimizer.set_weights(model.optimizer.get_weights())

    return load


@pytest.mark.parametrize("save", [lists, pytest.param(checkpoint, marks=tensorflow_only)])
@pytest.mark.parametrize("built", [False, True])
def test_the_ways_to_resume_lora_exactly(save, built, tmp_path):
    model, resumed = lora_model(), lora_model()
    train(model, 3)
    if built:
        resumed.optimizer.build(resumed.trainable_variables)
    with no_warnings():
        save(model, tmp_path)(resumed)
        assert_go_on_alike(model, resumed)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="needs TensorFlow")
def test_a_checkpoint_of_the_variables_themselves_and_its_status(tmp_path):
    import tensorflow as tf

    model, other = named_model(GenericAdam(0.1)), named_model(GenericAdam(0.1))
    train(model, 3)
    for content in (lambda optimizer: optimizer.variables, lambda optimizer: optimizer):
        other.optimizer.reset()
        path = tf.train.Checkpoint(v=content(model.optimizer)).write(str(tmp_path / "v"))
        tf.train.Checkpoint(v=content(other.optimizer)).read(path).assert_consumed()
        assert_same(other.optimizer.variables, model.optimizer.variables)
    assert int(other.optimizer.iterations) == 3


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(
    "other",
    [keras.optimizers.Adam, lambda: keras.optimizers.LossScaleOptimizer(GenericAdam())],
    ids=["stock", "wrapper"],
)
def test_the_weights_load_under_an_optimizer_that_goes_by_position(other, built, tmp_path):
    def new_model(optimizer):
        model = keras.Sequential([keras.Input((200,)), keras.layers.Dense(170)])
        model.compile(optimizer, "mse")
        return model

    model, loaded = new_model(GenericAdam()), new_model(other())
    for each in (model, loaded) if built else (model,):
        each.optimizer.build(each.trainable_variables)
    weights_file(model, tmp_path)(loaded)
    assert_same(loaded.weights, model.weights)


def test_zeroing_the_variables_drops_a_state_that_waits_for_build(tmp_path):
    model, loaded, control = (small_model(GenericAdam(0.1)) for _ in range(3))
    train(model, 3)
    control.set_weights(model.get_weights())
    weights_file(model, tmp_path)(loaded)
    with pytest.raises(ValueError, match="must already be built"):
        loaded.optimizer.get_weights()
    for variable in loaded.optimizer.variables:
        variable.assign(keras.ops.zeros(variable.shape))
    loaded.optimizer.learning_rate = 0.1
    assert_go_on_alike(loaded, control)
