import keras
import numpy as np
import pytest
from keras.optimizers import schedules as builtin

from tf_generic_adam import GenericAdam, Verdict, check_convergence, presets
from tf_generic_adam.schedules import BetaSchedule, GeometricBeta, InversePowerDecay, PowerBeta


def statuses(optimizer, **options):
    """Each condition's first letter: holds, fails or unknown."""
    return "".join(c.status[0] for c in check_convergence(optimizer, **options).conditions)


def powers(r, s):
    return GenericAdam(InversePowerDecay(0.1, s), beta_2=PowerBeta(0.5, r, min_step=3))


@pytest.mark.parametrize("s", [0, 0.15, 0.5, 0.75, 1, 1.5])
def test_power_laws_are_guaranteed_exactly_where_the_paper_says(s):
    for r in (0, 0.1 + 0.2, 0.31, 1, 1.5, 2):
        expected = Verdict.GUARANTEED if 0 < round(r, 9) <= 2 * s < 2 else Verdict.NOT_GUARANTEED
        assert check_convergence(powers(r, s)).verdict is expected


@pytest.mark.parametrize(
    "r, s, rate",
    [
        (0.5, 0.5, "O(T^-0.125)"),
        (1, 0.5, "O(√(log T / T^0.5))"),
        (0.6, 0.7, "O(√(log T / T^0.3))"),
        (1, 0.8, "O(T^-0.1)"),
        (0, 0, "O(1)"),
        (1, 0.25, None),
    ],
)
def test_rate(r, s, rate):
    assert check_convergence(powers(r, s)).rate == rate


@pytest.mark.parametrize(
    "make, expected",
    [
        (GenericAdam, "hhhf"),
        (keras.optimizers.Adam, "hhhf"),
        (lambda: keras.optimizers.LossScaleOptimizer(presets.adaema()), "hhhh"),
        *((getattr(presets, n), "hhhh") for n in ("generic_adam", "adagrad", "adamnc", "rmsprop")),
        (presets.convergent_adam, "hhhh"),
        (lambda: presets.convergent_adam(0.1, decay_after=1, warmup_steps=10**6), "hhhh"),
        (lambda: presets.convergent_adam(0.1, decay_after=10**9, warmup_steps=5), "hhhh"),
        (presets.amsgrad, "hhhf"),
        (lambda: presets.fixed_horizon(0.1, 100), "hhhf"),
        (lambda: presets.adaema(beta_1=PowerBeta()), "fhhh"),
        (lambda: presets.adaema(beta_1=builtin.CosineDecay(0.9, 100)), "hhhh"),
        (lambda: presets.adaema(0.0), "hhfh"),
        (lambda: GenericAdam(beta_2=0), "hfhf"),
        (lambda: presets.adaema(beta_2=PowerBeta(2, 1, min_step=2)), "hfhh"),
        (lambda: GenericAdam(beta_2=GeometricBeta(0.9, 0.9)), "hfhf"),
        (lambda: GenericAdam(beta_2=builtin.PolynomialDecay(0.9, 50, 0.99)), "hhhf"),
        (lambda: GenericAdam(beta_2=builtin.PolynomialDecay(0.9, 50, 0.99, cycle=True)), "hfhf"),
        (lambda: GenericAdam(beta_2=builtin.PiecewiseConstantDecay([10**7], [0.99, 0.9])), "hfhf"),
    ],
)
def test_conditions(make, expected):
    assert statuses(make()) == expected


@pytest.mark.parametrize(
    "rate, expected",
    [
        (builtin.ExponentialDecay(0.1, 10, 0.5), "hf"),
        (builtin.ExponentialDecay(0.1, 10**5, 1.1), "fu"),
        (builtin.InverseTimeDecay(0.1, 10, 0.5), "hf"),
        (builtin.PiecewiseConstantDecay([10], [0.1, 0.01]), "fh"),
        (builtin.PolynomialDecay(0.1, 10**7, 0.0), "fu"),
        (builtin.CosineDecay(0.1, 100, alpha=0.1), "fh"),
        (builtin.CosineDecay(0.0, 100, 0.1, warmup_target=0.1, warmup_steps=5), "fu"),
        (builtin.CosineDecayRestarts(0.1, 100, alpha=0.1), "fh"),
        (lambda: 0.1, "uu"),
    ],
)
def test_keras_rates_with_a_harmonic_theta(rate, expected):
    assert statuses(GenericAdam(rate, beta_2=PowerBeta()))[2:] == expected


class Harmonic(BetaSchedule):
    def complement(self, step):
        return 1 / keras.ops.cast(step + 1, "float32")


class Relapses(PowerBeta):
    def complement(self, step):
        return super().complement(step if step < 500 else 10)


def test_a_users_schedule_is_refuted_or_unknown_but_never_guaranteed():
    assert check_convergence(presets.adaema(beta_2=Harmonic())).verdict is Verdict.UNKNOWN
    report = check_convergence(presets.adaema(beta_2=Relapses()), total_steps=600)
    assert report.verdict is Verdict.NOT_GUARANTEED and "t = 501" in report.conditions[1].reason


@pytest.mark.parametrize(
    "make",
    [
        GenericAdam,
        presets.amsgrad,
        lambda: powers(1, 0.25),
        lambda: powers(1, 0),
        lambda: powers(1, 1),
    ],
)
def test_the_advised_change_gives_a_guarantee(make):
    optimizer = make()
    (remedy,) = [c.remedy for c in check_convergence(optimizer).conditions if c.remedy]
    for change in remedy.split(", or ")[0].split(" and "):
        name, source = change.split("with ")[-1].removeprefix("use ").split("=", 1)
        setattr(optimizer, name, eval(source))
    assert check_convergence(optimizer).verdict is Verdict.GUARANTEED


def test_terms_of_the_bound():
    # On PyTorch, Keras' warm-up can only be evaluated one step at a time.
    steps = 3000 if keras.backend.backend() == "torch" else 10**6
    t = np.arange(1, steps + 1)
    warm = builtin.CosineDecay(0.01, steps, 0.5, warmup_target=0.1, warmup_steps=1000)
    cosine = 0.05 + 0.025 * (1 + np.cos(np.pi * (t - 1001) / steps))
    for rate, alpha in [
        (InversePowerDecay(0.1), 0.1 / t**0.5),
        (warm, np.where(t <= 1000, 0.01 + 0.09 * (t - 1) / 1000, cosine)),
    ]:
        horizon = check_convergence(GenericAdam(rate, beta_2=Harmonic()), steps).horizon
        assert horizon.start_term == pytest.approx(1 / (steps * alpha[-1]), rel=1e-5)
        assert horizon.noise_term == pytest.approx(np.mean(alpha / t**0.5) / alpha[-1], rel=1e-5)
        assert not horizon.holds


def test_fixed_horizon_conditions():
    assert check_convergence(presets.fixed_horizon(0.1, 100), 100).horizon.holds
    horizon = check_convergence(GenericAdam(beta_2=0.5), 100).horizon
    assert [c.status for c in horizon.conditions] == ["holds", "holds", "fails"]


def test_the_remedy_for_adam_names_the_preset():
    assert "presets.convergent_adam" in check_convergence(GenericAdam()).conditions[3].remedy


def test_printed_report():
    text = str(check_convergence(GenericAdam(amsgrad=True, clipnorm=1, weight_decay=0.1), 100))
    for part in ("NOT_GUARANTEED", "Change: use beta_2=PowerBeta(0.001", "At T = 100"):
        assert part in text
    assert "AMSGrad, clipping, weight decay, v_0 = 0, an epsilon" in text
    assert not check_convergence(presets.adaema()).caveats


@pytest.mark.parametrize("arguments", [("adam",), (keras.optimizers.SGD(),), (GenericAdam(), 0)])
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match="Received"):
        check_convergence(*arguments)
