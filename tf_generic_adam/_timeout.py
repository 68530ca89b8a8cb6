"""The time for which a cluster waits for a task, unless an argument gives another.

The launcher runs this file without the package, so it imports the standard library alone.
"""

import contextlib
import math
import os

DEFAULT_SECONDS = 300.0
VARIABLE = "GENERIC_ADAM_TIMEOUT"


def from_environment() -> float:
    """The seconds in the environment variable, or else the default."""
    text = os.environ.get(VARIABLE, str(DEFAULT_SECONDS))
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ValueError(f"`{VARIABLE}` must be a positive number of seconds. Received: {text!r}")
