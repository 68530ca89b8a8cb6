"""Saving and restoring the state: the file format, the decision to resume, and conversions."""
