"""How long a call waits for a cluster's other tasks. Plain sockets stand in for them."""

import socket
import threading

import pytest

from tf_generic_adam.distribute._cluster import cluster as module
from tf_generic_adam.distribute._cluster.cluster import Cluster


@pytest.fixture
def peer(monkeypatch):
    """A port that refuses connections until it listens, and then never answers."""
    monkeypatch.setattr(module, "_WATCH_SECONDS", 0.02)
    monkeypatch.setattr(module, "_PROBE_SECONDS", 0.05)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        yield port


def cluster_with(peer, timeout):
    addresses = ["127.0.0.1:1", f"127.0.0.1:{peer.getsockname()[1]}"]
    return Cluster({"worker": addresses}, "worker", 0, timeout)


def test_a_dead_worker_aborts_a_collective_that_would_wait_for_ever(peer, monkeypatch):
    aborted = threading.Event()
    monkeypatch.setattr(module, "abort_collectives", lambda reason: aborted.set())
    with pytest.raises(ConnectionError, match="Lost /job:worker/task:1"):
        cluster_with(peer, 60).with_timeout(aborted.wait)
    assert aborted.is_set()


def test_work_of_any_length_still_times_out_on_a_frozen_task(peer):
    peer.listen(64)
    done = threading.Event()
    with pytest.raises(TimeoutError, match="No answer from /job:worker/task:1"):
        cluster_with(peer, 0.2).while_alive(done.wait)
    done.set()
