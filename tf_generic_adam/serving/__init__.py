"""Exports a model for TF Serving."""

from tf_generic_adam.serving._export import export

__all__ = ["export"]
