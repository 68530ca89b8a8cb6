import keras
import pytest

from tf_generic_adam.schedules import GeometricBeta, InversePowerDecay, PowerBeta


@pytest.mark.parametrize(
    "schedule, expected",
    [
        (InversePowerDecay(0.1), lambda t: 0.1 / t**0.5),
        (InversePowerDecay(0.1, 0), lambda t: 0.1),
        (InversePowerDecay(0.1, 1, 4, 30), lambda t: 0.1 * min(1, 4 / t) * min(1, t / 30)),
        (PowerBeta(), lambda t: 1 - 1 / t),
        (PowerBeta(0.01, 0), lambda t: 0.99),
        (PowerBeta(3, 0.5, min_step=16), lambda t: 1 - 3 / max(t, 16) ** 0.5),
        (GeometricBeta(0.9, 0.99), lambda t: 0.9 * 0.99**t),
        (GeometricBeta(0.9, 0), lambda t: 0),
        (GeometricBeta(0.9, 1), lambda t: 0.9),
    ],
)
def test_values_survive_serialization(schedule, expected, float64):
    copy = keras.optimizers.schedules.deserialize(keras.optimizers.schedules.serialize(schedule))
    for step in (0, 1, 20, 10**6):
        assert float(copy(step)) == pytest.approx(expected(step + 1), abs=1e-14)


def test_the_complement_keeps_its_digits():
    assert float(PowerBeta(0.001).complement(39_999)) == pytest.approx(2.5e-8, rel=1e-6, abs=0)
