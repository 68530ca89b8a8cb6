"""What users do to an optimizer in the middle of its life: reset, reassign and rebuild."""

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    apply,
    assert_close,
    assert_same,
    compiled_apply,
    everything,
    native,
    no_warnings,
    one_warning,
    small_model,
    tensorflow_only,
    train,
    value,
    variables,
)
from reference import Reference

from tf_generic_adam import GenericAdam
from tf_generic_adam.schedules import BetaSchedule

SHAPES = [(3, 2), (5,), (200, 200)]


def gradients(seed, shapes=SHAPES):
    return [np.random.RandomState(seed).randint(1, 99, shape) / 16 - 3.03125 for shape in shapes]


def zero(each):
    for variable in each:
        variable.assign(np.zeros(variable.shape))


def zero_everything(optimizer):
    zero(optimizer.variables)
    optimizer.learning_rate = 0.01


def zero_moments_and_step(optimizer):
    zero(v for v in optimizer.variables if "momentum" in v.name or "velocity" in v.name)
    optimizer.iterations.assign(0)


@pytest.mark.parametrize("restart", [zero_everything, zero_moments_and_step, GenericAdam.reset])
@pytest.mark.parametrize(
    "options",
    [{}, dict(initial_accumulator_value=0.5, amsgrad=True, use_ema=True, weight_decay=0.1)],
)
def test_a_restart_is_a_fresh_optimizer(restart, options):
    weights, optimizer = variables(map(np.zeros, SHAPES)), GenericAdam(0.01, **options)
    step = compiled_apply(optimizer, weights)
    for call in range(30):
        if call == 20:
            restart(optimizer)
            reference = Reference(map(value, weights), learning_rate=0.01, **options)
        step([native(g, g.shape) for g in gradients(call)])
        if call >= 20:
            reference.apply(gradients(call))
    optimizer.finalize_variable_values(weights)
    assert_close(weights, reference.average if options else reference.x)


def test_zeroing_the_step_alone_keeps_the_bias_correction():
    weights, optimizer = variables(map(np.zeros, SHAPES)), GenericAdam(0.01)
    reference = Reference(map(value, weights), learning_rate=0.01)
    for call in range(10):
        if call == 5:
            optimizer.iterations.assign(0)
        apply(optimizer, gradients(call), weights)
        reference.apply(gradients(call))
    assert_close(weights, reference.x)


@pytest.mark.filterwarnings("ignore:`lazy=True`")
def test_reset_undoes_everything():
    model, fresh = small_model(everything()), small_model(everything())
    train(model, 4)
    model.optimizer.epsilon = 0.5
    model.optimizer.reset()
    fresh.optimizer.build(fresh.trainable_variables)
    assert_same(model.optimizer.variables, fresh.optimizer.variables)
    assert model.optimizer.get_config() == fresh.optimizer.get_config()


@pytest.mark.parametrize("compiled", [False, True])
def test_reset_undoes_a_weight_decay_that_was_none(compiled):
    weights, optimizer = variables([np.ones(2)]), GenericAdam(0.5)
    optimizer.weight_decay = 0.5
    step = compiled_apply(optimizer, weights) if compiled else lambda g: optimizer.apply(g, weights)
    step([native(np.zeros(2), None)])
    optimizer.reset()
    step([native(np.zeros(2), None)])
    assert optimizer.get_config() == GenericAdam(0.5).get_config()
    assert optimizer.weight_decay is None
    assert_close(weights, [0.75])


def test_reset_puts_back_the_schedules_that_numbers_displaced():
    schedule, store = keras.optimizers.schedules.CosineDecay(0.5, 9), {}
    optimizer = GenericAdam(schedule, schedule)
    config = optimizer.get_config()
    optimizer.save_own_variables(store)
    optimizer.load_own_variables(store)
    optimizer.learning_rate = optimizer.beta_1 = 0.25
    optimizer.reset()
    assert (optimizer.get_config(), float(optimizer.learning_rate)) == (config, 0.5)


@pytest.mark.parametrize(
    "options",
    [
        dict(initial_accumulator_value=0.5, amsgrad=True, use_ema=True),
        dict(state_dtype="int8", gradient_accumulation_steps=3),
    ],
)
def test_reset_of_some_variables_is_as_if_they_had_just_joined(options):
    """The second variable shares a pack with the first, and the third is stored alone."""
    runs = [(variables(map(np.ones, SHAPES)), GenericAdam(0.1, **options)) for _ in range(2)]
    for is_control, (weights, optimizer) in enumerate(runs):
        step, own = compiled_apply(optimizer, weights), list(map(id, optimizer.variables))
        for call in range(6):
            if call == 4:
                zero(weights[1:])
                optimizer.epsilon = 0.25
                if is_control:
                    optimizer.build(weights[:1])
                    step = compiled_apply(optimizer, weights)
                else:
                    optimizer.reset([])
                    optimizer.reset(weights[1:])
                    assert own == list(map(id, optimizer.variables))
                    assert not value(optimizer.moments(weights[1])[0]).any()
                    assert value(optimizer.moments(weights[0])[0]).all()
            step([native(g, g.shape) for g in gradients(call)])
    assert_same(*(weights + optimizer.variables for weights, optimizer in runs))


def test_reset_refuses_what_is_not_a_list_of_its_variables():
    weights, optimizer = variables([np.ones(2), np.ones(2)]), GenericAdam()
    with pytest.raises(ValueError, match="must already be built"):
        optimizer.reset(weights)
    apply(optimizer, [np.ones(2)], weights[:1])
    for wrong in (weights[0], "w0", ["w0"], True):
        with pytest.raises(ValueError, match="`variables` must be a list"):
            optimizer.reset(wrong)
    with pytest.raises(ValueError, match="Unknown variable: 'w1'"):
        optimizer.reset(weights)
    assert value(optimizer.moments(weights[0])[0]).all()


def test_moments():
    weights, optimizer = variables(map(np.zeros, SHAPES)), GenericAdam()
    with pytest.raises(ValueError, match="must already be built"):
        optimizer.moments(weights[0])
    reference = Reference(map(value, weights))
    for call in range(3):
        apply(optimizer, gradients(call), weights)
        reference.apply(gradients(call))
    for i, weight in enumerate(weights):
        assert_close(optimizer.moments(weight), [reference.m[i], reference.v[i]])
        assert [tuple(moment.shape) for moment in optimizer.moments(weight)] == [SHAPES[i]] * 2


@pytest.mark.parametrize("options", [{}, dict(use_ema=True, gradient_accumulation_steps=3)])
def test_build_on_other_lists(options):
    shapes = [*SHAPES, (4,), (190, 190)]
    options = options | dict(learning_rate=0.1, weight_decay=0.1, initial_accumulator_value=0.1)
    weights = variables(map(np.ones, shapes))
    optimizer = GenericAdam(learning_rate_multipliers={"w[03]": 0.5}, **options)
    optimizer.exclude_from_weight_decay(var_list=weights[3:])
    decays, factors = [True, True, True, False, False], [0.5, 1, 1, 0.5, 1]
    reference = Reference(map(value, weights), factors, decays, **options)
    for phase, trained in enumerate([[0, 2], [3, 2, 1, 0], [0, 1, 2, 3, 4]]):
        optimizer.build([weights[i] for i in trained])
        for call in range(4):
            given = gradients(4 * phase + call, shapes)
            apply(optimizer, [given[i] for i in trained], [weights[i] for i in trained])
            reference.apply([g if i in trained else None for i, g in enumerate(given)])
    optimizer.finalize_variable_values(weights)
    assert_close(weights, reference.average if optimizer.use_ema else reference.x)


def frozen_model():
    model = small_model()
    model.layers[0].trainable = False
    model.compile(GenericAdam(0.05), "mse")
    return model


def unfreeze(model):
    model.layers[0].trainable = True
    model.optimizer.build(model.trainable_variables)
    model.compile(model.optimizer, "mse")


@pytest.mark.filterwarnings("ignore:The saved optimizer state is for 2")
def test_progressive_unfreezing_resumes_in_any_phase(tmp_path):
    model = frozen_model()
    train(model, 3)
    model.save(tmp_path / "first.keras")
    unfreeze(model)
    train(model, 3, start=3)
    model.save(tmp_path / "second.keras")
    train(model, 3, start=6)

    early = [keras.models.load_model(tmp_path / "first.keras"), frozen_model()]
    early[1].load_weights(tmp_path / "first.keras")
    for each in early:
        unfreeze(each)
        train(each, 3, start=3)
    for each in [*early, keras.models.load_model(tmp_path / "second.keras")]:
        train(each, 3, start=6)
        assert_same(each.weights, model.weights)


def test_a_multiplier_for_frozen_layers_warns_once_and_applies_later(tmp_path):
    model = small_model()
    model.layers[0].trainable = False
    multipliers = {f"{model.layers[0].name}/": 0.25, "typo": 2.0, "bias": 0.5}
    model.compile(GenericAdam(1.0, learning_rate_multipliers=multipliers), "mse")
    with one_warning(rf"has \['{model.layers[0].name}/', 'typo'\], which no.*unfrozen"):
        model.optimizer.build(model.trainable_variables)
    model.save(tmp_path / "model.keras")
    with no_warnings():
        for each in (keras.models.load_model(tmp_path / "model.keras"), model):
            unfreeze(each)
            zero(each.weights)
            apply(each.optimizer, [-np.ones(w.shape) for w in each.weights], each.weights)
            assert_close(each.weights, [0.25, 0.25, 1.0, 0.5])


@tensorflow_only
def test_a_step_that_was_compiled_before_build_does_not_go_unnoticed():
    model = frozen_model()
    train(model, 1)
    model.optimizer.build(model.weights)
    with pytest.raises(RuntimeError, match="model.compile"):
        train(model, 1)


@pytest.mark.parametrize("name", ["learning_rate", "beta_1", "epsilon", "weight_decay", "clipnorm"])
def test_a_variable_as_a_setting_is_refused(name):
    with pytest.raises(ValueError, match=f"`{name}` must be a value, not a Variable"):
        GenericAdam(**{name: keras.Variable(0.5)})
    with pytest.raises(ValueError, match=f"`{name}` must be a value, not a Variable"):
        setattr(GenericAdam(), name, keras.Variable(0.5))


@pytest.mark.parametrize(
    "wrong, right",
    [("lr", "learning_rate"), ("learningrate", "learning_rate"), ("beta1", "beta_1")]
    + [("eps", "epsilon"), ("clip_norm", "clipnorm")],
)
def test_a_wrong_name_is_answered_with_the_right_one(wrong, right):
    optimizer = GenericAdam()
    with pytest.raises(AttributeError, match=f"Use `{right}`"):
        setattr(optimizer, wrong, 0.5)
    with pytest.raises(ValueError, match=f"Use `{right}`"):
        GenericAdam(**{wrong: 0.5})
    optimizer.my_note = "anything else is the user's own"


def test_an_exclusion_is_searched_in_names_and_then_in_paths():
    layers = [keras.layers.Dense(2, name="bias_net"), keras.layers.LayerNormalization()]
    model = keras.Sequential([keras.Input((2,)), *layers])
    model.set_weights([np.ones(w.shape) for w in model.weights])
    optimizer = GenericAdam(1.0, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["layer_norm", "bias"])
    apply(optimizer, [np.zeros(w.shape) for w in model.weights], model.weights)
    assert [value(w).mean() for w in model.weights] == [0.5, 1, 1, 1]


def test_an_exclusion_that_matches_nothing_warns_once(tmp_path):
    model = small_model(GenericAdam(weight_decay=0.5))
    model.optimizer.exclude_from_weight_decay(var_names=["bias", "LayerNorm"])
    with one_warning(r"was given \['LayerNorm'\], which no"):
        model.optimizer.build(model.trainable_variables)
    with no_warnings():
        model.save(tmp_path / "model.keras")
        assert keras.models.load_model(tmp_path / "model.keras").optimizer.built


class Overshoots(BetaSchedule):
    def complement(self, step):
        return 0.25 - keras.ops.cast(step, "float32") / 8

    def get_config(self):
        return {}


@pytest.mark.parametrize("name", ["beta_1", "beta_2"])
def test_a_beta_that_leaves_its_range_inside_xla(name):
    options = {} if BACKEND == "torch" else {"jit_compile": True}
    model, control = (small_model(GenericAdam(**{name: Overshoots()}), **options) for _ in "ab")
    train(control, 2)
    with pytest.raises(ValueError, match=f"`{name}` has left"):
        train(model, 5)
    assert_same(model.weights, control.weights)


@pytest.mark.parametrize("regularizer", [None, "l2"])
def test_lazy_says_when_it_has_no_effect(regularizer):
    table = keras.layers.Embedding(9, 2, embeddings_regularizer=regularizer)
    model = keras.Sequential([keras.Input((), dtype="int32"), table])
    model.compile(GenericAdam(lazy=True), "mse")
    cause = "regularizer" if BACKEND == "tensorflow" else f"on the {BACKEND} backend"
    is_sparse = BACKEND == "tensorflow" and not regularizer
    with no_warnings(strict=True) if is_sparse else one_warning(f"lazy=True.*embeddings.*{cause}"):
        model.fit(np.arange(9), np.ones((9, 2)), batch_size=4, epochs=2, verbose=0)


@tensorflow_only
@pytest.mark.parametrize("shape", [None, [None]])
def test_a_variable_of_unknown_shape(shape):
    import tensorflow as tf

    with pytest.raises(ValueError, match="'odd:0' has the shape.*fully known"):
        GenericAdam().apply([[1.0]], [tf.Variable([1.0], shape=tf.TensorShape(shape), name="odd")])
