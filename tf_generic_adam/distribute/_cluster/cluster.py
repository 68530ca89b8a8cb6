"""The tasks of a cluster, and waiting for them."""

import concurrent.futures
import dataclasses
import socket
import time
from collections.abc import Callable

import tensorflow as tf

from tf_generic_adam.distribute._cluster import threads as _threads
from tf_generic_adam.distribute._cluster.threads import Result

_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_PROBE_SECONDS = 2.0


@dataclasses.dataclass(frozen=True)
class Cluster:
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

    def guarded(self, call: Callable[[], Result]) -> Result:
        """Runs a call that waits for other tasks, and names any that is lost."""
        try:
            return self.within_timeout(call)
        except tf.errors.OpError as error:
            # A parameter server's worker can come back. Any other task took state with it.
            if lost := self.silent(*(["ps"] if "ps" in self.jobs else self.jobs)):
                raise ConnectionError(
                    f"Lost {', '.join(lost)}. Start the whole cluster again: with `checkpoint_dir` "
                    "it goes on from the last finished epoch."
                ) from error
            raise

    def silent(self, *jobs: str) -> list[str]:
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
        end = time.monotonic() + self.timeout
        while silent := self.silent(*jobs):
            if time.monotonic() > end:
                raise self._timed_out(silent)
            time.sleep(0.2)

    def within_timeout(self, call: Callable[[], Result]) -> Result:
        """Runs a call that TensorFlow would never give up on, and gives up on it."""
        future = _threads.submit(call)
        if not concurrent.futures.wait([future], self.timeout).done:
            raise self._timed_out(self.silent())
        return future.result()

    def _timed_out(self, silent: list[str]) -> TimeoutError:
        cause = f"No answer from {', '.join(silent)}. Start or restart it"
        if not silent:
            cause = "Every task answers, so one is slow or stuck. Check the data and the callbacks"
        return TimeoutError(
            f"Waited {self.timeout:g} s for the cluster. {cause}, or allow more time with "
            "`get_strategy(timeout=...)`."
        )


def _answers(address: str) -> bool:
    """A frozen process still accepts connections, but no longer greets them."""
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _PROBE_SECONDS) as connection:
            connection.sendall(_HTTP2_GREETING)
            return bool(connection.recv(1))
    except OSError:
        return False
