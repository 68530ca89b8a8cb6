"""The threads on which calls to a cluster wait."""

import gc
import threading
import weakref

import pytest

from tf_generic_adam.distribute._cluster.threads import submit


def thread_of_a_call():
    return submit(threading.current_thread).result(10)


def test_threads_are_used_again():
    threads = [thread_of_a_call() for _ in range(50)]
    assert len(set(threads)) < 10 and all(thread.daemon for thread in threads)


def test_a_stuck_call_holds_up_no_other():
    gate = threading.Event()
    stuck = submit(gate.wait)
    assert submit(lambda: submit(lambda: 7).result(10)).result(10) == 7
    assert not stuck.done()
    gate.set()


def test_a_thread_ends_with_its_error():
    def fail():
        raise KeyError(threading.current_thread())

    with pytest.raises(KeyError) as error:
        submit(fail).result(10)
    (thread,) = error.value.args
    thread.join(10)
    assert not thread.is_alive() and thread_of_a_call() is not thread


def test_an_idle_thread_keeps_no_result():
    freed = threading.Event()
    weakref.finalize(submit(threading.Event).result(10), freed.set)
    gc.collect()
    assert freed.wait(10)
