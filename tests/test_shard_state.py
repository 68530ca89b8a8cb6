"""With `shard_state`, each device keeps its part of the state, and the run stays the same."""

import os
import pathlib
import subprocess
import sys

import pytest
from helpers import BACKEND, assert_same, small_model, tensorflow_only, train

from tf_generic_adam import GenericAdam

SCRIPT = [sys.executable, pathlib.Path(__file__).with_name("sharded_runs.py")]
jax_only = pytest.mark.skipif(BACKEND != "jax", reason="the state is sharded on JAX alone")


def test_on_one_device_it_does_nothing():
    models = [small_model(GenericAdam(shard_state=shards)) for shards in (True, False)]
    for model in models:
        train(model, 2)
    assert_same(*(model.weights for model in models))


@tensorflow_only
def test_replicas_on_tensorflow_are_sent_to_a_parameter_server(strategy):
    with strategy.scope(), pytest.raises(ValueError, match="parameter server.*shard_state=True"):
        train(small_model(GenericAdam(shard_state=True)), 1)


@jax_only
def test_on_eight_devices(tmp_path):
    subprocess.run([*SCRIPT, "one_process", tmp_path], check=True)


@jax_only
@pytest.mark.skipif(sys.platform != "linux", reason="needs the launcher's network namespace")
def test_two_processes_save_and_resume(tmp_path):
    launch = [sys.executable, "-m", "tf_generic_adam.launch", "--workers=2", "--"]
    environment = {key: x for key, x in os.environ.items() if "proxy" not in key.lower()}
    subprocess.run([*launch, SCRIPT[1], "two_processes", tmp_path], check=True, env=environment)
