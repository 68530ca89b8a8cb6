"""Clusters of real processes: exactness, and faults."""

import json
import os
import re
import signal

import distributed_cases as cases
import keras
import long_run
import pytest
from helpers import assert_close
from scripts import Launch


@pytest.mark.parametrize("shape", [["--workers=2"], ["--workers=3", "--ps=2"]], ids=" ".join)
def test_workers_equal_one_process(shape, tmp_path):
    launch = Launch(*shape, "--", cases.__file__, tmp_path / "results.json")
    expected = {name: cases.one_process(**case) for name, case in cases.CASES.items()}
    launch.finish()
    results = json.loads((tmp_path / "results.json").read_text())
    for name in cases.CASES:
        cases.assert_equal(results[name], expected[name])
    cases.assert_random_layers(results["random_layers"])


def start(folder, *options):
    return Launch("--workers=2", *options, "--", long_run.__file__, folder)


def assert_unbroken(folder):
    model = keras.models.load_model(folder / "model.keras")
    assert int(model.optimizer.iterations) == long_run.EPOCHS * long_run.STEPS
    assert_close(model.weights, long_run.unbroken())
    # Had more than the chief written it, it would hold each epoch twice.
    assert len((folder / "log.csv").read_text().splitlines()) == 1 + long_run.EPOCHS


def test_killed_workers_lose_and_repeat_no_update(tmp_path):
    launch = start(tmp_path, "--ps=2")
    for number, task in ((4, "worker 0"), (20, "worker 1"), (27, "worker 0")):
        launch.until(f"round {number}.").signal(task)
    assert launch.finish().count("] round") == 40 and len(launch.pids("worker 0")) == 3
    assert_unbroken(tmp_path)


def test_killed_ps_then_coordinator(tmp_path):
    launch = start(tmp_path, "--ps=1").until("round 13.")
    launch.signal("ps 0")
    assert "Lost /job:ps/task:0" in launch.finish(1)
    launch = start(tmp_path, "--ps=1").until("round 33.")
    launch.signal("chief 0")
    assert "round 10." not in launch.finish(128 + signal.SIGKILL)
    assert start(tmp_path, "--ps=1").finish().count("] round") == 10
    assert_unbroken(tmp_path)


def test_frozen_worker_among_workers_then_resume(tmp_path):
    launch = start(tmp_path, "--timeout=20").until("round 13.")
    launch.signal("worker 1", signal.SIGSTOP)
    assert "No answer from /job:worker/task:1" in launch.finish(1)
    assert "round 10." not in start(tmp_path).finish()
    assert_unbroken(tmp_path)


def test_frozen_worker_of_a_parameter_server(tmp_path):
    launch = start(tmp_path, "--ps=1", "--timeout=20").until("round 3.")
    launch.signal("worker 1", signal.SIGSTOP)
    assert "No answer from /job:worker/task:1" in launch.finish(1)


@pytest.mark.parametrize("ps", [0, 1])
def test_worker_that_never_starts(ps, tmp_path):
    (tmp_path / "absent.py").write_text("""import json, os, time
if json.loads(os.environ["TF_CONFIG"])["task"] == {"type": "worker", "index": 1}:
    time.sleep(200)
from tf_generic_adam import distribute
distribute.get_strategy(timeout=3)""")
    output = Launch("--workers=2", f"--ps={ps}", tmp_path / "absent.py").finish(1)
    assert "/job:worker/task:1 at" in output.partition("Waited 3 s")[2]


def test_a_partitioner_is_refused_and_tables_are_updated_on_their_ps(tmp_path):
    (tmp_path / "sparse.py").write_text("""import keras, tensorflow as tf
from tf_generic_adam import GenericAdam, distribute
strategy = distribute.get_strategy()
with strategy.scope():
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(10**5, 64)])
    model.compile(GenericAdam(), "mse")
data = tf.data.Dataset.from_tensors((tf.range(8), tf.ones((8, 64)))).repeat(3)
distribute.fit(model, data, verbose=0)
(line,) = [line for line in open("/proc/net/dev") if "lo:" in line]
print("sent", line.split()[1], "bytes")
partitioner = tf.distribute.experimental.partitioners.MinSizePartitioner()
strategy.extended._variable_partitioner = partitioner
distribute.fit(model, data)""")
    talkative = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "0"}
    output = Launch("--workers=2", "--ps=2", tmp_path / "sparse.py", env=talkative).finish(1)
    assert re.findall(r"\[(\w+) \d\] .*Compiled cluster using XLA", output) == ["ps"]
    assert "cannot honour a `variable_partitioner`" in output
    # The table alone has 25.6 MB.
    assert int(output.partition("] sent ")[2].split()[0]) < 5e6
