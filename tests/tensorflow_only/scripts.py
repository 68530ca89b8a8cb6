"""Runs the project's scripts as a user would."""

import os
import pathlib
import re
import signal
import subprocess
import sys
import threading

ROOT = pathlib.Path(__file__).parents[2]


def run(*arguments, cwd=ROOT, check=True, **options):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, cwd=cwd, capture_output=True, text=True, timeout=400, **options
    )
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result


class Launch:
    """A cluster under the launcher, which gives it a network namespace of its own."""

    def __init__(self, *arguments, **options):
        # By its file, it starts without first importing the package, and with it TensorFlow.
        command = [sys.executable, "-P", ROOT / "tf_generic_adam/launch.py", *map(str, arguments)]
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
        )
        self._watchdog = threading.Timer(200, self.process.send_signal, [signal.SIGINT])
        self._watchdog.daemon = True
        self._watchdog.start()
        self.output = ""

    def until(self, text):
        for line in self.process.stdout:
            self.output += line
            if text in line:
                return self
        raise AssertionError(f"No {text!r} in:\n{self.output[-5000:]}")

    def pids(self, task=r"\w+ \d+"):
        return [int(pid) for pid in re.findall(rf"started {task} as process (\d+)", self.output)]

    def signal(self, task, number=signal.SIGKILL):
        os.kill(self.pids(task)[-1], number)

    def finish(self, code=0):
        """Waits for the exit code `code`, or for any failure if that is None."""
        self.output += self.process.stdout.read()
        result = self.process.wait()
        self._watchdog.cancel()
        assert result != 0 if code is None else result == code, self.output[-5000:]
        assert not any(map(is_running, self.pids()))
        return self.output


def is_running(pid):
    status = pathlib.Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rpartition(")")[2].split()[0] != "Z"
