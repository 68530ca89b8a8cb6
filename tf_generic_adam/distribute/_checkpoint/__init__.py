"""Saves a run of `fit` in its `checkpoint_dir`, and reads it back to resume."""
