"""Clusters of real processes: exactness, and faults."""

import json
import os
import pickle
import re
import signal

import distributed_cases as cases
import keras
import long_run
import pytest
from helpers import assert_close
from scripts import ROOT, Launch


def results_of(folder, names, *shape, **options):
    launch = Launch(*shape, "--", cases.__file__, folder, **options)
    expected = {name: cases.expected(name) for name in names}
    output, results = launch.finish(), pickle.loads((folder / "chief").read_bytes())
    cases.assert_equal({name: results[name] for name in names}, expected)
    cases.assert_random_layers(results["random_layers"])
    cases.assert_bfloat16(results["bfloat16"])
    return results, output


def test_two_workers_equal_one_process(tmp_path):
    names = [*cases.CASES, *cases.AMONG_WORKERS]
    results, _ = results_of(tmp_path, names, "--workers=2")
    other = pickle.loads((tmp_path / "other").read_bytes())
    cases.assert_equal([other[name] for name in names], [results[name] for name in names])
    assert results["bytes_for_4_mb"] < 2.2e6
    assert results["one_worker_stops"] == other["one_worker_stops"] == ([0], 2)
    assert results["no_rows_in_an_own_loop"] == (1, [[1, 1]] * 5)


def test_parameter_server_equals_one_process(tmp_path):
    talkative = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "0"}
    results, output = results_of(tmp_path, cases.CASES, "--workers=2", "--ps=2", env=talkative)
    assert any("'dice' needs the whole batch" in warning for warning in results["warnings"])
    assert "`train_step` that uses a weight after an update" in results["gan"]
    assert "`synchronized=True`" in results["synchronized"]
    assert "`variable_partitioner`" in results["partitioned"]
    # The update runs where each variable lies. The table alone has 25.6 MB.
    assert set(re.findall(r"\[(\w+) \d\] .*Compiled cluster using XLA", output)) == {"ps"}
    assert results["bytes_with_a_table"] < 5e6
    assert results["bytes_with_a_kernel"] < 1.1
    cases.assert_every_device_is_used(results["placement"])


def start(folder, *options):
    return Launch("--workers=2", *options, "--", long_run.__file__, folder)


def assert_unbroken(folder):
    model = keras.models.load_model(folder / "model.keras")
    assert int(model.optimizer.iterations) == long_run.EPOCHS * long_run.STEPS
    assert_close(model.weights, long_run.unbroken()[0].get_weights())
    # Had more than the chief written it, it would hold each epoch twice.
    assert len((folder / "log.csv").read_text().splitlines()) == 1 + long_run.EPOCHS


@pytest.mark.slow
def test_killed_workers_lose_no_update_and_other_deaths_are_resumed_from(tmp_path):
    launch = start(tmp_path, "--ps=1")
    for number, task in ((4, "worker 0"), (20, "worker 1"), (23, "ps 0")):
        launch.until(f"round {number}.").signal(task)
    output = launch.finish(1)
    assert "Lost /job:ps/task:0" in output and len(launch.pids(r"worker \d")) == 4
    assert [int(n) for n in re.findall(r"round (\d+)\.", output)][:23] == [*range(1, 24)]
    launch = start(tmp_path, "--ps=1").until("round 33.")
    launch.signal("chief 0")
    assert "round 20." not in launch.finish(128 + signal.SIGKILL)
    assert start(tmp_path, "--ps=1").finish().count("] round") == 10
    assert_unbroken(tmp_path)


@pytest.mark.parametrize("kind, tasks", [("ps", 4), ("workers", 2)])
@pytest.mark.slow
def test_sigterm_to_any_task_or_to_all_loses_no_round(kind, tasks, tmp_path):
    script = ROOT / "tests/tensorflow_only/scheduler.py"
    output = Launch("--workers=1", script, tmp_path, kind).finish()
    codes = json.loads((tmp_path / "codes.json").read_text())
    assert codes[:4] == [[143] * tasks] * 3 + [[0] * tasks], output[-5000:]
    assert kind != "ps" or codes[4:] == [[3, 3, 3, 143], [1, 1, 1, 143]]
    assert [int(n) for n in re.findall(r"round (\d+)\.", output)] == [*range(1, 41)]
    assert output.count("own handler of") == 2 + tasks and "no longer" not in output
    assert kind != "ps" or "finding the place in the data" in output
    assert_unbroken(tmp_path)
    history, evaluated = json.loads((tmp_path / "results.json").read_text())
    model, losses = long_run.unbroken()
    assert history["loss"] == pytest.approx(losses, rel=1e-5)
    assert evaluated == pytest.approx([model.evaluate(long_run.X, long_run.Y, verbose=0)], rel=1e-5)


@pytest.mark.slow
def test_frozen_worker_among_workers_then_resume(tmp_path):
    launch = start(tmp_path, "--timeout=20").until("round 13.")
    launch.signal("worker 1", signal.SIGSTOP)
    assert "No answer from /job:worker/task:1" in launch.finish(1)
    assert "round 10." not in start(tmp_path).finish()
    assert_unbroken(tmp_path)


@pytest.mark.slow
def test_frozen_worker_of_a_parameter_server(tmp_path):
    launch = start(tmp_path, "--ps=1", "--workers=1", "--timeout=20").until("round 3.")
    launch.signal("worker 0", signal.SIGSTOP)
    launch.until("No answer from /job:worker/task:0").finish(1)


@pytest.mark.parametrize("ps", [0, 1])
@pytest.mark.slow
def test_worker_that_never_starts(ps, tmp_path):
    (tmp_path / "absent.py").write_text("""import json, os, time
if json.loads(os.environ["TF_CONFIG"])["task"] == {"type": "worker", "index": 1}:
    time.sleep(200)
from tf_generic_adam import distribute
distribute.get_strategy(timeout=3)""")
    output = Launch("--workers=2", f"--ps={ps}", tmp_path / "absent.py").finish(1)
    assert "/job:worker/task:1 at" in output.partition("Waited 3 s")[2]
