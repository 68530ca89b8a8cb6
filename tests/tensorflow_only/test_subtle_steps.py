"""Coupled losses, shared rows, own objects and masks, in clusters that run this script."""

import contextlib
import pathlib
import pickle
import sys

import distributed_cases as cases
import pytest
import tensorflow as tf
from scripts import Launch

from tf_generic_adam import distribute

CASES = cases.SUBTLE | {"options": cases.options}


@pytest.mark.slow
@pytest.mark.parametrize("ps", [0, 1])
def test_a_cluster_equals_one_process(ps, tmp_path):
    launch = Launch("--workers=2", f"--ps={ps}", "--", __file__, tmp_path / "results")
    expected = {name: cases.expected(name) for name in CASES}
    launch.finish()
    cases.assert_equal(pickle.loads((tmp_path / "results").read_bytes()), expected)


if __name__ == "__main__":
    way = cases.in_a_cluster()
    has_ps = isinstance(way.strategy, tf.distribute.ParameterServerStrategy)
    with cases.as_with_gpus(way) if has_ps else contextlib.nullcontext():
        results = {name: case(way) for name, case in CASES.items()}
    if distribute.is_chief():
        pathlib.Path(sys.argv[1]).write_bytes(pickle.dumps(results))
