"""Runs a whole cluster on one machine, inside a network namespace of its own.

    python -m tf_generic_adam.launch --workers=2 --ps=1 -- script.py [arguments]

It enters the namespace by starting itself again under `unshare`. So that this is quick, it imports
the standard library alone.
"""

import argparse
import contextlib
import ctypes
import json
import os
import pathlib
import re
import runpy
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from typing import IO, NoReturn, TextIO

_UNSHARE = ["unshare", "--net", "--map-current-user", "--keep-caps"]
# After one task has failed, the time that the others have to report it.
_GRACE_SECONDS = 10
# An `import` would load the package, and with it Keras.
_TIMEOUT = runpy.run_path(str(pathlib.Path(__file__).with_name("_timeout.py")))
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _SIOCSIFFLAGS, _IFF_UP = 1, 36, 0x8914, 1
_UBUNTU_HINT = (
    " On Ubuntu 24.04 and later, `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0` "
    "allows them."
)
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
    parser.add_argument("--inner", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("script", help="run by this Python, once for each task")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args(argv)
    for name, least in (("workers", 1), ("ps", 0), ("max_restarts", 0), ("timeout", 1)):
        if (value := getattr(options, name)) is not None and not value >= least:
            parser.error(f"--{name} must be at least {least}. Received: {value}")
    if not os.path.exists(options.script):
        parser.error(f"there is no script at {options.script}")
    try:
        options.timeout = options.timeout or _TIMEOUT["from_environment"]()
    except ValueError as error:
        parser.error(str(error))
    return options


def _restart(argv: list[str], confined: bool) -> NoReturn:
    """Replaces this process by a launcher without Keras, in a new namespace if `confined`."""
    command = [sys.executable, "-P", __file__, "--inner", *argv]
    if not confined:
        os.execv(sys.executable, command)
    reason, hint = "the `unshare` program of Linux's util-linux is missing", ""
    if shutil.which("unshare"):
        probe = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True)
        if probe.returncode == 0:
            os.execvp("unshare", [*_UNSHARE, *command])
        reason, hint = probe.stderr.strip(), _UBUNTU_HINT
    sys.exit(
        f"Cannot give the cluster a private network: {reason}.\nTensorFlow's servers listen on "
        "every interface and run whatever they are sent. Allow user namespaces, or, on a machine "
        f"that nobody else can reach, pass --allow_open_ports.{hint}"
    )


def _raise_loopback() -> None:
    """Turns on the loopback interface, which is down in a new namespace."""
    import fcntl  # Windows has no such module.

    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in held]


def _say(label: str, text: bytes, stream: TextIO) -> None:
    with _printing, contextlib.suppress(BrokenPipeError):
        stream.buffer.write(f"[{label}] ".encode() + text)
        stream.buffer.flush()


def _relay(label: str, source: IO[bytes], stream: TextIO) -> None:
    """Copies a task's output with a label on each line, even on a progress bar's updates."""
    rest = b""
    while chunk := os.read(source.fileno(), 2**16):
        *lines, rest = re.split(rb"(?<=[\r\n])", rest + chunk.replace(b"\b", b""))
        for line in lines:
            _say(label, line, stream)
    if rest:
        _say(label, rest + b"\n", stream)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value)


def _end_descendants() -> None:
    """Kills every process that is left below this one.

    This process is a subreaper, so each orphan becomes its child, even one in another session.
    """
    while True:
        children = []
        for stat in pathlib.Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                    children.append(int(stat.parent.name))
        if not children:
            return
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _gpus() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in visible.split(",") if gpu.strip() not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True)
    return listed.stdout.split() if listed.returncode == 0 else []


def _gpus_of_each(workers: int) -> list[str]:
    """Each worker's `CUDA_VISIBLE_DEVICES`.

    All get equally many GPUs, as TensorFlow needs, and NCCL lets no two share one.
    """
    gpus = _gpus()
    each = len(gpus) // workers
    if gpus and not each:
        _report(f"{workers} workers cannot share {len(gpus)} GPUs, so they run on the CPU")
    return [",".join(gpus[i * each : (i + 1) * each]) for i in range(workers)]


class _Task:
    """One task of the cluster: a process that runs the script with its own `TF_CONFIG`."""

    def __init__(
        self,
        job: str,
        index: int,
        jobs: dict[str, list[str]],
        gpus: str,
        options: argparse.Namespace,
    ) -> None:
        self._last_awake = time.monotonic()
        self.job, self.label, self.restarts = job, f"{job} {index}", 0
        self._command = [sys.executable, "-u", options.script, *options.arguments]
        config = {"cluster": jobs, "task": {"type": job, "index": index}}
        self._environment = os.environ | {
            "TF_CONFIG": json.dumps(config),
            "CUDA_VISIBLE_DEVICES": gpus,
            # gRPC would send even loopback traffic to the user's proxy.
            "no_grpc_proxy": "127.0.0.1",
            _TIMEOUT["VARIABLE"]: str(options.timeout),
        }

    def start(self) -> None:
        self.process = subprocess.Popen(
            self._command,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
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

    def seconds_frozen(self) -> float:
        """How long a signal has kept the task stopped. It must be polled to be right."""
        state = None
        if sys.platform == "linux" and self.code is None:
            flags = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT
            state = os.waitid(os.P_PID, self.process.pid, flags)
        if state is None or state.si_code != os.CLD_STOPPED:
            self._last_awake = time.monotonic()
        return time.monotonic() - self._last_awake

    @property
    def code(self) -> int | None:
        """The exit code as a shell gives it, or None while the task runs."""
        code = self.process.poll()
        return 128 - code if code is not None and code < 0 else code


def _report(message: str) -> None:
    _say("launch", f"{message}\n".encode(), sys.stderr)


def _supervise(tasks: list[_Task], options: argparse.Namespace, sigterms: list[int]) -> int:
    """Restarts failed workers until the run ends, and returns its code. Task 0 is the chief.

    Once `sigterms` holds a signal, it is passed on, and the tasks get the time to save.
    """
    awaited = tasks[:1] if options.ps else tasks
    failure, end, is_ending = 0, float("inf"), False
    while any(task.code is None for task in awaited) and time.monotonic() < end:
        time.sleep(0.1)
        if sigterms and not is_ending:
            is_ending = True
            _report("passing SIGTERM on, and waiting for the tasks")
            for task in tasks:
                task.process.terminate()
        # Tasks time out on a frozen one, but none waits for a ps run's chief or for the last one.
        for task in tasks:
            if task.seconds_frozen() > options.timeout and not failure:
                _report(f"{task.label} has been frozen for {options.timeout:g} s")
                others_report = any(other is not task for other in awaited)
                failure, end = 1, time.monotonic() + (_GRACE_SECONDS if others_report else 0)
        if is_ending or (options.ps and tasks[0].code is not None):
            continue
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


def _run_cluster(options: argparse.Namespace) -> int:
    sigterms: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: sigterms.append(number))
    sizes = {"chief": min(options.ps, 1), "worker": options.workers, "ps": options.ps}
    addresses = _free_addresses(sum(sizes.values()))
    jobs = {job: [addresses.pop() for _ in range(size)] for job, size in sizes.items() if size}
    gpus = _gpus_of_each(options.workers)
    tasks = [
        _Task(job, i, jobs, gpus[i] if job == "worker" else "", options)
        for job in jobs
        for i in range(sizes[job])
    ]
    with contextlib.ExitStack() as stack:
        for task in tasks:
            task.start()
            stack.callback(task.stop)
        return _supervise(tasks, options, sigterms)


def _end(number: int, frame: object) -> None:
    """Handles a signal by exiting. Further ones are ignored, so that clearing up can finish."""
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.SIG_IGN)
    sys.exit(128 + number)


def main(argv: list[str]) -> int:
    options = _parse(argv)
    if sys.platform == "win32":
        sys.exit(
            "The launcher does not run on Windows. Run it in WSL 2, or start the script once for "
            "each task, with that task's TF_CONFIG."
        )
    if not options.inner:
        _restart(argv, confined=not options.allow_open_ports)
    if not options.allow_open_ports:
        _raise_loopback()
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under `nohup`, a hang-up stays ignored.
        if ending != signal.SIGHUP or signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, _end)
    # The launcher is two processes, so that one clears up even if the other is killed outright.
    supervisor = os.fork()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        if not supervisor:
            os.setsid()
            _prctl(_PR_SET_PDEATHSIG, signal.SIGINT)
            return _run_cluster(options)
        try:
            signal.signal(signal.SIGTERM, lambda number, _: os.kill(supervisor, number))
            code = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1])
        except SystemExit:
            os.kill(supervisor, signal.SIGINT)
            os.waitpid(supervisor, 0)
            raise
        return 128 - code if code < 0 else code
    finally:
        _end_descendants()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
