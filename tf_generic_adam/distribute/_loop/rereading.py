"""Shows the progress of a resumed run that reads its data up to where the earlier one stopped."""

import time
from collections.abc import Callable

_FIRST_REPORT_SECONDS, _REPORT_SECONDS = 1.0, 10.0


class Rereading:
    """Counts the batches that are read again, and prints their number now and then."""

    def __init__(self, prints: bool = True, check: Callable[[], None] = lambda: None) -> None:
        """`check` is called as they are read, and may raise to end the reading."""
        self._prints, self._check = prints, check
        self._batches, self._next_report = 0, time.monotonic() + _FIRST_REPORT_SECONDS

    def add(self, batches: int) -> None:
        self._check()
        self._batches += batches
        if self._prints and time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + _REPORT_SECONDS
            print(
                f"Still finding the place in the data: {self._batches:,} batches read.", flush=True
            )
