"""Synchronous training under `tf.distribute`: mirrored, multi-worker and parameter-server."""

from tf_generic_adam.distribute._api import evaluate, fit, predict
from tf_generic_adam.distribute._cluster.strategy import get_strategy, is_chief

__all__ = ["evaluate", "fit", "get_strategy", "is_chief", "predict"]
