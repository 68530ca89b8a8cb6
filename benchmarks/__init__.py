"""Times GenericAdam beside its alternatives. `docs/performance.md` has the method and results."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
