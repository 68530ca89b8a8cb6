"""Kingma and Ba's Adam, and Generic Adam, as a Keras optimizer compiled with XLA."""

from tf_generic_adam import presets, schedules
from tf_generic_adam.optimizer import GenericAdam

__all__ = ["GenericAdam", "presets", "schedules"]
