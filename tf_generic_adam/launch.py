"""Runs a whole cluster on one machine, inside a network namespace of its own.

    python -m tf_generic_adam.launch --workers=2 --ps=1 -- script.py [arguments]

It imports the standard library alone, so that it can start itself again at once.
"""

import argparse
import contextlib
import ctypes
import fcntl
import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from typing import IO, Any

_UNSHARE = ["unshare", "--net", "--map-current-user", "--keep-caps"]
# After one task has failed, the time that the others have to report it.
_GRACE_SECONDS = 10
_PR_SET_PDEATHSIG, _SIOCSIFFLAGS, _IFF_UP = 1, 0x8914, 1
_printing = threading.Lock()


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m tf_generic_adam.launch", description=__doc__.split("\n")[0]
    )
    parser.add_argument("--workers", type=int, default=2, help="default: 2")
    parser.add_argument("--ps", type=int, default=0, help="parameter servers; default: none")
    parser.add_argument("--max_restarts", type=int, default=3, help="of each ps run's worker")
    parser.add_argument("--timeout", type=float, help="seconds to wait for a task; default: 300")
    parser.add_argument(
        "--allow_open_ports",
        action="store_true",
        help="use the machine's own network: whoever reaches it can then run code as you",
    )
    parser.add_argument("--confined", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("script", help="run by this Python, once for each task")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args(argv)
    for name, least in (("workers", 1), ("ps", 0), ("max_restarts", 0), ("timeout", 1)):
        if (value := getattr(options, name)) is not None and not value >= least:
            parser.error(f"--{name} must be at least {least}. Received: {value}")
    if not os.path.exists(options.script):
        parser.error(f"there is no script at {options.script}")
    return options


def _enter_namespace(argv: list[str]) -> None:
    """Replaces this process by a launcher that sees nothing but its own loopback."""
    reason = "the `unshare` program of Linux's util-linux is missing"
    if shutil.which("unshare"):
        trial = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True)
        if trial.returncode == 0:
            os.execvp("unshare", [*_UNSHARE, sys.executable, "-P", __file__, "--confined", *argv])
        reason = trial.stderr.strip()
    sys.exit(
        f"Cannot give the cluster a private network: {reason}.\nTensorFlow's servers listen on "
        "every interface and run whatever they are sent. Allow user namespaces, or, on a machine "
        "that nobody else can reach, pass --allow_open_ports."
    )


def _free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in held]


def _say(label: str, text: bytes, stream: Any) -> None:
    with _printing, contextlib.suppress(BrokenPipeError):
        stream.buffer.write(f"[{label}] ".encode() + text)
        stream.buffer.flush()


def _relay(label: str, source: IO[bytes], stream: Any) -> None:
    """Labels each line. A progress bar ends its lines with a carriage return."""
    rest = b""
    while chunk := os.read(source.fileno(), 2**16):
        *lines, rest = re.split(rb"(?<=[\r\n])", rest + chunk.replace(b"\b", b""))
        for line in lines:
            _say(label, line, stream)
    if rest:
        _say(label, rest + b"\n", stream)


def _die_with_launcher() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class _Task:
    def __init__(self, job: str, index: int, jobs: Any, options: argparse.Namespace) -> None:
        self.job, self.label, self.restarts = job, f"{job} {index}", 0
        self._command = [sys.executable, "-u", options.script, *options.arguments]
        config = {"cluster": jobs, "task": {"type": job, "index": index}}
        # gRPC would send even loopback traffic to the user's proxy.
        self._environment = os.environ | {
            "TF_CONFIG": json.dumps(config),
            "no_grpc_proxy": "127.0.0.1",
        }
        if options.timeout:
            self._environment["GENERIC_ADAM_TIMEOUT"] = f"{options.timeout:f}"

    def start(self) -> None:
        self.process = subprocess.Popen(
            self._command,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=_die_with_launcher if sys.platform == "linux" else None,
        )
        pairs = ((self.process.stdout, sys.stdout), (self.process.stderr, sys.stderr))
        self._relays = [
            threading.Thread(target=_relay, args=(self.label, *p), daemon=True) for p in pairs
        ]
        for relay in self._relays:
            relay.start()
        _report(f"started {self.label} as process {self.process.pid}")

    def stop(self) -> None:
        """Ends the task and whatever it has started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        for relay in self._relays:
            relay.join(2)

    @property
    def code(self) -> int | None:
        code = self.process.poll()
        return 128 - code if code is not None and code < 0 else code


def _report(message: str) -> None:
    _say("launch", f"{message}\n".encode(), sys.stderr)


def _supervise(tasks: list[_Task], options: argparse.Namespace) -> int:
    """Waits for the run to end. The first task is the chief."""
    awaited = tasks[:1] if options.ps else tasks
    failure, end = 0, float("inf")
    while any(task.code is None for task in awaited) and time.monotonic() < end:
        time.sleep(0.1)
        for task in tasks:
            if task.code is None or (task.code == 0 and task in awaited) or failure:
                continue
            _report(f"{task.label} ended with code {task.code}")
            if options.ps and task.job == "worker" and task.restarts < options.max_restarts:
                task.restarts += 1
                task.stop()
                task.start()
            else:
                failure, end = task.code or 1, time.monotonic() + _GRACE_SECONDS
    if options.ps and tasks[0].code is not None:
        return tasks[0].code
    return tasks[0].code or failure or max(task.code or 0 for task in tasks)


def main(argv: list[str]) -> int:
    options = _parse(argv)
    if options.confined:
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    elif not options.allow_open_ports:
        _enter_namespace(argv)

    sizes = {"chief": min(options.ps, 1), "worker": options.workers, "ps": options.ps}
    addresses = _free_addresses(sum(sizes.values()))
    jobs = {job: [addresses.pop() for _ in range(size)] for job, size in sizes.items() if size}
    tasks = [_Task(job, i, jobs, options) for job in jobs for i in range(sizes[job])]
    endings = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    for ending in endings:
        # Under `nohup`, a hang-up stays ignored.
        if ending != signal.SIGHUP or signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, lambda number, frame: sys.exit(128 + number))
    with contextlib.ExitStack() as stack:
        for task in tasks:
            task.start()
            stack.callback(task.stop)
        return _supervise(tasks, options)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
