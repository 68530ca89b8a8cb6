"""The tasks of a cluster, and timeouts on calls that wait for them."""

import concurrent.futures
import dataclasses
import socket
import time
from collections.abc import Callable

import tensorflow as tf

from tf_generic_adam.distribute._cluster.threads import Result, submit

_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_PROBE_SECONDS = 2.0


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
        """`call_or_time_out`, which also names a lost task if that is why the call fails."""
        try:
            return self.call_or_time_out(call)
        except tf.errors.OpError as error:
            # A parameter server's worker can come back. Any other task took state with it.
            if lost := self.unreachable(*(["ps"] if "ps" in self.jobs else self.jobs)):
                raise ConnectionError(
                    f"Lost {', '.join(lost)}. Start the whole cluster again: with `checkpoint_dir` "
                    "it goes on from the last finished epoch."
                ) from error
            raise

    def unreachable(self, *jobs: str) -> list[str]:
        """The other tasks, of `jobs` or of all jobs, that do not answer now."""
        others = {
            f"/job:{job}/task:{index} at {address}": address
            for job in jobs or self.jobs
            for index, address in enumerate(self.jobs[job])
            if (job, index) != (self.job, self.index)
        }
        with concurrent.futures.ThreadPoolExecutor(32) as pool:
            answers = pool.map(_answers, others.values())
            return [name for name, answer in zip(others, answers, strict=True) if not answer]

    def wait_for(self, *jobs: str) -> None:
        """Waits until the other tasks, of `jobs` or of all jobs, answer."""
        end = time.monotonic() + self.timeout
        while unreachable := self.unreachable(*jobs):
            if time.monotonic() > end:
                raise self._timed_out(unreachable)
            time.sleep(0.2)

    def call_or_time_out(self, call: Callable[[], Result]) -> Result:
        """Returns `call()`, or raises `TimeoutError`.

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


def _answers(address: str) -> bool:
    """Whether a gRPC server greets us. A frozen one still accepts the connection."""
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _PROBE_SECONDS) as connection:
            connection.sendall(_HTTP2_GREETING)
            return bool(connection.recv(1))
    except OSError:
        return False
