"""Any combination of options equals the reference."""

import pytest
from helpers import assert_close, compiled_apply, ignore_missing_gradients, native
from scenarios import SHAPES, Scenario

pytestmark = ignore_missing_gradients


def check(scenario, compiled, tolerance):
    optimizer, weights, reference = scenario.optimizer, scenario.weights, scenario.reference
    step = compiled_apply(optimizer, weights) if compiled else lambda g: optimizer.apply(g, weights)
    for call in range(12):
        gradients = scenario.gradients(call)
        step([native(g, shape, scenario.dtype) for g, shape in zip(gradients, SHAPES)])
        reference.apply(gradients)
        assert_close(weights, reference.x, tolerance)
    assert int(optimizer.iterations) == reference.t
    assert int(optimizer.skipped_updates) == reference.skipped
    optimizer.finalize_variable_values(weights)
    assert_close(weights, reference.average if optimizer.use_ema else reference.x, tolerance)


@pytest.mark.parametrize("seed", range(16))
def test_float32(seed):
    check(Scenario(seed), compiled=seed % 2, tolerance=1e-5)


@pytest.mark.parametrize("seed", range(100, 110))
def test_float64(seed, float64):
    check(Scenario(seed, "float64"), compiled=seed % 2, tolerance=1e-9)
