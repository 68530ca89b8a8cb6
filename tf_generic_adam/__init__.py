"""Kingma and Ba's Adam, and Generic Adam, as a Keras optimizer compiled with XLA.

`distribute` and `serving` need TensorFlow, so they are imported on their own.
"""

from tf_generic_adam import callbacks, presets, schedules
from tf_generic_adam.convergence import Verdict, check_convergence
from tf_generic_adam.optimizer import GenericAdam

__all__ = ["GenericAdam", "Verdict", "callbacks", "check_convergence", "presets", "schedules"]
