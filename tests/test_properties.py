"""Any combination of options equals the reference."""

import ml_dtypes
import pytest
from helpers import (
    BACKEND,
    assert_close,
    compiled_apply,
    ignore_missing_gradients,
    native,
    tensorflow_only,
)
from scenarios import Scenario

pytestmark = ignore_missing_gradients


def check(scenario, compiled, tolerance):
    optimizer, weights, reference = scenario.optimizer, scenario.weights, scenario.reference
    step = compiled_apply(optimizer, weights) if compiled else lambda g: optimizer.apply(g, weights)
    for call in range(12):
        gradients = scenario.gradients(call)
        step([native(g, shape, scenario.dtype) for g, shape in zip(gradients, scenario.shapes)])
        reference.apply(gradients)
        assert_close(weights, reference.x, tolerance)
    assert int(optimizer.iterations) == reference.t
    assert int(optimizer.skipped_updates) == reference.skipped
    optimizer.finalize_variable_values(weights)
    assert_close(weights, reference.average if optimizer.use_ema else reference.x, tolerance)


@pytest.mark.parametrize("seed", range(12))
def test_float32(seed):
    check(Scenario(seed), compiled=seed % 2, tolerance=1e-5)


@tensorflow_only
@pytest.mark.parametrize("seed", range(12, 16))
def test_on_many_cores(seed, monkeypatch):
    """There a large variable is not tiled."""
    monkeypatch.setattr("tensorflow.config.threading.get_intra_op_parallelism_threads", lambda: 64)
    check(Scenario(seed, jit_compile="auto"), compiled=seed % 2, tolerance=1e-5)


@pytest.mark.parametrize("seed", range(16, 22))
def test_on_the_paths_of_a_gpu(seed, as_on_a_gpu):
    check(Scenario(seed), compiled=seed % 3, tolerance=1e-5)


@pytest.mark.skipif(BACKEND != "torch", reason="the other backends compile by default")
@pytest.mark.parametrize("seed", [0, 13])
def test_under_torch_compile(seed):
    check(Scenario(seed, jit_compile=True), compiled=False, tolerance=1e-5)


@pytest.mark.parametrize("seed", range(400, 404))
def test_16_bit_weights_are_the_reference_rounded(seed):
    dtype = ["bfloat16", "float16"][seed % 2]
    check(Scenario(seed, dtype), compiled=seed > 401, tolerance=float(ml_dtypes.finfo(dtype).eps))


@pytest.mark.parametrize("seed", range(100, 108))
def test_float64(seed, float64):
    check(Scenario(seed, "float64"), compiled=seed % 2, tolerance=1e-9)
