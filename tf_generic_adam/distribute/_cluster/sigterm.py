"""Puts off SIGTERM, by which a scheduler pre-empts a process, until the work is saved."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType

EXIT_CODE = 128 + signal.SIGTERM


class Preempted(BaseException):
    """Leaves a `Sigterm.deferred` block once nothing is left to save."""


class Sigterm:
    """Notes whether SIGTERM has come. In a `deferred` block, that is all that the signal does."""

    # The one whose block is running.
    active: "Sigterm | None" = None

    def __init__(self) -> None:
        # True too if the signal came to a task that has passed it on.
        self.received = False
        # The handler that got the signal, if it came to this process.
        self._called: _Handler | None = None

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """After the signal or `Preempted`, this block ends by exiting with code 143.

        The user's own handler runs just before. Earlier, it could end the process unsaved.
        """
        outer, Sigterm.active = Sigterm.active, self
        self.install()
        try:
            yield
        except Preempted:
            self.received = True
        finally:
            Sigterm.active = outer
            while (handler := self._installed()) is not None:
                signal.signal(signal.SIGTERM, handler.previous)
            if self._called and callable(self._called.previous):
                self._called.previous(signal.SIGTERM, sys._getframe())
        if self.received:
            sys.exit(EXIT_CODE)

    def install(self) -> None:
        """Takes the signal over, also from a handler that a callback has set since."""
        # Python lets no other thread handle signals.
        if not self._installed() and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, _Handler(self))

    def _installed(self) -> "_Handler | None":
        handler = signal.getsignal(signal.SIGTERM)
        return handler if isinstance(handler, _Handler) and handler.owner is self else None


class _Handler:
    """The signal handler of a `Sigterm`, with the one that it replaces."""

    def __init__(self, owner: Sigterm) -> None:
        self.owner, self._process = owner, os.getpid()
        self.previous = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:
            # A forked child, such as a `PyDataset`'s, must still end when its parent tells it to.
            signal.signal(number, self.previous)
            signal.raise_signal(number)
        self.owner.received, self.owner._called = True, self
