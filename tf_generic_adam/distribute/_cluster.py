"""The tasks of a cluster: reading them from `TF_CONFIG`, and waiting for them."""

import concurrent.futures
import dataclasses
import json
import re
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

Result = TypeVar("Result")

JOBS = ("chief", "worker", "ps")
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_PROBE_SECONDS = 2.0


def _malformed(field: str, value: Any, expected: str) -> NoReturn:
    raise ValueError(f"In TF_CONFIG, `{field}` must be {expected}. Received: {value!r}")


@dataclasses.dataclass(frozen=True)
class Cluster:
    jobs: dict[str, list[str]]
    job: str
    index: int
    timeout: float

    @classmethod
    def parse(cls, text: str, timeout: float) -> "Cluster | None":
        """The cluster in a `TF_CONFIG`, or None if that is empty."""
        try:
            config = json.loads(text.strip() or "{}")
        except json.JSONDecodeError as error:
            raise ValueError(f"TF_CONFIG must be JSON ({error}). Received: {text!r}") from None
        if not isinstance(config, dict):
            raise ValueError(f"TF_CONFIG must have `cluster` and `task`. Received: {text!r}")
        if not config:
            return None
        jobs, task = _jobs(config.get("cluster")), config.get("task")
        if not isinstance(task, dict):
            _malformed("task", task, 'an object such as {"type": "worker", "index": 0}')
        job, index = task.get("type"), task.get("index")
        if not isinstance(job, str) or job not in jobs:
            _malformed("task.type", job, f"one of the cluster's jobs, {list(jobs)}")
        if type(index) is not int or not 0 <= index < len(jobs[job]):
            _malformed("task.index", index, f"an integer from 0 to {len(jobs[job]) - 1}")
        return cls(jobs, job, index, timeout)

    @property
    def is_chief(self) -> bool:
        return (self.job, self.index) == ("chief" if "chief" in self.jobs else "worker", 0)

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
        future: concurrent.futures.Future[Result] = concurrent.futures.Future()

        def run() -> None:
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

        # A pool's thread would be joined when the interpreter exits.
        threading.Thread(target=run, daemon=True).start()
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


def _jobs(cluster: Any) -> dict[str, list[str]]:
    if not isinstance(cluster, dict) or not cluster:
        _malformed("cluster", cluster, 'an object such as {"worker": ["host:2222"]}')
    seen = set()
    for job, addresses in cluster.items():
        if job not in JOBS:
            _malformed("cluster", job, f"made of the jobs {JOBS}")
        if not isinstance(addresses, list):
            _malformed(f"cluster.{job}", addresses, 'a list of "host:port"')
        for i, address in enumerate(addresses):
            match = isinstance(address, str) and re.fullmatch(r"[^\s/]+:(\d+)", address)
            if not match or not 0 < int(match[1]) < 2**16 or address in seen:
                _malformed(f"cluster.{job}[{i}]", address, 'a "host:port" of its own')
            seen.add(address)
    jobs = {job: addresses for job, addresses in cluster.items() if addresses}
    if len(jobs.get("chief", ())) not in ((1,) if "ps" in jobs else (0, 1)):
        _malformed("cluster.chief", jobs.get("chief"), "one address. With ps tasks it coordinates")
    if "worker" not in jobs and ("ps" in jobs or "chief" not in jobs):
        _malformed("cluster.worker", cluster.get("worker"), "at least one address")
    return jobs


def _answers(address: str) -> bool:
    """A frozen process still accepts connections, but no longer greets them."""
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _PROBE_SECONDS) as connection:
            connection.sendall(_HTTP2_GREETING)
            return bool(connection.recv(1))
    except OSError:
        return False
