"""The launcher, with scripts that start no server."""

import os
import signal

import pytest
from scripts import Launch, is_running, run

PREAMBLE = """import json, os, socket, subprocess, sys, time
job, index = json.loads(os.environ["TF_CONFIG"])["task"].values()
"""


@pytest.fixture
def script(tmp_path):
    def write(body):
        (tmp_path / "a script.py").write_text(PREAMBLE + body)
        return tmp_path / "a script.py"

    return write


def test_labels_arguments_namespace_and_the_slowest_worker(script):
    body = "time.sleep(index); print(sys.argv[1:], os.readlink('/proc/self/ns/net'))"
    output = Launch("--workers=2", "--", script(body), "--ps=3", "$HOME; x").finish()
    for index in range(2):
        assert f"[worker {index}] ['--ps=3', '$HOME; x'] net:" in output
    assert os.readlink("/proc/self/ns/net") not in output


def test_returns_the_chiefs_code(script):
    Launch("--ps=1", script("sys.exit(7) if job == 'chief' else time.sleep(200)")).finish(7)


def test_another_workers_failure_is_not_success(script):
    Launch("--workers=2", script("sys.exit(5 * index)")).finish(5)


def test_restarts_are_bounded(script):
    body = "sys.exit(3) if job == 'worker' else time.sleep(200)"
    launch = Launch("--workers=1", "--ps=1", "--max_restarts=2", script(body))
    launch.finish(3)
    assert len(launch.pids("worker 0")) == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, None])
def test_leaves_no_process_behind(script, number):
    body = f"""quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
child = subprocess.Popen(['sleep', '200'], start_new_session=True, **quiet)
print('child', child.pid)
time.sleep({200 if number else 0})"""
    launch = Launch("--workers=1", script(body)).until("] child")
    if number:
        launch.process.send_signal(number)
    # The output ends when the last of the launcher's processes does.
    output = launch.finish(0 if not number else -9 if number == signal.SIGKILL else 128 + number)
    assert not is_running(int(output.partition("] child")[2].split()[0]))


def test_sigterm_is_passed_on_and_the_chief_is_waited_for(script):
    body = """import signal
def save(*_):
    time.sleep(1 if job == 'chief' else 0)
    print('saved')
    sys.exit(143)
signal.signal(signal.SIGTERM, save)
print('ready')
time.sleep(200)"""
    launch = Launch("--workers=1", "--ps=1", script(body))
    for _ in range(3):
        launch.until("ready")
    launch.process.terminate()
    assert launch.finish(143).count("] saved") == len(launch.pids()) == 3


def test_a_frozen_chief_ends_the_run(script):
    body = "os.kill(os.getpid(), 19) if job == 'chief' else time.sleep(200)"
    output = Launch("--ps=1", "--timeout=1", script(body)).finish(1)
    assert "chief 0 has been frozen for 1 s" in output


def test_the_timeout_comes_from_the_environment(script):
    path = script("print('waits', os.environ['GENERIC_ADAM_TIMEOUT'])")
    given, bad = (os.environ | {"GENERIC_ADAM_TIMEOUT": text} for text in ("1e3", "soon"))
    assert "waits 1000.0" in Launch(path, env=given).finish()
    assert "Received: 'soon'" in Launch(path, env=bad).finish(2)


@pytest.mark.parametrize("gpus, expected", [("4,5,6,7,8", ["4,5", "6,7"]), ("4", ["", ""])])
def test_workers_divide_the_gpus(script, gpus, expected):
    body = """print(repr(os.environ['CUDA_VISIBLE_DEVICES']))
open(f'{sys.argv[0]}.{job}{index}', 'w').close()
while job != 'chief' or len(os.listdir(os.path.dirname(sys.argv[0]))) < 5:
    time.sleep(0.05)"""
    visible = os.environ | {"CUDA_VISIBLE_DEVICES": gpus}
    output = Launch("--workers=2", "--ps=1", script(body), env=visible).finish()
    for task, own in zip(["worker 0", "worker 1", "ps 0", "chief 0"], [*expected, "", ""]):
        assert f"[{task}] {own!r}" in output


def test_stops_where_it_cannot_confine(script):
    path, bare = script("print('ran')"), os.environ | {"PATH": ""}
    refused = run("-P", "tf_generic_adam/launch.py", path, env=bare, check=False)
    assert refused.returncode and "--allow_open_ports" in refused.stderr and not refused.stdout
    assert "ran" in run("-m", "tf_generic_adam.launch", "--allow_open_ports", path, env=bare).stdout


def test_ubuntu_gets_the_remedy(script, tmp_path):
    (tmp_path / "unshare").write_text("#!/bin/sh\necho 'uid_map: not permitted' >&2; exit 1")
    (tmp_path / "unshare").chmod(0o755)
    output = Launch(script(""), env=os.environ | {"PATH": str(tmp_path)}).finish(1)
    assert "uid_map: not permitted" in output and "restrict_unprivileged_userns=0" in output


def test_windows_gets_the_remedy(script):
    windows = """import ctypes, runpy, shutil, signal, socket, subprocess, sys
sys.platform, sys.modules["fcntl"] = "win32", None
del signal.SIGHUP, signal.SIGKILL
runpy.run_path("tf_generic_adam/launch.py", run_name="__main__")"""
    refused = run("-c", windows, script(""), check=False)
    assert refused.returncode == 1 and refused.stderr.startswith("The launcher does not run on")
