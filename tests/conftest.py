import collections
import contextlib
import os
import random

os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import keras  # noqa: E402
import pytest  # noqa: E402

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    # As on one core, so that a lone large variable goes by tiles on any machine.
    tf.config.threading.set_intra_op_parallelism_threads(1)
    # Two devices, for `MirroredStrategy`.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )

# `gpu_bytes` needs XLA's GPU compiler, and runs only when it is named. The others are scripts.
collect_ignore = ["gpu_bytes", "sharded_runs.py", "steady.py"]
collect_ignore += ["tensorflow_only/scheduler.py", "torch_only/two_ranks.py"]
collect_ignore += [f"{x}_only" for x in ("tensorflow", "torch") if x != keras.backend.backend()]
# What a sample never leaves out.
ALWAYS = ("test_released_files.py", "test_private_names.py", "test_distribute_private.py")


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, help="Run at most so many cases of each test.")
    parser.addoption("--seed", default="0", help="Any text. It decides which cases those are.")


def pytest_collection_modifyitems(config, items):
    if limit := config.getoption("cases"):
        tests = collections.defaultdict(list)
        for item in items:
            tests[item.nodeid.partition("[")[0]].append(item)
        draw = random.Random(config.getoption("seed")).sample
        drawn = {item for cases in tests.values() for item in draw(cases, min(limit, len(cases)))}
        items[:] = [item for item in items if item in drawn or item.path.name in ALWAYS]


def pytest_terminal_summary(terminalreporter, config):
    if limit := config.getoption("cases"):
        terminalreporter.line(f"A sample: --cases={limit} --seed={config.getoption('seed')}")


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Takes the paths of a GPU, with the variables on the CPU."""
    monkeypatch.setattr("tf_generic_adam._backend.BackendRuntime.is_on_cpu", lambda *_: False)


@pytest.fixture(scope="session")
def strategy():
    """One for all tests: the collective keys of two such strategies collide."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@pytest.fixture
def float64():
    """Lets the backend use float64, which JAX and PyTorch do not by default."""
    with contextlib.ExitStack() as stack:
        if keras.backend.backend() == "jax":
            import jax

            stack.enter_context(jax.enable_x64(True))
        elif hasattr(keras.config, "x64_mode"):
            stack.callback(keras.config.set_x64_mode, keras.config.x64_mode())
            keras.config.set_x64_mode("explicit_x64")
        yield
