"""After the first steps nothing is traced or compiled again, and memory stays flat."""

import json
import os
import pathlib
import subprocess
import sys

import pytest
from helpers import BACKEND, tensorflow_only

HERE = pathlib.Path(__file__).parent
CLUSTER = ["-P", HERE.parent / "tf_generic_adam/launch.py", "--workers=1", "--ps=1"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory from /proc")
@pytest.mark.parametrize(
    "launcher",
    [[], pytest.param(CLUSTER, marks=[tensorflow_only, pytest.mark.slow])],
    ids=["one process", "parameter server"],
)
def test_new_ids_gradients_and_numbers(launcher, tmp_path):
    flags = {"XLA_FLAGS": f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text"}
    command = [sys.executable, *launcher, HERE / "steady.py", tmp_path]
    run = subprocess.run(command, env=os.environ | flags, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    reports = [line.partition("grew ")[2] for line in run.stdout.splitlines() if "grew " in line]
    assert reports
    for name, compiled_in_all, compiled, traced, megabytes in map(json.loads, reports):
        assert compiled_in_all > 0 and (compiled, traced) == (0, 0), name
        # A compilation keeps nearly 1 MB, so one in each step would keep over 30.
        assert megabytes < 10, (name, BACKEND)
