"""The life of a parameter-server cluster's workers and ps tasks, which only serve the chief.

Such a task sends the chief one message, when it gets SIGTERM, and serves on while the chief saves.
The chief sends it one message, the code to exit with. Both travel outside the rounds.
"""

import atexit
import concurrent.futures
import contextlib
import sys
import threading
import time
from typing import NoReturn

import tensorflow as tf

from tf_generic_adam.distribute._cluster.cluster import Cluster
from tf_generic_adam.distribute._cluster.sigterm import EXIT_CODE, Sigterm
from tf_generic_adam.distribute._cluster.threads import submit

_POLL_SECONDS = 0.2
_SEND_SECONDS = 5
# The order to exit at once, since the chief has nothing to save and goes on without the task.
_LEAVE = "leave"


def serve(cluster: Cluster) -> NoReturn:
    """Runs this task's server until the chief has ended, and exits with the chief's code."""
    sigterm = Sigterm()
    with sigterm.deferred():
        spec = tf.train.ClusterSpec(cluster.jobs)
        _server = tf.distribute.Server(spec, cluster.job, cluster.index, protocol="grpc")
        sys.exit(_wait_for_end(cluster, sigterm))


def _wait_for_end(cluster: Cluster, sigterm: Sigterm) -> int:
    order = submit(_Mailbox(cluster, cluster.job, cluster.index).receive)
    chief_seen, has_told_chief = None, False
    while not concurrent.futures.wait([order], 1).done:
        if cluster.answers("chief", 0):
            chief_seen = time.monotonic()
            if sigterm.received and not has_told_chief:
                has_told_chief = _send(cluster, "chief", 0, f"{cluster.job} {cluster.index}")
        elif sigterm.received and (chief_seen is None or cluster.dead("chief")):
            return EXIT_CODE
        elif chief_seen and time.monotonic() - chief_seen > cluster.timeout:
            print(f"The chief has not answered for {cluster.timeout:g} s.", file=sys.stderr)
            return 1
    if order.result() == _LEAVE:
        return EXIT_CODE
    # The chief still uses the cluster while its interpreter clears up.
    while cluster.answers("chief", 0):
        time.sleep(_POLL_SECONDS)
    return int(order.result())


def supervise(cluster: Cluster) -> None:
    """On the chief: listens for the other tasks' SIGTERM, and has them exit when it does."""
    threading.Thread(target=_listen, args=(cluster,), daemon=True).start()
    code, exit = 0, sys.exit

    # Python does not tell `atexit` functions the exit code.
    def noting_exit(status: str | int | None = None, /) -> NoReturn:
        nonlocal code
        code = status if isinstance(status, int) else int(status is not None)
        exit(status)

    def dismiss() -> None:
        text = "1" if hasattr(sys, "last_value") else str(int(code))
        for job in ("worker", "ps"):
            for index in range(len(cluster.jobs[job])):
                _send(cluster, job, index, text)

    sys.exit = noting_exit
    atexit.register(dismiss)


def _listen(cluster: Cluster) -> None:
    mailbox = _Mailbox(cluster, "chief", 0)
    while True:
        job, index = mailbox.receive().split()
        if sigterm := Sigterm.active:
            sigterm.received = True
        else:
            _send(cluster, job, int(index), _LEAVE)


def _send(cluster: Cluster, job: str, index: int, text: str) -> bool:
    """Sends a message, and returns whether it arrived."""
    with contextlib.suppress(tf.errors.OpError):
        if cluster.answers(job, index):
            _Mailbox(cluster, job, index).send(text)
            return True
    return False


class _Mailbox:
    """A queue of strings in one task's server.

    It is used through sessions, since the resources of an eager client are hidden from all others.
    """

    def __init__(self, cluster: Cluster, job: str, index: int) -> None:
        self._target, self._task = f"grpc://{cluster.jobs[job][index]}", f"/job:{job}/task:{index}"
        self._graph = tf.Graph()
        with self._graph.as_default(), tf.device(f"{self._task}/cpu:0"):
            queue = tf.queue.FIFOQueue(-1, tf.string, shapes=(), shared_name="mailbox")
            self._text = tf.compat.v1.placeholder(tf.string, ())
            self._enqueue, self._dequeue = queue.enqueue(self._text), queue.dequeue()

    def send(self, text: str) -> None:
        with self._session(_SEND_SECONDS) as session:
            session.run(self._enqueue, {self._text: text})

    def receive(self) -> str:
        """Waits for the next message."""
        with self._session(0) as session:
            return str(session.run(self._dequeue).decode())

    def _session(self, timeout: int) -> tf.compat.v1.Session:
        # Without the filter, a session would wait for every task of the cluster.
        config = tf.compat.v1.ConfigProto(
            device_filters=[self._task], operation_timeout_in_ms=1000 * timeout
        )
        return tf.compat.v1.Session(self._target, self._graph, config)
