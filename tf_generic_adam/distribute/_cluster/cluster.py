"""The tasks of a cluster, and timeouts on calls that wait for them."""

import concurrent.futures
import dataclasses
import enum
import errno
import socket
import time
from collections.abc import Callable

import tensorflow as tf

from tf_generic_adam._compat.distribute import abort_collectives
from tf_generic_adam.distribute._cluster.threads import Result, submit

_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_PROBE_SECONDS = 2.0
# How often the other tasks are probed while a call is waiting.
_WATCH_SECONDS = 2.0


class _State(enum.Enum):
    """What a probe finds at a task's address."""

    ANSWERS = enum.auto()
    # Frozen, or behind a network that drops packets.
    SILENT = enum.auto()
    # Nothing listens there.
    DEAD = enum.auto()


@dataclasses.dataclass(frozen=True)
class Cluster:
    """The addresses of all tasks, which of them this process is, and how long it waits for one."""

    # The addresses of the jobs that train: "chief", "worker" and "ps".
    jobs: dict[str, list[str]]
    job: str
    index: int
    timeout: float

    @property
    def rank(self) -> int:
        """This task's number in a multi-worker run. The chief comes first."""
        return self.index + (self.job == "worker" and "chief" in self.jobs)

    @property
    def is_chief(self) -> bool:
        return self.job in ("chief", "worker") and self.rank == 0

    def with_timeout(self, call: Callable[[], Result]) -> Result:
        """Returns `call()`, or raises if that takes too long or a task is lost."""
        return self._watched(call, is_timed=True)

    def while_alive(self, call: Callable[[], Result]) -> Result:
        """Like `with_timeout`, for work of any length: time runs only while a task is silent."""
        return self._watched(call, is_timed=False)

    def _watched(self, call: Callable[[], Result], is_timed: bool) -> Result:
        future, start, dead = submit(call), time.monotonic(), list[str]()
        while not concurrent.futures.wait([future], min(_WATCH_SECONDS, self.timeout)).done:
            if "ps" not in self.jobs:
                # An all-reduce on NCCL does not notice a death. One failed probe is no proof.
                before, dead = dead, self.dead()
                if dead and before and not future.done():
                    abort_collectives(f"Lost {', '.join(dead)}")
                    raise _lost(dead)
            if not is_timed and not self.unreachable():
                start = time.monotonic()
            if time.monotonic() - start >= self.timeout and not future.done():
                raise self._timed_out(self.unreachable())
        try:
            return future.result()
        except tf.errors.OpError as error:
            # A parameter server's worker can come back. Any other task took state with it.
            if lost := self.unreachable(*(["ps"] if "ps" in self.jobs else self.jobs)):
                raise _lost(lost) from error
            raise

    def unreachable(self, *jobs: str) -> list[str]:
        """The other tasks, of `jobs` or of all jobs, that do not answer now."""
        return [name for name, state in self._states(jobs).items() if state is not _State.ANSWERS]

    def dead(self, *jobs: str) -> list[str]:
        """Those of the `unreachable` tasks that are known not to run."""
        return [name for name, state in self._states(jobs).items() if state is _State.DEAD]

    def answers(self, job: str, index: int) -> bool:
        return _probe(self.jobs[job][index]) is _State.ANSWERS

    def _states(self, jobs: tuple[str, ...]) -> dict[str, _State]:
        others = {
            f"/job:{job}/task:{index} at {address}": address
            for job in jobs or self.jobs
            for index, address in enumerate(self.jobs[job])
            if (job, index) != (self.job, self.index)
        }
        with concurrent.futures.ThreadPoolExecutor(32) as pool:
            return dict(zip(others, pool.map(_probe, others.values()), strict=True))

    def wait_for(self, *jobs: str) -> None:
        """Waits until the other tasks, of `jobs` or of all jobs, answer."""
        end = time.monotonic() + self.timeout
        while unreachable := self.unreachable(*jobs):
            if time.monotonic() > end:
                raise self._timed_out(unreachable)
            time.sleep(0.2)

    def call_or_time_out(self, call: Callable[[], Result]) -> Result:
        """Returns `call()`, or raises `TimeoutError`. The other tasks need not have started yet.

        TensorFlow would wait for ever, so the call runs on another thread, which is left behind.
        """
        future = submit(call)
        if not concurrent.futures.wait([future], self.timeout).done:
            raise self._timed_out(self.unreachable())
        return future.result()

    def _timed_out(self, unreachable: list[str]) -> TimeoutError:
        cause = f"No answer from {', '.join(unreachable)}. Start or restart it"
        if not unreachable:
            cause = "Every task answers, so one is slow or stuck. Check the data and the callbacks"
        return TimeoutError(
            f"Waited {self.timeout:g} s for the cluster. {cause}, or allow more time with "
            "`get_strategy(timeout=...)`."
        )


def _lost(tasks: list[str]) -> ConnectionError:
    return ConnectionError(
        f"Lost {', '.join(tasks)}. Start the whole cluster again: with `checkpoint_dir` it goes "
        "on from the last checkpoint."
    )


def _probe(address: str) -> _State:
    """Greets a gRPC server. A frozen one still accepts the connection."""
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _PROBE_SECONDS) as connection:
            connection.sendall(_HTTP2_GREETING)
            return _State.ANSWERS if connection.recv(1) else _State.SILENT
    except OSError as error:
        # An unknown name is no proof: Kubernetes may withdraw it while the pod is still saving.
        is_dead = error.errno in (errno.ECONNREFUSED, errno.EHOSTUNREACH)
        return _State.DEAD if is_dead else _State.SILENT
