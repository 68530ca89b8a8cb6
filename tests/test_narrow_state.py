"""Moments in 16 and in 8 bits."""

import numpy as np
import pytest
from helpers import (
    apply,
    assert_close,
    compiled_apply,
    ignore_missing_gradients,
    native,
    value,
    variables,
)
from reference import Reference
from scenarios import Scenario

from tf_generic_adam import GenericAdam

each_dtype = pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])


def run(optimizer, weights, gradients):
    step = compiled_apply(optimizer, weights)
    for gradient in gradients:
        step([native(gradient, gradient.shape)])


@pytest.mark.parametrize("state_dtype, size", [("bfloat16", 4), ("int8", 2)])
def test_bytes_for_a_value(state_dtype, size):
    optimizer = GenericAdam(state_dtype=state_dtype)
    optimizer.build(variables([np.zeros((10_000, 10)), np.zeros(1000), np.zeros((30, 30))]))
    assert sum(x.nbytes for x in optimizer.get_weights()) / 101_900 == pytest.approx(size, abs=0.01)


@pytest.mark.parametrize(
    "state_dtype, tolerance, for_m", [("bfloat16", 3e-3, 1e-3), ("int8", 1e-2, 1e-2)]
)
def test_small_changes_add_up(state_dtype, tolerance, for_m):
    """In 8 bits, the mean of 4,000 values has a standard error of 0.25%."""
    weights, optimizer = variables([np.zeros(4000)]), GenericAdam(state_dtype=state_dtype)
    sizes, reference = [1.0] * 1000 + [0.3] * 500, Reference([np.zeros(1)])
    run(optimizer, weights, (np.full(4000, size) for size in sizes))
    for size in sizes:
        reference.apply([[size]])
    momentum, velocity = map(value, optimizer.moments(weights[0]))
    # Rounding to nearest would have frozen v. Here each value is noisy and their mean is right.
    assert np.sqrt(velocity).mean() == pytest.approx(reference.v[0][0] ** 0.5, rel=tolerance)
    assert momentum.mean() == pytest.approx(0.3, rel=for_m)
    assert value(weights[0]).mean() == pytest.approx(reference.x[0][0], rel=tolerance)


@each_dtype
def test_v_keeps_decaying(state_dtype):
    weights, optimizer = variables([np.zeros(512)]), GenericAdam(state_dtype=state_dtype)
    first = np.geomspace(1e-6, 1e3, 512)
    run(optimizer, weights, [first] + [np.zeros(512)] * 1000)
    ratio = value(optimizer.moments(weights[0])[1]) / (0.001 * first**2 * 0.999**1000)
    # It is √v that is rounded without bias. Had it stood still, this would be 1.65.
    assert np.sqrt(ratio).mean() == pytest.approx(1, rel=0.03)


@each_dtype
@pytest.mark.parametrize("epsilon", [1e-8, 0.0])
def test_a_tiny_v_beside_a_large_one_takes_no_huge_step(state_dtype, epsilon):
    random, weights = np.random.RandomState(0), variables([np.zeros(2048)])
    optimizer = GenericAdam(1.0, epsilon=epsilon, state_dtype=state_dtype)
    step, sizes = compiled_apply(optimizer, weights), 10 ** random.uniform(-25, 25, 2048)
    for call in range(200):
        before, gradient = value(weights[0]), sizes * random.normal(size=2048)
        step([native(gradient * (call % 50 < 25), (2048,))])
        # Adam's own bound: (1 − β) / √(1 − θ).
        assert np.abs(value(weights[0]) - before).max() < 3.17


@ignore_missing_gradients
@pytest.mark.filterwarnings("ignore:`lazy=True`")
@pytest.mark.parametrize("seed", range(300, 304))
@pytest.mark.parametrize("state_dtype, error", [("bfloat16", 0.01), ("int8", 0.1)])
def test_any_options_stay_near_the_reference(seed, state_dtype, error):
    scenario = Scenario(seed, state_dtype=state_dtype)
    start, step = map(value, scenario.weights), compiled_apply(scenario.optimizer, scenario.weights)
    start = np.concatenate([x.ravel() for x in start])
    for call in range(12):
        gradients = scenario.gradients(call)
        step([native(g, shape) for g, shape in zip(gradients, scenario.shapes)])
        scenario.reference.apply(gradients)
    ours = np.concatenate([value(w).ravel() for w in scenario.weights])
    exact = np.concatenate([x.ravel() for x in scenario.reference.x])
    assert np.linalg.norm(ours - exact) < error * np.linalg.norm(exact - start)


@each_dtype
def test_the_first_step_is_exact(state_dtype):
    weights = variables([np.zeros(3)])
    apply(GenericAdam(0.1, state_dtype=state_dtype), [[1e20, -1.0, 0.0]], weights)
    assert_close(weights, [[-0.1, 0.1, 0.0]])


@each_dtype
def test_scalars_and_empty_variables(state_dtype):
    shapes = [(), (200, 200), (5, 0), (0,)]
    weights = variables(map(np.zeros, shapes))
    apply(GenericAdam(0.1, state_dtype=state_dtype), [*map(np.ones, shapes)], weights)
    assert_close(weights, [np.full(shape, -0.1) for shape in shapes])
