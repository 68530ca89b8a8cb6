"""Times GenericAdam beside its alternatives. `docs/performance.md` has the method and results."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# The contenders share one GPU, so none may reserve it.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
