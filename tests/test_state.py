"""State that fits is never dropped, and state that does not fit is never applied."""

import copy
import pickle
import warnings

import keras
import numpy as np
import pytest
from helpers import (
    apply,
    assert_close,
    assert_same,
    everything,
    no_warnings,
    small_model,
    tensorflow_only,
    train,
    value,
    variables,
)
from reference import Reference

from tf_generic_adam import GenericAdam


def plain():
    return GenericAdam(0.05)


def in_8_bits():
    return GenericAdam(0.05, amsgrad=True, state_dtype="int8")


def via_keras(model, fresh, folder):
    model.save(folder / "model.keras")
    return keras.models.load_model(folder / "model.keras")


def via_weights(model, fresh, folder):
    model.save_weights(folder / "model.weights.h5")
    fresh.load_weights(folder / "model.weights.h5")
    return fresh


def via_weights_built(model, fresh, folder):
    train(fresh, 2, start=20)
    return via_weights(model, fresh, folder)


def via_weights_twice(model, fresh, folder):
    unbuilt = via_weights(model, fresh, folder)
    return via_keras(unbuilt, None, folder)


def via_checkpoint(model, fresh, folder):
    import tensorflow as tf

    path = tf.train.Checkpoint(model=model).save(str(folder / "checkpoint"))
    tf.train.Checkpoint(model=fresh).restore(path).expect_partial()
    return fresh


def via_checkpoint_built(model, fresh, folder):
    train(fresh, 2, start=20)
    return via_checkpoint(model, fresh, folder)


def via_pickle(model, fresh, folder):
    return pickle.loads(pickle.dumps(model))


def via_optimizer_copy(model, fresh, folder):
    fresh.set_weights(model.get_weights())
    fresh.compile(copy.deepcopy(pickle.loads(pickle.dumps(model.optimizer))), "mse")
    return fresh


def via_set_weights(model, fresh, folder):
    fresh.set_weights(model.get_weights())
    fresh.optimizer.build(fresh.trainable_variables)
    fresh.optimizer.set_weights(model.optimizer.get_weights())
    return fresh


def via_assign(model, fresh, folder):
    fresh.set_weights(model.get_weights())
    fresh.optimizer.build(fresh.trainable_variables)
    for ours, theirs in zip(fresh.optimizer.variables, model.optimizer.variables, strict=True):
        ours.assign(theirs.numpy())
    return fresh


FILES = [via_keras, via_weights, via_weights_built]
FILES += [
    pytest.param(via, marks=tensorflow_only) for via in (via_checkpoint, via_checkpoint_built)
]
OTHERS = [via_weights_twice, via_pickle, via_optimizer_copy, via_set_weights, via_assign]


def assert_goes_on_alike(model, resumed):
    for each in (model, resumed):
        train(each, 5, start=4)
    assert_same(resumed.weights, model.weights)
    assert int(resumed.optimizer.iterations) == int(model.optimizer.iterations)


@pytest.mark.parametrize("via", FILES + OTHERS)
@pytest.mark.parametrize(
    "make, dtype", [(plain, None), (everything, "bfloat16"), (in_8_bits, None)]
)
def test_training_goes_on_exactly(via, make, dtype, tmp_path):
    model = small_model(make(), dtype)
    train(model, 4)
    with no_warnings():
        warnings.filterwarnings("ignore", ".* resumes the saved run after update 1, where its sch")
        assert_goes_on_alike(model, via(model, small_model(make(), dtype, seed=9), tmp_path))


@pytest.mark.parametrize("via", [via_keras, via_weights_built, via_optimizer_copy])
def test_inside_a_loss_scale_optimizer(via, tmp_path):
    model, fresh = (small_model(keras.optimizers.LossScaleOptimizer(plain())) for _ in range(2))
    train(model, 4)
    assert_goes_on_alike(model, via(model, fresh, tmp_path))


@pytest.mark.parametrize("via", FILES)
def test_numbers_changed_on_the_way_are_state(via, tmp_path):
    model = small_model(plain())
    train(model, 4)
    model.optimizer.learning_rate, model.optimizer.beta_1 = 0.2, 0.3
    assert_goes_on_alike(model, via(model, small_model(plain()), tmp_path))


def test_a_setting_chosen_for_the_new_run_stays(tmp_path):
    model = small_model(plain())
    train(model, 4)
    fresh = small_model(GenericAdam(0.05, beta_1=0.5, gradient_accumulation_steps=2))
    with no_warnings():
        optimizer = via_weights(model, fresh, tmp_path).optimizer
        optimizer.learning_rate = 0.25
        train(fresh, 2)
    assert (optimizer.beta_1, float(optimizer.learning_rate), int(optimizer.iterations)) == (
        0.5,
        0.25,
        5,
    )


@pytest.mark.parametrize("via", [via_keras, via_pickle, via_optimizer_copy])
def test_exclusions_and_multipliers_outlive_their_names(via, tmp_path):
    model = small_model()
    multipliers = {f"{model.layers[1].name}/": 0.1}
    optimizer = GenericAdam(0.05, weight_decay=2.0, learning_rate_multipliers=multipliers)
    optimizer.exclude_from_weight_decay(var_list=[model.weights[0]])
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model.compile(optimizer, "mse")
    train(model, 4)
    assert_goes_on_alike(model, via(model, small_model(), tmp_path))


def test_exclusions_of_an_optimizer_that_was_never_built(tmp_path):
    model = small_model(GenericAdam(0.05, weight_decay=2.0))
    model.optimizer.exclude_from_weight_decay(var_list=[model.weights[0]])
    assert_goes_on_alike(model, via_keras(model, None, tmp_path))


def test_backup_and_restore(tmp_path):
    class Crash(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise KeyboardInterrupt

    unbroken, crashed, resumed = (small_model(everything()) for _ in range(3))
    train(unbroken, 4, epochs=2)
    with pytest.raises(KeyboardInterrupt):
        train(crashed, 4, epochs=2, callbacks=[keras.callbacks.BackupAndRestore(tmp_path), Crash()])
    train(resumed, 4, epochs=2, callbacks=[keras.callbacks.BackupAndRestore(tmp_path)])
    assert_same(resumed.weights, unbroken.weights)


def assert_ignored(load, model, message):
    """`load()` gives `model`'s weights, a fresh optimizer, and one warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loaded = load()
        loaded.optimizer.build(loaded.trainable_variables)
    (text,) = [str(w.message) for w in caught if "Skipping the saved state" in str(w.message)]
    assert message in text
    assert_same(loaded.weights, model.weights)
    assert int(loaded.optimizer.iterations) == 0
    assert not any(value(v).any() for v in loaded.optimizer.variables if "momentum" in v.name)
    return loaded


@pytest.mark.parametrize("via", [via_weights, pytest.param(via_checkpoint, marks=tensorflow_only)])
@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(
    "other, message",
    [
        (lambda: keras.optimizers.Adam(0.5), "another kind of optimizer"),
        (lambda: GenericAdam(0.05, gradient_accumulation_steps=3), "gradient_accumulation_steps=3"),
    ],
)
def test_another_state_is_not_applied(via, built, other, message, tmp_path):
    model, fresh = small_model(other()), small_model(plain())
    train(model, 4)
    if built:
        fresh.optimizer.build(fresh.trainable_variables)
    loaded = assert_ignored(lambda: via(model, fresh, tmp_path), model, message)
    assert float(loaded.optimizer.learning_rate) == pytest.approx(0.05)


@pytest.mark.parametrize("wrap", [lambda inner: inner, keras.optimizers.LossScaleOptimizer])
def test_a_model_loads_after_a_layer_was_frozen(wrap, tmp_path):
    model = small_model()
    model.compile(wrap(GenericAdam(learning_rate_multipliers={model.layers[0].name: 0.1})), "mse")
    train(model, 2)
    model.layers[0].trainable = False
    assert_ignored(lambda: via_keras(model, None, tmp_path), model, "4 trainable variables, not 2")


@pytest.mark.parametrize("via", [via_keras, via_weights])
@pytest.mark.parametrize("wrap", [lambda inner: inner, keras.optimizers.LossScaleOptimizer])
def test_state_does_not_pass_to_another_layer_of_the_same_shape(via, wrap, tmp_path):
    model, fresh = small_model(wrap(plain())), small_model(wrap(plain()))
    model.layers[0].trainable = False
    train(model, 2)
    for each in (model, fresh):
        each.layers[0].trainable, each.layers[1].trainable = True, False
    assert_ignored(lambda: via(model, fresh, tmp_path), model, "it is for the variable")


@tensorflow_only
def test_a_checkpoint_inside_a_function_is_refused_rather_than_stale(tmp_path):
    import tensorflow as tf

    checkpoint = tf.train.Checkpoint(optimizer=plain())
    with pytest.raises(RuntimeError, match="outside the function"):
        tf.function(lambda: checkpoint.write(str(tmp_path / "checkpoint")))()


def test_a_newer_format_is_not_guessed_at():
    optimizer, store = GenericAdam(), {}
    optimizer.save_own_variables(store)
    header = store["generic_adam"].tobytes().replace(b'"version": 3', b'"version": 4')
    with pytest.warns(UserWarning, match="format version 4"):
        optimizer.load_own_variables(store | {"generic_adam": np.frombuffer(header, "uint8")})


def trained(optimizer, shapes, dtype="float32"):
    weights = variables([np.ones(shape) for shape in shapes], dtype)
    apply(optimizer, [np.ones(shape) for shape in shapes], weights)
    return optimizer


OTHER_VARIABLES = [([(2, 3)], "float32"), ([(3, 2), (4,)], "float32"), ([(2, 3), (4,)], "float16")]


@pytest.mark.parametrize("shapes, dtype", OTHER_VARIABLES)
@pytest.mark.parametrize("cls", [GenericAdam, keras.optimizers.Adam])
def test_set_weights_and_copies_raise_on_a_mismatch(cls, shapes, dtype):
    source, optimizer = trained(cls(0.5), shapes, dtype), trained(GenericAdam(), [(2, 3), (4,)])
    before = [value(v) for v in optimizer.variables]
    with pytest.raises(ValueError, match="`weights` must"):
        optimizer.set_weights(source.variables)
    assert_same(optimizer.variables, before)

    unbound = copy.copy(source) if cls is GenericAdam else GenericAdam.from_adam(source)
    with pytest.raises(ValueError, match="does not fit"):
        unbound.build(variables([np.ones((2, 3)), np.ones(4)]))
    assert not unbound.built


@pytest.mark.parametrize(
    "cls, options",
    [
        (keras.optimizers.Adam, {}),
        (keras.optimizers.Adam, dict(beta_1=0.0, amsgrad=True, clipnorm=1.0, use_ema=True)),
        (keras.optimizers.AdamW, dict(weight_decay=0.5, gradient_accumulation_steps=3)),
    ],
)
def test_from_adam_continues_the_run(cls, options):
    # With a tiny epsilon, the two algorithms agree.
    options = options | dict(learning_rate=0.125, beta_2=0.875, epsilon=1e-12)
    start = [np.ones((2, 3)), np.ones(4)]
    weights, stock = variables(start), cls(**options)
    stock.exclude_from_weight_decay(var_list=weights[1:])
    reference, random = Reference(start, decays=[True, False], **options), np.random.RandomState(0)
    optimizer = stock
    for call in range(12):
        if call == 5:
            optimizer, weights = GenericAdam.from_adam(stock), variables(map(value, weights))
        gradients = [random.normal(size=x.shape) for x in start]
        apply(optimizer, gradients, weights)
        reference.apply(gradients)
    assert_close(weights, reference.x)
    optimizer.finalize_variable_values(weights)
    assert_close(weights, reference.average if stock.use_ema else reference.x)


def test_from_adam_keeps_the_pace_of_a_schedule_under_accumulation():
    def moved(switch_at):
        rate = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
        weights = variables([np.zeros(2)])
        optimizer = keras.optimizers.Adam(rate, 0.5, 0.5, 1e-12, gradient_accumulation_steps=3)
        for call in range(9):
            if call == switch_at:
                optimizer = GenericAdam.from_adam(optimizer)
                copied = GenericAdam.from_config(optimizer.get_config())
                assert float(copied.learning_rate) == pytest.approx(0.25)
            apply(optimizer, [np.ones(2)], weights)
        return value(weights[0])

    np.testing.assert_allclose(moved(4), moved(None), rtol=1e-5)
