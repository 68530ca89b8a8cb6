"""Runs calls on threads that can be abandoned.

The standard library's pool would wait for a stuck thread when the interpreter exits.
"""

import concurrent.futures
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

Result = TypeVar("Result")
_Inbox: TypeAlias = queue.SimpleQueue[tuple[Callable[[], Any], concurrent.futures.Future[Any]]]
# Threads are used again, since TensorFlow takes half a millisecond to settle on a new one.
_idle: queue.SimpleQueue[_Inbox] = queue.SimpleQueue()


def submit(call: Callable[[], Result]) -> concurrent.futures.Future[Result]:
    """Starts `call` on an idle daemon thread, or on a new one."""
    try:
        inbox = _idle.get_nowait()
    except queue.Empty:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), daemon=True).start()
    future: concurrent.futures.Future[Result] = concurrent.futures.Future()
    inbox.put((call, future))
    return future


def _serve(inbox: _Inbox) -> None:
    """Runs one thread's calls. It ends at an error, which may have left state on the thread."""
    while True:
        call, future = inbox.get()
        try:
            result = call()
        except BaseException as error:
            future.set_exception(error)
            return
        _idle.put(inbox)
        future.set_result(result)
        # An idle thread must not keep a model alive.
        del call, future, result
